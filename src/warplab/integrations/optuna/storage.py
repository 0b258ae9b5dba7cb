"""The study database, and locks that are released when the process that holds them exits.

A worker holds the lock of the trial that it runs, so a RUNNING trial whose lock is free was killed.
This is detected immediately, whereas a heartbeat would need a grace period.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock, Timeout
from optuna.exceptions import StorageInternalError
from optuna.storages import RDBStorage
from sqlalchemy import URL, NullPool, create_engine, func, make_url, select, text
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from warplab.core.errors import WarplabError
from warplab.core.hashing import hash_json
from warplab.core.project import find_project_root
from warplab.core.redaction import redact_secrets

DATABASE_FILENAME = "optuna.db"
CONNECT_TIMEOUTS = {"sqlite": {"timeout": 60}, "postgresql": {"connect_timeout": 15}}
# Makes the server release the locks of an unreachable client after 1 minute instead of 2 hours.
KEEPALIVE_SQL = (
    "SET tcp_keepalives_idle = 30; SET tcp_keepalives_interval = 10; SET tcp_keepalives_count = 3"
)


def resolve_storage(storage_url: str | None) -> "Storage":
    """Return the storage at `storage_url`, or the project's optuna.db by default.

    Error messages must not include `storage_url`, which can contain a password.
    """
    if not storage_url:
        return Storage(URL.create("sqlite", database=str(find_project_root() / DATABASE_FILENAME)))
    invalid_url_error = WarplabError(
        "--storage must be sqlite:///FILE or postgresql://HOST/DATABASE; put credentials before "
        "HOST, and encode any @ in the user name or password as %40."
    )
    try:
        url = make_url(storage_url)
    except (ArgumentError, ValueError):
        raise invalid_url_error from None
    if url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:"):
        return Storage(url.set(database=str(Path(str(url.database)).resolve())))
    if url.get_backend_name() != "postgresql" or storage_url.count("@") > 1:
        raise invalid_url_error
    if not find_spec("psycopg"):
        raise WarplabError("PostgreSQL needs its driver; run `pip install 'warplab[team]'`.")
    return Storage(url.set(drivername="postgresql+psycopg"))


@dataclass(frozen=True, repr=False)
class Storage:
    url: URL

    def __repr__(self) -> str:
        return redact_secrets(self.url.render_as_string(hide_password=True))

    @property
    def _engine_options(self) -> dict[str, object]:
        return {"connect_args": CONNECT_TIMEOUTS[self.url.get_backend_name()]}

    @contextmanager
    def connect(self) -> Iterator[RDBStorage]:
        """Yield Optuna's storage. Database errors in the block become one-line WarplabErrors."""
        url = self.url.render_as_string(hide_password=False)
        try:
            with self.lock("tables"):  # concurrent table creation crashes
                try:
                    storage = RDBStorage(url, self._engine_options | {"pool_pre_ping": True})
                except (RuntimeError, AssertionError):
                    raise WarplabError(
                        f"{self} belongs to another program or another version of Optuna; pass "
                        "a separate database to --storage."
                    ) from None
            try:
                yield storage
            finally:
                storage.engine.dispose()
        except (SQLAlchemyError, StorageInternalError) as error:
            cause = getattr(error.__cause__, "orig", None) or error.__cause__ or error
            reason = redact_secrets(str(cause), url).partition("\n")[0]
            raise WarplabError(
                f"Cannot use the study database {self} ({reason}); fix the database or --storage, "
                "then repeat the command to resume."
            ) from None

    @contextmanager
    def lock(self, *name: object, wait: bool = True) -> Iterator[bool]:
        """Yield whether the lock `name` was acquired, which is always true with `wait`."""
        acquire = (
            self._acquire_file_lock
            if self.url.get_backend_name() == "sqlite"
            else self._acquire_advisory_lock
        )
        with ExitStack() as stack:
            yield acquire(hash_json(name), wait, stack)

    def _acquire_file_lock(self, key: str, wait: bool, stack: ExitStack) -> bool:
        database = Path(str(self.url.database))
        lock_directory = database.with_name(f".{database.name}.locks")
        lock_directory.mkdir(parents=True, exist_ok=True)
        (lock_directory / ".gitignore").write_text("*\n")
        try:
            stack.enter_context(FileLock(lock_directory / key, blocking=wait))
        except Timeout:
            return False
        return True

    def _acquire_advisory_lock(self, key: str, wait: bool, stack: ExitStack) -> bool:
        engine = create_engine(
            self.url, poolclass=NullPool, isolation_level="AUTOCOMMIT", **self._engine_options
        )
        connection = stack.enter_context(engine.connect())  # closing it releases the lock
        connection.execute(text(KEEPALIVE_SQL))
        acquire = func.pg_advisory_lock if wait else func.pg_try_advisory_lock
        return connection.scalar(select(acquire(int(key, 16) >> 1))) is not False
