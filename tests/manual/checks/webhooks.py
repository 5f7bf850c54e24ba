import hmac
import json
import threading
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from orders.events import OrderPlaced
from webhooks.models import Endpoint


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        tenant = self.path.strip("/")
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.calls.append((tenant, self.headers, body))
        self.send_response(self.server.statuses.get(tenant, 204))
        self.end_headers()


@pytest.fixture
def server(bus):
    bus.production, bus.twice = True, False
    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.calls, server.statuses = [], {}
        for tenant in ("acme", "bijou"):
            url = f"http://127.0.0.1:{server.server_port}/{tenant}"
            Endpoint.objects.create(tenant=tenant, url=url, secret="secret")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def place(bus, tenant, order_id="o-1"):
    bus.deliver(OrderPlaced(order_id=order_id, total=42), headers={"tenant": tenant})
    bus.advance(timedelta(seconds=0.5))


def test_a_tenant_gets_a_signed_call_if_it_has_an_endpoint(bus, server):
    place(bus, "acme")
    place(bus, "other", "o-2")

    ((tenant, headers, body),) = server.calls
    assert tenant == "acme"
    assert json.loads(body) == {"type": "order.placed", "data": {"order_id": "o-1", "total": 42}}
    assert headers["X-Signature"] == hmac.new(b"secret", body, "sha256").hexdigest()
    assert bus.dead_letters == []


def test_a_busy_server_is_called_again_with_the_same_key(bus, server):
    server.statuses["acme"] = 429
    place(bus, "acme")
    server.statuses.clear()
    bus.advance(timedelta(seconds=25))
    assert len(server.calls) == 1

    bus.advance(timedelta(seconds=10))
    first, second = (headers["Idempotency-Key"] for _, headers, _ in server.calls)
    assert first == second


def test_a_failing_order_is_retried_for_about_eight_hours(bus, server):
    server.statuses["acme"] = 500
    place(bus, "acme")
    bus.advance(timedelta(hours=6))
    assert bus.dead_letters == []

    bus.advance(timedelta(hours=3))
    assert [letter.attempts for letter in bus.dead_letters] == [20]


def test_a_server_that_is_down_delays_no_other_tenant(bus, server):
    server.statuses["acme"] = 503
    for order_id in ("o-1", "o-2", "o-3", "o-4"):
        place(bus, "acme", order_id)
    place(bus, "bijou", "o-5")
    assert [tenant for tenant, _, _ in server.calls].count("bijou") == 1

    server.statuses.clear()
    server.calls.clear()
    bus.advance(timedelta(minutes=1))
    orders = sorted(json.loads(body)["data"]["order_id"] for _, _, body in server.calls)
    assert orders == ["o-1", "o-2", "o-3", "o-4"]


def test_a_refused_call_is_a_dead_letter_at_once(bus, server):
    server.statuses["acme"] = 404
    place(bus, "acme")

    (letter,) = bus.dead_letters
    assert "answered 404" in letter.error
