"""Celery's side: threads that each take a small chunk, and make its calls one by one."""

import os
import sys

from celery import Celery

from benchmarks.calls import work
from fanfold.cli.service import collect_less_often

CHUNK = 5


def chunk(after, upto):
    work.save(list(map(work.score_on_thread, work.read(after, upto))))


def make_app(broker_url, queue):
    app = Celery("calls", broker=broker_url, set_as_current=False)
    # With late acks, the pool of threads acknowledges only every two seconds once it is full.
    app.conf.update(
        task_default_queue=queue,
        task_ignore_result=True,
        worker_enable_remote_control=False,
    )
    app.task(name="chunk", shared=False)(chunk)
    return app


def send(broker_url, queue, rows):
    with make_app(broker_url, queue) as app:
        for after in range(0, rows, CHUNK):
            app.send_task("chunk", (after, after + CHUNK))


if __name__ == "__main__":
    collect_less_often()  # as Fanfold's workers do
    work.engine()  # now, or threads that start together would each make a pool
    make_app(os.environ["BENCH_BROKER_URL"], os.environ["BENCH_QUEUE"]).worker_main(sys.argv[1:])
