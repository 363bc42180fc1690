import logging
import queue
import threading
import traceback

import pytest

from fanfold_shared.model.errors import UsageError
from fanfold_shared.transport.rabbit import RabbitTransport, parse_hosts
from fanfold_shared.transport.rabbit_publisher import MOST_WAITING
from tests.proxy import Proxy
from tests.transport.conftest import LANE, Taker
from tests.waiting import wait_until


def test_a_busy_thread_is_given_no_second_shard(connect, admin):
    transport = connect()
    busy, free = Taker(transport), Taker(transport)
    transport.publish(LANE, [1, 2, 3, 4])
    assert busy.take() == 1
    assert [free.take() for _ in range(3)] == [2, 3, 4]


def test_a_thread_that_steps_aside_is_kept_no_message(connect):
    transport = connect()
    thread = Taker(transport)
    thread.ask()
    transport.publish(LANE, [1])
    assert thread.answer() == 1
    with pytest.raises(TimeoutError):
        thread.inbox.take(0.05)
    thread.inbox.step_aside()
    transport.publish(LANE, [2])
    assert Taker(transport).take() == 2
    transport.publish(LANE, [3])
    assert thread.take() == 3


def test_256_threads_take_one_shard_each(connect):
    transport = connect()
    threads = [Taker(transport).ask() for _ in range(256)]
    transport.publish(LANE, range(256))
    assert sorted(thread.answer() for thread in threads) == list(range(256))


def test_a_client_connects_at_its_first_message_and_only_once(connect, proxy, admin):
    transport = connect(proxy.url)
    assert transport.flush(1)
    assert proxy.connections == 0
    transport.publish(LANE, range(2500))
    assert transport.flush(30)
    assert proxy.connections == 1
    wait_until(lambda: admin.counts() == (2500, 0))
    transport.close()
    wait_until(lambda: proxy.connections == 0)


def test_closing_sends_what_was_just_published(connect):
    client = connect()
    client.publish(LANE, [7])
    client.close()
    assert Taker(connect()).take() == 7


def test_bad_messages_are_logged_and_dropped(connect, admin, caplog):
    bad = [b"", b"\xff\xfe", b'{"id": 1', b"1\n", b"1_0", b"%d" % 2**63, b"9" * 5000]
    admin.counts()
    for body in [*bad, b"%d" % (2**63 - 1)]:
        admin.channel.basic_publish("", admin.queue, body)
    assert Taker(connect()).take() == 2**63 - 1
    assert caplog.text.count("Dropped a message") == len(bad)


def test_a_queue_deleted_under_a_consumer_comes_back(connect, admin):
    transport = connect()
    busy, idle = Taker(transport), Taker(transport)
    transport.publish(LANE, [1])
    assert busy.take() == 1
    idle.ask()
    wait_until(lambda: admin.counts() == (0, 2))
    admin.channel.queue_delete(admin.queue)
    transport.publish(LANE, [2, 3])
    assert {idle.answer(), busy.take()} == {2, 3}


def test_a_queue_deleted_under_a_publisher_comes_back(connect, admin):
    transport = connect()
    transport.publish(LANE, [1])
    assert transport.flush(30)
    admin.channel.queue_delete(admin.queue)
    transport.publish(LANE, [2])
    assert transport.flush(30)
    assert Taker(transport).take() == 2


def test_a_refused_queue_is_named_and_stops_no_other_lane(connect, admin):
    admin.channel.queue_declare(admin.queue, durable=True, arguments={"x-queue-type": "classic"})
    transport = connect()
    refused = Taker(transport).ask()
    transport.publish(LANE, [1])
    transport.publish("plan", [2])
    assert Taker(transport, "plan").take() == 2
    assert admin.queue in wait_until(lambda: transport.problem)
    admin.channel.queue_delete(admin.queue)
    assert refused.answer() == 1
    wait_until(lambda: transport.problem is None)


def test_after_a_cut_only_waiting_threads_subscribe(connect, proxy, admin):
    transport = connect(proxy.url)
    busy, idle = Taker(transport), Taker(transport)
    transport.publish(LANE, [1])
    assert busy.take() == 1
    assert transport.flush(30)
    idle.ask()
    proxy.cut()
    assert idle.answer() == 1  # unacknowledged, so it comes again
    transport.publish(LANE, [2])
    wait_until(lambda: admin.counts() == (1, 1))
    assert busy.take() == 2


def test_messages_wait_once_each_while_the_broker_is_away(connect, proxy, admin, caplog):
    caplog.set_level(logging.INFO)
    proxy.down()
    transport = connect(proxy.url)
    for _ in range(3):
        transport.publish(LANE, [1, 2])
    assert not transport.flush(30)
    assert "unreachable" in transport.problem
    proxy.up()
    wait_until(lambda: transport.flush(30))
    assert transport.problem is None
    wait_until(lambda: admin.counts() == (2, 0))
    assert [record.levelname for record in caplog.records] == ["WARNING", "INFO"]


def test_the_backlog_is_bounded_and_flush_owns_up(connect, proxy, admin):
    proxy.down()
    transport = connect(proxy.url)
    transport.publish(LANE, range(2 * MOST_WAITING))
    wait_until(lambda: transport.problem)
    proxy.up()
    wait_until(lambda: transport.problem is None)
    assert not transport.flush(60)
    wait_until(lambda: admin.counts() == (MOST_WAITING, 0))


def test_the_next_host_takes_over(connect, proxy, broker_url):
    with Proxy(broker_url) as second:
        proxy.down()
        transport = connect(f"{proxy.url}, {second.url}")
        thread = Taker(transport)
        transport.publish(LANE, [1])
        assert thread.take() == 1
        assert second.connections == 2
        proxy.up()
        second.down()
        transport.publish(LANE, [2])
        wait_until(lambda: thread.take() == 2)
        assert proxy.connections == 2


def test_a_long_held_delivery_is_acknowledged_and_brings_no_other(connect, admin):
    transport = connect(longest_hold=0.1)
    thread = Taker(transport)
    transport.publish(LANE, [1, 2])
    assert thread.take() == 1
    wait_until(lambda: admin.counts() == (1, 0))
    assert thread.take() == 2
    transport.close()
    transport = connect()
    transport.publish(LANE, [3])
    assert Taker(transport).take() == 3


def test_closing_inboxes_loses_no_shard(connect):
    transport = connect()
    taken = []
    for shard_id in range(20):
        thread = Taker(transport).ask()
        transport.publish(LANE, [shard_id])
        if shard_id % 2:
            assert transport.flush(30)
        thread.inbox.close()
        taken.append(thread.answer())
        assert thread.inbox.take() is None
    survivor = Taker(transport)
    taken = [each for each in taken if each is not None]
    taken += [survivor.take() for _ in range(20 - len(taken))]
    assert sorted(taken) == list(range(20))


def test_a_private_lane_lives_only_with_its_consumer(connect, admin, namespace):
    client, worker = connect(), connect(longest_hold=0.1)
    client.publish("work@a", [1])
    assert client.flush(30)
    thread = Taker(worker, "work@a").ask()
    wait_until(lambda: client.publish("work@a", [2]) or thread.has_answer())
    assert thread.answer() == 2
    wait_until(lambda: thread.inbox.consumer_tag is None)  # held too long, so the queue went
    thread.ask()
    wait_until(lambda: client.publish("work@a", [3]) or thread.has_answer())
    assert thread.answer() in (2, 3)
    worker.close()
    # Another connection could not claim the name if the queue were still there.
    assert admin.channel.queue_declare(f"{namespace}.work@a", exclusive=True)


def test_a_notification_reaches_each_process_once(connect):
    here, there = connect(), connect()
    heard_here, heard_there = [], []
    here.listen(heard_here.append)
    there.listen(heard_there.append)
    wait_until(lambda: here.notify("hello") or "hello" in heard_there)
    wait_until(lambda: there.notify("hi") or "hi" in heard_here)
    here.notify("run 7 é")
    wait_until(lambda: "run 7 é" in heard_there)
    there.notify("last")
    wait_until(lambda: "last" in heard_here)
    assert heard_here.count("run 7 é") == heard_there.count("run 7 é") == 1


def test_own_listeners_are_notified_with_the_broker_away(connect, proxy):
    proxy.down()
    transport = connect(proxy.url)
    heard = queue.SimpleQueue()
    transport.listen(lambda topic: 1 / 0)
    transport.listen(heard.put)
    transport.notify("runs")
    assert heard.get_nowait() == "runs"


def test_closing_wakes_threads_and_leaves_no_thread(connect, proxy):
    before = set(threading.enumerate())
    transport = connect(proxy.url)
    transport.listen(print)
    thread = Taker(transport).ask()
    wait_until(lambda: proxy.connections == 2)
    assert all(thread.daemon for thread in set(threading.enumerate()) - before)
    transport.close()
    assert thread.answer() is None
    assert transport.inbox(LANE).take() is None
    wait_until(lambda: set(threading.enumerate()) <= before)


def test_a_password_shows_in_no_log_or_problem(connect, proxy, caplog):
    caplog.set_level(logging.DEBUG)
    proxy.down()
    transport = connect(f"amqp://guest:hunter2@127.0.0.1:{proxy.port}/")
    transport.publish(LANE, [1])
    problem = wait_until(lambda: transport.problem)
    assert f"127.0.0.1:{proxy.port}" in problem
    assert problem in caplog.text
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize(
    "url",
    [
        "",
        "u:hunter2@host",
        "redis://u:hunter2@host",
        "amqp://u:hunter2",
        "amqp://u:hunter2@",
        "amqp://u:12/hunter2@host",
        "amqp://u:12?hunter2@host",
        "amqp://u:[hunter2]@host",
        "amqp://u:hunter2@host:99999",
        "amqp://u:hunter2@host,other",
        "amqp://u:hunter2@host, http://other",
        "amqp://u:hunter2@host/?hunter2=1",
        "amqps://host/?ssl_options={'password':'hunter2'",
        "amqps://host/?ssl_options={'password':'hunter2','ca_certs':'no-such.pem'}",
    ],
)
def test_a_malformed_url_is_refused_without_its_password(url):
    with pytest.raises(UsageError, match="URL") as refusal:
        RabbitTransport(url, "test")
    assert "hunter2" not in "".join(traceback.format_exception(refusal.value))


def test_hosts_are_split_at_commas_semicolons_and_spaces():
    hosts = parse_hosts(" amqp://u:a,b;c@one,amqps://two/%2F; amqp://three:1/v\namqp://[::1],")
    assert [(host.host, host.port) for host in hosts] == [
        ("one", 5672),
        ("two", 5671),
        ("three", 1),
        ("::1", 5672),
    ]
    assert hosts[0].credentials.password == "a,b;c"


def test_a_name_too_long_for_the_broker_is_refused(connect):
    with pytest.raises(UsageError, match="255 bytes"):
        connect().publish("work." + "x" * 255, [1])
