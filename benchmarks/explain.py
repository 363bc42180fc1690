"""Where a lap's time went, from the progress table. A shard shows only its last claim."""

from collections import Counter

import sqlalchemy as sa

from benchmarks import rig
from benchmarks.work import NOW

_COLUMNS = ("run_id", "kind", "origin", "done", "checkpoints", "started_at", "ended_at")
shards = sa.table("fanfold_shards", *map(sa.column, _COLUMNS))


def explain(engine, runs, began, processor_seconds):
    query = sa.select(
        shards.c.kind,
        shards.c.origin,
        shards.c.done,
        shards.c.checkpoints,
        (shards.c.started_at - began).label("start"),
        (sa.func.coalesce(shards.c.ended_at, NOW) - began).label("end"),
    ).where(shards.c.run_id.in_([run.id for run in runs]))
    found = rig.read(engine, query)
    origins = Counter(f"{shard.kind} from {shard.origin}" for shard in found)
    lines = [f"shards: {_listed(origins, ',')}"]
    if work := [shard for shard in found if shard.kind == "work" and shard.start is not None]:
        starts, end = [shard.start for shard in work], max(shard.end for shard in work)
        tenths = (_busy(work, end * n / 10, end * (n + 1) / 10) for n in range(10))
        lines += [
            f"checkpoints: {sum(shard.checkpoints for shard in work):,}; "
            f"rows in the largest shard: {max(shard.done for shard in work):,}",
            f"first claim {min(starts):.3f} s, last claim {max(starts):.3f} s, end {end:.3f} s",
            f"busy threads by tenth: {' '.join(f'{busy:.1f}' for busy in tenths)}",
        ]
    lines.append(f"processor seconds: {_listed(processor_seconds, '.2f')}")
    return "\n".join(f"    {line}" for line in lines)


def _busy(work, start, end):
    overlaps = (min(shard.end, end) - max(shard.start, start) for shard in work)
    return sum(overlap for overlap in overlaps if overlap > 0) / (end - start)


def _listed(amounts, style):
    return ", ".join(f"{name} {amount:{style}}" for name, amount in amounts.items())
