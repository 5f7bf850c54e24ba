"""Where Redis is, and which of Celery's settings endanger delivery. Nothing here connects."""

import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import parse_qs, urlsplit

from eventbus.conf import Connection
from eventbus.declare.errors import ConfigurationError
from eventbus.declare.handlers import Handler
from eventbus.executors.celery.internals import content_type, has_autoretry, task_of
from eventbus.executors.celery.redis_connection import SENTINEL_SCHEME, RedisConnection


def redis_location(app: Any, connection: Connection) -> tuple[str, dict[str, Any]] | None:
    """The URL and the client's options: `REDIS_URL`, or else the app's broker if that is Redis."""
    if url := connection.redis_url:
        if url.startswith(SENTINEL_SCHEME) and "master_name=" not in url:
            return url, _sentinel_options(app)
        return url, {}
    url = app.conf.broker_write_url or app.conf.broker_url or ""
    if not isinstance(url, str):
        url = ";".join(url)
    # Celery spells it CERT_REQUIRED, and redis-py required.
    url = re.sub(r"(?<=ssl_cert_reqs=)CERT_(\w+)", lambda found: found[1].lower(), url)
    if url.startswith(SENTINEL_SCHEME):
        return url, _sentinel_options(app)
    if ";" in url:
        return None
    if url.startswith("redis+socket://"):
        parts = urlsplit(url)
        database = parse_qs(parts.query).get("virtual_host", ["0"])[0]
        return f"unix://{parts.netloc}{parts.path}?db={database}", {}
    if not url.startswith(("redis://", "rediss://")):
        return None
    if tls := _tls_options(app):
        return url.replace("redis://", "rediss://", 1), tls
    return url, {}


def _sentinel_options(app: Any) -> dict[str, Any]:
    options = app.conf.broker_transport_options
    if "master_name" not in options:
        return {}
    named = {name: options.get(name) for name in ("master_name", "sentinel_kwargs")}
    return named | _tls_options(app)


def _tls_options(app: Any) -> dict[str, Any]:
    tls = app.conf.broker_use_ssl
    return dict(tls) if isinstance(tls, dict) else {}


def configuration_errors(
    handlers: Sequence[Handler], connection: Connection
) -> Iterator[ConfigurationError]:
    try:
        redis_for(handlers, connection)
    except ConfigurationError as error:
        yield error
    for handler in handlers:
        yield from _task_errors(handler)


def redis_for(handlers: Sequence[Handler], connection: Connection) -> RedisConnection:
    """Raises a `ConfigurationError` unless the handlers' tasks have one Redis to report through."""
    setting = f'EVENTBUS["{connection.alias}"]["REDIS_URL"]'
    fix = f'Set {setting} to a URL such as "redis://localhost:6379/0".'
    locations = []
    for handler in handlers:
        if (location := redis_location(task_of(handler).app, connection)) is None:
            raise ConfigurationError(
                "E201",
                f"{handler.name} is a Celery task, which reports through Redis, but Celery's "
                "broker is not a single Redis server.",
                fix,
            )
        locations.append(location)
    if any(location != locations[0] for location in locations):
        raise ConfigurationError(
            "E201", "One subscriber's Celery tasks use different brokers.", fix
        )
    url, options = locations[0]
    culprit = setting if connection.redis_url else "Celery's broker_url"
    try:
        redis = RedisConnection(url, connection.celery_lease, **options)
    except ValueError:
        raise ConfigurationError("E202", f"{culprit} is not a Redis URL.", fix) from None
    if redis.sentinels and not redis.sentinels.master_name:
        raise ConfigurationError(
            "E202",
            f"{culprit} names Sentinels, but not which of their masters to use.",
            'End the URL with "?master_name=NAME".'
            if connection.redis_url
            else 'Set "master_name" in Celery\'s broker_transport_options.',
        )
    return redis


def _task_errors(handler: Handler) -> Iterator[ConfigurationError]:
    task = task_of(handler)
    conf = task.app.conf
    if conf.task_protocol != 2:
        yield ConfigurationError(
            "E203",
            f"{handler.name} needs version 2 of Celery's message protocol.",
            "Remove Celery's task_protocol setting.",
        )
    if content_type(task.serializer) not in map(content_type, conf.accept_content):
        yield ConfigurationError(
            "E204",
            f'{handler.name} is sent as "{task.serializer}", which workers would drop unread.',
            f'Add "{task.serializer}" to Celery\'s accept_content, or use serializer="json".',
        )
    if conf.task_always_eager:
        yield ConfigurationError(
            "W201",
            f"With task_always_eager, {handler.name} runs inside the consumer, one task at a "
            "time, so one slow aggregate stops the others.",
            "Turn Celery's task_always_eager off, and run a worker.",
        )
    if task.expires is not None:
        yield ConfigurationError(
            "W202",
            f"{handler.name} has expires=, so waiting in a long queue uses up its attempts and "
            "ends in a dead letter.",
            "Remove expires=, and check the event's time in the task if old events do not matter.",
        )
    if task.max_retries is None and has_autoretry(task):
        yield ConfigurationError(
            "W203",
            f"{handler.name} has autoretry_for with max_retries=None, so a bad event keeps its "
            "aggregate waiting for ever and never becomes a dead letter.",
            "Set max_retries, or remove autoretry_for and rely on the handler's retry=.",
        )
