"""Update the artifact paths in a project's SQLite database after the project was moved or copied.

MLflow stores absolute paths and has no API that changes them, so this takes SQL. Otherwise a moved
project could not load its models, and a copy would write to and delete from the original.
"""

import sqlite3
from contextlib import closing
from pathlib import Path

PATH_COLUMNS = (  # (table, column)
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
    ("logged_models", "artifact_location"),
    ("experiment_tags", "value"),
)


def replace_artifact_root(database: Path, old_root: str, new_root: str) -> None:
    """Replace the URI prefix `old_root` with `new_root`, in one transaction."""
    with closing(sqlite3.connect(database, timeout=20)) as connection, connection:
        for table, column in PATH_COLUMNS:
            connection.execute(
                f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                f"WHERE substr({column}, 1, length(:old)) = :old",
                {"old": old_root, "new": new_root},
            )
