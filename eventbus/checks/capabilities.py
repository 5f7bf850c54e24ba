"""Settings that ask a broker for what it cannot do."""

import contextlib
from collections.abc import Iterator

from eventbus.brokers import broker_for
from eventbus.brokers.base import Capabilities
from eventbus.checks.probing import sound_connections
from eventbus.conf import Connection, Topic
from eventbus.declare.errors import ConfigurationError, suggest


def mistakes() -> Iterator[ConfigurationError]:
    for connection in sound_connections():
        # A broker that cannot be made is reported with its connection.
        with contextlib.suppress(ConfigurationError):
            capabilities = broker_for(connection).capabilities
            # Otherwise it ignores declarations, so that one settings file serves development too.
            if capabilities.manages_topics:
                for name, topic in connection.topics.items():
                    yield from _beyond(capabilities, connection, name, topic)


def _beyond(
    capabilities: Capabilities, connection: Connection, name: str, topic: Topic
) -> Iterator[ConfigurationError]:
    path, broker = f'EVENTBUS["{connection.alias}"]["TOPICS"]["{name}"]', f"{connection.scheme}://"
    most, known = capabilities.max_partitions, capabilities.topic_settings
    if most is not None and (topic.partitions or 0) > most:
        yield ConfigurationError(
            "E040",
            f"{path} has {topic.partitions} partitions, "
            f"but a topic on {broker} has at most {most}.",
            f'Set "PARTITIONS" to {most}. Aggregates run in parallel within a partition too.',
        )
    if not capabilities.compaction and "compact" in str(topic.config.get("cleanup.policy")):
        yield ConfigurationError(
            "E041",
            f"{path} is compacted, which a topic on {broker} cannot be.",
            'Remove "cleanup.policy", and bound the topic with "retention.ms".',
        )
    for setting in topic.config:
        if known is not None and setting not in known:
            yield ConfigurationError(
                "E042",
                f'{path} has the setting "{setting}", which a topic on {broker} cannot have.',
                suggest(setting, known),
            )
