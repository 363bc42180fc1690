"""Dramatiq's side of the race. It acks late and keeps no results by default."""

import os

import dramatiq
from dramatiq.brokers.rabbitmq import RabbitmqBroker

from benchmarks.race import tasks
from fanfold.cli.service import collect_less_often


class Tuning(dramatiq.Middleware):
    def after_worker_boot(self, broker, worker):
        collect_less_often()  # as Fanfold's workers do


def make_actor(broker_url, queue):
    broker = RabbitmqBroker(url=broker_url)
    broker.add_middleware(Tuning())
    return dramatiq.actor(tasks.chunk, broker=broker, queue_name=queue)


def set_up():
    """Called by each worker process."""
    actor = make_actor(os.environ["BENCH_BROKER_URL"], os.environ["BENCH_QUEUE"])
    dramatiq.set_broker(actor.broker)
