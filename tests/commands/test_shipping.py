"""The wheel, the compose file and the Kubernetes example."""

import os
import shutil
import subprocess
import sys
import zipfile
from itertools import islice

import pytest
import yaml
from hatchling.builders.wheel import WheelBuilder

from examples.flights.load import read_flights
from examples.flights.tables import flights, metadata
from tests import servers
from tests.commands.conftest import get
from tests.own_servers import free_ports
from tests.processes import ROOT
from tests.waiting import wait_until

PACKAGES = [ROOT / "fanfold", *ROOT.glob("*/fanfold_*/")]
TOKEN = "a-token-for-this-test-and-no-other"
JOB = """
import fanfold, fanfold_shared
app = fanfold.App()

@app.job(over=fanfold.Range(0, 100))
def add_up(batch, ctx):
    assert "unpacked" in fanfold.__file__ and "unpacked" in fanfold_shared.__file__
    ctx.add("sum", sum(batch))
"""


def test_the_wheel_holds_every_file_and_runs_outside_the_checkout(tmp_path, make_fleet):
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        held = set(archive.namelist())
        archive.extractall(tmp_path / "unpacked")
    files = {
        file.relative_to(package.parent).as_posix()
        for package in PACKAGES
        for file in package.rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
    }
    assert files <= held
    assert {f"{package.name}/py.typed" for package in PACKAGES} <= held
    for part in ("/migrations/versions/", "/templates/", "/static/"):
        assert any(part in name for name in held)
    (tmp_path / "mine.py").write_text(JOB)
    outside = {"PYTHONPATH": tmp_path / "unpacked"}
    assert (
        "sum: 4,950"
        in make_fleet(app="mine:app", fresh=True).run("run", "add_up", env=outside).output
    )


def compose_config(folder, **variables):
    program = shutil.which("docker-compose") or servers.lack("docker-compose is not installed")
    shutil.copy(ROOT / "docker-compose.yml", folder)  # away from any .env file
    return subprocess.run(
        [program, "config"],
        cwd=folder,
        env={"PATH": os.environ["PATH"], **variables},
        capture_output=True,
        text=True,
    )


@pytest.fixture
def services():
    return yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]


def test_the_compose_file_is_valid_and_safe(services, tmp_path):
    assert compose_config(tmp_path, FANFOLD_WEB_TOKEN=TOKEN).returncode == 0
    assert "FANFOLD_WEB_TOKEN" in compose_config(tmp_path).stderr
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert ports and all(port.startswith("127.0.0.1:") for port in ports)
    assert {name for name in services if "healthcheck" not in services[name]} == {"load"}
    assert not {"ports", "container_name"} & services["worker"].keys()  # they would stop --scale


def test_the_compose_services_own_commands_do_the_job(
    services, new_database, broker_url, make_fleet
):
    settings = services["load"]["environment"]
    fleet = make_fleet(new_database("postgres"), broker_url, app=settings["FANFOLD_APP"])

    def python(command, **variables):
        assert command[0] == "python"
        environment = fleet.environment | variables | {"no_proxy": "*"}
        return subprocess.run([sys.executable, *command[1:]], env=environment, capture_output=True)

    # A sample, which `load` then leaves as it is. test_flights.py loads them all.
    metadata.create_all(fleet.engine)
    with fleet.engine.begin() as connection:
        connection.execute(flights.insert(), list(islice(read_flights(), 5_000)))
    assert b"5,000 flights" in python(services["load"]["command"]).stdout
    web_port, *ports = free_ports(7)
    checks = []
    for name in ("ticker", "planner", "worker", "web"):
        program, *arguments = services[name]["command"]
        assert program == "fanfold"
        if name == "web":  # the container's own addresses stand for loopback here
            arguments += ["--host", "127.0.0.1", "--port", web_port]
        for _ in range(services[name].get("deploy", {}).get("replicas", 1)):
            own = {"FANFOLD_HEALTH_PORT": str(ports.pop()), "FANFOLD_WEB_TOKEN": TOKEN}
            fleet.start(*arguments, env=own)
            checks.append((services[name]["healthcheck"]["test"][1:], own))
    fleet.wait_until_joined()
    for check, own in checks:
        wait_until(lambda check=check, own=own: python(check, **own).returncode == 0)
    done = fleet.run("trigger", "compensate", "--wait")
    assert (done.returncode, "5,000 done" in done.output) == (0, True)

    manifests = yaml.safe_load_all((ROOT / "examples/kubernetes/fanfold.yaml").read_text())
    [scaled] = [each for each in manifests if each["kind"] == "ScaledObject"]
    scaler = scaled["spec"]["triggers"][0]["metadata"]
    path = scaler["url"].partition(":8000")[2]
    assert get(web_port, path)[0] == 401
    status, answer = get(web_port, path, {"Authorization": f"Bearer {TOKEN}"})
    assert (status, yaml.safe_load(answer)[scaler["valueLocation"]]) == (200, 0)
