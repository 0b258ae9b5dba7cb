"""Open the MLflow store: create it atomically, search it, and translate its errors."""

import os
import re
import shlex
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import gettempdir
from urllib.parse import quote, urlsplit

from alembic.script import ScriptDirectory
from alembic.util import CommandError
from filelock import BaseFileLock, FileLock
from mlflow import MlflowClient, __version__
from mlflow.entities import Experiment, ViewType
from mlflow.entities import Run as MlflowRun
from mlflow.exceptions import MlflowException
from mlflow.store import db_migrations
from mlflow.store.entities import PagedList
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
from requests import RequestException
from sqlalchemy.exc import SQLAlchemyError

from warplab.core.errors import WarplabError
from warplab.core.hashing import hash_json
from warplab.core.redaction import extract_login, redact_logs, redact_secrets
from warplab.integrations.mlflow.defaults import use_mlflow_defaults
from warplab.integrations.mlflow.relocation import replace_artifact_root
from warplab.integrations.mlflow.uri import get_tracking_uri

ARTIFACTS_TAG = "warplab.artifacts"  # on an experiment: the URI of mlruns/ when it was last used
ID_TAG = "warplab.id"  # on a run: the ID in its run.json
URI_VARIABLES = ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI")
# Extracts the revision from MLflow's and Alembic's errors about an incompatible schema.
SCHEMA_MISMATCH_PATTERN = re.compile(
    r"(?:database schema \(found version |revision identified by ')(\w+)"
)


@dataclass(frozen=True)
class Store:
    client: MlflowClient
    lock: BaseFileLock  # guards check-then-write steps among the processes of this machine
    artifact_root: str | None  # a URI; None if a server manages the artifacts

    @property
    def is_local(self) -> bool:
        """Whether the store is a SQLite file with its artifacts beside it, and not a server."""
        return self.artifact_root is not None

    def list_experiments(self) -> list[Experiment]:
        """Return all experiments, including deleted ones."""
        return fetch_all_pages(
            lambda token: self.client.search_experiments(ViewType.ALL, page_token=token)
        )

    def list_experiment_ids(self) -> list[str]:
        return [experiment.experiment_id for experiment in self.list_experiments()]

    def find_run(self, warplab_id: str) -> MlflowRun | None:
        """Return the MLflow run, even a deleted one, whose run.json has the ID `warplab_id`."""
        query = f"tags.`{ID_TAG}` = '{warplab_id}'"
        runs = self.client.search_runs(self.list_experiment_ids(), query, ViewType.ALL, 1)
        return runs[0] if runs else None

    def get_or_create_experiment(self, name: str) -> str:
        """Return the ID of the experiment `name`, creating it if necessary."""
        experiment = self.client.get_experiment_by_name(name)
        if experiment is None:
            # Without this tag, the UI opens its LLM view.
            tags = {"mlflow.experimentKind": "custom_model_development"}
            location = None
            if self.artifact_root:
                location = f"{self.artifact_root}{hash_json(name)}"
                tags[ARTIFACTS_TAG] = self.artifact_root
            with suppress_already_exists():
                self.client.create_experiment(name, location, tags)
            experiment = self.client.get_experiment_by_name(name)
        assert experiment is not None
        if experiment.lifecycle_stage != "active":
            raise WarplabError(
                f"MLflow's experiment {name} was deleted; restore it with `mlflow experiments "
                f"restore -x {experiment.experiment_id}`, or set MLFLOW_EXPERIMENT_NAME."
            )
        return str(experiment.experiment_id)

    def format_ui_instructions(self, experiment_id: str) -> str:
        """Return instructions for opening the experiment's runs in the MLflow UI.

        The link goes to the runs page, because the default page is an empty list of traces.
        """
        page = f"#/experiments/{experiment_id}/runs?workflowType=machine_learning"
        if (parts := urlsplit(self.client.tracking_uri)).scheme in ("http", "https"):
            server = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
            return f"To compare the runs, open {server}/{page}"
        return f"To compare the runs, start `mlflow ui` and open http://127.0.0.1:5000/{page}"


def fetch_all_pages[T](search: Callable[[str | None], PagedList[T]]) -> list[T]:
    """Return the results of all pages. `search` takes a page token, or None for the first page."""
    results = list(page := search(None))
    while page.token:
        results += (page := search(page.token))
    return results


@contextmanager
def suppress_already_exists() -> Iterator[None]:
    """Ignore RESOURCE_ALREADY_EXISTS, since another machine may create the resource first."""
    try:
        yield
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise


@contextmanager
def open_store(create: bool = True) -> Iterator[Store]:
    """Yield the project's store. Store errors inside the block become one-line WarplabErrors."""
    tracking_uri = get_tracking_uri()
    variables = [name for name in URI_VARIABLES if os.environ.get(name)]
    for name in variables:
        _validate_uri_variable(name)
    try:
        with use_mlflow_defaults(), redact_logs():
            if isinstance(tracking_uri, Path):
                yield _open_sqlite_store(tracking_uri, create)
            else:
                lock_name = f"warplab-{hash_json([tracking_uri, str(Path.home())])}.lock"
                lock = FileLock(Path(gettempdir(), lock_name))
                yield Store(MlflowClient(tracking_uri), lock, artifact_root=None)
    except (
        CommandError,
        MlflowException,
        RequestException,
        SQLAlchemyError,
        sqlite3.Error,
    ) as error:
        if match := SCHEMA_MISMATCH_PATTERN.search(str(error)):
            raise WarplabError(_describe_schema_mismatch(tracking_uri, match[1])) from None
        sources = ["that file", *variables] if isinstance(tracking_uri, Path) else variables
        cause = _describe_root_cause(error)
        raise WarplabError(
            f"MLflow at {tracking_uri} failed ({cause}); check {' and '.join(sources)}."
        ) from None


def _validate_uri_variable(name: str) -> None:
    """Validate the credentials in the URI in the environment variable `name`.

    Otherwise a library could parse part of them as a host to resolve or a directory to create.
    """
    uri = os.environ[name].strip()
    login = extract_login(uri)
    if login and "://" not in uri:
        raise WarplabError(f"{name} has no scheme; start it with one, such as https://.")
    if re.search(r"[/?#\\\[\]]" if uri.lower().startswith("http") else r"[\[\]]", login):
        raise WarplabError(
            f"The credentials in {name} contain one of / ? # \\ [ ]; percent-encode it (/ is %2F)."
        )


def _describe_schema_mismatch(tracking_uri: Path | str, revision: str) -> str:
    migrations = ScriptDirectory(db_migrations.__path__[0]).walk_revisions()
    if revision not in {script.revision for script in migrations}:
        return (
            f"The database {tracking_uri} was written by an MLflow newer than {__version__}; run "
            "`pip install --upgrade mlflow`, and `warplab docker build` if you use the image."
        )
    uri = (
        shlex.quote(_format_sqlite_uri(tracking_uri))
        if isinstance(tracking_uri, Path)
        else '"$MLFLOW_TRACKING_URI"'
    )
    return (
        f"The database {tracking_uri} was written by an MLflow older than {__version__}; "
        f"back it up, and run `mlflow db upgrade {uri}`."
    )


def _describe_root_cause(error: BaseException) -> str:
    """Return the message of the innermost cause, such as "Connection refused", on one line."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return " ".join(redact_secrets(str(error)).split())[:300] or type(error).__name__


def _open_sqlite_store(database: Path, create: bool) -> Store:
    if not (create or database.exists()):
        raise WarplabError(
            f"There is no registry at {database}; run this in the project, or set "
            "MLFLOW_TRACKING_URI."
        )
    lock = FileLock(f"{database}.lock")
    artifact_root = f"{database.with_name('mlruns').as_uri()}/"
    if not database.exists():
        with lock:
            if not database.exists():
                _create_database(database, artifact_root)
    uri = _format_sqlite_uri(database)
    client = MlflowClient(uri, os.environ.get("MLFLOW_REGISTRY_URI") or uri)
    store = Store(client, lock, artifact_root)
    stored_roots = {experiment.tags.get(ARTIFACTS_TAG) for experiment in store.list_experiments()}
    for old_root in filter(None, stored_roots - {artifact_root}):
        replace_artifact_root(database, old_root, artifact_root)
    return store


def _format_sqlite_uri(database: Path) -> str:
    return f"sqlite:///{quote(database.as_posix(), safe='/: ')}"


def _create_database(database: Path, artifact_root: str) -> None:
    """Create `database` under a temporary name, then rename it.

    A database whose migrations were interrupted can never be opened again.
    """
    temporary_path = database.with_name(f"{database.name}.new")
    for leftover in (temporary_path, Path(f"{temporary_path}-journal")):
        leftover.unlink(missing_ok=True)
    SqlAlchemyStore(_format_sqlite_uri(temporary_path), artifact_root).engine.dispose()
    temporary_path.replace(database)
