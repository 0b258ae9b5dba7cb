"""Pretraining, evaluation, transfer learning, ablations and reproduction of the papers."""

from collections.abc import Sequence
from pathlib import Path

from warplab.api.run_context import PathLike, open_resolver, open_run_context
from warplab.core.config.loading import load_config
from warplab.core.config.schema import Config
from warplab.core.errors import WarplabError
from warplab.core.output_file import OutputFile, format_signature
from warplab.core.runs import Run
from warplab.data.dataset import Dataset
from warplab.experiments import ablation, reproduction
from warplab.experiments.jobs import evaluate as evaluate_job
from warplab.experiments.jobs import pretrain as pretrain_job
from warplab.experiments.jobs import transfer as transfer_job
from warplab.experiments.jobs.factory import create_method
from warplab.experiments.jobs.preview import draw_preview


def preview(
    data: PathLike, out: PathLike, config: Config | None = None, *, force: bool = False
) -> Path:
    """Draw the augmented inputs of `config.pretrain.method`, with their targets, as a PNG file.

    Args:
        data: The directory of a dataset made by `prepare`.
        out: The file to write, ending in .png.
        config: The settings. Defaults to `load_config()`.
        force: Write `out` even if it holds something other than an earlier result of this function.

    Returns:
        The path of the PNG file.

    Raises:
        WarplabError: If `out` does not end in .png or may not be overwritten, `data` is not a
            prepared dataset, or a model that the method needs cannot be loaded.
    """
    if Path(out).suffix.lower() != ".png":
        raise WarplabError(f"The preview is a PNG file, so {out} must end in .png.")
    config = config or load_config()
    dataset = Dataset.open(Path(data), config.subset)
    signature = format_signature("preview")
    output = OutputFile(Path(out), "preview", force)
    output.check([dataset.folder])
    with open_resolver() as resolver:
        method = create_method(config, dataset, resolver)
    output.write(draw_preview(method, method.data.pretraining, config.seed, signature))
    return Path(out)


def pretrain(
    data: PathLike, out: PathLike, config: Config | None = None, *, force: bool = False
) -> Run:
    """Pretrain an encoder with the self-supervised method `config.pretrain.method`.

    A repeated call resumes an interrupted run, or returns a finished one without recomputing it.

    Args:
        data: The directory of a dataset made by `prepare`.
        out: The run directory to write. It can then be passed as a `model`.
        config: The settings. Defaults to `load_config()`.
        force: Write `out` even if it holds something other than an earlier result of this function.

    Returns:
        The finished run.

    Raises:
        WarplabError: If `data` is not a prepared dataset, a model that the method needs cannot be
            loaded, `out` may not be overwritten, or training diverges or runs out of memory.
    """
    with open_run_context(config, out) as (config, resolver):
        dataset = Dataset.open(Path(data), config.subset)
        return pretrain_job.pretrain(config, dataset, Path(out), force, resolver)


def evaluate(
    model: PathLike,
    data: PathLike,
    out: PathLike,
    config: Config | None = None,
    *,
    force: bool = False,
) -> Run:
    """Evaluate each layer of an encoder with kNN and linear probes, and compare with baselines.

    Without labels, it measures the effective rank of the features (RankMe) instead of accuracy.
    A repeated call resumes an interrupted run, or returns a finished one without recomputing it.

    Args:
        model: A run directory, a `models:/` URI, `timm/NAME` or a weights file.
        data: The directory of a dataset made by `prepare`.
        out: The run directory to write.
        config: The settings. Defaults to `load_config()`.
        force: Write `out` even if it holds something other than an earlier result of this function.

    Returns:
        The finished run. With labels, its `metrics` are `{split: {probe: {layer: accuracy in %}}}`.

    Raises:
        WarplabError: If `model` cannot be loaded, `data` is not a prepared dataset, `out` may not
            be overwritten, or the probes run out of memory.
    """
    with open_run_context(config, out) as (config, resolver):
        reference, dataset = resolver(model), Dataset.open(Path(data), config.subset)
        return evaluate_job.evaluate(config, reference, dataset, Path(out), force, resolver)


def transfer(
    model: PathLike,
    data: PathLike,
    out: PathLike,
    config: Config | None = None,
    *,
    force: bool = False,
) -> Run:
    """Train a classifier from an encoder, and compare it with baselines.

    `config.transfer.mode` selects a linear head, fine-tuning, frozen blocks or training from
    scratch. A repeated call resumes an interrupted run, or returns a finished one without
    recomputing it.

    Args:
        model: The encoder: a run directory, a `models:/` URI, `timm/NAME` or a weights file.
        data: The directory of a dataset made by `prepare`, with 2 or more classes. If it has
            no labels, the classifier is built from the class names.
        out: The run directory to write. It can then be passed as a `model`, as to `predict`.
        config: The settings. Defaults to `load_config()`.
        force: Write `out` even if it holds something other than an earlier result of this function.

    Returns:
        The finished run.

    Raises:
        WarplabError: If `model` cannot be loaded, `data` is not a prepared dataset or has too few
            labels, `out` may not be overwritten, or training diverges or runs out of memory.
    """
    with open_run_context(config, out) as (config, resolver):
        reference, dataset = resolver(model), Dataset.open(Path(data), config.subset)
        return transfer_job.transfer(config, reference, dataset, Path(out), force, resolver)


def ablate(
    data: PathLike,
    out: PathLike,
    config: Config | None = None,
    *,
    workers: int = 1,
    force: bool = False,
) -> Run:
    """Pretrain and evaluate each variant of `config.ablate`, once for each of its seeds.

    Finished cells of the grid are kept in `out`, and are reused by later calls.

    Args:
        data: The directory of a dataset made by `prepare`.
        out: The run directory to write.
        config: The settings. Defaults to `load_config()`.
        workers: The number of processes, which share the cores and GPUs. With more than 1, call
            this function under `if __name__ == "__main__":`.
        force: Write `out` even if it holds something other than an earlier result of this function.

    Returns:
        The finished run, which holds the results of the grid.

    Raises:
        WarplabError: If the grid is invalid or has more than 10,000 cells, `data` is not a prepared
            dataset, `out` may not be overwritten, or every cell fails.
    """
    with open_run_context(config, out) as (config, resolver):
        return ablation.ablate(config, Path(data), Path(out), workers, force, resolver)


def reproduce(
    data: PathLike,
    out: PathLike,
    config: Config | None = None,
    *,
    tables: Sequence[str] = (),
    workers: int = 1,
    force: bool = False,
) -> Run:
    """Reproduce result tables of the Transformation Regression and Feature Decoupling papers.

    Finished cells of the tables are kept in `out`, and are reused by later calls.

    Args:
        data: The directory of a dataset made by `prepare`, with labeled train and test splits.
        out: The run directory to write.
        config: The settings, usually of the recipe "paper", "paper-quick" or "decoupling". Defaults
            to `load_config()`.
        tables: Any of "III" to "VII", from the Transformation Regression paper, or "decoupling",
            the ablation of Rotation Feature Decoupling. Empty means "III" to "VII".
        workers: The number of processes, which share the cores and GPUs. With more than 1, call
            this function under `if __name__ == "__main__":`.
        force: Write `out` even if it holds something other than an earlier result of this function.

    Returns:
        The finished run, which holds the tables.

    Raises:
        WarplabError: If a name in `tables` is unknown, `data` is not a prepared dataset or lacks
            the labeled splits, or `out` may not be overwritten.
    """
    with open_run_context(config, out) as (config, resolver):
        return reproduction.reproduce(
            config, Path(data), Path(out), tables, workers, force, resolver
        )
