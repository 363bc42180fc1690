"""What is lost between SQL and the broker is made up for, and what comes twice does nothing."""

import pika
import pytest

from tests.proxy import Proxy
from tests.waiting import wait_until

WORK = "SELECT id FROM fanfold_shards WHERE kind = 'work' AND state = 'queued'"


@pytest.fixture
def site(make_site, new_database, own_broker):
    return make_site(new_database("postgres", migrated=True), broker_url=own_broker.url)


def test_the_broker_is_wiped_while_shards_are_queued(site, own_broker):
    site.start(workers=0)
    run = site.touch()
    wait_until(lambda: site.query(WORK))
    own_broker.wipe()
    site.start(dispatchers=False)
    site.assert_exact(run)


def test_the_broker_restarts_in_mid_run(site, own_broker):
    site.start(workers=2)
    first = site.touch(hold_at=100)
    site.holder()
    own_broker.stop()
    try:
        site.let_go()
        second = site.app.trigger("gains_a_hook")
        site.wait_for_reason(second, "broker")
        second.cancel()
    finally:
        own_broker.start()
    site.assert_exact(first)


def test_a_memory_alarm_is_named_while_it_stalls_the_run(site, own_broker):
    site.start()
    own_broker.memory_alarm(True)
    try:
        run = site.touch()
        site.wait_for_reason(run, "broker")
    finally:
        own_broker.memory_alarm(False)
    site.assert_exact(run)


def test_garbled_and_stray_messages_are_dropped(site, own_broker, namespace):
    [worker] = site.start()
    garbled = [b"", b'{"shard": 1', b"\xff\xfe", b"9" * 400]
    with pika.Connection(pika.URLParameters(own_broker.url)) as connection:
        channel = connection.channel()

        def are_logged():  # sent again, since the queues may not be there yet
            for lane in ("plan", "work.default"):
                for body in [*garbled, b"987654321", b"9" * 19, b"-1"]:
                    channel.basic_publish("", f"{namespace}.{lane}", body)
            return worker.output().count("Dropped a message") >= len(garbled)

        wait_until(are_logged)
    site.assert_exact(site.touch())
    assert all(member.exit_code is None for member in site.fleet.members)
    assert not any("Traceback" in member.output() for member in site.fleet.members)


@pytest.mark.parametrize("kind", ["postgres", "mariadb"])
def test_the_replies_to_a_checkpoint_a_split_and_a_hook_are_lost(make_site, database_url):
    with Proxy(database_url) as proxy:
        site = make_site(database_url, rows=1000)
        site.start(workers=0)  # so that the plan's replies are not the ones lost
        for commit in ("UPDATE holdings", "INSERT INTO fanfold_shards.*", "INSERT INTO notes"):
            proxy.lose_reply(commit)
        # Planned before the slots come, it has too few shards for them, and so must split.
        run = site.touch(row_seconds=0.01)
        wait_until(lambda: site.query("SELECT id FROM fanfold_shards WHERE origin = 'plan'"))
        site.start(threads=6, dispatchers=False, FANFOLD_DATABASE_URL=proxy.url)
        site.assert_exact(run)
        assert proxy.lost_replies == 3
        assert site.query("SELECT id FROM fanfold_shards WHERE origin = 'split'")


def test_the_reply_to_a_receipt_is_lost(make_site, new_database):
    ledger_url = new_database("mariadb")
    with Proxy(ledger_url) as proxy:
        site = make_site(new_database("postgres", migrated=True), ledger_url=ledger_url)
        site.start(FAULTS_LEDGER_URL=proxy.url)
        proxy.lose_reply("UPDATE holdings", times=3)
        proxy.lose_reply("INSERT INTO notes")
        site.assert_exact(site.touch())
        assert proxy.lost_replies == 4
