"""The app of a Django project. It takes its settings from DATABASES and FANFOLD."""

import threading
from functools import wraps
from typing import Any

from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, close_old_connections, connections
from sqlalchemy import Connection, create_engine

from fanfold.app import AlertHook, App
from fanfold.django import source as _  # noqa: F401 - from here on Rows takes querysets
from fanfold.django.databases import DjangoDatabases, on_driver_connection
from fanfold.django.lending import Lent
from fanfold.django.transaction import DjangoTransaction, refuse_writes_on_other_threads
from fanfold_shared.model.alert import Alert
from fanfold_shared.model.errors import UsageError, unknown
from fanfold_shared.model.jobs import require_ordinary
from fanfold_shared.model.settings import Settings, load_settings
from fanfold_shared.runtime.deployment import Deployment
from fanfold_shared.store.core import Store

_NAMES = {"DATABASE", *map(str.upper, Settings.model_fields)} - {"DATABASE_URL"}


class DjangoApp(App):
    """Reads the settings at first use, and follows Django's test runner to its databases."""

    def __init__(self) -> None:
        self._deployment: Deployment | None = None
        self._names: list[Any] = []  # of the databases
        self._configured: list[Any] = []  # those at first, before any test runner
        self._following = threading.RLock()

    @property
    def alias(self) -> str:
        """Of the database that has Fanfold's tables."""
        return str(getattr(settings, "FANFOLD", {}).get("DATABASE", DEFAULT_DB_ALIAS))

    @property
    def deployment(self) -> Deployment:
        with self._following:
            self._deployment = deployment = self._deployment or _new_deployment()
            names = [each["NAME"] for each in connections.settings.values()]
            if names != self._names:
                databases = DjangoDatabases(self.alias, deployment.settings.pool_size)
                had_others, self._names = bool(self._names), names
                self._configured = self._configured or names
                if had_others:
                    self.close()
                    _close_before_drop(self)
                deployment.databases = databases
            return deployment

    @deployment.setter
    def deployment(self, sandbox: Deployment) -> None:
        """`fanfold.testing` sets one for a while, which gets Django's test databases."""
        if not self.deployment or self._names == self._configured:
            raise UsageError(
                "fanfold.testing needs Django's test databases. Use it in a TransactionTestCase, "
                "or under pytest.mark.django_db(transaction=True)."
            )
        sandbox.databases = DjangoDatabases(self.alias, sandbox.settings.pool_size)
        self._deployment = _under_django(sandbox)

    @property
    def store(self) -> Store:
        with self._following:
            self.deployment  # noqa: B018 - which drops a store on other databases
            return super().store

    def on_alert(self, hook: AlertHook) -> AlertHook:
        def as_a_request(alert: Alert) -> None:
            close_old_connections()
            try:
                hook(alert)
            finally:
                close_old_connections()

        require_ordinary(hook, "on_alert")
        super().on_alert(wraps(hook)(as_a_request))
        return hook

    def run(self, *arguments: Any, **options: Any) -> Any:
        if any(map(_is_in_transaction, connections.all(initialized_only=True))):
            raise UsageError(
                "app.run would not see the rows of the open transaction, and could wait for its "
                "locks for ever. Call it outside atomic(), and in tests use a TransactionTestCase."
            )
        if options.get("dry_run"):
            from fanfold.django import rehearsal

            rehearsal.refuse_other_writes()
        return super().run(*arguments, **options)

    def trigger(self, *arguments: Any, db: Any = None, **options: Any) -> Any:
        """As `App.trigger`. Inside `atomic()`, the run exists only if that commits."""
        wrapper = connections[self.alias]
        if db is not None or not _is_in_transaction(wrapper):
            if db is None:
                self._refuse_other_transactions()
            return super().trigger(*arguments, db=db, **options)
        wrapper.validate_no_broken_transaction()
        if isinstance(wrapper, Lent):
            with wrapper.borrow() as connection:
                if not hasattr(connection, "guard"):
                    raise _not_held("the batch's")
                return super().trigger(*arguments, db=connection, **options)
        connection = self._on(wrapper)
        run = super().trigger(*arguments, db=connection, **options)
        if run._promise:
            run._promise = run._promise._replace(transaction=_Block(wrapper))  # type: ignore[arg-type]
        return run

    def _refuse_other_transactions(self) -> None:
        for each in connections.all(initialized_only=True):
            if each.in_atomic_block and not all(one._from_testcase for one in each.atomic_blocks):
                raise _not_held(repr(each.alias))

    def _on(self, wrapper: Any) -> Connection:
        engine = self.engine()
        engine.connect().close()  # its dialect learns the server's version
        if wrapper.Database.__name__ == "MySQLdb":  # whose errors PyMySQL's dialect would not know
            engine = create_engine(engine.url.set(drivername="mysql+mysqldb"))
        wrapper.ensure_connection()
        return on_driver_connection(engine, wrapper.connection)


def _new_deployment() -> Deployment:
    given = dict(getattr(settings, "FANFOLD", {}))
    for name in given.keys() - _NAMES:
        raise unknown("FANFOLD setting", name, _NAMES)
    given.pop("DATABASE", None)
    own = load_settings(**{name.lower(): value for name, value in given.items()})
    # The URL is never opened. It only shows the commands that a database has been named.
    return _under_django(Deployment(own.model_copy(update={"database_url": "sqlite:///-"}), {}))


def _under_django(deployment: Deployment) -> Deployment:
    deployment.unit_of_work = DjangoTransaction
    deployment.clean_up = close_old_connections
    refuse_writes_on_other_threads()
    return deployment


def _close_before_drop(app: App) -> None:
    """PostgreSQL drops no test database that is in use, and Django has no signal for the drop."""
    for wrapper in connections.all():
        creation = wrapper.creation

        def destroy(*arguments: Any, creation: Any = creation, **options: Any) -> None:
            app.close()
            type(creation).destroy_test_db(creation, *arguments, **options)

        creation.destroy_test_db = destroy


def _is_in_transaction(wrapper: Any) -> bool:
    return bool(wrapper.in_atomic_block or (wrapper.connection and not wrapper.autocommit))


def _not_held(whose: str) -> UsageError:
    return UsageError(
        f"The open transaction is in {whose} database, and cannot hold a run, which is stored in "
        "another. Trigger in transaction.on_commit(), with a key= to make repeating it safe."
    )


class _Block:
    """Django's outermost `atomic` block, as a `Run` sees a transaction."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper, self._blocks = wrapper, wrapper.atomic_blocks[:1]

    @property
    def is_active(self) -> bool:
        return _is_in_transaction(self._wrapper) and self._wrapper.atomic_blocks[:1] == self._blocks
