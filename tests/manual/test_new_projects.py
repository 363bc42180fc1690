"""New projects follow their recipes, from the wheel, and their first worker is killed."""

import os
import signal
import subprocess
import sys
import zipfile
from contextlib import ExitStack, suppress

import httpx
import pytest
import sqlalchemy as sa
from django.core.management import call_command
from hatchling.builders.wheel import WheelBuilder

from tests.manual.pages import blocks
from tests.own_servers import free_ports
from tests.processes import ROOT
from tests.servers import listens
from tests.waiting import wait_until
from tests.with_django.project import entry_for

ROWS = 3000
# It counts each write, and holds a batch in the middle of the table for as long as the test likes.
WATCH = """
ALTER TABLE {table} ADD writes int DEFAULT 0;
CREATE FUNCTION watch() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
  IF NEW.id = {middle} THEN PERFORM pg_advisory_xact_lock(7); END IF;
  NEW.writes = OLD.writes + 1; RETURN NEW;
END $$;
CREATE TRIGGER watch BEFORE UPDATE ON {table} FOR EACH ROW EXECUTE FUNCTION watch();
SELECT pg_advisory_lock(7);
"""
IS_HELD = """
SELECT 1 FROM pg_locks JOIN pg_database d ON d.oid = database
WHERE locktype = 'advisory' AND objid = 7 AND NOT granted AND datname = current_database()
"""
DJANGO_MODELS = """
from django.db import models

class Customer(models.Model):
    email = models.CharField(max_length=200)
    email_domain = models.CharField(max_length=200, null=True)
"""
DJANGO_TESTS = """
import fanfold
from django.test import TransactionTestCase
from fanfold import testing
from .jobs import fill_domains
from .models import Customer

class Domains(TransactionTestCase):
    def test_it(self):
        assert "unpacked" in fanfold.__file__
        Customer.objects.create(email="a@B")
        assert testing.run(fill_domains).items_done == 1
        assert Customer.objects.get().email_domain == "b"
"""


class Project:
    def __init__(self, folder, url, unpacked, stack):
        self.folder, self.url, self._stack = folder, url, stack
        self._environment = os.environ | {"PYTHONPATH": str(unpacked), "DATABASE_URL": url}
        self._environment.pop("PYTHONDONTWRITEBYTECODE", None)
        engine = sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
        self.sql = stack.enter_context(engine.connect()).exec_driver_sql

    def python(self, *arguments):
        command = [sys.executable, *map(str, arguments)]
        options = {"cwd": self.folder, "env": self._environment, "start_new_session": True}
        process = subprocess.Popen(command, **options)
        self._stack.callback(kill, process)
        return process

    def serve_through_a_sigkill(self, table, *serve):
        self.sql(WATCH.format(table=table, middle=ROWS // 2))
        first = self.python(*serve, "--port", *free_ports(1))
        wait_until(lambda: self.sql(IS_HELD).first(), 60)
        wait_until(lambda: self.sql(f"SELECT sum(writes) FROM {table}").scalar())
        kill(first)
        self.sql("SELECT pg_advisory_unlock(7)")
        self.python(*serve, "--port", *free_ports(1))
        wait_until(lambda: self.sql("SELECT ended_at FROM fanfold_runs").scalar(), 90)
        assert self.sql("SELECT state FROM fanfold_runs").all() == [("succeeded",)]

    def written_once(self, table, condition):
        return self.sql(f"SELECT count(*) FROM {table} WHERE writes = 1 AND {condition}").scalar()


def kill(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unpacked")
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return folder


@pytest.fixture
def project(tmp_path, new_database, unpacked):
    with ExitStack() as stack:
        yield Project(tmp_path, new_database("postgres"), unpacked, stack)


def test_backfill_in_django(project):
    folder, [jobs] = project.folder, blocks("docs/recipes/backfill-in-django.md", "python")
    assert len([line for line in jobs.splitlines() if line and line[0] != "#"]) + 1 < 10
    call_command("startproject", "site_of_mine", folder)
    with (folder / "site_of_mine/settings.py").open("a") as settings:
        settings.write("INSTALLED_APPS = ['shop', 'fanfold.django']\nMIDDLEWARE = []\n")
        settings.write(f"DATABASES = {{'default': {entry_for(project.url)}}}\n")
    (folder / "site_of_mine/urls.py").write_text("urlpatterns = []")
    (folder / "shop").mkdir()
    files = {"__init__": "", "models": DJANGO_MODELS, "jobs": jobs, "tests": DJANGO_TESTS}
    for name, code in files.items():
        (folder / f"shop/{name}.py").write_text(code)

    assert project.python("manage.py", "migrate", "--run-syncdb").wait(60) == 0
    assert project.sql("SELECT FROM fanfold_runs").all() == []
    project.sql(
        f"INSERT INTO shop_customer SELECT n, '@Host' || n FROM generate_series(1, {ROWS}) n"
    )
    trigger = project.python("manage.py", "fanfold", "trigger", "fill_domains", "--wait")
    its_tests = project.python("manage.py", "test", "--noinput")
    project.serve_through_a_sigkill("shop_customer", "manage.py", "fanfold", "serve")
    assert (trigger.wait(90), its_tests.wait(90)) == (0, 0)
    assert project.written_once("shop_customer", "email_domain = 'host' || id") == ROWS


def test_fastapi_and_sqlmodel(project):
    [code], [port] = blocks("docs/recipes/fastapi-and-sqlmodel.md", "python"), free_ports(1)
    (project.folder / "heroes.py").write_text(code)
    project.sql("CREATE TABLE hero (id int PRIMARY KEY, name text, slug text, credits int)")
    project.sql(f"INSERT INTO hero SELECT n, 'No ' || n, NULL, n FROM generate_series(1, {ROWS}) n")

    project.python("-m", "uvicorn", "heroes:api", "--port", port)
    wait_until(lambda: listens("127.0.0.1", port), 60)
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client:
        assert [client.post("/backfill").json() for _ in range(2)] == [1, 1]
    project.serve_through_a_sigkill("hero", "-m", "fanfold", "serve", "--app", "heroes:app")
    assert project.written_once("hero", "slug = 'no-' || id AND credits = id + 10") == ROWS
