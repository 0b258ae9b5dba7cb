"""Databases whose schema was written by another MLflow version."""

import re
import shlex
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from alembic import command
from mlflow.store.db.utils import _get_alembic_config

from warplab.core.errors import WarplabError
from warplab.integrations.mlflow.store import _format_sqlite_uri, open_store


def get_store_error():
    with pytest.raises(WarplabError) as caught, open_store() as store:
        store.get_or_create_experiment("any")
    return str(caught.value)


def test_suggested_command_migrates_older_database(project, monkeypatch):
    command.downgrade(_get_alembic_config(_format_sqlite_uri(project / "mlflow.db")), "-1")
    with monkeypatch.context() as patch:
        # Simulate a release that only alters tables: MLflow auto-migrates if one is missing.
        patch.setattr("mlflow.store.db.utils._all_tables_exist", lambda _: True)
        [hint] = re.findall("`(mlflow db upgrade .*)`", get_store_error())
    subprocess.run([sys.executable, "-m", *shlex.split(hint)], check=True)
    with open_store() as store:
        assert store.get_or_create_experiment("any")


@pytest.mark.parametrize("change", ["", "DROP TABLE input_tags"])
def test_newer_database_error_suggests_upgrading_mlflow(project, change):
    with closing(sqlite3.connect("mlflow.db")) as database:
        database.executescript(f"UPDATE alembic_version SET version_num = 'f00f00f00f00'; {change}")
    message = get_store_error()
    assert "pip install --upgrade mlflow" in message and "db upgrade" not in message
