"""Pending orders, checked every minute against a payment service whose limit is unknown.

`python orders.py` starts a local stand-in for the service, and does two minutes' runs at once.
It writes shop.db here.
"""

import sys
from collections import Counter

import httpx
from payment_gateway import Gateway
from sqlalchemy import select
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from fanfold import App, Every, RetryAfter, Rows

app = App(databases={"shop": "sqlite:///shop.db"})
payments = httpx.AsyncClient(timeout=10, trust_env=False)


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"

    id: Mapped[int] = mapped_column(primary_key=True)
    state: Mapped[str] = mapped_column(default="pending")


async def charge(order, ctx):
    # If a call fails, or its worker crashes, it is repeated with the same key.
    headers = {"Idempotency-Key": ctx.idempotency_key(order)}
    response = await payments.post(f"/collect/{order.id}", headers=headers)
    if response.status_code == 429:
        raise RetryAfter(float(response.headers["Retry-After"]))
    return response.raise_for_status().text


pending = Rows(Order, where=Order.state == "pending", db="shop")


@app.job(schedule=Every(60), over=pending.map(charge))
def collect(batch, ctx):
    for order, state in batch:
        order.state = state  # saved with the batch's progress
        ctx.add(state)


def main():
    ids = range(1, 61)
    Base.metadata.drop_all(app.engine("shop"))
    Base.metadata.create_all(app.engine("shop"))
    with Session(app.engine("shop")) as session, session.begin():
        session.add_all(Order(id=each) for each in ids)

    with Gateway() as gateway:
        payments.base_url = gateway.url
        for minute in (1, 2):
            run = app.run(collect)
            print(f"Minute {minute}: {run.state}, {dict(sorted(run.counters.items()))}")
        gateway.shutdown()

    with Session(app.engine("shop")) as session:
        states = Counter(session.scalars(select(Order.state)))
    due = {each: 2 if each % 3 == 0 and each % 10 else 1 for each in ids}
    if states != {"paid": 54, "declined": 6} or gateway.attempts != due:
        sys.exit(f"The shop and the service disagree: {states}, {gateway.attempts}")
    print(f"Calls repeated with their key: {gateway.replays}. Refused: {gateway.refusals}.")
    print("Each pending order had exactly one attempt at payment a minute.")


if __name__ == "__main__":
    main()
