"""A topic's settings, under Kafka's names, as a stream's."""

from typing import Any

from eventbus.brokers.base import BrokerError, TopicSpec
from eventbus.brokers.jetstream.api import NANOSECONDS
from eventbus.brokers.jetstream.wire import name_of, subjects_of

_UNLIMITED = -1
_DUPLICATE_WINDOW = 120 * NANOSECONDS
_POLICY = "cleanup.policy"
# The stream's setting, its units in one of Kafka's, and its value for no limit.
_LIMITS = {
    "retention.ms": ("max_age", NANOSECONDS // 1000, 0),
    "retention.bytes": ("max_bytes", 1, -1),
    "max.message.bytes": ("max_msg_size", 1, -1),
}
SETTINGS = frozenset({_POLICY, *_LIMITS})


def new_config(spec: TopicSpec) -> dict[str, Any]:
    config = {
        "name": name_of(spec.name),
        "subjects": [subjects_of(spec.name)],
        "storage": "file",
        "retention": "limits",
        "num_replicas": spec.replication or 1,
    }
    return changed_config(config, spec)


def changed_config(config: dict[str, Any], spec: TopicSpec) -> dict[str, Any]:
    config = dict(config)
    for name, value in spec.config.items():
        if name in _LIMITS and value.removeprefix("-").isdecimal():
            setting, unit, unlimited = _LIMITS[name]
            config[setting] = unlimited if int(value) < 0 else max(int(value), 1) * unit
        elif (name, value) != (_POLICY, "delete"):
            raise BrokerError(f'JetStream cannot give "{spec.name}" the setting {name}={value}.')
    # The server refuses to remember ids for longer than it keeps their messages.
    window = config.get("duplicate_window") or _DUPLICATE_WINDOW
    return config | {"duplicate_window": min(window, config.get("max_age") or window)}


def spec_of(topic: str, config: dict[str, Any]) -> TopicSpec:
    limits = {
        name: str(config[setting] // unit if config.get(setting, 0) > 0 else _UNLIMITED)
        for name, (setting, unit, _) in _LIMITS.items()
    }
    return TopicSpec(
        name=topic,
        partitions=1,
        replication=config["num_replicas"],
        config={_POLICY: "delete", **limits},
    )
