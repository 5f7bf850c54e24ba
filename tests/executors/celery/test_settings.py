import pytest
from celery import Celery
from redis import SSLConnection

from eventbus import Record, Subscriber
from eventbus.conf import Connection
from eventbus.declare.errors import ConfigurationError
from eventbus.declare.registry import subscribed_handlers
from eventbus.executors.celery.broker import set_worker_timeouts
from eventbus.executors.celery.executor import CeleryExecutor
from eventbus.executors.celery.sender import time_limits
from eventbus.executors.celery.settings import configuration_errors, redis_for, redis_location
from tests.isolating import isolated_declarations


@pytest.fixture(autouse=True)
def _no_broker_in_the_environment(monkeypatch):
    monkeypatch.delenv("CELERY_BROKER_URL", raising=False)


def connection(**settings):
    return Connection(alias="default", url="memory://", service="shop", **settings)


def celery_app(**conf):
    app = Celery(set_as_current=False, fixups=[])
    app.conf.update({"broker_url": "redis://127.0.0.1:1/0", **conf})
    return app


def declare(conf=(), **options):
    def render(record: Record): ...

    task = celery_app(**dict(conf)).task(shared=False, **options)(render)
    with isolated_declarations():
        Subscriber("billing").handler("order", name="render")(task)
        return subscribed_handlers()["billing"]


def test_a_broker_that_is_not_redis_needs_redis_url():
    handlers = declare({"broker_url": "amqp://guest:secret@127.0.0.1:1//"})
    with pytest.raises(ConfigurationError) as raised:
        CeleryExecutor(handlers, connection(), "shop.billing", print)
    assert str(raised.value) == (
        "render is a Celery task, which reports through Redis, but Celery's broker is not a "
        'single Redis server. Set EVENTBUS["default"]["REDIS_URL"] to a URL such as '
        '"redis://localhost:6379/0".'
    )
    assert [error.code for error in configuration_errors(handlers, connection())] == ["E201"]
    assert list(configuration_errors(handlers, connection(redis_url="redis://127.0.0.1:1/2"))) == []


def test_a_wrong_redis_url_is_named_but_not_shown():
    (error,) = configuration_errors(declare(), connection(redis_url="http://:secret@cache"))
    assert (error.code, "secret" in str(error)) == ("E202", False)


@pytest.mark.parametrize(
    ("conf", "options", "codes"),
    [
        ({}, {}, []),
        ({"task_protocol": 1}, {}, ["E203"]),
        ({}, {"serializer": "msgpack"}, ["E204"]),
        ({"accept_content": ["application/json"]}, {}, []),
        ({"task_always_eager": True}, {}, ["W201"]),
        ({}, {"expires": 60}, ["W202"]),
        ({}, {"autoretry_for": (OSError,), "max_retries": None}, ["W203"]),
        ({}, {"autoretry_for": (OSError,), "retry_kwargs": {"max_retries": 3}}, []),
    ],
)
def test_settings_that_endanger_delivery(conf, options, codes):
    assert [
        error.code for error in configuration_errors(declare(conf, **options), connection())
    ] == codes


@pytest.mark.parametrize(
    ("broker", "url"),
    [
        ("rediss://h/1?ssl_cert_reqs=CERT_REQUIRED", "rediss://h/1?ssl_cert_reqs=required"),
        ("redis+socket:///run/r.sock?virtual_host=3", "unix:///run/r.sock?db=3"),
    ],
)
def test_celerys_spelling_of_a_redis_url_is_understood(broker, url):
    assert redis_location(celery_app(broker_url=broker), connection()) == (url, {})


def test_redis_url_can_name_sentinels():
    url = (
        "sentinel://app:p%3Bw@one/2;sentinel://two:26380"
        "?master_name=main&sentinel_password=s&ssl_cert_reqs=required"
    )
    redis = redis_for(declare(), connection(redis_url=url))
    assert redis.address == 'one:26379, two:26380 (Sentinel, master "main")'
    assert redis.sentinels.primary_options == {
        "username": "app",
        "password": "p;w",
        "db": 2,
        "ssl_cert_reqs": "required",
        "connection_class": SSLConnection,
    }


@pytest.mark.parametrize(
    ("broker", "redis_url", "fix"),
    [
        ("sentinel://:secret@one", None, 'Set "master_name" in Celery\'s broker_transport_options'),
        ("memory://", "sentinel://:secret@one", 'End the URL with "?master_name=NAME"'),
        ("memory://", "sentinel://:secret@one;redis://two?master_name=m", "is not a Redis URL"),
        ("memory://", "sentinel://:secret@one:port?master_name=m", "is not a Redis URL"),
        ("memory://", "sentinel://:secret@one?master_name=m&misspelt=1", "is not a Redis URL"),
    ],
)
def test_a_wrong_sentinel_url_is_named_with_its_fix(broker, redis_url, fix):
    (error,) = configuration_errors(
        declare({"broker_url": broker}), connection(redis_url=redis_url)
    )
    assert (error.code, fix in str(error), "secret" in str(error)) == ("E202", True, False)


def test_a_worker_keeps_the_transport_options_that_the_project_has_set():
    app = Celery(set_as_current=False, fixups=[])
    settings = {
        "CELERY_BROKER_URL": "redis://127.0.0.1:1/0",
        "CELERY_BROKER_TRANSPORT_OPTIONS": {"socket_timeout": 60},
    }
    app.config_from_object(settings, namespace="CELERY")
    set_worker_timeouts(app)
    options = app.connection_for_read().transport_options
    assert (options["socket_timeout"], options["socket_connect_timeout"]) == (60, 5)
    set_worker_timeouts(celery_app())
    assert celery_app().conf.broker_transport_options == {}


@pytest.mark.parametrize(
    ("options", "soft", "hard"),
    [({}, 60, 70), ({"time_limit": 30}, 30, 30), ({"soft_time_limit": 5}, 5, 70)],
)
def test_the_shorter_of_timeout_and_the_tasks_own_limits_holds(options, soft, hard):
    task = declare(**options)[0].target
    assert time_limits(task, 60) == {"soft_time_limit": soft, "time_limit": hard}
