"""Debezium's PostgreSQL connector, in one standalone Kafka Connect worker."""

from urllib.parse import urlsplit

import psycopg

from tests.services.kafka import QUICK_START
from tests.services.kafka_jars import jars, java
from tests.services.service import Service

JSON = "org.apache.kafka.connect.json.JsonConverter"
ACTIVE_SLOTS = "SELECT count(*) FROM pg_replication_slots WHERE active"


class Debezium(Service):
    """`connectors` are each connector's own settings, by its name, which is its topics' prefix.

    The database's server needs `wal_level=logical`. Once this has started, every connector has
    taken its snapshot and is streaming. The topics must exist.
    """

    name = "debezium"
    url_template = "http://{}"
    ready_line = "Kafka Connect started"

    def __init__(self, kafka, database_url, connectors):
        super().__init__()
        self._kafka = kafka
        self._database_url = database_url
        self._connectors = connectors

    def prepare(self):
        worker = {
            "bootstrap.servers": self._kafka.bootstrap,
            "listeners": self.url,
            "key.converter": JSON,
            "value.converter": JSON,
            "offset.storage.file.filename": self.folder / "offsets",
            "plugin.discovery": "service_load",
        }
        self._write("worker", worker)
        database = urlsplit(self._database_url)
        for name, settings in self._connectors.items():
            common = {
                "name": name,
                "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
                "database.hostname": database.hostname,
                "database.port": database.port,
                "database.user": database.username,
                "database.dbname": database.path.lstrip("/"),
                "plugin.name": "pgoutput",
                "slot.name": name,
                "publication.name": name,
                "topic.prefix": name,
                "skipped.operations": "none",
            }
            self._write(name, common | settings)

    def command(self):
        return [
            *(java(), "-Xmx512m", *QUICK_START, "-Dfile.encoding=UTF-8"),
            *("-cp", jars("debezium") / "*", "org.apache.kafka.connect.cli.ConnectStandalone"),
            *(f"{name}.properties" for name in ("worker", *self._connectors)),
        ]

    def warm_up(self):
        with psycopg.connect(self._database_url, autocommit=True) as database:
            self.process.wait_until(
                lambda: database.execute(ACTIVE_SLOTS).fetchone() == (len(self._connectors),),
                240,
                "not every connector has its replication slot",
            )
        self.process.wait_for_line("Processing messages", 240, count=len(self._connectors))

    def _write(self, name, properties):
        lines = [f"{key}={value}\n" for key, value in properties.items()]
        (self.folder / f"{name}.properties").write_text("".join(lines))
