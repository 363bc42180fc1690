"""Private servers for tests that crash, wipe or starve them.

Each is a context manager, runs in a temporary folder on free loopback ports, and keeps its `url`
through `stop()`, `crash()` and `start()`. With `tls=True` that URL insists on TLS, and trusts the
throwaway certificate at `certificate`.
"""

import glob
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import urlencode

import psutil
import sqlalchemy as sa

from tests import servers
from tests.waiting import wait_until

# Debian keeps these off the PATH, or puts wrappers there that act on the machine's own server.
FOLDERS = ["/usr/lib/rabbitmq/bin", *sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)]


def program(name):
    path = os.pathsep.join([*FOLDERS, os.environ["PATH"], "/usr/sbin"])
    return shutil.which(name, path=path) or servers.lack(f"{name} is not installed")


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


def kill_tree(process):
    """SIGKILL a process and all that descend from it, and wait until they are gone."""
    if process.poll() is not None:
        return
    process.send_signal(signal.SIGSTOP)  # so that it starts no more
    family = psutil.Process(process.pid).children(recursive=True)
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.kill()
    process.wait()
    wait_until(lambda: not any(map(is_alive, family)))


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Server:
    stop_signal = signal.SIGTERM

    def __init__(self, tls=False):
        self.tls = tls
        self.process = None
        # PostgreSQL and PgBouncer refuse to run as root.
        self._user = pwd.getpwnam("nobody") if os.geteuid() == 0 else None

    def __enter__(self):
        with ExitStack() as cleanup:
            self._cleanup = cleanup
            self.folder = Path(tempfile.mkdtemp(prefix="fanfold-"))
            self._cleanup.callback(shutil.rmtree, self.folder)
            if self._user:
                os.chown(self.folder, self._user.pw_uid, self._user.pw_gid)
            self.environment = {"PATH": os.environ["PATH"], "HOME": str(self.folder)}
            self.environment["LANG"] = "C.UTF-8"
            self.log = self.folder / "output.log"
            self.data = self.folder / "data"
            self.certificate, self._key = self.folder / "cert.pem", self.folder / "key.pem"
            [self.port] = free_ports(1)
            if self.tls:
                self._make_certificate()
            self._set_up()
            self._cleanup.callback(self.crash)
            self.start()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def start(self):
        """Start it unless it is running, and wait until it takes connections."""
        if self.process is None or self.process.poll() is not None:
            self.process = self._spawn(*self._command())

        def is_ready():
            assert self.process.poll() is None, self.log.read_text(errors="replace")[-4000:]
            return self._answers()

        wait_until(is_ready, timeout=120)

    def stop(self):
        """Shut it down in good order."""
        self.process.send_signal(self.stop_signal)
        self.process.wait(60)

    def crash(self):
        """Kill it with no warning."""
        if self.process:
            kill_tree(self.process)

    def _answers(self):
        return servers.listens("127.0.0.1", self.port)

    def _spawn(self, name, *arguments):
        user = self._user
        identity = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []} if user else {}
        with self.log.open("ab") as log:
            return subprocess.Popen(
                [program(name), *map(str, arguments)],
                cwd=self.folder,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **identity,
            )

    def _run(self, *command):
        process = self._spawn(*command)
        try:
            assert process.wait(120) == 0, self.log.read_text(errors="replace")[-4000:]
        finally:
            kill_tree(process)

    def _write(self, name, *lines):
        path = self.folder / name
        path.write_text("".join(f"{line}\n" for line in lines))
        path.chmod(0o644)
        return path

    def _make_certificate(self):
        self._run(
            *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", 2),
            *("-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost,IP:127.0.0.1"),
            *("-keyout", self._key, "-out", self.certificate),
        )

    def _postgres_tls_query(self):
        return {"sslmode": "verify-full", "sslrootcert": str(self.certificate)} if self.tls else {}


class Database(Server):
    def _answers(self):
        try:
            with sa.create_engine(self.url, poolclass=sa.NullPool).connect():
                return True
        except sa.exc.OperationalError:
            return False


class Postgres(Database):
    """`url` is an empty database. Commits outlive `crash()`, since only processes die."""

    stop_signal = signal.SIGINT  # SIGTERM would wait for every client to leave

    def _set_up(self):
        self._run("initdb", "-D", self.data, "-U", "postgres", "-A", "trust", "--no-sync")
        query = urlencode(self._postgres_tls_query())
        self.url = f"postgresql+psycopg://postgres@127.0.0.1:{self.port}/postgres?{query}"
        self.url = self.url.rstrip("?")

    def _command(self):
        settings = {
            "port": self.port,
            "listen_addresses": "127.0.0.1",
            "unix_socket_directories": "",
            "max_connections": 300,
            "fsync": "off",
            "dynamic_shared_memory_type": "mmap",  # in the folder, so that a crash leaks none
        }
        if self.tls:
            settings |= {"ssl": "on", "ssl_cert_file": self.certificate, "ssl_key_file": self._key}
        return ["postgres", "-D", self.data, *(f"--{k}={v}" for k, v in settings.items())]

    def __exit__(self, *_):
        try:
            self.stop()  # only then does it free its System V shared memory
        finally:
            super().__exit__()


class Standby(Postgres):
    def __init__(self, primary):
        super().__init__()
        self._primary = primary

    def _set_up(self):
        source = f"host=127.0.0.1 port={self._primary.port} user=postgres"
        self._run("pg_basebackup", "-d", source, "-D", self.data, "-R", "-N", "-c", "fast")
        self.url = f"postgresql+psycopg://postgres@127.0.0.1:{self.port}/postgres"


class MariaDB(Database):
    """`url` is an empty database. Commits outlive `crash()`, since only processes die."""

    def _set_up(self):
        self._options = ["--no-defaults", f"--datadir={self.data}", "--innodb-log-file-size=16M"]
        self._options.append(f"--tmpdir={self.folder}")
        self._run(
            "mariadb-install-db",
            *self._options,
            "--auth-root-authentication-method=normal",
            "--skip-test-db",
        )
        self.url = f"mysql+pymysql://root@127.0.0.1:{self.port}/fanfold"
        if self.tls:
            self.url += "?" + urlencode({"ssl_ca": self.certificate})

    def _command(self):
        tls = [f"--ssl-cert={self.certificate}", f"--ssl-key={self._key}"]
        return [
            "mariadbd",
            *self._options,
            f"--port={self.port}",
            "--bind-address=127.0.0.1",
            f"--socket={self.folder / 'socket'}",
            f"--init-file={self._write('init.sql', 'CREATE DATABASE IF NOT EXISTS fanfold;')}",
            "--character-set-server=utf8mb4",
            "--max-connections=300",
            "--innodb-flush-log-at-trx-commit=2",
            *([*tls, "--require-secure-transport=ON"] if self.tls else []),
        ]


class PgBouncer(Database):
    """Pools `pool_size` connections to the database of `postgres_url`, in transaction mode."""

    def __init__(self, postgres_url, pool_size=5, tls=False):
        super().__init__(tls)
        self._target = sa.make_url(postgres_url)
        self._pool_size = pool_size

    def _set_up(self):
        target = self._target
        users = self._write("users.txt", f'"{target.username}" "{target.password or ""}"')
        tls = [
            "client_tls_sslmode = require",
            f"client_tls_cert_file = {self.certificate}",
            f"client_tls_key_file = {self._key}",
        ]
        self._settings = self._write(
            "pgbouncer.ini",
            "[databases]",
            f"* = host={target.host} port={target.port or 5432}",
            "[pgbouncer]",
            "listen_addr = 127.0.0.1",
            f"listen_port = {self.port}",
            "unix_socket_dir =",
            "auth_type = trust",
            f"auth_file = {users}",
            "pool_mode = transaction",
            f"default_pool_size = {self._pool_size}",
            "max_client_conn = 500",
            *(tls if self.tls else []),
        )
        url = target.set(host="127.0.0.1", port=self.port, query=self._postgres_tls_query())
        self.url = url.render_as_string(hide_password=False)

    def _command(self):
        return ["pgbouncer", self._settings]

    def stop(self):
        self.crash()  # it keeps no state, and which signal ends it at once differs by version


class RabbitMQ(Server):
    """With `tls=True`, `plain_url` is a second way in, without TLS."""

    def _set_up(self):
        mapper_port, node_port, self._tls_port, tool_port = free_ports(4)
        self.url = self.plain_url = f"amqp://guest:guest@127.0.0.1:{self.port}/"
        settings = [f"listeners.tcp.1 = 127.0.0.1:{self.port}", "log.console = true"]
        if self.tls:
            query = urlencode({"ssl_options": {"ca_certs": str(self.certificate)}})
            self.url = f"amqps://guest:guest@127.0.0.1:{self._tls_port}/?{query}"
            settings += [
                f"listeners.ssl.1 = 127.0.0.1:{self._tls_port}",
                f"ssl_options.certfile = {self.certificate}",
                f"ssl_options.keyfile = {self._key}",
            ]
        self.environment |= {
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(mapper_port),
            # No spinning while idle: the tests need the processors.
            "ERL_FLAGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1} "
            "+sbwt none +sbwtdcpu none +sbwtdio none",
            "RABBITMQ_NODENAME": f"fanfold{self.port}@localhost",
            "RABBITMQ_DIST_PORT": str(node_port),
            "RABBITMQ_CTL_DIST_PORT_MIN": str(tool_port),
            "RABBITMQ_CTL_DIST_PORT_MAX": str(tool_port),
            "RABBITMQ_CONF_ENV_FILE": str(self._write("rabbitmq-env.conf")),
            "RABBITMQ_CONFIG_FILE": str(self._write("rabbitmq.conf", *settings)),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(self._write("advanced.config", "[].")),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self._write("enabled_plugins", "[].")),
            "RABBITMQ_MNESIA_BASE": str(self.data),
            "RABBITMQ_LOG_BASE": str(self.folder),
        }
        # Erlang would otherwise join the machine's port mapper, or leave one of its own running.
        self._cleanup.callback(kill_tree, self._spawn("epmd"))
        wait_until(lambda: servers.listens("127.0.0.1", mapper_port))

    def _command(self):
        return ["rabbitmq-server"]

    def _answers(self):
        ports = [self.port, self._tls_port] if self.tls else [self.port]
        return all(servers.listens("127.0.0.1", port) for port in ports)

    def wipe(self):
        """Kill it, and start it again with no queue and no message."""
        self.crash()
        shutil.rmtree(self.data)
        self.start()

    def memory_alarm(self, on):
        """Block every connection that publishes, or let them go on. A restart ends it too."""
        self._run("rabbitmqctl", "set_vm_memory_high_watermark", "0.0000001" if on else "0.4")
