"""A Redis in memory, for a machine that has none."""

import socket
from typing import Any

from fakeredis import TcpFakeServer

from project.settings import FAKE_REDIS_PORT


class Server(TcpFakeServer):
    allow_reuse_address = True

    def get_request(self) -> tuple[socket.socket, Any]:
        connection, address = super().get_request()
        # Without this, every pipeline stalls for 40 ms.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection, address


if __name__ == "__main__":
    Server(("127.0.0.1", int(FAKE_REDIS_PORT))).serve_forever()
