"""A Kafka broker for development, with nothing to install: librdkafka's mock cluster."""
