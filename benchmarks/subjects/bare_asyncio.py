"""One coroutine for each key, with no broker."""

import asyncio
import itertools

from benchmarks.subjects.work import JOB, made_up, wait


async def lane(number: int) -> None:
    for count in itertools.count(number, JOB["keys"]):
        await wait(made_up(count))


async def main() -> None:
    await asyncio.gather(*map(lane, range(JOB["keys"])))


asyncio.run(main())
