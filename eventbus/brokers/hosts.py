"""The hosts in a connection's URL."""

import re

from eventbus.conf import Connection
from eventbus.declare.errors import ConfigurationError

_HOST = re.compile(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+)(:(?P<port>\d{1,5}))?")


def check_hosts(connection: Connection, *, example: str) -> None:
    for host in connection.address.split(","):
        match = _HOST.fullmatch(host.strip())
        if not match or (match["port"] and not 0 < int(match["port"]) < 65536):
            raise ConfigurationError(
                "E003",
                f'EVENTBUS["{connection.alias}"]["URL"] is not a list of hosts and ports.',
                f'Write it as "{example}".',
            )
