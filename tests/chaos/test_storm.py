import pytest

from tests.chaos.storm import LOST_REPLY, MIX, Storm
from tests.own_servers import RabbitMQ

FAULTS = 15  # each of the 11 kinds, and a few more


@pytest.fixture(scope="module")
def broker():
    with RabbitMQ() as broker:
        yield broker


# `make chaos` covers the other two combinations too.
@pytest.mark.parametrize(("kind", "ledger"), [("postgres", "other"), ("mariadb", "own")])
def test_a_short_storm_leaves_every_balance_right(kind, ledger, broker, tmp_path):
    storm = Storm(kind, ledger, broker, seed=1, folder=tmp_path, under_django=kind == "postgres")
    hits, checked = storm.run(FAULTS)
    assert hits.total() >= FAULTS
    assert set(hits) | {LOST_REPLY} == set(MIX)
    assert checked["shards claimed again"]
    assert all(checked[what] for what in ("deposits", "renewals", "closings", "orders", "calls"))
