"""What the adapter needs of confluent-kafka that is undocumented, and may change in any release."""

import gc
import re
import sys
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

import confluent_kafka
from confluent_kafka import Consumer, cimpl

T = TypeVar("T")

# Since 2.16 a consumer admits one caller at a time, and a poll stays in during its callbacks. With
# this variable, which confluent-kafka's own asyncio consumer uses, a thread passes for that caller.
CALLER: ContextVar[int] | None = getattr(cimpl, "_reentry_identity_var", None)
ADMITS_ANY_THREAD = bool(re.match(r"2\.1[2-5]\.", str(confluent_kafka.__version__)))
CAN_SHARE_CONSUMER = ADMITS_ANY_THREAD or CALLER is not None


def call_as(thread: int, call: Callable[[], T]) -> T:
    """Runs `call`, which a consumer admits even while `thread` is in it. librdkafka allows that."""

    def run() -> T:
        if CALLER is not None:
            CALLER.set(thread)
        return call()

    return copy_context().run(run)


def member_epoch(client: Consumer) -> int:
    """The member epoch, or the classic protocol's generation. It is positive only for a member.

    confluent-kafka shows it only in librdkafka's serialized form: "CGMDv2:", then an int32.
    """
    serialized: bytes = client.consumer_group_metadata()
    return int.from_bytes(serialized.partition(b":")[2][:4], sys.byteorder, signed=True)


def has_name(header: Any) -> bool:
    """False if the name was not UTF-8. The pair then holds a null pointer: touching it crashes."""
    return len(gc.get_referents(header)) == 2
