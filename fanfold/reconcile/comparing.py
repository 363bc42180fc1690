"""Finds the differences between two sides, in DuckDB.

A first pass keeps only a digest of each row. A key that has one row on each side, with the same
digest, is settled. A second pass fetches the other rows, which are few, and judges them.
"""

from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from fanfold.files.cells import let, literal, without_zeros
from fanfold.files.engine import Engine, read_csv
from fanfold.reconcile import values
from fanfold.reconcile.plan import Field, Plan, Tally
from fanfold.reconcile.values import EXACT_TYPE, Relation, figure, unit
from fanfold_shared.model.counters import EXACT

ROWS_KEPT = 10  # how many rows of one key are stored, for each side
_ROWS_A_FETCH = 5000
_ROWS_A_PASS = 10_000_000  # the keys of so many fit in the engine's memory
_FEWEST_PASSES = 4  # since a small hash table is much quicker


class Comparison:
    """Its steps are `settle_twins`, `fetch_the_rest` and `judge`. Field n is the column fn."""

    def __init__(self, engine: Engine, plan: Plan) -> None:
        self._engine, self._run, self._plan = engine, engine.run, plan
        self._names = {field.name: f"f{n}" for n, field in enumerate(plan.fields)}
        self._all = ", ".join(self._names.values())
        self._currency = self._names[plan.currency.name] if plan.currency else "NULL::VARCHAR"

    def _canonical(self, fields: Sequence[Field], prefix: str = "") -> list[str]:
        return [values.canonical(field, prefix + self._names[field.name]) for field in fields]

    def _selected(self, relation: Relation, fields: Sequence[Field] | None = None) -> str:
        named = zip(self._plan.fields, relation.values, strict=True)
        return ", ".join(
            f"{value} AS {self._names[field.name]}"
            for field, value in named
            if fields is None or field in fields
        )

    def settle_twins(self, relations: Iterable[Relation]) -> list[Tally]:
        """Find the keys that need a closer look. Returns each side's tally."""
        plan = self._plan
        judged = [*plan.key, *plan.compared]
        totalled = [*plan.amounts, *([plan.currency] if plan.currency and plan.amounts else [])]
        kept = "".join(f", {self._names[field.name]}" for field in totalled)
        slot, digest = ", ".join(self._canonical(plan.key)), digest_of(self._canonical(judged))
        self._run("SET preserve_insertion_order = false")
        # The sum over a key is twice the mark only if it has two rows, whose digests cancel.
        mark, tallies = 2**59, [Tally(), Tally()]
        for number, each in enumerate(relations):
            [(rows,)] = self._run(
                f"""{"INSERT INTO digests" if number else "CREATE OR REPLACE TABLE digests AS"}
                SELECT {each.side}::UTINYINT AS side, hash({slot}) AS slot,
                    {mark} {"+-"[each.side]} ({digest} >> 8)::BIGINT AS digest{kept}
                FROM (SELECT {self._selected(each, [*judged, *totalled])} FROM {each.source})"""
            )
            tallies[each.side].rows += rows
        for (side,), name, currency, amount in self._totals("digests", "side"):
            tallies[side].add(name, currency, amount)
        self._run("CREATE OR REPLACE TABLE unsettled (slot UBIGINT)")
        passes = _FEWEST_PASSES + sum(tally.rows for tally in tallies) // _ROWS_A_PASS
        for number in range(passes):
            self._run(
                f"""INSERT INTO unsettled SELECT slot FROM digests
                WHERE slot BETWEEN {2**64 * number // passes}::UBIGINT
                    AND {2**64 * (number + 1) // passes - 1}::UBIGINT
                GROUP BY slot HAVING sum(digest) <> {2 * mark}"""
            )
        self._run("DROP TABLE digests")
        return tallies

    def _totals(self, table: str, groups: str) -> Iterator[tuple[list[Any], str, str, Decimal]]:
        """Exact sums: of the digits as integers, apart for each number of decimals."""
        for field in self._plan.amounts:
            name, digits = self._names[field.name], "replace(figure, '.', '')"
            found = self._run(
                f"""SELECT {groups}, currency,
                    CASE WHEN contains(figure, '.') THEN strlen(figure) - instr(figure, '.') END,
                    CASE WHEN strlen(figure) > 28 THEN figure END,
                    sum(CASE WHEN strlen(figure) <= 18 THEN try_cast({digits} AS BIGINT) END),
                    sum(CASE WHEN strlen(figure) BETWEEN 19 AND 28 THEN {digits}::HUGEINT END),
                    count(*)
                FROM (SELECT {groups},
                    CASE WHEN contains({name}, ' ') THEN {figure(name)} ELSE {name} END AS figure,
                    CASE WHEN {self._currency} IS NOT NULL THEN {self._currency}
                        WHEN contains({name}, ' ') THEN {unit(name)} ELSE '' END AS currency
                    FROM {table} WHERE {name} IS NOT NULL)
                GROUP BY ALL"""
            )
            for *group, currency, decimals, longest, short, long, count in found:
                total = EXACT.scaleb(Decimal((short or 0) + (long or 0)), -(decimals or 0))
                total = EXACT.multiply(Decimal(longest), count) if longest else total
                yield group, field.name, currency.strip().upper(), total

    def fetch_the_rest(
        self, relations: Iterable[Relation], carried: Path, is_reread: Sequence[bool]
    ) -> None:
        """`carried` is CSV of a side, a time and each field, for rows that earlier runs left.

        A side that `is_reread` has the same table and filter as then, so may still hold them.
        """
        plan = self._plan
        places = "".join(f", c{n + 2} AS {name}" for n, name in enumerate(self._names.values()))
        self._run(
            f"""CREATE OR REPLACE TABLE carried AS
                SELECT c0::UTINYINT AS side, c1::DOUBLE AS since{places}
                FROM {read_csv(carried, len(plan.fields) + 2)};
            INSERT INTO unsettled SELECT hash({", ".join(self._canonical(plan.key))}) FROM carried;
            CREATE OR REPLACE TABLE loose AS FROM carried LIMIT 0"""
        )
        # DuckDB cannot count a file's rows, and would hold the file in memory and not the keys.
        self._run("SET disabled_optimizers = 'build_side_probe_side'")
        for each in relations if self._run("FROM unsettled LIMIT 1") else ():
            key = (
                let(value, without_zeros) if field.type in ("number", "boolean") else value
                for field, value in zip(plan.key, each.values, strict=False)
            )
            self._run(
                f"""INSERT INTO loose SELECT {each.side}, NULL, {self._selected(each)} FROM
                (FROM {each.source} SEMI JOIN unsettled ON hash({", ".join(key)}) = slot)"""
            )
        self._run("RESET disabled_optimizers")
        # By the whole line, since a file that keeps its name may bring a key's next line instead.
        line = _listed(self._canonical([*plan.key, *plan.compared]))
        numbered = f"SELECT *, {line} AS line, row_number() OVER (PARTITION BY {line}) AS nth"
        for side in (0, 1):
            self._run(
                f"""INSERT INTO loose SELECT side, since, {self._all}
                FROM ({numbered} FROM carried WHERE side = {side}) ANTI JOIN
                ({numbered} FROM loose WHERE side = {side} AND {is_reread[side]})
                USING (line, nth)"""
            )

    def judge(self, now: float, first_seen: Path, explained: Path, is_late: bool) -> None:
        """`first_seen` is CSV of an identity and a time, and `explained` has only the identity.

        A run that `is_late` has no successor to carry rows to, so it reports them.
        """
        plan = self._plan
        key = f"to_json([{', '.join(self._canonical(plan.key))}])::VARCHAR"
        self._run(f"CREATE VIEW keyed AS SELECT *, {key} AS key FROM loose")
        self._run(
            """CREATE TABLE repeated AS
            SELECT side, key FROM keyed GROUP BY ALL HAVING count(*) > 1"""
        )
        currencies = tuple(f"{it}.{self._currency}" if plan.currency else "NULL" for it in "lr")
        differing = ", ".join(
            f"""CASE WHEN l.mixed_{name} OR r.mixed_{name} OR NOT
                {values.are_equal(field, f"l.{name}", f"r.{name}", (currencies[0], currencies[1]))}
                THEN {literal(field.name)} END"""
            for field in plan.compared
            for name in [self._names[field.name]]
        )
        repeats = " OR ".join(f"{it}.n > 1" for n, it in enumerate("lr") if not plan.grouped[n])
        keys = "".join(f", coalesce(l.f{n}, r.f{n}) AS f{n}" for n in range(len(plan.key)))
        # A day across a change of the clocks has 23 hours.
        patience = plan.carry_seconds - (3600 if plan.carry_seconds >= 86_400 else 0)
        self._run(
            f"""CREATE TABLE found AS WITH paired AS (
                SELECT coalesce(l.key, r.key) AS key{keys}, least(l.since, r.since) AS since,
                    list_filter([{differing}]::VARCHAR[], lambda it: it IS NOT NULL) AS differing,
                    CASE WHEN {repeats or "false"} THEN 'duplicate'
                        WHEN r.n IS NULL THEN 'only_left' WHEN l.n IS NULL THEN 'only_right'
                        WHEN len(differing) > 0 THEN 'different'
                    END AS kind,
                    md5(concat(coalesce(l.key, r.key), l.print, '/', r.print)) AS identity,
                    concat('[', coalesce(l.key, r.key), ',', coalesce(l.rows, '[]'), ',',
                        coalesce(r.rows, '[]'), ',', coalesce(l.n, 0), ',', coalesce(r.n, 0), ',',
                        CASE WHEN kind = 'different' THEN to_json(differing) ELSE '[]' END,
                        CASE WHEN coalesce(l.sums, r.sums) IS NOT NULL THEN
                            concat(',', coalesce(l.sums, 'null'), ',', coalesce(r.sums, 'null'))
                        END, ']') AS content
                FROM ({self._by_key(0)}) l FULL JOIN ({self._by_key(1)}) r ON l.key = r.key
            ), aged AS (
                SELECT paired.* REPLACE (least(since, seen.c1::DOUBLE, {now!r}) AS since)
                FROM paired LEFT JOIN {read_csv(first_seen, 2)} seen ON seen.c0 = identity
                WHERE kind IS NOT NULL
            )
            SELECT *, CASE WHEN identity IN (FROM {read_csv(explained, 1)}) THEN 'explained'
                WHEN prefix(kind, 'only') AND {now!r} - since < {patience}
                    AND NOT {is_late} THEN 'carried'
                ELSE 'open' END AS state
            FROM aged"""
        )

    def _by_key(self, side: int) -> str:
        """One row for each key of the side. A grouped side's amounts are added up."""
        plan, names = self._plan, self._names
        rest = plan.fields[len(plan.key) :]
        row = _listed([values.shown(field, side, names[field.name]) for field in rest])
        judged = f"to_json({_listed(self._canonical(plan.compared))})::VARCHAR"
        own = f"(FROM keyed WHERE side = {side}) own"
        repeated = f"JOIN (FROM repeated WHERE side = {side}) USING (key)"
        merged, mixed = [], []
        for field in plan.fields:
            name, is_summed = names[field.name], field.is_amount and plan.grouped[side]
            total = f"sum({figure(name)}::{EXACT_TYPE})::VARCHAR"
            decimals = f"max(length(split_part({figure(name)}, '.', 2)))"
            total = f"rtrim(left({total}, instr({total}, '.') + {decimals}), '.')"
            varying = [unit(name)] if is_summed else self._canonical([field])
            if is_summed and plan.currency:
                varying.append(self._currency)
            mixed.append(f"min({_listed(varying)}) <> max({_listed(varying)})")
            # Lines that disagree show it, or their difference would be two equal values.
            if is_summed:
                units = _extremes(f"coalesce({', '.join(varying)})")
                merged.append(
                    f"{total} || coalesce(' ' || "
                    f"CASE WHEN {mixed[-1]} THEN {units} ELSE min({unit(name)}) END, '')"
                )
            elif plan.grouped[side] and field in plan.compared:
                merged.append(f"CASE WHEN {mixed[-1]} THEN {_extremes(name)} ELSE min({name}) END")
            else:
                merged.append(f"min({name})")
        is_grouped = plan.grouped[side]
        return f"""SELECT *,
            CASE WHEN n > 1 AND {is_grouped} THEN to_json({row})::VARCHAR END AS sums,
            CASE WHEN n > 1 AND NOT {is_grouped} THEN prints::VARCHAR ELSE {judged} END AS print
        FROM (
            SELECT key, since, 1 AS n, to_json([{row}])::VARCHAR AS rows, 0::HUGEINT AS prints,
                {self._all}, {", ".join(f"false AS mixed_{name}" for name in names.values())}
            FROM {own} ANTI {repeated}
            UNION ALL
            SELECT key, min(since), count(*),
                '[' || array_to_string(min(to_json({row})::VARCHAR, {ROWS_KEPT}), ',') || ']',
                sum(md5_number_lower({judged})), {", ".join([*merged, *mixed])}
            FROM {own} SEMI {repeated} GROUP BY key
        )"""

    def counts(self) -> list[tuple[Any, ...]]:
        """A kind, a state, and how many were found."""
        return self._run("SELECT kind, state, count(*) FROM found GROUP BY ALL")

    def totals_by_kind(self) -> Iterator[tuple[list[Any], str, str, Decimal]]:
        """A side and a kind, which is "carried" for those rows, then as for a tally."""
        kinds = "SELECT key, CASE state WHEN 'carried' THEN state ELSE kind END AS kind FROM found"
        return self._totals(f"(FROM keyed JOIN ({kinds}) USING (key))", "side, kind")

    def in_key_order(self) -> Iterator[list[tuple[Any, ...]]]:
        """The kind, content, state, identity and first time of each."""
        order = "".join(
            f"try_cast(f{n} AS DOUBLE), try_cast(f{n} AS HUGEINT), " * (field.type == "number")
            + f"f{n}, "
            for n, field in enumerate(self._plan.key)
        )
        self._run("SET preserve_insertion_order = true")
        query = f"SELECT kind, content, state, identity, since FROM found ORDER BY {order}kind"
        return self._engine.stream(query, _ROWS_A_FETCH)

    def unmatched(self) -> Iterator[list[tuple[Any, ...]]]:
        """What the next run takes over, each as JSON of its side, time, identity and fields.

        A grouped key's lines go one by one, since their sum would hide that they disagree.
        """
        return self._engine.stream(
            f"""SELECT concat('[', side, ',', lone.since, ',"', identity, '",',
                to_json([{self._all}])::VARCHAR, ']')
            FROM keyed JOIN (SELECT key, since, identity FROM found WHERE prefix(kind, 'only')) lone
            USING (key)""",
            _ROWS_A_FETCH,
        )


def _listed(items: Sequence[str]) -> str:
    return f"[{', '.join(items)}]::VARCHAR[]"


def _extremes(value: str) -> str:
    """The least and the greatest of a group, as in EUR/USD."""
    return " || '/' || ".join(f"coalesce({it}([{value}])[1], 'NULL')" for it in ("min", "max"))


def digest_of(row: Sequence[str]) -> str:
    """64 bits that vouch for a row, at a tenth of the cost of MD5.

    DuckDB hashes text eight bytes at a time, and a change in the eighth reaches few bits. So the
    text is hashed a second time, moved by four. The cells on their own tell NULL from ''.
    """
    joined = f"concat({', chr(31), '.join(row)})"
    return f"hash({joined}, '....' || {joined}, {', '.join(row)})"
