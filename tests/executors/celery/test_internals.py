"""These fail when Celery or kombu changes a private part that eventbus relies on.

`PublisherConfirms` needs a real broker, and is covered by test_rabbitmq.py.
"""

from types import SimpleNamespace

import pytest
from celery import Celery, Task

from eventbus.executors.celery import internals


@pytest.fixture
def app():
    with Celery(broker="memory://", set_as_current=False, fixups=[]) as app:
        yield app


def render(argument):
    return "original"


def test_a_lazy_task_is_resolved(app):
    proxy = app.task(render, shared=False)
    task = internals.task_of(SimpleNamespace(target=proxy))
    assert task is not proxy
    assert task is app.tasks[proxy.name]


@pytest.mark.filterwarnings("ignore::celery.exceptions.CDeprecationWarning")
@pytest.mark.parametrize(("options", "queue"), [({}, "routed"), ({"queue": "own"}, "own")])
def test_a_tasks_queue_is_found(app, options, queue):
    app.conf.task_routes = {"render": {"queue": "routed"}}
    task = app.task(render, name="render", shared=False, **options)
    assert internals.queue_of(task, {}) == queue


@pytest.mark.parametrize(("errors", "expected"), [((), False), ((OSError,), True)])
def test_autoretry_is_noticed(app, errors, expected):
    task = app.task(render, shared=False, autoretry_for=errors)
    assert internals.has_autoretry(task) is expected


def test_a_base_classs_call_is_noticed(app):
    class Custom(Task):
        def __call__(self, *args): ...

    plain = app.task(render, name="plain", shared=False, lazy=False)
    custom = app.task(render, name="custom", shared=False, lazy=False, base=Custom)
    assert (internals.has_custom_call(plain), internals.has_custom_call(custom)) == (False, True)


def test_a_rebuilt_tracer_calls_the_new_body(app):
    task = app.task(render, shared=False, lazy=False)
    internals.rebuild_tracer(task, app)
    task.run = lambda argument: "wrapped"
    assert task.__trace__("id", [1], {}, {}).retval == "original"
    internals.rebuild_tracer(task, app)
    assert task.__trace__("id", [1], {}, {}).retval == "wrapped"


@pytest.mark.parametrize("name", ["json", "application/json"])
def test_a_serializers_content_type_is_found(name):
    assert internals.content_type(name) == "application/json"


def test_a_channels_redis_client_is_lent(redis, app):
    with (
        app.connection_for_write(redis.url) as connection,
        internals.redis_client(connection.default_channel) as client,
    ):
        client.set("lent", "yes")
    assert redis.client().get("lent") == b"yes"
