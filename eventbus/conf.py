"""`settings.EVENTBUS`, typed. A field `commit_interval` is the setting `COMMIT_INTERVAL`."""

import contextlib
import functools
import re
import types
import typing
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

import msgspec
from django.conf import settings
from django.core.signals import setting_changed
from django.dispatch import receiver

from eventbus.declare.errors import ConfigurationError, nearest, suggest
from eventbus.declare.options import NAME

Name = Annotated[str, msgspec.Meta(pattern=rf"^{NAME.pattern}\Z")]
_HEADER_NAME = r"^[!#-\[\]-~]{1,200}\Z"
HeaderName = Annotated[str, msgspec.Meta(pattern=_HEADER_NAME)]
Seconds = Annotated[float, msgspec.Meta(gt=0, le=86_400)]

_EXAMPLE = 'EVENTBUS = {"default": {"URL": "kafka://localhost:9092", "SERVICE": "shop"}}'
_OWN_HEADER = re.compile(
    r"ce_(specversion|id|source|type|time|correlationid|causationid|datacontenttype|partitionkey)"
    r"|event-(id|source|type|time|aggregate-id|aggregate-type)|(correlation|causation)-id"
    r"|content-type|__typeid__|id|type",
    re.IGNORECASE,
)
_DEFAULT_THREADS = 32
_PYTHON_NAMES = {"object": "dict", "array": "list", "null": "None"}


class Section(msgspec.Struct, frozen=True, rename="upper", eq=False):
    """A dictionary in the settings. Its repr is bare, since settings hold secrets."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} settings>"


class Limits(Section, frozen=True, kw_only=True):
    """What one record may hold."""

    size: Annotated[int, msgspec.Meta(gt=0)] = 8 * 1024 * 1024
    # Python's own stack ends at 1,000.
    depth: Annotated[int, msgspec.Meta(gt=0, le=500)] = 256
    events: Annotated[int, msgspec.Meta(gt=0)] = 10_000


class Aggregate(Section, frozen=True, kw_only=True):
    topic: Name | None = None
    format: str | None = None
    type: Annotated[str, msgspec.Meta(min_length=1)] | None = None
    """The type of every event that has no type header."""
    type_from: Annotated[str, msgspec.Meta(min_length=1)] | None = None
    """The header, or else the top-level field, that holds the type."""
    id_from: str | None = None
    """The same for the event's id; empty if events have none."""
    subject: str | None = None
    """The Schema Registry subject to write with."""
    key_type: Literal["string", "long", "integer", "registry"] | None = None
    """How keys are read and written. Unset, text is written and each key is judged by its bytes."""
    key_subject: str | None = None
    """The Schema Registry subject of the keys."""
    replica_identity: Literal["default", "full"] | None = None
    """Whether PostgreSQL logs a deleted row whole. Unset, each row is judged by its values."""


class Topic(Section, frozen=True, kw_only=True):
    partitions: Annotated[int, msgspec.Meta(gt=0)] | None = None
    replication: Annotated[int, msgspec.Meta(gt=0)] | None = None
    config: dict[str, str | bool | int | float] = {}
    """The broker's settings for the topic, under Kafka's names."""


class Scheduling(Section, frozen=True, kw_only=True):
    tick: Seconds = 0.25
    states_suffix: Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9._-]{1,40}\Z")] = "_states"


class Connection(Section, frozen=True, kw_only=True):
    """One entry of `EVENTBUS`, checked. The field `commit_interval` is `COMMIT_INTERVAL` there."""

    alias: str
    """Its key in `EVENTBUS`, such as "default"."""
    url: str
    """Where the broker is. It may hold a password, so show `address` instead."""
    service: Name
    """The prefix of group ids, and the source of published events."""
    backend: str | None = None
    """The dotted path of a `connect(connection) -> Broker`, used whatever the URL's scheme."""
    options: dict[str, Any] = {}
    """Settings for the broker's client."""
    aggregates: dict[str, Aggregate] = {}
    """The topic and the format of each aggregate type that does not use the defaults."""
    publishes: tuple[str, ...] | None = None
    """The aggregates whose events this service publishes. None if it does not say."""
    limits: Limits = msgspec.field(default_factory=Limits)
    """What one record may hold."""
    schema_registry: dict[str, Any] = {}
    """The options of confluent-kafka's `SchemaRegistryClient`."""
    namespace: Name | None = None
    """The prefix of topics, groups and Redis keys."""
    database: str = "default"
    """The alias of the database that has eventbus's tables."""
    redis_url: str | None = None
    """The Redis where Celery tasks are fenced and report. By default, Celery's broker."""
    middleware: tuple[str, ...] = ()
    """The dotted paths of the middleware around handlers, outermost first."""
    tenant_header: HeaderName | None = None
    """The header that names an event's tenant."""
    propagate_headers: tuple[HeaderName, ...] = ()
    """Those that, like the tenant's, are passed on to what a handler publishes or schedules."""
    threads: Annotated[int, msgspec.Meta(gt=0, le=10_000)] | None = None
    """How many threads the subscribers that set no `concurrency` share in a process. If no
    connection gives it, 32. If several do, the largest counts."""
    commit_interval: Seconds = 1.0
    """Seconds between commits."""
    drain_timeout: Seconds = 10.0
    """How long a revoke or a shutdown waits for what is running."""
    celery_lease: Seconds = 30.0
    """How long a worker may be silent before its running task counts as dead."""
    topics: dict[Name, Topic] = {}
    """The declared topics, by their names without the namespace."""
    schedules: dict[Name, Scheduling] = {}
    """By the name of the schedule topic. `<SERVICE>.schedules` need not be listed."""
    outbox_databases: tuple[str, ...] | None = None
    """By default, all that the routers let eventbus migrate."""
    outbox_notify: bool = True
    """Whether a commit wakes the relay through PostgreSQL's NOTIFY."""
    relay_transactions: bool = False
    """Whether the relay sends in Kafka transactions, which fence its predecessor."""
    relay_poll: Seconds | None = None
    """Seconds between the relay's looks at the outbox. None leaves it to the relay."""
    relay_lease: Annotated[float, msgspec.Meta(ge=1)] = 10.0
    """Seconds before a silent relay is replaced."""
    publish_timeout: Seconds = 10.0
    """How long `publish(outbox=False)` waits for the broker."""
    journal_days: Annotated[float, msgspec.Meta(gt=0, le=3650)] | None = None
    """How long the journal keeps what happened to each event. None records nothing."""

    @property
    def scheme(self) -> str:
        """The URL's scheme, such as "kafka"."""
        return self.url.partition("://")[0]

    @property
    def address(self) -> str:
        """The hosts of the URL, without credentials: safe to show. A database's is its alias."""
        if self.url == "database://":
            return self.database
        return self.url.partition("://")[2].rpartition("@")[2].rstrip("/")

    @property
    def login(self) -> str:
        """What the URL has before its "@", still percent-encoded. It is a secret."""
        return self.url.partition("://")[2].rpartition("@")[0]

    def setting(self, *keys: str) -> str:
        """Name the setting under `keys` for an error: `EVENTBUS["default"]["OPTIONS"]["acks"]`."""
        return "EVENTBUS" + "".join(f'["{key}"]' for key in (self.alias, *keys))

    def prefixed(self, name: str) -> str:
        """Return `name` with the namespace before it, if there is one."""
        return f"{self.namespace}.{name}" if self.namespace else name

    def aggregate(self, aggregate_type: str) -> Aggregate:
        """Return the settings of `aggregate_type`, or the defaults if it has none."""
        return self.aggregates.get(aggregate_type, _UNCONFIGURED)

    def topic_of(self, aggregate_type: str) -> str:
        """Return the full name of the topic that carries `aggregate_type`."""
        topic = self.aggregate(aggregate_type).topic or aggregate_type
        if not NAME.fullmatch(topic):
            raise ConfigurationError(
                "E004",
                f"The aggregate type {aggregate_type!r} cannot be the name of a topic.",
                f'Give it a "TOPIC" in {self.setting("AGGREGATES")}.',
            )
        return self.prefixed(topic)


_UNCONFIGURED = Aggregate()


def aliases() -> list[str]:
    return list(_configured())


def get_connection(alias: str = "default") -> Connection:
    """The same object until the settings change, so it can key a cache of clients."""
    return _read(alias)


def shared_threads() -> int:
    """The size of the one pool of all subscribers that set no `concurrency`.

    It is the largest "THREADS" that any connection gives.
    """
    sizes = []
    for alias in aliases():
        # A broken connection stops only those who use it.
        with contextlib.suppress(ConfigurationError):
            sizes.append(get_connection(alias).threads)
    return max(filter(None, sizes), default=_DEFAULT_THREADS)


@functools.cache
def _read(alias: str) -> Connection:
    configured = _configured()
    if alias not in configured:
        raise ConfigurationError(
            "E001", f'EVENTBUS has no connection "{alias}".', suggest(alias, configured)
        )
    if error := next(_connection_errors(alias, configured[alias]), None):
        raise error
    return msgspec.convert({**configured[alias], "ALIAS": alias}, Connection, strict=False)


def configuration_errors() -> list[ConfigurationError]:
    """All that `get_connection` would refuse, in every connection."""
    try:
        configured = _configured()
    except ConfigurationError as error:
        return [error]
    return [each for item in configured.items() for each in _connection_errors(*item)]


@receiver(setting_changed)
def _clear_cache(*, setting: str, **kwargs: Any) -> None:
    if setting == "EVENTBUS":
        _read.cache_clear()


def _configured() -> Mapping[str, Any]:
    configured = getattr(settings, "EVENTBUS", None)
    if not configured:
        problem, fix = "The EVENTBUS setting is missing or empty.", "Add"
    elif not isinstance(configured, Mapping):
        problem, fix = "The EVENTBUS setting is not a dictionary.", "Write"
    elif "URL" in configured:
        problem, fix = "EVENTBUS names no connection.", "Write it as"
    else:
        return configured
    raise ConfigurationError("E001", problem, f"{fix} {_EXAMPLE}.")


def _connection_errors(alias: str, given: Any) -> Iterator[ConfigurationError]:
    path = f'EVENTBUS["{alias}"]'
    if not isinstance(given, Mapping):
        yield ConfigurationError("E001", f"{path} is not a dictionary.", f"Write it as {_EXAMPLE}.")
        return
    yield from _errors_in(Connection, given, path)
    if isinstance(url := given.get("URL"), str) and "://" not in url:
        yield ConfigurationError(
            "E003", f'{path}["URL"] has no scheme.', 'Write it as "kafka://host:9092".'
        )
    yield from _own_header_errors(given, path)
    database = given.get("DATABASE", "default")
    if isinstance(database, str) and database not in settings.DATABASES:
        yield ConfigurationError(
            "E003",
            f'{path}["DATABASE"] is "{database}", which is not in DATABASES.',
            suggest(database, settings.DATABASES),
        )
    elif isinstance(database, str) and not settings.DATABASES[database].get("AUTOCOMMIT", True):
        yield ConfigurationError(
            "E012",
            f'DATABASES["{database}"] has "AUTOCOMMIT": False, so nothing that eventbus writes '
            "there would be committed.",
            f'Remove that setting, or name a second alias of that database in {path}["DATABASE"].',
        )


def _own_header_errors(given: Mapping[str, Any], path: str) -> Iterator[ConfigurationError]:
    for setting in ("TENANT_HEADER", "PROPAGATE_HEADERS"):
        value = given.get(setting)
        for name in value if isinstance(value, list | tuple | set | frozenset) else [value]:
            if isinstance(name, str) and _OWN_HEADER.fullmatch(name):
                yield ConfigurationError(
                    "E003",
                    f'{path}["{setting}"] names "{name}", which eventbus writes anew for each '
                    "event, so it cannot be passed on.",
                    "Name a header of your own. The correlation id is passed on with no setting.",
                )


def _errors_in(kind: Any, given: Any, path: str) -> Iterator[ConfigurationError]:
    """Yield an error for each innermost wrong setting. It gives the path, never the value."""
    if isinstance(given, Mapping) and typing.get_origin(kind) is dict:
        key_kind, value_kind = typing.get_args(kind)
        for name, value in given.items():
            if fix := _fix_for(key_kind, name):
                yield ConfigurationError("E003", f"{path} has the wrong key {name!r}.", fix)
            yield from _errors_in(value_kind, value, f'{path}["{name}"]')
    elif isinstance(given, Mapping) and (section := _section_in(kind)):
        yield from _section_errors(section, given, path)
    elif fix := _fix_for(kind, given):
        yield ConfigurationError("E003", f"{path} has a wrong value.", fix)


def _fix_for(kind: Any, given: Any) -> str | None:
    try:
        msgspec.convert(given, kind, strict=False)
    except msgspec.ValidationError as error:
        problem = str(error).replace("\\\\", "\\")
        if NAME.pattern in problem:
            return "Use up to 200 letters, digits, dots, dashes and underscores."
        if _HEADER_NAME in problem:
            return "A header's name has 1 to 200 ASCII characters, without spaces or quotes."
        return re.sub(r"\b(object|array|null)\b", lambda m: _PYTHON_NAMES[m[0]], f"{error}.")
    return None


def _section_in(kind: Any) -> type[Section] | None:
    is_union = typing.get_origin(kind) in (typing.Union, types.UnionType)
    for option in typing.get_args(kind) if is_union else (kind,):
        if isinstance(option, type) and issubclass(option, Section):
            return option
    return None


def _section_errors(
    section: type[Section], given: Mapping[str, Any], path: str
) -> Iterator[ConfigurationError]:
    fields = {f.encode_name: f for f in msgspec.structs.fields(section) if f.name != "alias"}
    meant = set()
    for name, value in given.items():
        if name in fields:
            yield from _errors_in(fields[name].type, value, f'{path}["{name}"]')
        else:
            meant.add(nearest(str(name), fields))
            yield ConfigurationError(
                "E002", f'{path} has no setting "{name}".', suggest(str(name), fields)
            )
    for name, field in fields.items():
        if field.required and name not in given and name not in meant:
            yield ConfigurationError(
                "E002", f'{path} lacks "{name}".', "Add it: it has no default."
            )


_HOST = re.compile(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+)(:(?P<port>\d{1,5}))?")


def check_hosts(connection: Connection, *, example: str) -> None:
    for host in connection.address.split(","):
        match = _HOST.fullmatch(host.strip())
        if not match or (match["port"] and not 0 < int(match["port"]) < 65536):
            problem = f"{connection.setting('URL')} is not a list of hosts and ports."
            raise ConfigurationError("E003", problem, f'Write it as "{example}".')
