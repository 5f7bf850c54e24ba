"""Real servers for the tests, each on a free loopback port and in a temporary folder."""

from tests.services.kafka import Kafka
from tests.services.mysql import MariaDB, MySQL
from tests.services.nats import Nats
from tests.services.postgres import Postgres
from tests.services.rabbitmq import RabbitMQ
from tests.services.redis import Redis
from tests.services.sentinel import Sentinel
from tests.services.service import Service, Unavailable, free_port

SERVICES = {kind.name: kind for kind in (Kafka, Redis, Postgres, Nats, MariaDB, MySQL)}

__all__ = [
    "SERVICES",
    "Kafka",
    "MariaDB",
    "MySQL",
    "Nats",
    "Postgres",
    "RabbitMQ",
    "Redis",
    "Sentinel",
    "Service",
    "Unavailable",
    "free_port",
]
