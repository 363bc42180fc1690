"""Follows the tutorial line by line, with the tests' servers in place of the reader's."""

import shlex
import subprocess
import sys

import sqlalchemy as sa

from tests.manual.pages import blocks
from tests.own_servers import free_ports
from tests.processes import Processes

PAGE = "docs/tutorial.md"


def follow(script, fleet):
    for line in script.splitlines():
        program, *words = shlex.split(line, comments=True)
        if program == "export":
            assert fleet.environment[words[0].partition("=")[0]]
        elif program == "python":
            environment = {name: value for name, value in fleet.environment.items() if value}
            subprocess.run([sys.executable, *words], cwd=fleet.folder, env=environment, check=True)
        elif words[-1] == "&":
            fleet.start(*words[:-1], *(["--port", *free_ports(1)] if words[0] == "serve" else []))
        else:
            fleet.wait_until_joined()
            command = fleet.run(*words)
            assert command.returncode == 0, command.log


def paid_by_day(fleet):
    query = sa.text("SELECT COUNT(DISTINCT holding_id), SUM(cents) FROM ledger GROUP BY day")
    with fleet.engine.connect() as db:
        return db.execute(query).all()


def write_app(folder):
    [code] = blocks(PAGE, "python")
    (folder / "bank.py").write_text(code)


def test_one_process(tmp_path):
    write_app(tmp_path)
    with Processes("bank:app", tmp_path) as fleet:
        follow("".join(blocks(PAGE, "sh")[:-1]), fleet)
        assert paid_by_day(fleet) == [(20_000, 100_000)] * 2


def test_a_fleet(tmp_path, new_database, broker_url, namespace):
    write_app(tmp_path)
    with Processes(
        "bank:app", tmp_path, new_database("postgres"), broker_url, namespace, fresh=True
    ) as fleet:
        follow(blocks(PAGE, "sh")[-1], fleet)
        assert paid_by_day(fleet) == [(20_000, 100_000)]
