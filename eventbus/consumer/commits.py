"""Sends checkpoints to the broker, with the signals around them."""

import logging
from collections.abc import Callable, Mapping

from eventbus import signals
from eventbus.brokers.base import BrokerError, Consumer, MetadataTooLarge
from eventbus.core.records import Checkpoint, Partition
from eventbus.database.retrying import close_connections

logger = logging.getLogger("eventbus")


class Committer:
    """Keeps each partition's newest checkpoint until the broker has accepted it."""

    def __init__(
        self,
        subscriber: str,
        metadata_limit: int,
        on_accepted: Callable[[Mapping[Partition, int]], None],
    ) -> None:
        self.metadata_limit = metadata_limit
        self.committed: dict[Partition, Checkpoint] = {}
        self._subscriber = subscriber
        self._on_accepted = on_accepted
        self._unsent: dict[Partition, Checkpoint] = {}
        self._failures = 0

    def offer(self, partition: Partition, checkpoint: Checkpoint) -> None:
        earlier = self._unsent.pop(partition, None)
        if earlier is not None and earlier.finished:
            finished = [*earlier.finished, *checkpoint.finished]
            checkpoint = Checkpoint(checkpoint.level, checkpoint.metadata, finished)
        if checkpoint != self.committed[partition]:
            self._unsent[partition] = checkpoint

    def forget(self, partition: Partition) -> None:
        self.committed.pop(partition, None)
        self._unsent.pop(partition, None)

    def flush(self, consumer: Consumer) -> bool:
        """True if nothing is left to send."""
        if not self._unsent:
            return True
        try:
            refused = self._send(consumer)
        finally:
            if signals.pre_commit.receivers or signals.post_commit.receivers:
                close_connections()
        self._failures = self._failures + 1 if refused else 0
        # One refusal is usual during a rebalance.
        if self._failures == 3:
            error = next(iter(refused.values()))
            logger.warning("%s cannot commit, and keeps trying: %s", self._subscriber, error)
        return not self._unsent

    def _send(self, consumer: Consumer) -> dict[Partition, BrokerError]:
        sending = dict(self._unsent)
        answers = signals.pre_commit.send_robust(self._subscriber, offsets=_levels(sending))
        if any(isinstance(answer, Exception) for _, answer in answers):
            return dict.fromkeys(sending, BrokerError("A receiver of pre_commit has raised."))
        refused = consumer.commit(sending)
        if oversized := [p for p, error in refused.items() if isinstance(error, MetadataTooLarge)]:
            self.metadata_limit = min(len(sending[each].metadata) for each in oversized) // 2
            bare = {each: Checkpoint(sending[each].level) for each in oversized}
            sending |= bare
            refused = {p: e for p, e in refused.items() if p not in bare} | consumer.commit(bare)
        accepted = {each: sent for each, sent in sending.items() if each not in refused}
        for partition, sent in accepted.items():
            self.committed[partition] = Checkpoint(sent.level, sent.metadata)
            del self._unsent[partition]
        if accepted:
            self._on_accepted(_levels(accepted))
            signals.post_commit.send_robust(self._subscriber, offsets=_levels(accepted))
        return refused


def _levels(checkpoints: Mapping[Partition, Checkpoint]) -> dict[Partition, int]:
    return {partition: checkpoint.level for partition, checkpoint in checkpoints.items()}
