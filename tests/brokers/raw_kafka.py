"""Writes a record that no Python client would, in Kafka's own protocol."""

import socket
import struct


def write_with_headers(kafka, topic, headers):
    """To partition 0. Names and values are bytes, each shorter than 64."""
    record = b"\0\0\0\x01" + _sized(b"v") + bytes([2 * len(headers)])
    record += b"".join(_sized(name) + _sized(value) for name, value in headers)
    checked = struct.pack(">hiqqqhii", 0, 0, 0, 0, -1, -1, -1, 1) + _sized(record)
    batch = struct.pack(">qiibI", 0, len(checked) + 9, 0, 2, _crc32c(checked)) + checked
    request = struct.pack(">hhih", 0, 3, 1, -1) + struct.pack(">hhii", -1, -1, 60_000, 1)
    request += struct.pack(">h", len(topic)) + topic.encode()
    request += struct.pack(">iii", 1, 0, len(batch)) + batch
    with socket.create_connection((kafka.host, kafka.port), timeout=60) as broker:
        broker.sendall(struct.pack(">i", len(request)) + request)
        answer = broker.makefile("rb").read(24 + len(topic))
    assert answer[-2:] == b"\0\0", f"Kafka answered with the error code {answer[-2:].hex()}"


def _sized(data):
    return bytes([2 * len(data)]) + data


def _crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF
