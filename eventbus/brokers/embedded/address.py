"""Where the embedded broker listens: only ever on this machine."""

import contextlib
import ipaddress
from typing import NamedTuple

from eventbus.conf import Connection
from eventbus.declare.errors import ConfigurationError

DEFAULT_URL = "embedded://127.0.0.1:9192"


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


def address_of(connection: Connection) -> Address:
    setting = f'EVENTBUS["{connection.alias}"]["URL"]'
    host, _, port = connection.address.partition(":")
    if not (port.isdecimal() and len(port) <= 5 and 0 < int(port) < 65536):
        raise ConfigurationError(
            "E003",
            f"{setting} needs one IPv4 host, and a port from 1 to 65535.",
            f'Write it as "{DEFAULT_URL}".',
        )
    with contextlib.suppress(ValueError):
        ip = ipaddress.IPv4Address("127.0.0.1" if host == "localhost" else host)
        if ip.is_loopback:
            return Address(str(ip), int(port))
    raise ConfigurationError(
        "E003",
        f'{setting} has the host "{host}", but the embedded broker has no login, '
        "so it listens only on loopback.",
        f'Write it as "{DEFAULT_URL}", or use a real broker with "kafka://".',
    )
