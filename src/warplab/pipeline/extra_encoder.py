"""Decide whether the pipeline's classifier gets the image-text model."""

import logging
from pathlib import Path

from warplab.core.config.extra_encoder import EXTRA_ENCODER_ROLE, get_automatic_extra_encoder
from warplab.core.config.loading import apply_overrides
from warplab.core.config.schema import Config
from warplab.core.errors import StepSkippedError, WeightsUnavailableError
from warplab.core.runs import Run, is_run
from warplab.data.dataset import Dataset
from warplab.models.resolver import ModelResolver

logger = logging.getLogger(__name__)


def resolve_extra_encoder(
    config: Config, dataset: Dataset, classifier_directory: Path, resolver: ModelResolver
) -> Config:
    """Return `config` with `transfer.extra_encoder: auto` replaced by a model or by None."""
    if config.transfer.extra_encoder != "auto":
        return config
    reference = _select_automatic_extra_encoder(config, dataset)
    try:
        if reference:
            resolver(reference)
    except WeightsUnavailableError as error:
        if _find_run_with_extra_encoder(classifier_directory):
            raise WeightsUnavailableError(
                f"{error} {classifier_directory} was kept, as a classifier without that model "
                "would be weaker. To accept that, set transfer.extra_encoder=null."
            ) from None
        if not dataset.can_train_classifier():
            raise StepSkippedError(
                f"No classifier was trained, as class names need {reference}. {error}"
            ) from None
        logger.warning(f"The classifier lacks its image-text model and the text prior. {error}")
        reference = None
    return apply_overrides(config, {"transfer.extra_encoder": reference})


def needs_image_text_pass(config: Config, dataset: Dataset, classifier_directory: Path) -> bool:
    """Return whether the automatic extra encoder has yet to embed the images of `dataset`."""
    run = _find_run_with_extra_encoder(classifier_directory)
    is_cached = run and run.record.lineage.get_data().image_hashes == dataset.info.image_hashes
    return bool(_select_automatic_extra_encoder(config, dataset)) and not is_cached


def _select_automatic_extra_encoder(config: Config, dataset: Dataset) -> str | None:
    is_applicable = dataset.preprocessing.has_standard_bands and len(dataset.classes) >= 2
    return get_automatic_extra_encoder(config) if is_applicable else None


def _find_run_with_extra_encoder(directory: Path) -> Run | None:
    run = Run.open(directory) if is_run(directory) else None
    return run if run and EXTRA_ENCODER_ROLE in run.record.lineage.inputs else None
