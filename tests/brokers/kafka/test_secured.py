"""A broker of our own: its TLS and SASL listeners, and what happens while it is down."""

import base64
import contextlib
import json
import subprocess
import time

import pytest

from eventbus.brokers.base import BrokerUnavailable, OffsetRange, OutgoingRecord
from eventbus.core.records import Checkpoint, Partition
from tests.services import Kafka
from tests.services.service import find_program
from tests.waiting import wait_until

PASSWORD = "correct-horse"
LOGIN_MODULE = "org.apache.kafka.common.security.{}LoginModule required {};"


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """Self-signed, so the one file is the broker's identity, the clients' and the authority."""
    folder = tmp_path_factory.mktemp("tls")
    key, public = folder / "key.pem", folder / "certificate.pem"
    command = [find_program("openssl", "openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes"]
    command += ["-subj", "/CN=tests", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command, "-keyout", key, "-out", public], check=True, capture_output=True)
    (folder / "both.pem").write_text(key.read_text() + public.read_text())
    return public


@pytest.fixture(scope="module")
def secured(start_module_service, certificate):
    jaas = {
        "plain": ("plain.Plain", f'user_ada="{PASSWORD}"'),
        "scram-sha-512": ("scram.Scram", ""),
        "oauthbearer": ("oauthbearer.OAuthBearer", 'unsecuredLoginStringClaim_sub="broker"'),
    }
    properties = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": certificate.with_name("both.pem"),
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": certificate,
        "listener.name.mutual.ssl.client.auth": "required",
        "listener.name.secure.sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-512,OAUTHBEARER",
        "listener.name.secure.oauthbearer.connections.max.reauth.ms": 60_000,
        **{
            f"listener.name.secure.{name}.sasl.jaas.config": LOGIN_MODULE.format(*module)
            for name, module in jaas.items()
        },
        "broker.session.timeout.ms": 3000,
        "broker.heartbeat.interval.ms": 300,
    }
    return start_module_service(
        Kafka(
            listeners={"SECURE": "SASL_SSL", "MUTUAL": "SSL"},
            properties=properties,
            format_arguments=["--add-scram", f"SCRAM-SHA-512=[name=ada,password={PASSWORD}]"],
        )
    )


@pytest.fixture
def sasl(open_world, secured, certificate):
    def open_with(mechanism, password=None, **options):
        options |= {"security.protocol": "SASL_SSL", "sasl.mechanism": mechanism}
        options["ssl.ca.location"] = str(certificate)
        if password:
            options |= {"sasl.username": "ada", "sasl.password": password}
        return open_world(f"kafka://{secured.listener('SECURE')}", **options)

    return open_with


def token(seconds):
    """An unsigned one, which Kafka's built-in validator accepts."""
    expiry = time.time() + seconds
    parts = [{"alg": "none"}, {"sub": "ada", "iat": time.time() - 1, "exp": expiry}]
    encoded = (base64.urlsafe_b64encode(json.dumps(part).encode()).rstrip(b"=") for part in parts)
    return b".".join([*encoded, b""]).decode(), expiry


def assert_every_client_works(world):
    world.writer = world.producer()
    partition = world.partition(2)
    member = world.join(partition)
    assert world.reaches(member, partition, 2) == [0, 1]
    member.commit(partition, 1)
    assert world.position(partition).lag == 1
    assert len(world.admin.read({partition: OffsetRange(0, 2)}, 60)) == 2


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-512"])
def test_a_password_reaches_every_client(sasl, mechanism):
    assert_every_client_works(sasl(mechanism, PASSWORD))


def test_a_client_certificate_reaches_every_client(open_world, secured, certificate):
    options = {
        "security.protocol": "SSL",
        "ssl.ca.location": str(certificate),
        "ssl.certificate.location": str(certificate),
        "ssl.key.location": str(certificate.with_name("key.pem")),
    }
    assert_every_client_works(open_world(f"kafka://{secured.listener('MUTUAL')}", **options))


def test_an_oauth_callback_reaches_every_client(sasl):
    world = sasl("OAUTHBEARER", oauth_cb=lambda _: token(600))
    assert_every_client_works(world)
    with contextlib.closing(world.broker.fenced_producer(world.group, lambda: True)) as fenced:
        world.writer = fenced
        world.partition(1)


def test_a_token_that_cannot_be_renewed_is_one_line(sasl, said):
    tokens = [token(3)]
    world = sasl("OAUTHBEARER", oauth_cb=lambda _: tokens.pop())
    producer = world.producer()
    producer.send(OutgoingRecord("orders", b"k", b"v"), lambda error: None)
    (line,) = wait_until(lambda: producer.poll(0.1) or [each for each in said() if "oauth" in each])
    assert line.endswith("gave no token. It raised IndexError: pop from empty list. Retrying.")


def test_an_admin_client_that_has_idled_past_its_token_gets_another(sasl):
    expiries = []

    def issue(_):
        text, expiry = token(3)
        expiries.append(expiry)
        return text, expiry

    world = sasl("OAUTHBEARER", oauth_cb=issue)
    (partition,) = world.topic()
    world.until(lambda: time.sleep(0.05) or time.time() > expiries[0] + 0.5)
    assert world.admin.offset_ranges([partition.topic], 60) == {partition: OffsetRange(0, 0)}
    assert len(expiries) > 1


def test_a_wrong_password_is_one_clear_line_and_every_clients_error(sasl, secured, said, caplog):
    caplog.set_level("DEBUG", "eventbus")
    world = sasl("SCRAM-SHA-512", "hunter2", **{"delivery.timeout.ms": 3000})
    world.writer = world.producer()
    for group in ("one", "two"):
        world.join(Partition("orders", 0), group=group)
    (error,) = world.send(OutgoingRecord("orders", b"k", b"v"))
    world.until(said)
    refusal = f"Kafka at {secured.listener('SECURE')} refused the login: SASL authentication error"
    with pytest.raises(BrokerUnavailable, match=refusal):
        world.admin.offset_ranges(["orders"], 2)
    assert str(error).startswith(refusal)
    (line,) = said()
    assert line.startswith(refusal)
    assert line.endswith("invalid credentials with SASL mechanism SCRAM-SHA-512. Retrying.")
    assert "hunter2" not in caplog.text


def test_a_certificate_that_is_not_trusted_is_the_reason_given(open_world, secured):
    world = open_world(f"kafka://{secured.listener('MUTUAL')}", **{"security.protocol": "SSL"})
    with pytest.raises(BrokerUnavailable, match="certificate verify failed"):
        world.admin.offset_ranges(["orders"], 2)


def test_an_outage_is_one_line_each_way_and_consuming_goes_on(open_world, secured, said, capfd):
    world = open_world(secured.url)
    partition = world.partition(2)
    member, other = world.join(partition), world.join(partition, group="other")
    world.reaches(member, partition, 2)
    world.reaches(other, partition, 2)
    member.commit(partition, 2)

    secured.kill()
    world.until(said)
    refused = member.consumer.commit({partition: Checkpoint(2)})
    assert isinstance(refused[partition], BrokerUnavailable)
    secured.start()

    world.write(partition, 1)
    assert world.reaches(member, partition, 3) == [0, 1, 2]
    world.until(lambda: [line for line in said() if "reachable again" in line])
    down, up = [line for line in said() if line.startswith("Kafka at")]
    assert down.startswith(f"Kafka at {secured.address} is unreachable: ")
    assert up == f"Kafka at {secured.address} is reachable again."
    assert "rdkafka" not in capfd.readouterr().err
