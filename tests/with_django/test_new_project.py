"""A new project follows the recipe, from the wheel, and its first process is killed."""

import os
import signal
import subprocess
import sys
import zipfile
from contextlib import ExitStack, suppress

import sqlalchemy as sa
from django.core.management import call_command
from hatchling.builders.wheel import WheelBuilder

from tests.manual.pages import blocks
from tests.own_servers import free_ports
from tests.processes import ROOT
from tests.waiting import wait_until
from tests.with_django import project

CUSTOMERS = 3000
MODELS = """
from django.db import models

class Customer(models.Model):
    email = models.CharField(max_length=200)
    email_domain = models.CharField(max_length=200, null=True)
"""
# It counts each write, and holds a batch in the middle of the table for as long as the test likes.
WATCHED_TABLE = f"""
CREATE TABLE shop_customer (id bigint PRIMARY KEY, email text, email_domain text, writes int);
INSERT INTO shop_customer SELECT n, n || '@Host' || n, NULL, 0 FROM generate_series(1, {CUSTOMERS}) n;
CREATE FUNCTION watch() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
  IF NEW.id = {CUSTOMERS // 2} THEN PERFORM pg_advisory_xact_lock(7); END IF;
  NEW.writes = OLD.writes + 1; RETURN NEW;
END $$;
CREATE TRIGGER watch BEFORE UPDATE ON shop_customer FOR EACH ROW EXECUTE FUNCTION watch();
"""
IS_HELD = """
SELECT 1 FROM pg_locks JOIN pg_database d ON d.oid = database
WHERE locktype = 'advisory' AND objid = 7 AND NOT granted AND datname = current_database()
"""
ITS_TESTS = """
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


def new_project(folder, url):
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "unpacked")
    call_command("startproject", "site_of_mine", folder)
    with (folder / "site_of_mine/settings.py").open("a") as settings:
        settings.write("INSTALLED_APPS = ['shop', 'fanfold.django']\nMIDDLEWARE = []\n")
        settings.write(f"DATABASES = {{'default': {project.entry_for(url)}}}\n")
    (folder / "site_of_mine/urls.py").write_text("urlpatterns = []")
    (folder / "shop").mkdir()
    [jobs] = blocks("docs/recipes/backfill-in-django.md", "python")
    assert len([line for line in jobs.splitlines() if line and line[0] != "#"]) + 1 < 10
    for name, code in {"__init__": "", "models": MODELS, "jobs": jobs, "tests": ITS_TESTS}.items():
        (folder / f"shop/{name}.py").write_text(code)


def test_the_recipe_does_each_row_once_through_a_sigkill(tmp_path, new_database, request):
    url = new_database("postgres")
    new_project(tmp_path, url)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "unpacked")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)

    def kill(process):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def manage(*arguments):
        command = [sys.executable, "manage.py", *map(str, arguments)]
        process = subprocess.Popen(command, cwd=tmp_path, env=environment, start_new_session=True)
        stack.callback(kill, process)
        return process

    engine = sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    with ExitStack() as stack:
        db = stack.enter_context(engine.connect())
        db.exec_driver_sql(WATCHED_TABLE)
        assert manage("migrate").wait(60) == 0
        assert sa.inspect(db).has_table("fanfold_runs")
        db.exec_driver_sql("SELECT pg_advisory_lock(7)")
        first = manage("fanfold", "serve", "--port", *free_ports(1))
        trigger = manage("fanfold", "trigger", "fill_domains", "--wait")
        wait_until(lambda: db.exec_driver_sql(IS_HELD).first(), 60)
        wait_until(lambda: db.scalar(sa.text("SELECT sum(writes) FROM shop_customer")))
        kill(first)
        db.exec_driver_sql("SELECT pg_advisory_unlock(7)")
        manage("fanfold", "serve", "--port", *free_ports(1))
        its_tests = manage("test", "--noinput")
        assert (trigger.wait(90), its_tests.wait(90)) == (0, 0)
        right = (
            "SELECT count(*) FROM shop_customer WHERE writes = 1 AND email_domain = 'host' || id"
        )
        assert db.scalar(sa.text(right)) == CUSTOMERS
        assert db.scalar(sa.text("SELECT count(*) FROM fanfold_runs")) == 1
