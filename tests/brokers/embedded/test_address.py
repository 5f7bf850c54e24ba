"""Which URLs the embedded broker takes. Nothing here opens a socket."""

import pytest

from eventbus.brokers.embedded import address_of
from eventbus.conf import Connection
from eventbus.declare.errors import ConfigurationError


def address(hosts):
    return str(address_of(Connection(alias="default", url=f"embedded://{hosts}", service="shop")))


def test_loopback_is_accepted():
    assert address("localhost:9192") == "127.0.0.1:9192"
    assert address("127.0.0.2:9192/") == "127.0.0.2:9192"


@pytest.mark.parametrize("host", ["0.0.0.0", "broker.invalid", ""])
def test_any_other_host_is_refused(host):
    with pytest.raises(ConfigurationError, match="listens only on loopback"):
        address(f"{host}:9192")


@pytest.mark.parametrize(
    "hosts", ["", "127.0.0.1", "127.0.0.1:0", "127.0.0.1:65536", "127.0.0.1:1,127.0.0.1:2"]
)
def test_it_takes_one_host_and_a_port(hosts):
    with pytest.raises(ConfigurationError, match="needs one IPv4 host, and a port"):
        address(hosts)
