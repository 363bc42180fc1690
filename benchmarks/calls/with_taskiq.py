"""taskiq's side: chunks of coroutines, under one semaphore for each process."""

import asyncio
import os
import sys
from functools import cache

from taskiq.api import run_receiver_task
from taskiq_aio_pika import AioPikaBroker, Exchange, Queue

from benchmarks.calls import work
from fanfold.cli.service import collect_less_often

CHUNK = 100


@cache
def places():
    return asyncio.Semaphore(int(sys.argv[1]))


async def score(order):
    async with places():
        return await work.score(order)


async def chunk(after, upto):
    orders = await asyncio.to_thread(work.read, after, upto)
    await asyncio.to_thread(work.save, await asyncio.gather(*map(score, orders)))


def make_broker(broker_url, queue, chunks=1):
    broker = AioPikaBroker(
        broker_url,
        qos=chunks,
        exchange=Exchange(name=queue, auto_delete=True),
        task_queues=[Queue(name=queue)],
        dead_letter_queue=Queue(name=f"{queue}.dead"),
    )
    return broker, broker.register_task(chunk, "chunk")


def send(broker_url, queue, rows):
    async def publish():
        broker, task = make_broker(broker_url, queue)
        await broker.startup()
        await asyncio.gather(*(task.kiq(after, after + CHUNK) for after in range(0, rows, CHUNK)))
        await broker.shutdown()

    asyncio.run(publish())


async def serve():
    # Enough chunks in hand that one slow call in each leaves no place unused.
    chunks = max(8, int(sys.argv[1]) // 8)
    broker, _ = make_broker(os.environ["BENCH_BROKER_URL"], os.environ["BENCH_QUEUE"], chunks)
    broker.is_worker_process = True
    await broker.startup()
    await run_receiver_task(broker, max_async_tasks=chunks)


if __name__ == "__main__":
    collect_less_often()  # as Fanfold's workers do
    asyncio.run(serve())
