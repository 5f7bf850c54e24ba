"""The limit: confluent-kafka and msgspec, one event after another, with nothing in between."""

from confluent_kafka import Consumer

from benchmarks.subjects.work import CONSUMER, DECODERS, JOB, chosen


def main() -> None:
    consumer, handle = Consumer(CONSUMER), chosen()
    consumer.subscribe([JOB["topic"]])
    while True:
        if (first := consumer.poll(1)) is None:
            continue
        for message in (first, *consumer.consume(1999, 0)):
            if message.error() is None:
                handle(DECODERS[dict(message.headers())["ce_type"]](message.value()))


main()
