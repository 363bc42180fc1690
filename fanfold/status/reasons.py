"""Why a run, or the fleet, is not moving."""

from collections.abc import Collection, Iterator

from fanfold.status.fleet_state import SILENT_SECONDS, FleetState
from fanfold.status.models import Reason, format_duration, to_datetime
from fanfold.status.progress import Progress
from fanfold_shared.model import lanes
from fanfold_shared.model.pace import Pace
from fanfold_shared.store.reports import fleet as fleet_reports
from fanfold_shared.store.reports import runs, shards
from fanfold_shared.store.work.holds import PACE_CAUSES

STUCK_SECONDS = 10.0  # a batch that runs for longer is reported as a fault
_MOST_OF_A_KIND = 3
_ENDED_BY_THE_LEADER = {
    *("schedule", "start_time", "backoff", "held", "rest", "hours", "silent_node", "open_writers"),
}
_PACE_CURES = {
    "load": "It tries more by itself. If the database is the job's alone, set gentle=False.",
    "locks": "Have batches write different rows, as with by= on the column that they share.",
    "replica": "It speeds up by itself once the replica has caught up.",
}

NO_TICKER = Reason(
    code="no_ticker",
    message="No ticker leads, so schedules, delays and recovery from dead workers all wait.",
    cure="Start `fanfold ticker`, or `fanfold serve`.",
)


def of_run(progress: Progress) -> list[Reason]:
    """What holds the run up, faults first."""
    run, fleet = progress.run, progress.fleet
    if run.state == "paused":
        cure = f"Go on with `fanfold resume {run.id}`, or end it with `fanfold cancel {run.id}`."
        return [Reason(code="paused", message="It is paused.", cure=cure, is_fault=False)]
    if run.state == "waiting":
        reasons = list(_waiting(progress))
        needs_leader = not reasons
    elif run.state == "running":
        reasons = list(_running(progress))
        needs_leader = not reasons and not progress.running
    else:
        return []
    needs_leader |= any(reason.code in _ENDED_BY_THE_LEADER for reason in reasons)
    if needs_leader and not run.home and not fleet.leader:
        reasons.append(NO_TICKER)
    reasons[:0] = write_lock(fleet)
    return sorted(reasons, key=lambda reason: not reason.is_fault)


def of_fleet(fleet: FleetState) -> list[Reason]:
    reasons = [] if fleet.leader else [NO_TICKER]
    waited_on = (lane for lane, state in fleet.shards_on if state == "queued")
    reasons += [
        unserved(lane)
        for lane in sorted(waited_on)
        if not fleet.live.threads(lane) and not lanes.node_of(lane)
    ]
    return [
        *reasons,
        *write_lock(fleet),
        *broker_problems(fleet),
        *silent_nodes(fleet, fleet.nodes),
    ]


def write_lock(fleet: FleetState) -> list[Reason]:
    if not (write := fleet.long_write) or not write.activity["stack"]:
        return []
    reason = Reason(
        code="write_lock",
        message=f"The handler of run {write.run_id} has held SQLite's one write lock for "
        f"{format_duration(fleet.now - write.since)}. Until it returns, every other change waits.",
        cure=f"Wait, or use `fanfold cancel {write.run_id}`. To avoid this, do the slow work "
        "before the first use of ctx.db.",
        run_id=write.run_id,
        stack=write.activity["stack"],
    )
    return [reason]


def unserved(lane: str) -> Reason:
    if queue := lanes.queue_of(lane):
        message = f"No worker serves the queue {queue!r}."
        return Reason(
            code="no_worker", message=message, cure=f"Start `fanfold worker --queue {queue}`."
        )
    cure = "Start `fanfold planner`, or `fanfold serve`."
    return Reason(code="no_planner", message="No planner is running.", cure=cure)


def broker_problems(fleet: FleetState) -> list[Reason]:
    hosts: dict[str, set[str]] = {}
    for node in map(fleet.nodes.__getitem__, fleet.live.lanes):
        if node.problem:
            hosts.setdefault(node.problem, set()).add(node.host)
    return [
        Reason(
            code="broker",
            message=f"Messages are not moving on {', '.join(sorted(on)[:5])}: {problem}",
            cure="Check that RabbitMQ is up, and its alarms with `rabbitmq-diagnostics alarms`. "
            "Nothing is lost, and runs go on slowly until it is back.",
        )
        for problem, on in sorted(hosts.items())[:_MOST_OF_A_KIND]
    ]


def silent_nodes(fleet: FleetState, node_ids: Collection[str]) -> list[Reason]:
    nodes = [fleet.nodes[node_id] for node_id in sorted(node_ids) if node_id in fleet.nodes]
    return [
        Reason(
            code="silent_node",
            message=f"Process {node.pid} on {node.host} has been silent for "
            f"{format_duration(fleet.silence(node))}. "
            "It is dead, frozen or cut off from the database.",
            cure="The leading ticker gives its shards to others once its lease is over.",
        )
        for node in nodes
        if fleet.silence(node) > SILENT_SECONDS
    ][:_MOST_OF_A_KIND]


def _waiting(progress: Progress) -> Iterator[Reason]:
    run, fleet, max_runs = progress.run, progress.fleet, progress.settings.max_runs
    if run.waits_for and run.reason:
        cure = "A ticker releases it."
        yield Reason(code="schedule", message=run.reason, cure=cure, is_fault=False)
    elif run.start_at > fleet.now:
        yield Reason(
            code="start_time",
            message=f"It starts at {to_datetime(run.start_at):%Y-%m-%d %H:%M:%S} UTC, "
            f"in {format_duration(run.start_at - fleet.now)}.",
            cure="Wait, or cancel it and trigger it again.",
            is_fault=False,
        )
    elif len(going := runs.going(fleet.connection, run.job_id, max_runs)) >= max_runs:
        ahead = going[0]
        is_paused = ahead.state == "paused"
        yield Reason(
            code="turn",
            message=f"It waits its turn behind run {ahead.id}, which is {ahead.state} "
            f"(max_runs={max_runs}).",
            cure=f"Use `fanfold resume {ahead.id}` or `fanfold cancel {ahead.id}`."
            if is_paused
            else f"See `fanfold status {ahead.id}`, or raise the job's max_runs.",
            is_fault=is_paused,
            run_id=ahead.id,
        )


def _running(progress: Progress) -> Iterator[Reason]:
    run, fleet = progress.run, progress.fleet
    troubles = shards.troubles(fleet.connection, [g.troubled for g in progress.open if g.troubled])
    if run.held_since:
        yield Reason(
            code="held",
            message=f"Nearly every row fails, so it has held back for "
            f"{format_duration(fleet.now - run.held_since)}.{_last_error(troubles)}",
            cure="Mend what the handler depends on. The run probes, and goes on by itself.",
        )
    if opens_at := progress.closed_until:
        yield Reason(
            code="hours",
            message=f"It works only during {progress.settings.during} ({run.zone}), and goes on "
            f"in {format_duration(opens_at - fleet.now)}.",
            cure="Wait, or change the job's during=.",
            is_fault=False,
        )
        return
    if run.rest_until > fleet.now:
        yield Reason(
            code="rest",
            message=f"The job rests for {format_duration(run.rest_until - fleet.now)} more, "
            "as RetryAfter asked.",
            cure="Wait, or have the service raise its limit.",
            is_fault=False,
        )
    waiting_on = {group.lane for group in progress.open}
    for lane in sorted(waiting_on):
        yield from _on_lane(progress, lane, [each for each in troubles if each.lane == lane])
    if not run.home and any(group.state == "queued" for group in progress.open):
        yield from broker_problems(fleet)
    owners = {shard.owner for shard in progress.running}
    yield from silent_nodes(fleet, owners | set(filter(None, map(lanes.node_of, waiting_on))))
    yield from _stuck(progress)
    if pace := progress.pace:
        yield _held_to(pace)
    if progress.allowance.rate and progress.left:
        yield Reason(
            code="rate",
            message=f"It is limited to {progress.allowance.rate:g} rows a second.",
            cure="Raise the rate if what the handler calls can take more.",
            is_fault=False,
        )


def _held_to(pace: Pace) -> Reason:
    if pace.threads < 1:
        threads = f"one thread, which rests for {1 - pace.threads:.0%} of the time"
    else:
        threads = "one thread" if pace.threads == 1 else f"{pace.threads:g} threads"
    why, cure = PACE_CAUSES[pace.cause], _PACE_CURES[pace.cause]
    return Reason(
        code="pace", message=f"It holds back to {threads}, as {why}.", cure=cure, is_fault=False
    )


def _on_lane(progress: Progress, lane: str, troubles: list[shards.Trouble]) -> Iterator[Reason]:
    """Why none of the run's shards on this lane is making progress. Nothing if one is."""
    fleet = progress.fleet
    groups = [group for group in progress.open if group.lane == lane]
    waiting = [group for group in groups if group.state != "running"]
    threads = fleet.live.threads(lane)
    if not threads:
        if waiting and not lanes.node_of(lane):
            yield unserved(lane)
    elif any(group.state == "running" and group.errors < group.shards for group in groups):
        return
    elif left := next((each for each in troubles if each.waits_for == "other_code"), None):
        yield _other_code(progress, lane, left.error)
    elif early := next((each for each in troubles if each.waits_for == "open_writers"), None):
        cure = "Wait, or commit or end that transaction."
        yield Reason(code="open_writers", message=early.error, cure=cure, is_fault=False)
    elif progress.allowance.is_probing or len(waiting) < len(groups):
        return
    elif progress.allowance.rate and not troubles and all(g.state == "ready" for g in waiting):
        return  # `_running` reports the rate limit
    elif all(group.delayed == group.shards for group in waiting):
        due = min((group.next_due for group in waiting if group.next_due), default=None)
        when = "after the other rows" if due is None else f"in {format_duration(due - fleet.now)}"
        yield Reason(
            code="backoff",
            message=f"What is left is tried again {when}.{_last_error(troubles)}",
            cure="Wait, or mend the cause before the attempts run out.",
            is_fault=False,
        )
    elif fleet.busy_threads(lane) >= threads:
        yield Reason(
            code="busy",
            message=f"Every thread that could take it ({threads}) is busy with other runs.",
            cure="Wait for a thread, or start more processes.",
            is_fault=False,
        )
    elif progress.concurrency and lane != lanes.PLAN and all(g.state == "ready" for g in waiting):
        yield Reason(
            code="busy",
            message=f"It waits for room under concurrency={progress.concurrency}.",
            cure="Wait for the job's other runs, or raise its concurrency.",
            is_fault=False,
        )


def _other_code(progress: Progress, lane: str, error: str) -> Reason:
    fleet, run = progress.fleet, progress.run
    role = "planner" if lane == lanes.PLAN else "worker"
    if run.job not in fleet_reports.jobs_known_to(fleet.connection, fleet.live.serving(lane)):
        return Reason(
            code="unknown_job",
            message=f"No {role} that could take it has the job {run.job!r} in its code.",
            cure=f"Deploy the job to a {role}, or use `fanfold cancel {run.id}`.",
        )
    return Reason(
        code="other_shape",
        message=f"It needs a {role} with the code that it started on. {error}",
        cure=f"Start such a {role}, or use `fanfold cancel {run.id}` and trigger it anew.",
    )


def _stuck(progress: Progress) -> Iterator[Reason]:
    fleet = progress.fleet
    writer = fleet.long_write and fleet.long_write.activity["shard"]  # `write_lock` tells of it
    with_stacks = [
        shard
        for shard in progress.running
        if fleet.report_on(shard).get("stack") and shard.id != writer
    ]
    for shard in map(fleet.activity, with_stacks[:_MOST_OF_A_KIND]):
        seconds = shard.batch_seconds or 0
        is_batch = shard.kind == "work" and not progress.settings.plain
        at = f", and is at row {shard.key}" if is_batch and shard.key else ""
        yield Reason(
            code="stuck",
            message=f"The handler on {shard.node} has been in one call for "
            f"{format_duration(seconds)}{at}.",
            cure="The stack shows what it waits for. Release that, or cancel the run. "
            "The job's timeout= ends such calls unaided.",
            is_fault=is_batch and seconds > STUCK_SECONDS,
            stack=shard.stack,
        )


def _last_error(troubles: list[shards.Trouble]) -> str:
    if not troubles:
        return ""
    shard = max(troubles, key=lambda each: each.label is not None)
    summary = shard.error.partition("\n\n")[0].removesuffix(".") + "."
    return f" Row {shard.label} failed with {summary}" if shard.label else f" The cause: {summary}"
