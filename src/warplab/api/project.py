"""Create or upgrade a project."""

import io
import logging
import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedSeq
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from warplab.api.run_context import PathLike, open_resolver
from warplab.core.atomic_io import write_atomically
from warplab.core.class_names import ClassNames, ClassNamesLike
from warplab.core.config.data import CLASS_NAMES_KEY
from warplab.core.config.loading import apply_overrides, load_recipe_layers, read_yaml
from warplab.core.config.schema import Config
from warplab.core.environment import PACKAGE
from warplab.core.errors import WarplabError
from warplab.data.readers.source_resolution import locate_source
from warplab.pipeline.default_encoders import DEFAULT_RECIPE, list_default_methods

logger = logging.getLogger(__name__)

# Project path -> template. The checkout is itself a project that its user edits, so none of its
# files may serve as a template. The templates have other names, which git and DVC do not read.
TEMPLATE_DIRECTORY = PACKAGE / "templates"
SETTINGS_TEMPLATES = {
    ".dvc/.gitignore": "dvc-gitignore",
    ".dvc/config": "dvc-config",
    ".dvcignore": "dvcignore",
    ".gitignore": "gitignore",
    "params.yaml": "main-params.yaml",
    "pipelines/ablation/params.yaml": "ablation-params.yaml",
    "pipelines/paper/params.yaml": "paper-params.yaml",
    "pipelines/tuning/params.yaml": "tuning-params.yaml",
}
PIPELINE_TEMPLATES = {  # `upgrade` replaces these
    "dvc.yaml": "main-dvc.yaml",
    "pipelines/ablation/dvc.yaml": "ablation-dvc.yaml",
    "pipelines/inputs/dvc.lock": "inputs-dvc.lock",
    "pipelines/inputs/dvc.yaml": "inputs-dvc.yaml",
    "pipelines/paper/dvc.yaml": "paper-dvc.yaml",
    "pipelines/tuning/dvc.yaml": "tuning-dvc.yaml",
}
TEMPLATES = {
    name: TEMPLATE_DIRECTORY / template
    for name, template in (SETTINGS_TEMPLATES | PIPELINE_TEMPLATES).items()
}
LABELS_DIRECTORY = "labels"
# A new user may have no git identity yet, and `dvc exp run` needs a first commit.
GIT_AUTHOR_OPTIONS = (
    *("-c", "user.name=warplab init"),
    *("-c", "user.email="),
    *("-c", "commit.gpgsign=false"),
)


def init(
    directory: PathLike = ".",
    *,
    recipe: str | None = None,
    upgrade: bool = False,
    source: PathLike | None = None,
    classes: ClassNamesLike | None = None,
) -> Path:
    """Create a git and DVC project with warplab's pipelines.

    Existing files are kept, except as described for `upgrade`. If `directory` has no git
    repository, one is created, and the new files are committed.

    Args:
        directory: The project directory. It is created if it is missing.
        recipe: The name of a recipe, such as "gpu", whose settings are written into params.yaml.
        upgrade: Replace pipeline files that differ from this release's, keeping each as a backup
            ending in .old (numbered if that exists), and add the missing keys to params.yaml.
        source: The images to train a classifier on: a directory, an archive or a table. It sets
            `data.source`, applies the recipe "own-images", and creates `labels/` for `data.labels`.
            It also downloads the foundation model, and adds `warp` to `compare` if that fails.
        classes: The class names, or a mapping from each name to a description or None. It sets
            `data.class_names`, so that a classifier can be trained before any image has a label.

    Returns:
        The absolute path of the project directory.

    Raises:
        WarplabError: If `directory` is a file or is inside `source`, `source` or `recipe` does not
            exist, `classes` is invalid, any of these three is given although params.yaml exists,
            params.yaml is missing or invalid with `upgrade`, or git is missing or fails.
    """
    project = Path(directory).resolve()
    if project.is_file():
        raise WarplabError(f"{directory} is a file; give a directory.")
    if not shutil.which("git"):
        raise WarplabError("A DVC project needs git, which is not on the PATH; install it.")
    files = {name: template.read_bytes() for name, template in TEMPLATES.items()}
    layers = [] if source is None else _build_source_layers(source, project)
    if recipe:
        layers += load_recipe_layers(recipe)
    if classes is not None:
        layers.append({CLASS_NAMES_KEY: classes})
    if layers:
        files["params.yaml"] = _render_params(layers)
        if (project / "params.yaml").exists():
            if recipe or source is not None:
                hint = f"move it away to use {'--recipe' if recipe else '--source'}"
            else:
                hint = f"set {CLASS_NAMES_KEY} in it, instead of using --classes"
            raise WarplabError(f"{project / 'params.yaml'} exists; {hint}.")
    if source is not None:
        # This file makes git track the directory, and ignore the HTML pages of `suggest`.
        files[f"{LABELS_DIRECTORY}/.gitignore"] = b"*.html\n"
    if upgrade:
        _add_missing_params(project / "params.yaml")
        _back_up_outdated_pipelines(project)
    created_names = []
    for name, content in files.items():
        path = project / name
        if not os.path.lexists(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            created_names.append(name)
        elif not upgrade and (not path.is_file() or path.read_bytes() != content):
            logger.info(_describe_kept_file(name))
    if not (project / ".git").exists():
        _run_git(project, "init")
        _run_git(project, "add", "--force", "--", *created_names)
        commit_arguments = ("commit", "--allow-empty", "--message", "Start a warplab project")
        _run_git(project, *GIT_AUTHOR_OPTIONS, *commit_arguments)
    return project


def _describe_kept_file(name: str) -> str:
    if name in PIPELINE_TEMPLATES:
        return f"Kept your {name}; --upgrade replaces it with warplab's version."
    if name in TEMPLATES:
        return f"Kept your {name}; warplab's version is {TEMPLATES[name]}."
    return f"Kept your {name}."


def _back_up_outdated_pipelines(project: Path) -> None:
    """Rename each pipeline file that differs from its template to NAME.old, or NAME.old1, etc."""
    for name in PIPELINE_TEMPLATES:
        path = project / name
        if path.is_file() and path.read_bytes() != TEMPLATES[name].read_bytes():
            candidates = (path.with_name(f"{path.name}.old{number or ''}") for number in count())
            backup = next(candidate for candidate in candidates if not candidate.exists())
            path.rename(backup)
            logger.info(f"Moved the previous {name} to {backup.name}; copy any stage you added.")


def _add_missing_params(params_file: Path) -> None:
    """Add each key that a pipeline depends on to `params_file`, at its current value."""
    config = apply_overrides(Config(), read_yaml(params_file))  # validates before any change
    params = _create_yaml().load(params_file) or {}
    original = _serialize_params(params)
    values = config.model_dump(mode="json")
    keys = {
        key.replace("${item.method}", method)
        for name in PIPELINE_TEMPLATES
        for stage in read_yaml(TEMPLATES[name])["stages"].values()
        for key in stage.get("params", ())
        for method in values["methods"]
    }
    for key in sorted(keys):
        _add_missing_key(params, key.split("."), values)
    if (updated := _serialize_params(params)) != original:
        with write_atomically(params_file) as temporary_file:
            temporary_file.write_bytes(updated)


def _add_missing_key(params: dict[str, Any], key_path: list[str], values: dict[str, Any]) -> None:
    name, *subkeys = key_path
    if subkeys:
        params[name] = params.get(name) or {}
        _add_missing_key(params[name], subkeys, values[name])
    elif name not in params:
        params[name] = values[name]


def _build_source_layers(source: PathLike, project: Path) -> list[Mapping[str, Any]]:
    """Return the config layers for training on `source`.

    A source inside `project` is stored as a relative path, so that the project can be moved.
    """
    if isinstance(location := locate_source(source), Path):
        location = Path(os.path.abspath(location))  # noqa: PTH100 (no symlink resolution)
        if project.is_relative_to(location.resolve()):
            raise WarplabError(
                f"The project would be inside its source {source}; choose another DIR."
            )
        if location.parent.resolve().is_relative_to(project):
            location = (location.parent.resolve() / location.name).relative_to(project)
    overrides = {"data.source": Path(location).as_posix(), "data.labels": LABELS_DIRECTORY}
    with open_resolver() as resolver:
        methods = list_default_methods(Config(), resolver)
    return [*load_recipe_layers(DEFAULT_RECIPE), overrides, {"compare": methods}]


def _render_params(layers: Sequence[Mapping[str, Any]]) -> bytes:
    """Return the params.yaml template with `layers` applied and its comments preserved."""
    params = _create_yaml().load(TEMPLATES["params.yaml"])
    base = apply_overrides(Config(), params)
    config = apply_overrides(base, *layers)
    values = config.model_dump()
    if config.data.class_names:
        values["data"]["class_names"] = _quote_class_names(config.data.class_names)
    _apply_changes(params, base.model_dump(), values)
    return _serialize_params(params)


def _quote_class_names(class_names: ClassNames) -> object:
    """Return `class_names` with every string quoted, as YAML 1.1 reads `no` as a Boolean."""
    if isinstance(class_names, dict):
        return {
            DoubleQuotedScalarString(name): description and DoubleQuotedScalarString(description)
            for name, description in class_names.items()
        }
    names = CommentedSeq(map(DoubleQuotedScalarString, class_names))
    names.fa.set_flow_style()
    return names


def _create_yaml() -> YAML:
    yaml = YAML()
    yaml.width, yaml.preserve_quotes = 200, True
    yaml.representer.add_representer(
        type(None), lambda writer, _: writer.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    return yaml


def _serialize_params(params: dict[str, Any]) -> bytes:
    buffer = io.StringIO()
    _create_yaml().dump(params, buffer)
    # ruamel adds keys after a section's blank line, so remove and reinsert the blank lines.
    compact = buffer.getvalue().replace("\n\n", "\n")
    return re.sub(r"\n(?=\w.*\n  )", "\n\n", compact).encode()


def _apply_changes(params: dict[str, Any], old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    for key, value in new.items():
        if value == old.get(key):
            continue
        if isinstance(value, dict) and isinstance(old.get(key), dict):
            _apply_changes(params.setdefault(key, {}), old[key], value)
        else:
            params[key] = value


def _run_git(project: Path, *arguments: str) -> None:
    process = subprocess.run(["git", *arguments], cwd=project, capture_output=True, text=True)
    if process.returncode:
        reason = " ".join(process.stderr.split())
        raise WarplabError(f"git failed in {project} ({reason}); commit the new files yourself.")
