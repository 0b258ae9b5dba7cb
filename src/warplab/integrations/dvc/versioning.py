"""Look up file versions in DVC, and version the results of the optional pipelines."""

import hashlib
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ruamel.yaml import YAML

from warplab.core.atomic_io import read_json, write_atomically, write_json
from warplab.core.config.job_specs import JOBS
from warplab.core.errors import WarplabError
from warplab.core.hashing import hash_file, hash_json
from warplab.core.manifest import MANIFEST, Manifest
from warplab.core.runs import find_runs
from warplab.integrations.dvc.paths import RESULTS, get_marker_path


def is_versioned(path: Path) -> bool:
    """Return whether a dvc.lock lists the content of the output `path`, or DVC's cache has it.

    The cache covers a file from another commit, after `git checkout` without `dvc checkout`.
    """
    md5 = hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest()
    for lock_file in (*Path().glob("dvc.lock"), *Path().glob("pipelines/*/dvc.lock")):
        for stage in YAML(typ="safe").load(lock_file)["stages"].values():
            for out in stage.get("outs", ()):
                if (out["path"], out.get("md5")) == (path.as_posix(), md5):
                    return True
    if not Path(".dvc/config").exists():
        return False
    from dvc.repo import Repo

    with Repo() as repository:
        return bool(repository.cache.local.exists(md5))


def commit_result(result: str) -> Path:
    """Commit the files of `result`, including checkpoints, to DVC, and return its .dvc file."""
    dvc_file = Path("pipelines", f"{result}.dvc")
    files = sorted(file.as_posix() for file in _iter_result_files(Path(RESULTS[result])))
    with write_atomically(dvc_file) as temporary_path:
        outs = [{"path": file, "hash": "md5"} for file in files]
        YAML().dump({"wdir": "../..", "outs": outs}, temporary_path)
    if subprocess.run([sys.executable, "-m", "dvc", "commit", "--force", dvc_file]).returncode:
        dvc_file.unlink()  # a checkout would delete files that are listed without a hash
        raise WarplabError(f"DVC could not version {RESULTS[result]}; see its output above.")
    if "DVC_EXP_NAME" in os.environ:  # an experiment keeps only the files that git tracks
        subprocess.run(["git", "add", dvc_file], check=True)
    write_json(Path(get_marker_path(result)), _hash_result(result))
    return dvc_file


def remove_stale_marker(result: str) -> None:
    """Delete the marker of `result` if its files changed or were deleted, so its stage reruns."""
    marker = Path(get_marker_path(result))
    with suppress(WarplabError, OSError):
        if read_json(marker) == _hash_result(result):
            return
    marker.unlink(missing_ok=True)


def _hash_result(result: str) -> str:
    """Hash the top-level files of `result` by content, and its child runs' files by size."""
    directory = Path(RESULTS[result])
    files = sorted(_iter_result_files(directory))
    return hash_json(
        [hash_file(file) if file.parent == directory else file.stat().st_size for file in files]
    )


def _iter_result_files(directory: Path) -> Iterator[Path]:
    for run, _ in find_runs(directory):
        if run.is_published and (manifest := Manifest.read(run.folder)):
            names = (
                manifest.files or JOBS[manifest.kind].output_files
            )  # empty for a grid or a study
            yield from (run.folder / name for name in (MANIFEST, *names))
