"""Fanfold's side, with no options."""

from benchmarks.calls.work import client, orders, scores
from fanfold import App, RetryAfter, Rows

app = App()


async def score(order, ctx):
    headers = {"Idempotency-Key": ctx.idempotency_key(order)}
    async with client().get(f"/score/{order.id}", headers=headers) as answer:
        text = await answer.text()
    if answer.status == 429:
        raise RetryAfter(float(answer.headers["Retry-After"]))
    answer.raise_for_status()
    return int(text)


@app.job(over=Rows(orders).map(score))
def rescore(batch, ctx):
    ctx.insert(scores, [{"order_id": order.id, "score": result} for order, result in batch])


@app.job()
def warm(ctx):
    pass
