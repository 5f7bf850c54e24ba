"""The work that every subject does. It imports only msgspec, since peers have their own setups."""

import asyncio
import json
import mmap
import os
import time
from collections.abc import Callable
from typing import Any

import msgspec

JOB: dict[str, Any] = json.loads(os.environ["BENCH_JOB"])
CONSUMER: dict[str, Any] = {
    "bootstrap.servers": JOB.get("bootstrap"),
    "group.id": JOB.get("group"),
    "auto.offset.reset": "earliest",
    **JOB.get("fetch", {}),
}

# Shared with the harness: each key's next step, then a count of faults, then latencies.
with open(JOB["tally"], "r+b") as file:
    tally = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
FAULTS: int = JOB["keys"]
CALL_SECONDS: float = JOB.get("call_seconds", 0.01)


class Order(msgspec.Struct):
    order_id: str
    number: int
    step: int
    total: int
    currency: str
    note: str
    sent: int = 0


DECODERS = {f"order.kind{kind}".encode(): msgspec.json.Decoder(Order).decode for kind in range(10)}


def decode(headers: Any, value: Any) -> Order:
    return DECODERS[dict(headers)["ce_type"]](value)


def noop(event: Any) -> None:
    """Only checks that the key's events come once each, in order."""
    if tally[event.number] != event.step:
        tally[FAULTS] += 1
    tally[event.number] = event.step + 1


def one_in_ten(event: Any) -> None:
    """Like `noop`, for a subject that gets only one of the ten kinds. It counts the nine too."""
    if not 0 <= event.step - tally[event.number] <= 9 or (event.step + event.number) % 10:
        tally[FAULTS] += 1
    tally[event.number] = event.step + 1


def unordered(event: Any) -> None:
    tally[event.number] += 1


def block(event: Any) -> None:
    time.sleep(1 if event.number < JOB.get("slow_keys", 0) else CALL_SECONDS)
    noop(event)


async def wait(event: Any) -> None:
    await asyncio.sleep(0.01)
    noop(event)


def compute(event: Any) -> None:
    sum(number * number for number in range(20_000))
    noop(event)


def leave_a_cycle(event: Any) -> None:
    parent: dict[str, Any] = {"data": b"x" * 1_000_000}
    parent["child"] = [parent]
    noop(event)


def timed(event: Any) -> None:
    tally[FAULTS + 1 + event.step * FAULTS + event.number] = time.monotonic_ns() - event.sent
    noop(event)


def chosen() -> Callable[[Any], Any]:
    function: Callable[[Any], Any] = globals()[JOB["work"]]
    return function


def made_up(count: int) -> Order:
    """The `count`th event, for a subject that has no broker."""
    step, number = divmod(count, JOB["keys"])
    return Order(f"o-{number}", number, step, 1250, "EUR", "Leave it with the neighbour.")
