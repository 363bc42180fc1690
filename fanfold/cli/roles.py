"""Commands that run a role until they are stopped."""

import logging
import re
import sys
from contextlib import ExitStack
from typing import Annotated

import typer

from fanfold.app import App
from fanfold.cli.console import (
    LogFormat,
    LogFormatOption,
    LogLevel,
    LogLevelOption,
    configure_logging,
)
from fanfold.cli.options import MOST_THREADS, AppOption, load_app, load_app_or_tables
from fanfold.cli.service import Service, collect_less_often, dashboard, require_database_url
from fanfold.hosting import health, signals
from fanfold.hosting.process import PLANNER_THREADS, WORKER_THREADS, Process
from fanfold.hosting.supervisor import Parent, Supervisor
from fanfold.scale import replicas
from fanfold_shared.model.errors import UsageError, unknown
from fanfold_shared.model.jobs import QUEUE_PATTERN

commands = typer.Typer()
log = logging.getLogger("fanfold")
LOOPBACK = "127.0.0.1"
WEB_PORT = 8000
MOST_PROCESSES = 256

Threads = Annotated[int, typer.Option(min=1, max=MOST_THREADS, help="Threads, for each queue.")]
Host = Annotated[str, typer.Option(help="The dashboard's. Beyond loopback, set FANFOLD_WEB_TOKEN.")]
HealthPort = Annotated[
    int | None,
    typer.Option(envvar="FANFOLD_HEALTH_PORT", min=1, max=65535, help="Serve /healthz here."),
]
HealthHost = Annotated[str, typer.Option(envvar="FANFOLD_HEALTH_HOST", help="Its address.")]


@commands.command()
def ticker(
    app: AppOption = None,
    health_port: HealthPort = None,
    health_host: HealthHost = LOOPBACK,
    log_format: LogFormatOption = LogFormat.text,
    log_level: LogLevelOption = LogLevel.info,
) -> None:
    """Fire schedules and recover from faults. Run two: one leads, and one stands by."""
    stop = _set_up_process(log_format, log_level)
    loaded = load_app(app)
    require_database_url(loaded, "ticker")
    process = Process(loaded.deployment).add_ticker()
    _service(loaded, process, health_host, health_port).run("ticker", stop)


@commands.command()
def planner(
    app: AppOption = None,
    threads: Annotated[int, typer.Option(min=1, max=MOST_THREADS)] = PLANNER_THREADS,
    health_port: HealthPort = None,
    health_host: HealthHost = LOOPBACK,
    log_format: LogFormatOption = LogFormat.text,
    log_level: LogLevelOption = LogLevel.info,
) -> None:
    """Cut runs into shards."""
    stop = _set_up_process(log_format, log_level)
    loaded = load_app(app)
    require_database_url(loaded, "planner")
    process = Process(loaded.deployment).add_planner(threads)
    _service(loaded, process, health_host, health_port).run("planner", stop)


@commands.command()
def worker(
    app: AppOption = None,
    threads: Threads = WORKER_THREADS,
    processes: Annotated[
        str | None,
        typer.Option(metavar="N|MIN:MAX", help="Keep N children, or as many as the work needs."),
    ] = None,
    queue: Annotated[
        list[str] | None, typer.Option(help="A queue to serve, instead of 'default'. Repeatable.")
    ] = None,
    health_port: HealthPort = None,
    health_host: HealthHost = LOOPBACK,
    log_format: LogFormatOption = LogFormat.text,
    log_level: LogLevelOption = LogLevel.info,
    parent_pipe: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Do shards: call the jobs' handlers, and commit their progress."""
    stop = _set_up_process(log_format, log_level)
    sizes = None if processes is None else _parse_processes(processes)
    parent = None
    if parent_pipe is not None:
        # A child gets Ctrl-C twice, from the terminal and from its parent, so a second signal must
        # not end it at once.
        signals.on_every_signal(lambda number: stop.set())
        parent, health_port = Parent(parent_pipe, stop.set), None
    loaded = load_app(app)
    require_database_url(loaded, "worker")
    queues = list(dict.fromkeys(queue or ["default"]))
    _check_queues(loaded, queues)
    roles: Process | Supervisor
    if sizes:
        command = [
            *(sys.executable, "-m", "fanfold", "worker", f"--app={app}", f"--threads={threads}"),
            *(f"--log-format={log_format}", f"--log-level={log_level}"),
            *(f"--queue={name}" for name in queues),
        ]
        roles = Supervisor(command, sizes, lambda: _replicas(loaded, queues, threads))
        signals.on_signal(stop.set, before_exit=roles.kill)
    else:
        roles = Process(loaded.deployment).add_worker(threads, queues)
        collect_less_often()
    service = _service(loaded, roles, health_host, health_port)
    if parent:
        parent.report(service.problem)
    service.run("supervisor" if sizes else "worker", stop)


@commands.command()
def web(
    app: AppOption = None,
    host: Host = LOOPBACK,
    port: Annotated[int, typer.Option(min=1, max=65535)] = WEB_PORT,
    health_port: HealthPort = None,
    health_host: HealthHost = LOOPBACK,
    log_format: LogFormatOption = LogFormat.text,
    log_level: LogLevelOption = LogLevel.info,
) -> None:
    """Serve the dashboard, its JSON API and the metrics."""
    from fanfold.web import check_address

    stop = _set_up_process(log_format, log_level)
    loaded = load_app_or_tables(app)
    require_database_url(loaded, "web")
    check_address(loaded, host)
    health.listen(host, port, "--port").close()
    service = _service(loaded, None, health_host, health_port)
    with dashboard(loaded, host, port, on_failure=stop.set):
        service.run("dashboard", stop)


@commands.command()
def serve(
    app: AppOption = None,
    threads: Threads = WORKER_THREADS,
    host: Host = LOOPBACK,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help=f"The dashboard's, or else {WEB_PORT}.")
    ] = None,
    health_port: HealthPort = None,
    health_host: HealthHost = LOOPBACK,
    log_format: LogFormatOption = LogFormat.text,
    log_level: LogLevelOption = LogLevel.info,
) -> None:
    """Be the whole fleet in one process: ticker, planner, worker and dashboard."""
    from fanfold.web import check_address

    stop = _set_up_process(log_format, log_level)
    loaded = load_app(app)
    check_address(loaded, host)
    queues = sorted(_queues_of(loaded) or {"default"})
    process = Process(loaded.deployment).add_ticker().add_planner().add_worker(threads, queues)
    service = _service(loaded, process, health_host, health_port)
    collect_less_often()
    with ExitStack() as stack:
        try:
            health.listen(host, port or WEB_PORT, "--port").close()
        except UsageError as error:
            if port:
                raise
            log.warning("The jobs run, but with no dashboard. %s", error)
        else:
            stack.enter_context(dashboard(loaded, host, port or WEB_PORT, on_failure=lambda: None))
        service.run("fleet", stop)


def _set_up_process(log_format: LogFormat, log_level: LogLevel) -> signals.Stop:
    """Set up logging and signals, and return the flag that the first signal sets."""
    configure_logging(log_format, log_level)
    stop = signals.Stop()
    signals.on_signal(stop.set)
    return stop


def _service(app: App, roles: Process | Supervisor | None, host: str, port: int | None) -> Service:
    service = Service(app, roles)
    if port:
        health.serve(host, port, service.problem)
    return service


def _parse_processes(text: str) -> range:
    if found := re.fullmatch(r"(\d{1,6})(?::(\d{1,6}))?", text):
        least, most = int(found[1]), int(found[2] or found[1])
        if max(least, 1) <= most <= MOST_PROCESSES:
            return range(least, most + 1)
    raise UsageError(
        f"--processes takes a number from 1 to {MOST_PROCESSES}, or MIN:MAX as in 0:8, "
        f"not {text!r}."
    )


def _queues_of(app: App) -> set[str]:
    return {job.options.queue for job in app.deployment.jobs.values()}


def _check_queues(app: App, queues: list[str]) -> None:
    for name in queues:
        if not re.fullmatch(QUEUE_PATTERN, name):
            raise UsageError(
                f"--queue takes one name of up to 64 letters, digits, '.', '_' or '-', not "
                f"{name!r}. Repeat the option for more queues."
            )
        if name not in _queues_of(app):
            log.warning("No job of this app uses it. %s", unknown("queue", name, _queues_of(app)))


def _replicas(app: App, queues: list[str], threads: int) -> int:
    # Each child has threads for every queue, so the busiest queue decides.
    return max(replicas(app.store, queue, threads) for queue in queues)
