"""Leaves dead letters that hold lanes of keys which the traffic does not use."""

import django

from benchmarks.subjects.work import JOB


def main() -> None:
    django.setup()
    from eventbus.consumer.config import subscriber_configs
    from eventbus.consumer.router import Router
    from eventbus.core.records import Partition, Record
    from eventbus.core.work import Delivery
    from eventbus.models import DeadLetter
    from eventbus.store.claims import Claim
    from eventbus.store.dead_letters import DeadLetterStore

    (config,), topic, partitions = subscriber_configs(), JOB["topic"], JOB["partitions"]
    for number in range(partitions):
        claim = Claim(config.name, config.group, Partition(topic, number), "default")
        keys = [f"held-{each}" for each in range(JOB["held"] // partitions)]
        DeadLetterStore(claim, Router(config)).park(
            Delivery("OrderEvent", key, Record(topic, number, 0, key.encode(), b"{}"))
            for key in keys
        )
    DeadLetter.objects.filter(group=config.group).update(state=DeadLetter.State.FAILED)


main()
