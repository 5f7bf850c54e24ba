"""Stands in for an email provider's client library. It takes its time, and only logs."""

import asyncio
import logging
from concurrent.futures import Future, ThreadPoolExecutor

logger = logging.getLogger(__name__)

_LATENCY = 0.2
_pool = ThreadPoolExecutor(4)


async def send(to: str, subject: str, *, idempotency_key: str) -> None:
    await asyncio.sleep(_LATENCY)
    logger.info("Sent %r to %s (%s).", subject, to, idempotency_key)


def send_in_background(to: str, subject: str, *, idempotency_key: str) -> Future[None]:
    return _pool.submit(asyncio.run, send(to, subject, idempotency_key=idempotency_key))
