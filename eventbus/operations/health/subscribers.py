"""The subscribers that an operator can look at."""

import contextlib
import time

from django.db import DatabaseError

from eventbus.conf import aliases, get_connection
from eventbus.consumer.config import SubscriberConfig, subscriber_configs
from eventbus.declare.errors import suggest
from eventbus.declare.subscribers import SubscriberOptions
from eventbus.operations.reporting import lag_samples

_SUBSCRIPTIONS_SHOWN_FOR = 24 * 3600


class OperationRefused(Exception):
    """An operator's request cannot be carried out. The message says why, and nothing changed."""


def known_subscribers() -> list[SubscriberConfig]:
    """The declared subscribers, and the last day's `subscribe()` calls, which lack handlers."""
    found = {config.name: config for config in subscriber_configs()}
    for connection in map(get_connection, aliases()):
        with contextlib.suppress(DatabaseError):
            since = time.time() - _SUBSCRIPTIONS_SHOWN_FOR
            for each in lag_samples.of_subscriptions(connection.database, since):
                options = SubscriberOptions(each.subscriber, connection=connection.alias)
                config = SubscriberConfig(options, connection, dict.fromkeys(each.topics, ()))
                if (each.connection, each.group) == (connection.alias, config.group):
                    found.setdefault(config.name, config)
    return [found[name] for name in sorted(found)]


def subscriber_named(name: str) -> SubscriberConfig:
    found = {config.name: config for config in known_subscribers()}
    if name not in found:
        raise OperationRefused(f'No subscriber is named "{name}". {suggest(name, found)}')
    return found[name]
