"""Apicurio Registry 2, which keeps its schemas in memory and serves Confluent's API."""

import json
from urllib.request import Request, urlopen

from tests.services.kafka import QUICK_START
from tests.services.kafka_jars import java, unpacked
from tests.services.service import Service

VERSION = "2.3.1.Final"


class Apicurio(Service):
    name = "apicurio"
    url_template = "http://{}/apis/ccompat/v6"
    ready_line = "Listening on"

    def command(self):
        folder = unpacked("apicurio", f"io.apicurio:apicurio-registry-app:{VERSION}:tar.gz:all")
        return [
            *(java(), "-Xmx384m", *QUICK_START),
            *(f"-Dquarkus.http.host={self.host}", f"-Dquarkus.http.port={self.port}"),
            *("-jar", folder / f"apicurio-registry-app-{VERSION}-runner.jar"),
        ]

    def register(self, subject, kind, schema):
        """Returns the five bytes that name the schema in a record."""
        text = schema if isinstance(schema, str) else json.dumps(schema)
        body = {"schemaType": kind, "schema": text}
        request = Request(
            f"{self.url}/subjects/{subject}/versions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with urlopen(request, timeout=120) as answer:
            return b"\0" + json.load(answer)["id"].to_bytes(4)
