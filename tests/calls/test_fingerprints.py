"""Any change that a call could see changes its row's fingerprint, and nothing else does."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import sqlalchemy as sa
from pydantic import SecretStr
from sqlalchemy import orm

from fanfold_workers.calls.fingerprints import fingerprints


class Base(orm.MappedAsDataclass, orm.DeclarativeBase):
    pass


class Employee(Base):
    __tablename__ = "employees"

    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    notes: orm.Mapped[str]
    manager_id: orm.Mapped[int | None] = orm.mapped_column(sa.ForeignKey("employees.id"))
    manager: orm.Mapped["Employee"] = orm.relationship(remote_side="Employee.id", init=False)


@dataclass
class Tree:
    below: object


def of(item):
    return fingerprints(SimpleNamespace(items=[item], can_change=True))[0][0]


@pytest.mark.parametrize(
    "holding",
    [
        lambda n: np.array([0] * 1000 + [n] + [0] * 1000),
        lambda n: memoryview(bytes([n])),
        lambda n: SecretStr(str(n)),
        lambda n: Tree(Tree({"a": [{n}]})),
        lambda n: f"\ud800{n}",
        lambda n: [1, "1"][n],
    ],
)
def test_values_are_compared_whole(holding):
    first, again, other = ((holding(n),) for n in (0, 0, 1))
    assert of(first) == of(again) != of(other)


@pytest.mark.parametrize(
    "select",
    [
        sa.select(Employee),
        sa.select(Employee.notes, Employee.id),
        sa.select(Employee).options(orm.joinedload(Employee.manager)),
    ],
)
def test_a_row_of_the_orm_has_one_fingerprint_in_any_page(select):
    engine = sa.create_engine("sqlite://")
    Base.metadata.create_all(engine)

    def read(*where):
        with orm.Session(engine) as session:
            rows = session.execute(select.where(*where).order_by(Employee.id)).all()
        return of(rows[-1])

    with orm.Session(engine) as session, session.begin():
        session.add_all(Employee(n, "a" * 2001, n - 1 or None) for n in (1, 2, 3))
    before = read()
    assert read(Employee.id == 3) == before
    with engine.begin() as connection:
        connection.execute(sa.update(Employee).values(notes="b".center(2001, "a")))
    assert read() != before
    engine.dispose()
