"""Arroyo: RunTask, then CommitOffsets. Its threaded step would lose each key's order."""

from typing import Any

from arroyo.backends.kafka import KafkaConsumer
from arroyo.processing import StreamProcessor
from arroyo.processing.strategies import CommitOffsets, ProcessingStrategyFactory, RunTask
from arroyo.types import Topic

from benchmarks.subjects.work import CONSUMER, JOB, chosen, decode

handle = chosen()


def run(message: Any) -> None:
    payload = message.payload
    handle(decode(payload.headers, payload.value))


class Factory(ProcessingStrategyFactory):
    def create_with_partitions(self, commit: Any, partitions: Any) -> Any:
        return RunTask(run, CommitOffsets(commit))


options = {**CONSUMER, "enable.auto.commit": False, "enable.auto.offset.store": False}
StreamProcessor(KafkaConsumer(options), Topic(JOB["topic"]), Factory()).run()
