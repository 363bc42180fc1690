from contextlib import ExitStack

import pytest

from tests import servers
from tests.with_django import project

# isort: split
from django.conf import settings
from django.core.management import call_command

from fanfold import Retry
from tests.with_django.shop.models import Customer, Order


@pytest.fixture(scope="session")
def shop_url(tmp_path_factory):
    """Call with a kind of database. Tests share it, since migrating takes a while."""
    urls, folder = {}, tmp_path_factory.mktemp("shops")
    with ExitStack() as stack:

        def url_of(kind):
            if kind not in urls:
                urls[kind] = stack.enter_context(servers.empty_database(kind, folder))
                project.point_at(urls[kind])
                call_command("migrate", run_syncdb=True, verbosity=0)
            return urls[kind]

        yield url_of
        project.point_at("sqlite:///:memory:")


@pytest.fixture
def app(kind, shop_url, namespace, monkeypatch):
    """Customers c0 to c3, of whom each has the orders whose cents leave that rest by 4."""
    monkeypatch.setenv("FANFOLD_NAMESPACE", namespace)
    monkeypatch.setattr(settings, "DEBUG", True)  # as in a new project
    with project.app_on(shop_url(kind)) as app:
        Customer.objects.all().delete()
        customers = [Customer.objects.create(name=f"c{n}") for n in range(4)]
        Order.objects.bulk_create(Order(customer=customers[n % 4], cents=n) for n in range(20))
        yield app


@pytest.fixture
def run(app):
    """Call with a source and a handler, for the run that has ended."""

    def run(over, handler, threads=2, **options):
        options = {"retry": Retry(attempts=1), **options}
        job = app.job(name=f"job{len(app.deployment.jobs)}", over=over, **options)(handler)
        return app.run(job, threads=threads)

    return run
