"""Ways to write a handler, each beside what a plain loop would do to one account.

A handler calls `pause(numbers)` once it has read those accounts and before it writes them. That is
when the application gets its turn.
"""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import sqlalchemy as sa

from tests.live.tables import OWNERS

ROWS = ("table", "name", "join")
OBJECTS = ("model", "model join")
OFFSPRING = 1000  # added to an account's number, for a new key or a new account
TOP_TIER = 6


class Style(NamedTuple):
    handler: Callable  # of (tables, batch, ctx, pause)
    serial: Callable  # of (tables, account, accounts, owners), all plain dicts
    forms: tuple  # of the sources that it can take
    deposit: str = "cents"  # where a deposit is most at risk: "cents", "wallet" or "owner"
    writes_source: bool = True
    may_be_refused: bool = False
    walk: str | None = None  # the only one on which it tells anything


def grown(cents):
    """Gives another result before a deposit than after it."""
    return cents * 2 + 1


def _update(tables, ctx, row, **values):
    accounts = tables.accounts
    ctx.db.execute(accounts.update().where(accounts.c.number == row.number).values(values))


def _for_next_owner(tables, number):
    """Always inside the source's filter. One outside it is harmless, and rightly commits."""
    return tables.new_account(number + OFFSPRING + 1) | {"state": "due"}


def _one_by_one(batch, pause):
    for row in batch:
        pause([row.number])
        yield row


# What a plain loop does.


def grow(tables, account, accounts, owners):
    account["cents"] = grown(account["cents"])


def grow_wallet(tables, account, accounts, owners):
    account["wallet"]["cents"] = grown(account["wallet"]["cents"])


def pay_owner(tables, account, accounts, owners):
    owners[account["owner_id"]] += account["number"]


def delete(tables, account, accounts, owners):
    del accounts[account["number"]]


def delete_if_due(tables, account, accounts, owners):
    if account["state"] == "due":
        del accounts[account["number"]]


def close_and_grow(tables, account, accounts, owners):
    account.update(state="closed", cents=grown(account["cents"]))


def sweep(tables, account, accounts, owners):
    owners[account["owner_id"]] += account["cents"]
    account["cents"] = 0


def promote(tables, account, accounts, owners):
    account.update(tier=min(account["tier"] + 1, TOP_TIER), cents=grown(account["cents"]))


def rekey(tables, account, accounts, owners):
    account.update(tables.key(account["number"] + OFFSPRING), cents=grown(account["cents"]))


def beget(tables, account, accounts, owners):
    account["cents"] = grown(account["cents"])
    accounts[account["number"] + OFFSPRING] = tables.new_account(account["number"] + OFFSPRING)


def beget_for_next_owner(tables, account, accounts, owners):
    new = _for_next_owner(tables, account["number"])
    account["cents"], accounts[new["number"]] = grown(account["cents"]), new


def hand_on(tables, account, accounts, owners):
    account.update(owner_id=(account["owner_id"] + 1) % OWNERS, cents=grown(account["cents"]))


# The same as handlers.


def orm_attribute(tables, batch, ctx, pause):
    for account in _one_by_one(batch, pause):
        account.cents = grown(account.cents)


def orm_json(tables, batch, ctx, pause):
    for account in _one_by_one(batch, pause):
        account.wallet["cents"] = grown(account.wallet["cents"])


def orm_relationship(tables, batch, ctx, pause):
    for account in batch:
        cents = account.owner.cents
        pause([account.number])
        account.owner.cents = cents + account.number


def orm_delete(tables, batch, ctx, pause):
    for account in _one_by_one(batch, pause):
        if account.state == "due":
            ctx.session.delete(account)


def core_write_back(tables, batch, ctx, pause):
    for row in _one_by_one(batch, pause):
        _update(tables, ctx, row, cents=grown(row.cents))


def core_json(tables, batch, ctx, pause):
    for row in _one_by_one(batch, pause):
        row.wallet["cents"] = grown(row.wallet["cents"])
        _update(tables, ctx, row, wallet=row.wallet)


def text_write_back(tables, batch, ctx, pause):
    values = [{"n": row.number, "cents": grown(row.cents)} for row in _one_by_one(batch, pause)]
    update = f"UPDATE {tables.accounts.name} SET cents = :cents WHERE number = :n"
    ctx.db.execute(sa.text(update), values)


def _key_of(tables, row):
    return {key.name: getattr(row, key.name) for key in tables.accounts.primary_key}


def _bulk_update(tables, batch, ctx, pause, table, **changes):
    rows = [
        _key_of(tables, row)
        | {"cents": grown(row.cents)}
        | {name: change(row) for name, change in changes.items()}
        for row in _one_by_one(batch, pause)
    ]
    ctx.update(table, rows)


def bulk_write_back(tables, batch, ctx, pause):
    _bulk_update(tables, batch, ctx, pause, tables.accounts)


def bulk_model(tables, batch, ctx, pause):
    _bulk_update(tables, batch, ctx, pause, tables.Account)


def bulk_other_table(tables, batch, ctx, pause):
    cents, paid = dict(ctx.db.execute(tables.owners.select()).all()), Counter()
    for row in _one_by_one(batch, pause):
        paid[row.owner_id] += row.number
    ctx.update(tables.owners.name, [{"id": n, "cents": cents[n] + paid[n]} for n in sorted(paid)])


def bulk_move(tables, batch, ctx, pause):
    _bulk_update(
        tables, batch, ctx, pause, tables.accounts, tier=lambda row: min(row.tier + 1, TOP_TIER)
    )


def bulk_insert_into_source(tables, batch, ctx, pause):
    bulk_write_back(tables, batch, ctx, pause)
    numbers = (row.number + OFFSPRING for row in batch if row.number < 3 * OFFSPRING)
    ctx.insert(tables.accounts, map(tables.new_account, numbers))


def other_table(tables, batch, ctx, pause):
    owners = tables.owners
    for row in batch:
        cents = ctx.db.scalar(sa.select(owners.c.cents).where(owners.c.id == row.owner_id))
        pause([row.number])
        ctx.db.execute(
            owners.update().where(owners.c.id == row.owner_id).values(cents=cents + row.number)
        )


def _write_owner(tables, ctx, owner_id, cents):
    ctx.db.execute(tables.owners.update().where(tables.owners.c.id == owner_id).values(cents=cents))


def parent_write_back(tables, batch, ctx, pause):
    (owner,) = ctx.parents
    paid = sum(row.number for row in _one_by_one(batch, pause))
    _write_owner(tables, ctx, owner.id, owner.cents + paid)


def joined_write_back(tables, batch, ctx, pause):
    paid = Counter()
    for row in _one_by_one(batch, pause):
        paid[row.owner_id, row.owner_cents] += row.number
    for (owner_id, cents), more in sorted(paid.items()):
        _write_owner(tables, ctx, owner_id, cents + more)


def session_get(tables, batch, ctx, pause):
    for row in batch:
        owner = ctx.session.get(tables.Owner, row.owner_id)
        pause([row.number])
        owner.cents += row.number


def upsert(tables, batch, ctx, pause):
    owners = tables.owners
    dialect = getattr(sa.dialects, ctx.db.dialect.name)
    for row in batch:
        query = sa.text(f"select sum(cents) from {owners.name} o where o.id = :id")
        cents = int(ctx.db.scalar(query, {"id": row.owner_id})) + row.number
        pause([row.number])
        insert = dialect.insert(owners).values(id=row.owner_id, cents=cents)
        if ctx.db.dialect.name == "mysql":
            ctx.db.execute(insert.on_duplicate_key_update(cents=cents))
        else:
            ctx.db.execute(
                insert.on_conflict_do_update(index_elements=["id"], set_={"cents": cents})
            )


def in_savepoints(tables, batch, ctx, pause):
    """The first write is undone, and its lock with it."""
    for row in batch:
        with ctx.db.begin_nested() as savepoint:
            _update(tables, ctx, row, cents=0)
            savepoint.rollback()
        pause([row.number])
        with ctx.db.begin_nested():
            _update(tables, ctx, row, cents=grown(row.cents))


def read_in_savepoint(tables, batch, ctx, pause):
    """It keeps a value that it read inside a savepoint, whose locks go when it rolls back."""
    owners = tables.owners
    for row in batch:
        with ctx.db.begin_nested() as savepoint:
            ctx.db.execute(owners.update().where(owners.c.id < 0).values(cents=0))
            cents = ctx.db.scalar(sa.select(owners.c.cents).where(owners.c.id == row.owner_id))
            savepoint.rollback()
        pause([row.number])
        _write_owner(tables, ctx, row.owner_id, cents + row.number)


def read_again(tables, batch, ctx, pause):
    """It never looks at the batch, and reads its rows for itself."""
    accounts = tables.accounts
    rows = ctx.db.execute(sa.select(accounts.c.number, accounts.c.cents).where(batch.where)).all()
    for row in _one_by_one(rows, pause):
        _update(tables, ctx, row, cents=grown(row.cents))


def set_update(tables, batch, ctx, pause):
    """Its first statement takes the rows out of the source's filter."""
    accounts = tables.accounts
    pause(batch.where)
    ctx.db.execute(accounts.update().where(batch.where).values(state="closed"))
    ctx.db.execute(accounts.update().where(batch.where).values(cents=grown(accounts.c.cents)))


def set_update_of_groups(tables, batch, ctx, pause):
    accounts = tables.accounts
    pause(batch.where)
    ctx.db.execute(accounts.update().where(batch.where).values(cents=grown(accounts.c.cents)))


def set_delete(tables, batch, ctx, pause):
    pause(batch.where)
    ctx.db.execute(tables.accounts.delete().where(batch.where))


def sweep_to_owner(tables, batch, ctx, pause):
    owners, rows = tables.owners, list(batch)
    pause(batch.where)
    for row in rows:
        owner = owners.update().where(owners.c.id == row.owner_id)
        ctx.db.execute(owner.values(cents=owners.c.cents + row.cents))
    ctx.db.execute(tables.accounts.update().where(batch.where).values(cents=0))


def move_by_column(tables, batch, ctx, pause):
    for row in _one_by_one(batch, pause):
        _update(tables, ctx, row, tier=min(row.tier + 1, TOP_TIER), cents=grown(row.cents))


def move_key(tables, batch, ctx, pause):
    for row in _one_by_one(batch, pause):
        _update(tables, ctx, row, **tables.key(row.number + OFFSPRING), cents=grown(row.cents))


def insert_into_source(tables, batch, ctx, pause):
    for row in _one_by_one(batch, pause):
        _update(tables, ctx, row, cents=grown(row.cents))
        if row.number < 3 * OFFSPRING:  # so that a run which meets its own rows still ends
            ctx.db.execute(tables.accounts.insert(), tables.new_account(row.number + OFFSPRING))


def insert_for_next_owner(tables, batch, ctx, pause):
    for row in _one_by_one(batch, pause):
        _update(tables, ctx, row, cents=grown(row.cents))
        if row.number < 3 * OFFSPRING:
            ctx.db.execute(tables.accounts.insert(), _for_next_owner(tables, row.number))


def move_to_next_owner(tables, batch, ctx, pause):
    for row in _one_by_one(batch, pause):
        _update(tables, ctx, row, owner_id=(row.owner_id + 1) % OWNERS, cents=grown(row.cents))


_ANY = (*ROWS, *OBJECTS)
_ON_OWNER = {"deposit": "owner", "writes_source": False}
STYLES = {
    "ORM attribute": Style(orm_attribute, grow, OBJECTS),
    "ORM JSON in place": Style(orm_json, grow_wallet, OBJECTS, "wallet"),
    "ORM lazy": Style(orm_relationship, pay_owner, OBJECTS, **_ON_OWNER),
    "ORM joined": Style(orm_relationship, pay_owner, ("joinedload",), **_ON_OWNER),
    "ORM selectin": Style(orm_relationship, pay_owner, ("selectinload",), **_ON_OWNER),
    "ORM delete": Style(orm_delete, delete_if_due, OBJECTS),
    "Core write-back": Style(core_write_back, grow, _ANY),
    "Core JSON in place": Style(core_json, grow_wallet, ("table", "join"), "wallet"),
    "text write-back": Style(text_write_back, grow, _ANY),
    "ctx.update": Style(bulk_write_back, grow, _ANY),
    "ctx.update of a model": Style(bulk_model, grow, _ANY),
    "ctx.update of another table": Style(bulk_other_table, pay_owner, _ANY, **_ON_OWNER),
    "ctx.update of by= column": Style(bulk_move, promote, _ANY, may_be_refused=True, walk="by"),
    "insert into source in bulk": Style(bulk_insert_into_source, beget, _ANY, may_be_refused=True),
    "other table": Style(other_table, pay_owner, _ANY, **_ON_OWNER),
    "parent write-back": Style(parent_write_back, pay_owner, _ANY, walk="then", **_ON_OWNER),
    "joined write-back": Style(joined_write_back, pay_owner, ("join",), **_ON_OWNER),
    "session.get": Style(session_get, pay_owner, _ANY, **_ON_OWNER),
    "upsert": Style(upsert, pay_owner, _ANY, **_ON_OWNER),
    "savepoints": Style(in_savepoints, grow, ROWS),
    "read in a savepoint": Style(read_in_savepoint, pay_owner, ROWS, **_ON_OWNER),
    "read again": Style(read_again, grow, _ANY),
    "set update": Style(set_update, close_and_grow, _ANY),
    "set update of groups": Style(set_update_of_groups, grow, ("group by",)),
    "set delete": Style(set_delete, delete, (*_ANY, "group by")),
    "sweep": Style(sweep_to_owner, sweep, ROWS),
    "sweep of groups": Style(sweep_to_owner, sweep, ("group by",)),
    "move by= column": Style(move_by_column, promote, _ANY, may_be_refused=True, walk="by"),
    "move key": Style(move_key, rekey, ROWS, may_be_refused=True),
    "insert into source": Style(insert_into_source, beget, _ANY, may_be_refused=True),
    "insert for another parent": Style(
        insert_for_next_owner, beget_for_next_owner, _ANY, may_be_refused=True, walk="then"
    ),
    "move to another parent": Style(move_to_next_owner, hand_on, _ANY, may_be_refused=True),
}
