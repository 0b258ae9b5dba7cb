"""Give an experiment that runs in a temporary copy of the project the workspace's inputs.

For `dvc exp run --temp` and `--queue`, DVC fills the copy with the files that git or DVC tracks,
as they were when the experiment was created: modified, staged and deleted files included. The copy
lacks every other file, and paths that leave the project do not resolve from it.
"""

import filecmp
import os
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path

from warplab.core.config.job_specs import get_model_references
from warplab.core.config.loading import apply_overrides
from warplab.core.config.schema import Config
from warplab.core.project import TRACKING_DATABASE, find_project_root
from warplab.data.readers.benchmarks import find_benchmark
from warplab.data.readers.table import TABLE_SUFFIXES, read_table
from warplab.integrations.dvc.paths import DATA, REPORTS, RUNS

# The experiment has its own version of each, even if an input directory such as "." contains it.
EXPERIMENT_PATHS = {
    *map(Path, (DATA, RUNS, REPORTS)),
    *map(Path, (".dvc", ".git", "dvc.lock", "params.yaml", "pipelines")),
    *map(Path, (TRACKING_DATABASE, "mlruns")),
}


def is_experiment_copy() -> bool:
    """Return whether the working directory is a temporary copy that DVC made of the workspace."""
    return Path.cwd().is_relative_to((find_project_root() / ".dvc/tmp").resolve())


def resolve_data_paths(config: Config) -> Config:
    """Return `config` with a `data.source` and `data.labels` that give the workspace's data.

    In a copy, both become paths into the workspace, so that every path in a table resolves as it
    does there. The exception is a queued experiment whose tracked data has changed since: it keeps
    the queued version, and the untracked files are linked into the copy.
    """
    source, tables = config.data.source, config.data.label_tables
    paths = [Path(path) for path in (source, *tables) if path and _is_project_path(Path(path))]
    if is_experiment_copy() and not any(map(_differs_from_workspace, paths)):
        resolve_path = _get_workspace_path
    else:
        _link_missing_files([*paths, *_list_table_images(Path(source))])
        resolve_path = _resolve_external_path
    if not is_experiment_copy():
        return config
    if find_benchmark(source):  # a directory of that name may or may not take precedence
        _link_missing_files([Path(source)])
    elif source:
        source = resolve_path(source)
    return apply_overrides(
        config, {"data.source": source, "data.labels": [*map(resolve_path, tables)]}
    )


def resolve_model_paths(config: Config) -> Config:
    """Return `config` with MODEL settings that resolve in a copy, linking untracked weights."""
    models = get_model_references(config)
    _link_missing_files(Path(model) for model in models.values() if _is_project_path(Path(model)))
    if not is_experiment_copy():
        return config
    return apply_overrides(
        config, {key: _resolve_external_path(model) for key, model in models.items()}
    )


def _is_project_path(path: Path) -> bool:
    return not path.expanduser().is_absolute() and ".." not in path.parts


def _get_workspace_path(path: str) -> str:
    return str(find_project_root() / Path(path).expanduser())


def _resolve_external_path(path: str) -> str:
    return _get_workspace_path(path) if ".." in Path(path).parts else path


def _get_dvc_file(path: Path) -> Path:
    """Return the file that `dvc add PATH` writes."""
    return Path(f"{path}.dvc")


def _differs_from_workspace(path: Path) -> bool:
    """Return whether the copy has a file at or under `path` that the workspace's does not equal."""
    if not path.exists():
        return False
    if _get_dvc_file(path).is_file():
        path = _get_dvc_file(path)  # it has the hash of all the content
    if path.is_symlink():
        return False
    if path.is_dir():
        children = (child for child in path.iterdir() if child not in EXPERIMENT_PATHS)
        return any(map(_differs_from_workspace, children))
    original = find_project_root() / path
    return not (original.is_file() and filecmp.cmp(path, original, shallow=False))


def _list_table_images(source: Path) -> list[Path]:
    """Return the paths in the project that the copy's `source` lists, if that is a table."""
    original = find_project_root() / source
    is_table = source.suffix.lower() in TABLE_SUFFIXES and original.is_file()
    if not (is_experiment_copy() and is_table and _is_project_path(source)):
        return []
    items = read_table(original, labeled=False).items()
    paths = (Path(os.path.relpath(str(item.image), find_project_root())) for item in items)
    return list(filter(_is_project_path, paths))


def _link_missing_files(paths: Iterable[Path]) -> None:
    """Link to each file at or under `paths` that the workspace has and the copy lacks."""
    missing_paths = [missing for path in paths for missing in _find_missing_paths(path)]
    if missing_paths and is_experiment_copy():
        # DVC commits the copy with `git add --update`. A link in place of a tracked file that was
        # deleted would be committed, and `dvc exp apply` would replace its target with it.
        subprocess.run(["git", "add", "--update"], check=True)
    for path in missing_paths:
        if not path.exists():  # `paths` may overlap
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(find_project_root() / path)


def _find_missing_paths(path: Path) -> Iterator[Path]:
    original = find_project_root() / path
    if path.is_symlink() or not original.exists():
        return
    contains_outputs = path in Path(DATA).parents or path == Path(RUNS)
    if not path.exists() and not contains_outputs:
        yield path
    elif is_experiment_copy() and original.is_dir() and not _get_dvc_file(path).is_file():
        for child in (path / entry.name for entry in original.iterdir()):
            if child not in EXPERIMENT_PATHS:
                yield from _find_missing_paths(child)
