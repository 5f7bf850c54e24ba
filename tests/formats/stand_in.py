"""A stand-in for Schema Registry's server: the few HTTP reads that its client makes."""

import base64
import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from google.protobuf import text_format
from google.protobuf.descriptor_pb2 import FileDescriptorProto

ORDER_AVRO = {
    "type": "record",
    "name": "OrderPlaced",
    "namespace": "com.shop",
    "fields": [
        {"name": "order_id", "type": "string"},
        {"name": "total", "type": "long"},
        {"name": "note", "type": ["null", "string"], "default": None},
    ],
}
ORDER_JSON = {
    "title": "OrderPlaced",
    "type": "object",
    "properties": {"order_id": {"type": "string"}, "total": {"type": "integer"}},
    "required": ["order_id", "total"],
}
ORDER_PROTO = """
    name: "orders.proto" package: "com.shop" syntax: "proto3"
    message_type {
      name: "OrderPlaced"
      field { name: "order_id" number: 1 type: TYPE_STRING }
      field { name: "total" number: 2 type: TYPE_INT64 }
      field { name: "note" number: 3 type: TYPE_STRING }
    }
    message_type {
      name: "OrderPaid"
      field { name: "total" number: 1 type: TYPE_INT64 }
      field { name: "order_id" number: 2 type: TYPE_STRING }
      nested_type { name: "Receipt" field { name: "number" number: 1 type: TYPE_INT32 } }
    }
"""
ORDER_SCHEMAS = {"AVRO": ORDER_AVRO, "JSON": ORDER_JSON, "PROTOBUF": ORDER_PROTO}


class StandIn:
    """Set `failure` to a status and a body to answer everything so; clear `open` to hang."""

    def __init__(self):
        self.schemas = []
        self.requests = []
        self.failure = None
        self.open = threading.Event()
        self.open.set()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.registry = self
        self.settings = {"url": f"http://127.0.0.1:{self._server.server_port}"}
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.open.set()
        self._server.shutdown()
        self._server.server_close()

    def add(self, kind, schema, subject="orders-value", **facts):
        """Returns the five bytes that name it in a record. Protobuf is a descriptor, as text."""
        if kind == "PROTOBUF" and "serialized" not in facts:
            descriptor = text_format.Parse(schema, FileDescriptorProto())
            facts["serialized"] = base64.b64encode(descriptor.SerializeToString()).decode()
        entry = {
            "id": len(self.schemas) + 1,
            "guid": str(uuid.uuid4()),
            "subject": subject,
            "version": 1 + sum(each["subject"] == subject for each in self.schemas),
            "schema": schema if isinstance(schema, str) else json.dumps(schema),
            # The real server leaves out the type of an Avro schema.
            **({} if kind == "AVRO" else {"schemaType": kind}),
            **facts,
        }
        self.schemas.append(entry)
        return b"\0" + entry["id"].to_bytes(4)

    def answer(self, url):
        self.requests.append(url.path)
        self.open.wait()
        if self.failure:
            return self.failure
        match [unquote(part) for part in url.path.strip("/").split("/")]:
            case ["schemas", "ids", number]:
                wanted, missing = {"id": int(number)}, 40403
            case ["schemas", "guids", guid]:
                wanted, missing = {"guid": guid}, 40403
            case ["subjects", subject, "versions", "latest"]:
                wanted, missing = {"subject": subject}, 40401
            case ["subjects", subject, "versions", version]:
                wanted, missing = {"subject": subject, "version": int(version)}, 40402
            case _:
                return 404, {"error_code": 404, "message": "HTTP 404 Not Found"}
        found = [dict(each) for each in self.schemas if wanted.items() <= each.items()]
        if not found:
            return 404, {"error_code": missing, "message": "Not found"}
        serialized = found[-1].pop("serialized", None)
        if serialized and parse_qs(url.query).get("format") == ["serialized"]:
            found[-1]["schema"] = serialized
        return 200, found[-1]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, body = self.server.registry.answer(urlsplit(self.path))
        content = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass
