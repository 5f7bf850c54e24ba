"""Which brokers a test runs on."""

import pytest


def on(*names):
    return pytest.mark.parametrize("world", names, indirect=True)


everywhere = on("kafka", "memory", "nats")
in_every_kind_of_group = on("kafka", "kafka-consumer", "memory", "nats")
with_partitions = on("kafka", "memory")
in_partitioned_groups = on("kafka", "kafka-consumer", "memory")
on_both_kafka_protocols = on("kafka", "kafka-consumer")
