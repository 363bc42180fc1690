"""The eight workloads of the race, and four more that Fanfold runs alone."""

from benchmarks.shapes import SNOWFLAKE, WHALE, Shape, slow_from, slow_inside


def _by_name(*shapes):
    return {shape.name: shape for shape in shapes}


RACED = _by_name(
    Shape("small", 320, "0.02"),
    Shape("whale", 30_000, "0.002", WHALE),
    Shape("hidden", 20_000, slow_inside(0.0005)),
    Shape("mixed", 500_000, slow_inside(0)),
    Shape("snowflake", 30_000, "0.002", WHALE, SNOWFLAKE),
    Shape("slowhost", 20_000, "0.002", slow_host=True),
    Shape("storm", 500_000, slow_inside(0), WHALE, SNOWFLAKE, slow_host=True),
    Shape("bulk", 2_000_000, "0", WHALE),
)
EXTRA = _by_name(
    Shape("first", 20_000, slow_from(0, 0.0005)),
    Shape("last", 20_000, slow_from("{rows} - {slow}", 0.0005)),
    Shape("scattered", 20_000, "CASE WHEN n * n * 7919 % 100003 % 50 = 7 THEN 0.1 ELSE 0.0005 END"),
    Shape("rising", 20_000, "0.012 * power(n * 1.0 / {rows}, 3)"),
)
WORKLOADS = RACED | EXTRA
# Enough to have every thread open its connection before a lap.
WARM = Shape("warm", 640, "0.005")
SHAPES = WORKLOADS | _by_name(WARM)
