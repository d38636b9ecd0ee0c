"""The connection to SQLite or PostgreSQL, and its transactions.

A database is migrated on first use, however many processes try at once. Its failures become an
`AuditError` that quotes no data. A `fork` waits for open transactions, and the child inherits no
connection.
"""

from __future__ import annotations

import os
import sqlite3
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

import sqlalchemy as sa
from tenacity import Retrying, retry_if_exception, retry_if_result, stop_after_delay, wait_random

from guardrail.audit.storage.schema import VERSION, VERSION_TABLE, head
from guardrail.base.errors import AuditError, InputError, PolicyError, needs_extra

stored_version: sa.Select[str] = sa.select(sa.column("version_num")).select_from(
    sa.table(VERSION_TABLE)
)
_POSTGRES_LOCK = int.from_bytes(b"guardrai")
_EXAMPLES = "sqlite:///guardrail.db or postgresql://user@host/database"
_FLUSH_SECONDS = 5
_FORK_WAIT_SECONDS = 5


class Refused(AuditError):
    """The database is reachable, but rejected these particular rows."""


class Database:
    """Connects, and migrates, on first use and again after any failure."""

    _migrating = threading.Lock()

    def __init__(self, url: str, *, timeout: float, create: bool) -> None:
        self._url = _parse(url)
        self.timeout = timeout
        self._create = create
        self._is_ready = False
        self.is_sqlite = self._url.get_backend_name() == "sqlite"
        in_file = self.is_sqlite and self._url.database not in (None, "", ":memory:")
        self._file = Path(self._url.database or "").expanduser().absolute() if in_file else None
        if self._file:  # pin the absolute path, as the working directory may change
            self._url = self._url.set(database=str(self._file))
        self._engine = self._sqlite() if self.is_sqlite else self._postgres()
        weakref.finalize(self, _dispose, self._engine, os.getpid())
        watch_forks(self)

    @property
    def name(self) -> str:
        """The URL without its password or options."""
        return self._url.set(query={}).render_as_string(hide_password=True)

    @property
    def address(self) -> str:
        """The whole URL, as it would open this database from any working directory."""
        return self._url.render_as_string(hide_password=False)

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        """Open a read snapshot. Keep it short: read one page, and never yield inside it."""
        with self._ready_to("read"), self._transaction(writes=False) as connection:
            yield connection

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        with self._ready_to("write"), self._transaction(writes=True) as connection:
            yield connection

    def flush(self) -> bool:
        """Empty SQLite's write-ahead log, which holds copies of pages that were since erased.

        A reader of an old snapshot prevents that. Writers are blocked while a checkpoint waits for
        one, so this makes brief attempts, and says whether one succeeded.
        """
        if not self._file:
            return True
        attempts = Retrying(
            retry=retry_if_result(bool),
            stop=stop_after_delay(min(self.timeout, _FLUSH_SECONDS)),
            wait=wait_random(0.1, 0.3),
            retry_error_callback=lambda _: True,
        )
        with self._ready_to("write"), self._engine.connect() as connection:
            run = connection.exec_driver_sql
            run("PRAGMA busy_timeout = 30")
            try:
                return not attempts(lambda: run("PRAGMA wal_checkpoint(TRUNCATE)").scalar())
            finally:
                run(f"PRAGMA busy_timeout = {round(self.timeout * 1000)}")

    def close(self) -> None:
        self._engine.dispose()

    def before_fork(self) -> None:
        if self._file:  # close the connections, or a child would think it holds their file locks
            self._engine.dispose()

    def after_fork(self) -> None:
        Database._migrating = threading.Lock()
        if self._file or not self.is_sqlite:
            self._engine.dispose(close=False)

    @contextmanager
    def _ready_to(self, verb: str) -> Iterator[None]:
        try:
            with _without_forks():
                if not self._is_ready or (self._file and not self._file.exists()):
                    self._prepare()
                yield
        except (sa.exc.SQLAlchemyError, sqlite3.Error, OSError) as error:
            self._is_ready = False
            is_data = isinstance(error, sa.exc.IntegrityError | sa.exc.DataError)
            kind = Refused if is_data else AuditError
            raise kind(f"cannot {verb} the audit log at {self.name}: {_cause(error)}") from None

    @contextmanager
    def _transaction(self, *, writes: bool) -> Iterator[sa.Connection]:
        with self._engine.connect() as connection:
            if self.is_sqlite:  # a writer locks at once, as a deferred one could not wait its turn
                connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
            else:
                connection.exec_driver_sql(self._postgres_settings(writes=writes))
            yield connection
            connection.commit()

    def _postgres_settings(self, *, writes: bool) -> str:
        """Return SQL for per-transaction settings, as a pooler may share the connection."""
        view = "" if writes else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; "
        # The idle timeout ends a writer that froze while it held the chain's lock.
        return (
            f"{view}SET LOCAL lock_timeout = {round(self.timeout * 1000)}; "
            "SET LOCAL idle_in_transaction_session_timeout = 20000; "
            "SET LOCAL extra_float_digits = 3; SET LOCAL jit = off"
        )

    def _prepare(self) -> None:
        if self._file and not self._file.exists():
            self._create_file(self._file)
        with self._transaction(writes=False) as connection:
            found = _version(connection)
        if found is None and not self._create:
            raise InputError(f"{self.name} holds no audit log yet")
        if found != VERSION:
            if self._file:
                self._use_write_ahead_log()
            with self._migrating, self._transaction(writes=True) as connection:
                _upgrade(connection)
        self._is_ready = True

    def _create_file(self, file: Path) -> None:
        if not self._create:
            raise InputError(
                f"there is no audit log at {file}. The first decision creates it. "
                "To read another, give its policy or its URL."
            )
        self._engine.dispose()  # drop connections that still write to a deleted file
        with self._migrating, suppress(FileExistsError):
            file.touch(mode=0o600, exist_ok=False)

    def _use_write_ahead_log(self) -> None:
        # Retry, as this statement ignores the timeout and fails while another process writes.
        for attempt in Retrying(
            retry=retry_if_exception(lambda error: "locked" in str(error)),
            stop=stop_after_delay(self.timeout),
            wait=wait_random(0.01, 0.1),
            reraise=True,
        ):
            with attempt, self._engine.connect() as connection:
                connection.exec_driver_sql("PRAGMA journal_mode = WAL")

    def _sqlite(self) -> sa.Engine:
        # A database in memory lives in its one connection, so threads take turns with it.
        engine = self._build(
            {"timeout": self.timeout, "check_same_thread": False, "isolation_level": None},
            **({"max_overflow": -1} if self._file else {"pool_size": 1, "max_overflow": 0}),
        )

        @sa.event.listens_for(engine, "connect")
        def configure(connection: sqlite3.Connection, _: object) -> None:
            connection.executescript("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON")

        return engine

    def _postgres(self) -> sa.Engine:
        ms = round(self.timeout * 1000)
        defaults = {
            "connect_timeout": min(10, max(2, round(self.timeout))),
            "tcp_user_timeout": ms,
            "keepalives_idle": 10,
            "keepalives_interval": 5,
            "client_encoding": "utf8",
            "application_name": "guardrail",
            "prepare_threshold": None,  # a prepared statement would outlive its transaction
        }
        with needs_extra("postgres", "an audit log in PostgreSQL"):
            return self._build(
                {key: value for key, value in defaults.items() if key not in self._url.query},
                isolation_level="READ COMMITTED",
                pool_pre_ping=True,
                max_overflow=20,
            )

    def _build(self, arguments: dict[str, Any], **pool: Any) -> sa.Engine:
        return sa.create_engine(
            self._url,
            connect_args=arguments,
            hide_parameters=True,
            poolclass=sa.QueuePool,
            pool_timeout=self.timeout,
            **pool,
        )


def _parse(url: str) -> sa.URL:
    try:
        parsed = sa.make_url(url.strip())
    except (sa.exc.ArgumentError, ValueError):
        # The URL is not quoted, since it may hold a password.
        raise PolicyError(f"the audit log's URL must look like {_EXAMPLES}") from None
    drivers = {"sqlite": "sqlite"} | dict.fromkeys(("postgres", "postgresql"), "postgresql+psycopg")
    if parsed.get_backend_name() not in drivers:
        raise PolicyError(f"the audit log cannot be kept in {parsed.drivername}. Use {_EXAMPLES}")
    if parsed.get_backend_name() == "sqlite" and (parsed.host or parsed.username or parsed.port):
        raise PolicyError("a SQLite URL has three slashes before the path: sqlite:///guardrail.db")
    return parsed.set(drivername=drivers[parsed.get_backend_name()])


def _cause(error: Exception) -> str:
    """Return only the error's first line or its type, as the rest can quote stored data."""
    cause = getattr(error, "orig", None) or error
    unsent = isinstance(error, sa.exc.StatementError) and not isinstance(error, sa.exc.DBAPIError)
    if unsent or isinstance(error, sa.exc.DataError):
        return type(cause).__name__
    return str(cause).strip().partition("\n")[0]


def _dispose(engine: sa.Engine, owner: int) -> None:
    engine.dispose(close=os.getpid() == owner)


def refuse_newer(found: str | None) -> str | None:
    if found is not None and found > VERSION:
        raise AuditError(
            f"the audit log has schema {found}, from a newer release; this one knows {VERSION}. "
            "Nothing was changed. Run: pip install --upgrade uncertainty-guardrail"
        )
    return found


def _version(connection: sa.Connection) -> str | None:
    """The schema's version, or `None` before the first migration."""
    if not sa.inspect(connection).has_table(VERSION_TABLE):
        return None
    return refuse_newer(connection.scalar(stored_version))


def _upgrade(connection: sa.Connection) -> None:
    """Migrate inside a write transaction. Alembic is not thread-safe: callers take turns."""
    from alembic import command
    from alembic.config import Config

    if connection.dialect.name == "postgresql":
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_POSTGRES_LOCK)))
    if (found := _version(connection)) != VERSION:
        if found and connection.dialect.name == "postgresql":
            # Wait for an older release's writers, and keep them out. After a lock on the head's
            # row alone, they would go on with the version that they read before they waited.
            connection.exec_driver_sql(f"LOCK TABLE {head.name} IN EXCLUSIVE MODE")
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "guardrail.migrations:.")
        command.upgrade(config, "head")


class _Forkable(Protocol):
    def before_fork(self) -> None: ...

    def after_fork(self) -> None:
        """Called in the child."""


class _ForkGate:
    """Counts the open transactions and the waiting forks, which exclude each other."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.inside = 0
        self.forks = 0


_gate = _ForkGate()
_watched: weakref.WeakSet[_Forkable] = weakref.WeakSet()


def watch_forks(thing: _Forkable) -> None:
    """Call the object's hooks around every fork, for as long as it lives."""
    with _gate.changed:
        _watched.add(thing)


@contextmanager
def _without_forks() -> Iterator[None]:
    """Hold up any fork while the block runs."""
    gate = _gate
    with gate.changed:
        gate.changed.wait_for(lambda: not gate.forks)
        gate.inside += 1
    try:
        yield
    finally:
        with gate.changed:
            gate.inside -= 1
            gate.changed.notify_all()


def _before_fork() -> None:
    with _gate.changed:
        _gate.forks += 1
        _gate.changed.wait_for(lambda: not _gate.inside, _FORK_WAIT_SECONDS)
        for thing in list(_watched):
            thing.before_fork()


def _in_parent() -> None:
    with _gate.changed:
        _gate.forks -= 1
        _gate.changed.notify_all()


def _in_child() -> None:
    global _gate
    _gate = _ForkGate()
    for thing in list(_watched):
        thing.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
