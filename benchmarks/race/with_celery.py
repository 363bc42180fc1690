"""Celery's side of the race: late acks, a prefetch of one for each thread, and no results."""

import os
import sys

from celery import Celery, signals

from benchmarks.race import tasks
from fanfold.cli.service import collect_less_often


def make_app(broker_url, queue):
    app = Celery("race", broker=broker_url, set_as_current=False)
    app.conf.update(
        task_default_queue=queue,
        task_acks_late=True,
        task_ignore_result=True,
        worker_prefetch_multiplier=1,
        worker_enable_remote_control=False,
    )
    app.task(name="chunk", shared=False)(tasks.chunk)
    app.task(name="remainder", shared=False)(tasks.remainder)
    return app


@signals.worker_ready.connect
@signals.worker_process_init.connect
def tune(**details):
    collect_less_often()  # as Fanfold's workers do


if __name__ == "__main__":
    make_app(os.environ["BENCH_BROKER_URL"], os.environ["BENCH_QUEUE"]).worker_main(sys.argv[1:])
