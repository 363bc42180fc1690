"""The peers' fleets, and how each of their settings hands out the work."""

import pika
import sqlalchemy as sa

from benchmarks import rig
from benchmarks.fleets import HOSTS, THREADS, Fleet
from benchmarks.race import tasks, with_celery, with_dramatiq
from benchmarks.race.workloads import WARM


class PeerFleet(Fleet):
    queue_suffixes = ("",)

    def command(self, host):
        raise NotImplementedError

    def send_chunk(self, workload, low, size):
        raise NotImplementedError

    def start(self):
        for host in range(HOSTS):
            self.spawn(
                f"worker{host}",
                *self.command(host),
                BENCH_HOST=str(host),
                BENCH_DATABASE_URL=rig.url_of(self.engine),
                BENCH_BROKER_URL=self.broker_url,
                BENCH_QUEUE=self.namespace,
                dramatiq_queue_prefetch=str(THREADS),
            )
        self.wait_for(lambda: self._consumers() == HOSTS)
        for _ in range(2):
            if self.lap(WARM, WARM.facts(self.engine), 60, split=10) is None:
                raise SystemExit("The peer's fleet did not get through its warm-up.")

    def lap(self, shape, facts, cutoff, split):
        """`split` is a chunk's size, or the column to take modulo 16."""
        lap = rig.Lap(self.engine, facts)
        if isinstance(split, str):
            for index in range(tasks.MODULUS):
                self.send_remainder(shape.name, split, index)
        else:
            for low in self._chunk_bounds(shape, split):
                if lap.elapsed > cutoff:
                    return None
                self.send_chunk(shape.name, low, split)
        return lap.seconds() if lap.wait(cutoff, self.check) else None

    def _chunk_bounds(self, shape, size):
        """By primary key, which is the cheapest walk there is."""
        key = shape.table.c.id
        ahead = sa.select(key).where(key > sa.bindparam("low")).order_by(key)
        ahead = ahead.offset(size - 1).limit(1)
        with self.engine.connect() as connection:
            low = 0
            while low is not None:
                yield low
                low = connection.scalar(ahead, {"low": low})

    def _consumers(self):
        with pika.Connection(pika.URLParameters(self.broker_url)) as connection:
            try:
                found = connection.channel().queue_declare(self.namespace, passive=True)
            except pika.exceptions.ChannelClosedByBroker:
                return 0
            return found.method.consumer_count

    def delete_queues(self):
        with pika.Connection(pika.URLParameters(self.broker_url)) as connection:
            channel = connection.channel()
            for suffix in self.queue_suffixes:
                channel.queue_delete(self.namespace + suffix)
            channel.exchange_delete(self.namespace)


class CeleryFleet(PeerFleet):
    def __init__(self, engine, pool):
        super().__init__(engine)
        self._pool = pool
        self._app = with_celery.make_app(self.broker_url, self.namespace)
        self._producer = self._app.amqp.Producer(self._app.connection_for_write())

    def command(self, host):
        return (
            *(with_celery.__name__, "worker", "--hostname", f"host{host}@{self.namespace}"),
            *("--pool", self._pool, "--concurrency", THREADS, "--loglevel", "WARNING"),
            *("--without-gossip", "--without-mingle", "--without-heartbeat"),
        )

    def send_chunk(self, *arguments):
        self._app.tasks["chunk"].apply_async(arguments, producer=self._producer)

    def send_remainder(self, *arguments):
        self._app.tasks["remainder"].apply_async(arguments, producer=self._producer)

    def delete_queues(self):
        self._producer.connection.release()
        super().delete_queues()


class DramatiqFleet(PeerFleet):
    queue_suffixes = ("", ".DQ", ".XQ")

    def __init__(self, engine):
        super().__init__(engine)
        # This sender is silent between laps, and could not answer heartbeats.
        joint = "&" if "?" in self.broker_url else "?"
        url = f"{self.broker_url}{joint}heartbeat=0"
        self._actor = with_dramatiq.make_actor(url, self.namespace)

    def command(self, host):
        return (
            "dramatiq",
            f"{with_dramatiq.__name__}:set_up",
            "--processes",
            1,
            "--threads",
            THREADS,
        )

    def send_chunk(self, *arguments):
        self._actor.send(*arguments)

    def delete_queues(self):
        self._actor.broker.close()
        super().delete_queues()
