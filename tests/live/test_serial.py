"""A job that runs while an application writes leaves what a plain serial loop would.

`python -m tests.live` tries many more seeds.
"""

import pytest

from tests.live.cases import Case, WrongResult, draw, judge_on
from tests.live.outsider import Write
from tests.live.styles import STYLES
from tests.safeguards import without

# SQLAlchemy says this of a try that is then rolled back, and done again without that row.
pytestmark = pytest.mark.filterwarnings("ignore:DELETE statement on table")

FIRST_SEED = {"sqlite": 0, "postgres": 100, "mariadb": 200}
AT_RISK = [
    Case("ORM attribute", "model", (Write("deposit", 1),)),
    Case("ORM joined", "joinedload", (Write("deposit", 1),)),
    Case("text write-back", "name", (Write("deposit", 1),)),
    Case("ctx.update", "table", (Write("deposit", 1),)),
    Case("other table", "table", (Write("deposit", 1),)),
    Case("set delete", "table", (Write("renew", 1),)),
]


def test_each_style_equals_a_serial_loop_or_is_refused_with_nothing_written(kind, database_url):
    with judge_on(database_url) as judge:
        for seed in range(FIRST_SEED[kind], FIRST_SEED[kind] + len(STYLES)):
            judge.check(draw(seed))
        assert judge.outside_writes >= (3 if kind == "sqlite" else len(STYLES) // 2)


def test_each_style_does_so_through_pgbouncer(new_database):
    with judge_on(new_database("postgres", migrated=True), through_pgbouncer=True) as judge:
        for seed in range(300, 300 + len(STYLES)):
            judge.check(draw(seed))
        assert judge.outside_writes >= len(STYLES) // 2


@pytest.mark.parametrize("kind", ["postgres", "mariadb"])
def test_the_comparison_fails_with_the_guard_taken_out(database_url):
    with judge_on(database_url) as judge:
        for case in AT_RISK:
            judge.check(case)
        for case in AT_RISK:
            with without("guard"), pytest.raises(WrongResult):
                judge.check(case)
