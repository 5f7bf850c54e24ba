"""librdkafka's mock cluster, which confluent-kafka ships but does not wrap."""

import ctypes
import importlib
from ctypes import c_char_p, c_int, c_size_t, c_void_p

from eventbus.brokers.base import BrokerError
from eventbus.brokers.embedded import Address

PARTITIONS = 4
"""Fixed by the mock for the topics that producers create, so used for all."""

_BROKER_ID = 1
_PRODUCER = 0
_HEARTBEAT_MS = 200
_SESSION_MS = 30_000

# Each function's result type, then its argument types.
_SIGNATURES: dict[str, tuple[type | None, list[type]]] = {
    "conf_new": (c_void_p, []),
    "conf_set": (c_int, [c_void_p, c_char_p, c_char_p, c_char_p, c_size_t]),
    "new": (c_void_p, [c_int, c_void_p, c_char_p, c_size_t]),
    "destroy": (None, [c_void_p]),
    "mock_cluster_new": (c_void_p, [c_void_p, c_int]),
    "mock_cluster_destroy": (None, [c_void_p]),
    "mock_cluster_bootstraps": (c_char_p, [c_void_p]),
    "mock_broker_set_host_port": (None, [c_void_p, c_int, c_char_p, c_int]),
    "mock_topic_create": (c_int, [c_void_p, c_char_p, c_int, c_int]),
    "mock_group_initial_rebalance_delay_ms": (None, [c_void_p, c_int]),
    "mock_set_group_consumer_heartbeat_interval_ms": (None, [c_void_p, c_int]),
    "mock_set_group_consumer_session_timeout_ms": (None, [c_void_p, c_int]),
}


class MockCluster:
    """One broker on a port of its own choosing, which tells clients that it is at `advertised`."""

    def __init__(self, advertised: Address) -> None:
        self._library = library = _librdkafka()
        error = ctypes.create_string_buffer(512)
        settings = library.rd_kafka_conf_new()
        # The client only hosts the cluster, and would warn that it has no brokers.
        library.rd_kafka_conf_set(settings, b"log_level", b"3", error, len(error))
        self._client = library.rd_kafka_new(_PRODUCER, settings, error, len(error))
        cluster = library.rd_kafka_mock_cluster_new(self._client, 1) if self._client else None
        self._cluster = cluster
        if not cluster:
            reason = error.value.decode() or "it could not listen on loopback"
            raise BrokerError(f"librdkafka's mock cluster did not start: {reason}.")
        host, _, port = library.rd_kafka_mock_cluster_bootstraps(cluster).decode().partition(":")
        self.address = Address(host, int(port))
        library.rd_kafka_mock_broker_set_host_port(
            cluster, _BROKER_ID, advertised.host.encode(), advertised.port
        )
        library.rd_kafka_mock_group_initial_rebalance_delay_ms(cluster, 0)
        library.rd_kafka_mock_set_group_consumer_heartbeat_interval_ms(cluster, _HEARTBEAT_MS)
        library.rd_kafka_mock_set_group_consumer_session_timeout_ms(cluster, _SESSION_MS)

    def ensure_topic(self, name: bytes) -> None:
        # Its only refusal is that the topic exists.
        self._library.rd_kafka_mock_topic_create(self._cluster, name, PARTITIONS, 1)

    def close(self) -> None:
        self._library.rd_kafka_mock_cluster_destroy(self._cluster)
        self._library.rd_kafka_destroy(self._client)


def _librdkafka() -> ctypes.CDLL:
    # A lookup in the extension module also searches the librdkafka that it is linked to.
    library = ctypes.CDLL(importlib.import_module("confluent_kafka.cimpl").__file__)
    for name, (result, arguments) in _SIGNATURES.items():
        try:
            function = getattr(library, f"rd_kafka_{name}")
        except AttributeError:
            raise BrokerError(
                f"The embedded broker needs rd_kafka_{name}, which this confluent-kafka lacks. "
                'Upgrade its Linux or macOS wheel, or use a real broker with "kafka://".'
            ) from None
        function.restype, function.argtypes = result, arguments
    return library
