from urllib.parse import urlsplit

import pytest

from tests.own_servers import RabbitMQ
from tests.transport.conftest import LANE, Taker
from tests.waiting import wait_until


@pytest.fixture(scope="module")
def broker():
    with RabbitMQ(tls=True) as broker:
        yield broker


@pytest.fixture
def broker_url(broker):
    return broker.plain_url


def test_tls_carries_messages(connect, broker):
    transport = connect(broker.url)
    transport.publish(LANE, [1])
    assert Taker(transport).take() == 1


def test_an_unknown_certificate_is_not_trusted(connect, broker):
    transport = connect(urlsplit(broker.url)._replace(query="").geturl())
    transport.publish(LANE, [1])
    assert "CERTIFICATE_VERIFY_FAILED" in wait_until(lambda: transport.problem)


def test_a_wrong_password_is_named_but_not_shown(connect, broker_url, caplog):
    caplog.set_level("DEBUG")
    transport = connect(broker_url.replace(":guest@", ":hunter2@"))
    transport.publish(LANE, [1])
    problem = wait_until(lambda: transport.problem)
    assert "ACCESS_REFUSED" in problem
    assert "hunter2" not in problem + caplog.text


def test_a_memory_alarm_holds_up_messages_but_not_threads(connect, broker):
    transport = connect()
    thread = Taker(transport)
    transport.publish(LANE, [1, 2])
    assert transport.flush(30)
    broker.memory_alarm(True)
    try:
        wait_until(lambda: transport.notify("runs") or transport.problem)
        transport.publish(LANE, [3])
        assert "blocked" in transport.problem
        assert not transport.flush(30)
        assert [thread.take(), thread.take()] == [1, 2]
    finally:
        broker.memory_alarm(False)
    assert thread.take() == 3
    wait_until(lambda: transport.problem is None)


def test_messages_and_notifications_move_again_after_a_wipe(connect, broker):
    here, there = connect(), connect()
    heard = []
    there.listen(heard.append)
    thread = Taker(there)
    here.publish(LANE, [1])
    assert thread.take() == 1
    assert here.flush(30)
    thread.ask()
    broker.crash()
    assert "unreachable" in wait_until(lambda: there.problem)
    here.publish(LANE, [2])
    broker.wipe()
    assert thread.answer() == 2
    wait_until(lambda: here.notify("runs") or heard)
    wait_until(lambda: here.problem is there.problem is None)


def test_a_queue_made_just_before_a_crash_works_again(connect, broker, monkeypatch):
    monkeypatch.setattr("fanfold_shared.transport.rabbit_consumer.SUBSCRIBE_SECONDS", 1.5)
    transport = connect()
    transport.publish(LANE, [1])
    assert transport.flush(30)
    broker.crash()
    broker.start()
    thread = Taker(transport).ask()
    wait_until(lambda: transport.publish(LANE, [1]) or thread.has_answer())  # as the sweeper would
    assert thread.answer() == 1
    wait_until(lambda: transport.flush(30) and transport.problem is None)


def test_a_missing_permission_is_named(connect, broker):
    allow = ("rabbitmqctl", "set_permissions", "guest", ".*")
    broker._run(*allow, "^test-", ".*")
    try:
        transport = connect()

        def is_refused():
            transport.publish(LANE, [1])
            return "refuses this user" in (problem := transport.problem or "") and problem

        assert "access to exchange 'amq.default'" in wait_until(is_refused)
    finally:
        broker._run(*allow, ".*", ".*")
