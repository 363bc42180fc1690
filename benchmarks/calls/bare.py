"""The floor: one asyncio loop with no queue and no progress. Takes the rows, and calls at once."""

import asyncio
import sys

from benchmarks.calls import work
from fanfold.cli.service import collect_less_often


async def main(rows, in_flight):
    orders, results = iter(work.read(0, rows)), []

    async def call():
        for order in orders:
            results.append(await work.score(order))

    calling = asyncio.gather(*(call() for _ in range(in_flight)))
    while results or not calling.done():
        await asyncio.wait([calling], timeout=0.4)
        ready = results[:]
        results.clear()
        await asyncio.to_thread(work.save, ready)
    await work.client().close()


if __name__ == "__main__":
    collect_less_often()  # as Fanfold's workers do
    work.read(0, 0)
    print("ready", flush=True)
    sys.stdin.readline()
    asyncio.run(main(*map(int, sys.argv[1:])))
