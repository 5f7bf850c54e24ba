"""The scheduler."""

from eventbus.runtime.supervisor import Service


def schedulers() -> list[Service]:
    return []
