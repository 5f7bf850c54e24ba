"""Settings that are refused before any client is made."""

import pytest

from eventbus.brokers.base import BrokerError, BrokerUnavailable, Membership
from eventbus.brokers.kafka import connect
from eventbus.declare.errors import ConfigurationError
from tests.brokers.world import connection_to
from tests.services import free_port


def refusal(url="kafka://127.0.0.1:9092", **options):
    with pytest.raises(ConfigurationError) as caught:
        connect(connection_to(url, **options))
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("enable.auto.commit", True, "a crash would lose events"),
        ("enable.auto.commit", "true", "a crash would lose events"),
        ("auto.offset.reset", "latest", "Subscriber(start=...)"),
        ("topic.auto.offset.reset", "latest", "Subscriber(start=...)"),
        ("isolation.level", "read_uncommitted", "aborted transactions"),
        ("enable.idempotence", False, "reorder"),
        ("acks", 1, "could be lost"),
        ("partitioner", "consistent_random", "another partition"),
        ("group.id", "all", "Subscriber(group=...)"),
        ("bootstrap.servers", "other:9092", '"URL"'),
    ],
)
def test_an_option_that_would_break_a_promise_is_refused_with_the_reason(name, value, reason):
    line = refusal(**{name: value})
    assert line.startswith(f'EVENTBUS["default"]["OPTIONS"]["{name}"] is refused: ')
    assert reason in line


def test_a_guarded_option_may_say_what_is_already_so():
    options = {"enable.auto.commit": False, "acks": "all", "auto.offset.reset": "earliest"}
    assert connect(connection_to("kafka://a:9092,[::1]:9093", **options)).capabilities.compaction


def test_a_misspelt_option_and_a_wrong_value_are_named_but_never_quoted():
    misspelt, wrong = refusal(**{"sasl.pasword": "hunter2"}), refusal(**{"linger.ms": "hunter2"})
    assert '["sasl.pasword"] is not a setting of librdkafka' in misspelt
    assert '["linger.ms"] has a value that this librdkafka does not accept' in wrong
    assert "hunter2" not in misspelt + wrong


def test_a_login_in_the_url_is_refused_and_not_repeated():
    line = refusal("kafka://ada:hunter2@host:9092")
    assert "sasl.password" in line
    assert "hunter2" not in line


@pytest.mark.parametrize("url", ["kafka://", "kafka://a:port", "kafka://a:70000", "kafka://a/b"])
def test_a_url_must_be_hosts_and_ports(url):
    assert "is not a list of hosts and ports" in refusal(url)


def test_checking_options_starts_no_client():
    calls = []
    options = {"security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": "OAUTHBEARER"}
    connect(connection_to("kafka://127.0.0.1:9092", oauth_cb=calls.append, **options))
    assert calls == []


def test_a_token_callback_that_raises_is_the_reason_given():
    def fetch_token(_):
        raise TimeoutError("the provider is down")

    options = {"security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": "OAUTHBEARER"}
    url = f"kafka://127.0.0.1:{free_port()}"
    broker = connect(connection_to(url, oauth_cb=fetch_token, **options))
    reason = r'\["oauth_cb"\] gave no token. It raised TimeoutError: the provider is down'
    with pytest.raises(BrokerUnavailable, match=reason):
        broker.admin().offset_ranges(["orders"], 1)
    with pytest.raises(BrokerUnavailable, match=reason):
        broker.consumer(Membership(group="shop", topics=["orders"]), None)


def test_a_missing_certificate_file_is_one_clear_error(tmp_path):
    options = {"security.protocol": "SSL", "ssl.ca.location": str(tmp_path / "absent.pem")}
    admin = connect(connection_to(f"kafka://127.0.0.1:{free_port()}", **options)).admin()
    with pytest.raises(BrokerError, match=r"No Kafka client can be made .* ssl\.ca\.location"):
        admin.offset_ranges(["orders"], 1)
