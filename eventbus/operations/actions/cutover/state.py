"""Records how far a cutover has come, and keeps processes off Kafka until it has finished."""

import contextlib

from django.db import Error
from django.db.models import QuerySet

from eventbus.conf import Connection, aliases, get_connection
from eventbus.database.waits import own_connection
from eventbus.models import Cutover
from eventbus.models.log import log_key
from eventbus.operations.health.subscribers import OperationRefused
from eventbus.outbox.channels import channel_of

_LOG = log_key("log")


def is_copied(log_database: str) -> bool:
    return Cutover.objects.using(log_database).filter(id=_LOG, finished=True).exists()


def record_copied(log_database: str) -> None:
    Cutover(id=_LOG, finished=True).save(using=log_database)


def is_finished(connection: Connection) -> bool:
    return _row(connection).filter(finished=True).exists()


def record(connection: Connection, *, finished: bool) -> None:
    Cutover(id=_id(connection), finished=finished).save(using=connection.database)


def erase(connection: Connection) -> None:
    _row(connection).delete()


def refuse_if_unfinished() -> None:
    """Raises `OperationRefused` if a URL was changed before its cutover had finished.

    A relay would put new events ahead of those still to be copied, and a consumer would repeat
    handled ones. A database that does not answer, or is not migrated yet, stops nothing.
    """
    for connection in map(get_connection, aliases()):
        if connection.scheme != "kafka":
            continue
        with contextlib.suppress(Error), own_connection(connection.database):
            if _row(connection).filter(finished=False).exists():
                raise OperationRefused(
                    f"{connection.setting('URL')} names Kafka, but the cutover to it has not "
                    'finished. Put the database:// URL back, and run "manage.py eventbus cutover" '
                    "again."
                )


def _row(connection: Connection) -> QuerySet[Cutover]:
    return Cutover.objects.using(connection.database).filter(id=_id(connection))


def _id(connection: Connection) -> int:
    return log_key(connection.service, channel_of(connection))
