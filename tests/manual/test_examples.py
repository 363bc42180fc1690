import os
import re
import subprocess
import sys

import pytest

from tests.processes import ROOT


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("interest", "Each of 50 users was paid the exact sum, rounded once."),
        ("orders", "Each pending order had exactly one attempt at payment a minute."),
        ("statement", "Those are the statement's three mistakes, and nothing else differs."),
    ],
)
def test_an_example_runs_in_any_folder_and_checks_itself(name, verdict, tmp_path):
    command = [sys.executable, ROOT / "examples" / f"{name}.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[-1:]) == (0, [verdict]), done.stderr


def test_interest_is_exact_on_a_fleet_while_deposits_arrive(new_database, tmp_path):
    names = ["FANFOLD_DATABASE", "FUND_EAST", "FUND_WEST", "FUND_BOOKS"]
    environment = os.environ | {f"{name}_URL": new_database("postgres") for name in names}
    command = [sys.executable, ROOT / "examples" / "interest.py", "--fleet"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(r"^[1-9][\d,]* cents were deposited meanwhile, and none", done.stdout, re.M)
