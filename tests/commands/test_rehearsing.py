import json
import signal

import sqlalchemy as sa

from tests.commands.conftest import ROWS, busy_pids
from tests.waiting import wait_until


def test_a_dry_run_warns_first_and_a_limit_pauses_a_real_one(alone):
    done = alone.run("run", "accrue", "--dry-run", "--limit", 16)
    assert done.returncode == 0
    assert done.output.startswith("Calls outside the database are real")
    for part in ("\nStatements\n", "16 updated", f"16 of {ROWS:,} done", "should take about"):
        assert part in done.output

    failed = alone.run("run", "picky", "--dry-run")
    assert failed.returncode == 1 and "9 of 10 done, 1 failed" in failed.output
    assert not any(bad in failed.output + failed.log for bad in ("\x1b", "hunter2", "\nforged"))
    assert json.loads(alone.run("run", "picky", "--dry-run", "--json").output)["items_failed"] == 1

    assert "outside its batch's transaction" in alone.run("run", "on_a_thread", "--dry-run").output

    limited = alone.run("run", "accrue", "--limit", 30)
    assert limited.returncode == 0 and "Run 1 of accrue is paused: 30 done" in limited.output


def test_ctrl_c_ends_a_dry_run_whose_handler_hangs(alone):
    hanging = alone.start("run", "hang", "--dry-run")
    wait_until(lambda: busy_pids(alone))
    hanging.send_signal(signal.SIGINT)
    assert hanging.wait(30) == 130 and "It was interrupted" in hanging.output
    with alone.engine.connect() as connection:
        assert connection.scalar(sa.text("SELECT count(*) FROM fanfold_runs")) == 0


def test_logs_follow_a_run_to_its_end_as_plain_text(alone):
    alone.run("trigger", "report")
    following = alone.start("logs", 1, "--follow")
    assert "has logged nothing" in alone.run("logs", 1).log
    alone.run("resume", 1, "--here")
    assert following.wait(30) == 0
    first, second = following.output.splitlines()
    assert " WARNING mine shard=" in first and first.endswith(r"in \x1b[31mred")
    assert second == "    at amqp://me:***@mq/"
    assert json.loads(alone.run("logs", 1, "--json").output)["batch"] == "committed"
    assert alone.run("logs", 2).returncode == 2


def test_a_run_with_no_slot_says_that_it_is_an_extra_one(make_fleet, tmp_path):
    (tmp_path / "nightly.py").write_text(
        "from fanfold import App, Cron\n"
        "app = App()\n"
        "app.job(name='pay', schedule=Cron('0 2 * * *', tz='UTC'))(lambda ctx: None)\n"
    )
    alone = make_fleet(app="nightly:app")
    assert "an extra run" in alone.run("run", "pay").log
    assert "an extra run" in alone.run("trigger", "pay").log
    for_a_slot = alone.run("trigger", "pay", "--slot", "2020-01-31")
    assert for_a_slot.returncode == 0 and "extra" not in for_a_slot.log
