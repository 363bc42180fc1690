"""A service in the test's own process, which counts the calls that it has answered."""

import asyncio
from collections import Counter

import sqlalchemy as sa

from tests.pipeline import bank
from tests.pipeline.bank import holdings


class Service:
    """Answers twice the row's id. `before` is awaited first, and may wait or raise."""

    def __init__(self, before=None):
        self.tried, self.paid = Counter(), Counter()
        self.in_flight = self.peak = 0
        self._before = before

    async def __call__(self, row, ctx):
        number = getattr(row, "id", row)
        self.tried[number] += 1
        self.in_flight += 1
        self.peak = max(self.peak, self.in_flight)
        try:
            await (self._before(number) if self._before else asyncio.sleep(0.002))
        finally:
            self.in_flight -= 1
        self.paid[number] += 1
        return self.answer(number)

    def answer(self, number):
        return 2 * number

    def was_paid_once_for(self, numbers):
        return self.paid == Counter(numbers)


class Opaque(int):
    """A result that JSON cannot hold."""


class OpaqueService(Service):
    def answer(self, number):
        return Opaque(2 * number)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


def save(batch, ctx):
    assert all(result == 2 * row.id for row, result in batch)
    bank.touch(batch, ctx)


def done(app):
    with app.engine().connect() as connection:
        return connection.scalar(sa.select(sa.func.sum(holdings.c.touched)))


def saved_results(app):
    with app.engine().connect() as connection:
        return connection.exec_driver_sql("SELECT count(*) FROM fanfold_items").scalar()
