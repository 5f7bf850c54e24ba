"""A NATS connection's URL and `OPTIONS`. Nothing here touches the network."""

import ssl
from dataclasses import dataclass, field
from typing import Annotated, Any
from urllib.parse import unquote

import msgspec

from eventbus.conf import Connection, Seconds, check_hosts
from eventbus.declare.errors import ConfigurationError, suggest

LARGEST_BUFFER = 10_000

_OURS: dict[str, Any] = {
    "buffer_size": Annotated[int, msgspec.Meta(ge=1, le=LARGEST_BUFFER)],
    "lease": Seconds,
    "ack_wait": Seconds,
    "delivery_timeout": Annotated[float, msgspec.Meta(gt=0, le=120)],
}
_OF_NATS_PY: dict[str, Any] = {
    "user": Any,
    "password": Any,
    "token": Any,
    "user_credentials": Any,
    "nkeys_seed": str,
    "nkeys_seed_str": str,
    "tls": ssl.SSLContext,
    "tls_hostname": str,
    "tls_handshake_first": bool,
    "connect_timeout": Seconds,
    "inbox_prefix": str,
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    address: str
    client: dict[str, Any] = field(repr=False)
    """Arguments of nats-py's `connect`."""
    buffer_size: int = 1000
    lease: float = 10.0
    ack_wait: float = 30.0
    delivery_timeout: float = 30.0


def read_settings(connection: Connection) -> Settings:
    check_hosts(connection, example="nats://host1:4222,host2:4222")
    servers = [f"nats://{host.strip()}" for host in connection.address.split(",")]
    client: dict[str, Any] = {"servers": servers, "name": connection.service}
    if login := connection.url.partition("://")[2].rpartition("@")[0]:
        user, colon, password = map(unquote, login.partition(":"))
        client |= {"user": user, "password": password} if colon else {"token": user}
    ours: dict[str, Any] = {}
    kinds = _OURS | _OF_NATS_PY
    for name, value in connection.options.items():
        setting = f'EVENTBUS["{connection.alias}"]["OPTIONS"]["{name}"]'
        if name not in kinds:
            raise ConfigurationError(
                "E003", f"{setting} is not an option for NATS.", suggest(name, kinds)
            )
        try:
            typed = msgspec.convert(value, kinds[name], strict=False)
        except msgspec.ValidationError as error:
            raise ConfigurationError("E003", f"{setting} has a wrong value.", f"{error}.") from None
        (ours if name in _OURS else client)[name] = typed
    return Settings(address=connection.address, client=client, **ours)
