"""The same holds for handlers that use Django's ORM. `python -m tests.live --django` tries more."""

import pytest

from tests.live.cases import Case, WrongResult, draw, judge_on
from tests.live.django_styles import STYLES
from tests.live.outsider import Write
from tests.safeguards import without

FIRST_SEED = {"sqlite": 0, "postgres": 100, "mariadb": 200, "pgbouncer": 300}
AT_RISK = [
    Case(style, form, (Write(action, 1),), under_django=True)
    for style, form, action in [
        ("save", "queryset", "deposit"),
        ("select_related", "select_related", "deposit"),
        ("prefetched", "prefetch_related", "deposit"),
        ("annotation", "annotated", "deposit"),
        ("set delete", "queryset", "renew"),
    ]
]


@pytest.mark.parametrize("kind", FIRST_SEED)
def test_each_style_equals_a_serial_loop_or_is_refused_with_nothing_written(kind, new_database):
    url = new_database(kind.replace("pgbouncer", "postgres"))
    with judge_on(url, through_pgbouncer=kind == "pgbouncer", under_django=True) as judge:
        for seed in range(FIRST_SEED[kind], FIRST_SEED[kind] + len(STYLES)):
            judge.check(draw(seed, under_django=True))
        assert judge.outside_writes >= (3 if kind == "sqlite" else len(STYLES) // 2)


def test_the_comparison_fails_with_the_guard_taken_out(new_database):
    with judge_on(new_database("postgres", migrated=True), under_django=True) as judge:
        for case in AT_RISK:
            judge.check(case)
            with without("guard"), pytest.raises(WrongResult):
                judge.check(case)
