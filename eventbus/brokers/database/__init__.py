"""A log in one of Django's databases: `database://`, or `database://ALIAS`.

Start with `log`, the lock that orders every append, and `records`, which appends and reads.
`groups` decides who owns a partition. `poller` is the process's one thread that looks for news and
sends heartbeats. `cleaner` deletes old records. All SQL runs on the connections of `pool`.
"""

import functools
from collections.abc import Callable

from django.conf import settings

from eventbus.brokers.base import Capabilities, Membership, RebalanceListener
from eventbus.brokers.database.admin import DatabaseAdmin
from eventbus.brokers.database.consumer import DatabaseConsumer
from eventbus.brokers.database.outbox_writer import OutboxWriter
from eventbus.brokers.database.poller import Poller
from eventbus.brokers.database.pool import ConnectionPool
from eventbus.brokers.database.producer import DatabaseProducer
from eventbus.brokers.database.records import Appender
from eventbus.brokers.forks import PerProcess
from eventbus.conf import Connection
from eventbus.declare.errors import ConfigurationError, suggest

__all__ = ["DatabaseBroker", "connect"]

_SESSION = 10_000
_SHORTEST_SESSION = 1000
_LONGEST_SESSION = 3_600_000


class DatabaseBroker:
    capabilities = Capabilities(loses_commits=False, creates_topics=True)

    def __init__(self, connection: Connection, database: str, session: int) -> None:
        self.database = database
        self.pool, self._poller = _shared(database)
        self._connection = connection
        self._session = session
        self._appender = Appender(connection)
        self._admin = DatabaseAdmin(self.pool)

    def consumer(self, membership: Membership, listener: RebalanceListener) -> DatabaseConsumer:
        return DatabaseConsumer(
            self.pool, self._poller.get(), self._connection, membership, listener, self._session
        )

    def producer(self) -> DatabaseProducer:
        return DatabaseProducer(self.pool, self._appender)

    def admin(self) -> DatabaseAdmin:
        return self._admin

    def outbox_writer(
        self, channel: str, outbox_database: str, is_current: Callable[[], bool]
    ) -> OutboxWriter:
        name = (channel, self._connection.service, outbox_database)
        return OutboxWriter(self.pool, self._appender, name, is_current)


@functools.cache
def _shared(database: str) -> tuple[ConnectionPool, PerProcess[Poller]]:
    pool = ConnectionPool(database)
    return pool, PerProcess(lambda: Poller(pool))


def connect(connection: Connection) -> DatabaseBroker:
    database = connection.address
    if connection.login or database not in settings.DATABASES:
        raise ConfigurationError(
            "E003",
            f"{connection.setting('URL')} does not name an alias of DATABASES.",
            'Write it as "database://" or "database://ALIAS". '
            + suggest(database, settings.DATABASES),
        )
    session = str(connection.options.get("session.timeout.ms", _SESSION))
    if not (session.isdecimal() and _SHORTEST_SESSION <= int(session) <= _LONGEST_SESSION):
        raise ConfigurationError(
            "E003",
            f"{connection.setting('OPTIONS', 'session.timeout.ms')} has a wrong value.",
            f"Give a whole number from {_SHORTEST_SESSION} to {_LONGEST_SESSION}.",
        )
    return DatabaseBroker(connection, database, int(session))
