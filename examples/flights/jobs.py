"""What each aircraft's delays would cost under a made-up tariff. There is no shard count to set."""

import os
from collections import Counter

from examples.flights.tables import flights, ledger
from fanfold import App, Cron, Rows

app = App()


def compensation(flight):
    """Dollars a passenger, if the flight was cancelled or arrived two hours late."""
    if flight.dep_time is not None and (flight.arr_delay or 0) < 120:
        return 0
    return 250 if flight.distance <= 1000 else 400 if flight.distance <= 2000 else 600


@app.job(
    schedule=Cron(os.environ.get("FLIGHTS_CRON", "0 2 * * *"), tz="America/New_York"),
    over=Rows(flights, by=["carrier", "tailnum"]),
)
def compensate(batch, ctx):
    flown, owed = Counter(), Counter()
    for flight in batch:
        flown[flight.carrier, flight.tailnum] += 1
        owed[flight.carrier, flight.tailnum] += compensation(flight)
    lines = [
        {
            "run_id": ctx.run_id,
            "carrier": carrier,
            "tailnum": tail,
            "flights": count,
            "dollars": owed[carrier, tail],
        }
        for (carrier, tail), count in flown.items()
    ]
    ctx.insert(ledger, lines)  # commits with the progress
    ctx.add("dollars", owed.total())
