"""Finds each server: from its environment URL, on its default local port, or in a container."""

import atexit
import functools
import os
import socket
import uuid
from contextlib import contextmanager

import pytest
import sqlalchemy as sa

LOCAL = {
    "postgres": "postgresql+psycopg://postgres@127.0.0.1:5432/postgres",
    "mariadb": "mysql+pymysql://root@127.0.0.1:3306/mysql",
    "rabbitmq": "amqp://guest:guest@127.0.0.1:5672/",
}


def variable(server):
    return f"FANFOLD_TEST_{server.upper()}_URL"


def listens(host, port):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def in_container(server):
    from testcontainers.mysql import MySqlContainer
    from testcontainers.postgres import PostgresContainer
    from testcontainers.rabbitmq import RabbitMqContainer

    container = {
        "postgres": lambda: PostgresContainer("postgres:15", driver="psycopg"),
        "mariadb": lambda: MySqlContainer("mariadb:10.11", dialect="pymysql", username="root"),
        "rabbitmq": lambda: RabbitMqContainer("rabbitmq:4"),
    }[server]()
    container.start()
    atexit.register(container.stop)
    if server != "rabbitmq":
        return container.get_connection_url()
    reach = container.get_connection_params()
    return f"amqp://guest:guest@{reach.host}:{reach.port}/"


@functools.cache
def find(server):
    """The server's URL, or None if there is no way to have one."""
    from docker.errors import DockerException

    if variable(server) in os.environ:
        return os.environ[variable(server)] or None
    local = sa.make_url(LOCAL[server])
    if listens(local.host, local.port):
        return LOCAL[server]
    try:
        return in_container(server)
    except DockerException:
        return None


def absence(server):
    return f"no {server}: set {variable(server)}, start it on its default port, or start Docker"


def lack(reason):
    """Leave a test out for want of a server or program, which CI never allows."""
    (pytest.fail if os.environ.get("FANFOLD_TEST_REQUIRE_SERVERS") else pytest.skip)(reason)


def require(server):
    return find(server) or lack(absence(server))


@contextmanager
def empty_database(kind, folder):
    """The URL of a new database of this kind, which is dropped afterwards."""
    name = f"fanfold_test_{uuid.uuid4().hex[:12]}"
    if kind == "sqlite":
        yield f"sqlite:///{folder / name}.db"
        return
    admin = sa.create_engine(require(kind), isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    with admin.connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name}")
    try:
        yield admin.url.set(database=name).render_as_string(hide_password=False)
    finally:
        with admin.connect() as connection:
            if kind == "postgres":
                connection.exec_driver_sql(f"DROP DATABASE {name} WITH (FORCE)")
            else:
                end_mariadb_sessions(connection, name)
                connection.exec_driver_sql(f"DROP DATABASE {name}")


def end_mariadb_sessions(connection, database):
    sessions = sa.text(
        "SELECT id FROM information_schema.processlist "
        "WHERE db = :database AND id <> CONNECTION_ID()"
    )
    for session in connection.scalars(sessions, {"database": database}).all():
        try:
            connection.exec_driver_sql(f"KILL {session}")
        except sa.exc.OperationalError:
            continue  # it ended by itself


def delete_queues(broker_url, namespace, queues=("default",)):
    import pika

    with pika.Connection(pika.URLParameters(broker_url)) as connection:
        channel = connection.channel()
        for lane in ("plan", *(f"work.{queue}" for queue in queues)):
            channel.queue_delete(f"{namespace}.{lane}")
        channel.exchange_delete(f"{namespace}.notifications")
