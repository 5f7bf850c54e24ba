"""The bare loop, for a consumer that wants only one type of event."""

from confluent_kafka import Consumer

from benchmarks.subjects.work import CONSUMER, DECODERS, JOB, chosen

WANTED = b"order.kind0"


def main() -> None:
    consumer, handle, decode = Consumer(CONSUMER), chosen(), DECODERS[WANTED]
    consumer.subscribe([JOB["topic"]])
    while True:
        if (first := consumer.poll(1)) is None:
            continue
        for message in (first, *consumer.consume(1999, 0)):
            if message.error() is None and dict(message.headers())["ce_type"] == WANTED:
                handle(decode(message.value()))


main()
