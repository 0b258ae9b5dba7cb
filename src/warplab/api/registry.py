"""Upload runs to MLflow, and register, download and sanitize model versions.

Each function imports MLflow itself, so that `use_mlflow_defaults` applies to the import too.
"""

import logging
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from warplab.api.run_context import PathLike, open_resolver
from warplab.core.config.loading import load_config
from warplab.core.config.schema import Config
from warplab.core.errors import WarplabError
from warplab.core.output_directory import open_output_directory
from warplab.core.output_file import OutputFile
from warplab.core.project import find_project_root
from warplab.core.runs import Run, find_runs, is_run
from warplab.data.dataset import Dataset
from warplab.integrations.mlflow.defaults import use_mlflow_defaults
from warplab.integrations.mlflow.result import (
    Registration,
    open_registration_file,
    serialize_registrations,
)
from warplab.integrations.mlflow.uri import get_tracking_uri
from warplab.models.resolver import ModelReference, ModelResolver

logger = logging.getLogger(__name__)


@use_mlflow_defaults()
def sync(directories: PathLike | Sequence[PathLike] = ()) -> int:
    """Upload the runs that MLflow lacks, or has an outdated copy of.

    Args:
        directories: One or more directories to search recursively for runs. Empty means the whole
            project.

    Returns:
        The number of runs that were created or updated in MLflow.

    Raises:
        WarplabError: If one of `directories` contains no runs, or MLflow is unreachable.
    """
    from warplab.integrations.mlflow.store import open_store
    from warplab.integrations.mlflow.uploader import RunUploader

    directories = [directories] if isinstance(directories, str | Path) else directories
    all_runs = []
    for directory in directories or [find_project_root()]:
        runs = list(find_runs(Path(directory).resolve()))
        if directories and not runs:
            raise WarplabError(
                f"There are no runs in {directory}; pass a command's --out directory."
            )
        all_runs += runs
    with open_store() as store:
        uploader = RunUploader(store)
        uploaded_count = uploader.upload_runs(all_runs)
    for address in uploader.list_ui_instructions():
        logger.info(address)
    return uploaded_count


@use_mlflow_defaults()
def register(
    runs: PathLike | Sequence[PathLike],
    data: PathLike,
    config: Config | None = None,
    *,
    name: str | None = None,
    promote: bool = False,
    out: PathLike | None = None,
    force: bool = False,
    accept_labels: bool = False,
) -> list[Registration]:
    """Register models in MLflow, and promote the best one if it beats the current champion.

    Challengers and the champion are compared on the validation split of `data`, or by
    cross-validation if it has none.

    Args:
        runs: One or more run directories, `models:/` URIs, `timm/NAME`s or weights files.
        data: The directory of a dataset made by `prepare`.
        config: The settings. Defaults to `load_config()`.
        name: The name of the registered model. Defaults to the name in a `models:/` URI, and
            otherwise to `warplab-DATASET` for encoders and `warplab-DATASET-classifier` for
            classifiers.
        promote: Make the best of `runs` the champion regardless of the comparison. It stays
            champion until the next call with `promote`.
        out: A JSON file to write the results to, if any.
        force: Write `out` even if it is not an earlier result of this function.
        accept_labels: Allow a promotion even if many of the labels contradict those that the
            champion was trained on.

    Returns:
        A `Registration` for each model, with its version, its score in % and the champion's
        version.

    Raises:
        WarplabError: If `name` is invalid or would mix encoders and classifiers, a model cannot be
            loaded, `data` is not a prepared dataset, `promote` is set and all models of a name have
            collapsed, `out` may not be overwritten, or MLflow is unreachable.
    """
    from warplab.experiments.baselines import FoundationBaseline
    from warplab.integrations.mlflow import promotion
    from warplab.integrations.mlflow.registry import parse_model_name
    from warplab.training.device import choose_device

    if name is not None and (not name.strip() or set(name) & set("/:@%'\"")):
        raise WarplabError(f"{name!r} is not a valid model name; remove / : @ % and quotes.")
    config = config or load_config()
    device, dataset = choose_device(config.device), Dataset.open(Path(data))
    model_arguments = [runs] if isinstance(runs, str | Path) else runs
    with open_resolver() as resolver, TemporaryDirectory() as temporary_directory:
        models = [resolver(argument) for argument in model_arguments]
        output = None if out is None else _open_output_file(Path(out), force, dataset, models)
        entries = []
        for index, model in enumerate(models):
            import_directory = Path(temporary_directory, str(index))
            run_model = _ensure_run_directory(model, dataset, resolver, import_directory)
            if model.is_third_party:
                logger.info(f"Scoring {model.reference} at its own input size, which can be slow.")
            model_name = name or parse_model_name(model.reference)
            entries.append(promotion.ModelEntry(model.reference, run_model, model_name))
        foundation = FoundationBaseline.from_models_if_used(config, models, dataset, resolver)
        results = promotion.register(
            entries, dataset, foundation, device, promote=promote, accept_labels=accept_labels
        )
    if output:
        output.write(serialize_registrations(results))
    return results


def _open_output_file(
    path: Path, force: bool, dataset: Dataset, models: Sequence[ModelReference]
) -> OutputFile:
    if path.resolve() == get_tracking_uri():
        raise WarplabError(f"{path} is the registry itself; choose another --out.")
    inputs = [dataset.folder, Path("params.yaml"), *(model.path for model in models)]
    return open_registration_file(path, force, inputs)


def _ensure_run_directory(
    model: ModelReference, dataset: Dataset, resolver: ModelResolver, import_directory: Path
) -> ModelReference:
    """Return `model` if it has a run directory, and else import it into `import_directory`."""
    from warplab.experiments.jobs.import_model import import_model

    return model if model.run else resolver(import_model(model, dataset, import_directory).folder)


@use_mlflow_defaults()
def pull(model: str, out: PathLike, *, force: bool = False) -> Run:
    """Download a registered model version as a run directory.

    Args:
        model: A registry URI, such as `models:/NAME@champion` or `models:/NAME/3`.
        out: The run directory to write.
        force: Write `out` even if it is not an earlier result of this function.

    Returns:
        The downloaded run.

    Raises:
        WarplabError: If the version does not exist or was not registered by warplab, its files are
            missing from the artifact store, `out` may not be overwritten, or MLflow is unreachable.
    """
    from warplab.integrations.mlflow.registry import download_version

    # The separate output kind "pull" prevents overwriting a locally trained run without `force`.
    with open_output_directory(Path(out), "pull", force=force) as workspace:
        download_version(model, workspace.directory)
        if not is_run(workspace.directory):
            raise WarplabError(
                f"The run records of {model} are missing from the artifact store; restore them, "
                "or get the weights alone with `warplab export`."
            )
    return Run.open(Path(out))


@use_mlflow_defaults()
def sanitize() -> dict[str, list[str]]:
    """Remove training images and provenance from the served files of every registered version.

    The weights, version numbers and aliases do not change. Run records and provenance move beside
    the model, so that the leakage checks keep working; files that contain images are deleted, as is
    each run's preview.png on a server.

    Returns:
        The names of the removed files, by the URI of each version or run that had any.

    Raises:
        WarplabError: If the registry does not exist, or MLflow is unreachable.
    """
    from warplab.integrations.mlflow.registry import RegisteredModel, list_versions
    from warplab.integrations.mlflow.run_artifacts import sanitize_run_artifacts
    from warplab.integrations.mlflow.store import open_store

    removed_files = {}
    with open_store(create=False) as store:
        for version in list_versions(store):
            model = RegisteredModel(store, version.name)
            if names := model.open_files(version).sanitize():
                removed_files[model.get_uri(version)] = names
        return removed_files | sanitize_run_artifacts(store)
