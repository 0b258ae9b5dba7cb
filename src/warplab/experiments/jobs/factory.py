"""Build a pretraining method with its initial encoder and its teacher."""

import math
from dataclasses import replace
from typing import Any

import torch

from warplab.core.config.method_specs import (
    TEACHER_SETTINGS,
    get_initial_model_key,
    get_method_spec,
    get_teacher_reference,
)
from warplab.core.config.schema import TIMM, Config
from warplab.core.errors import WarplabError
from warplab.data.dataset import Dataset
from warplab.evaluation.feature_extraction import (
    MAX_UNLABELED_PIXELS,
    get_max_unlabeled_count,
    is_large,
)
from warplab.evaluation.leakage import EvaluationSplits, get_pseudo_label_mask
from warplab.evaluation.near_duplicates import merge_without_test
from warplab.models.encoder import Encoder
from warplab.models.ensemble import get_trainable_encoder
from warplab.models.factory import (
    MAX_TRAINING_UPSCALE_FACTOR,
    build_encoder_spec,
    configure_for_dataset,
    create_random_encoder,
    resize_dataset_for_encoder,
)
from warplab.models.resolver import ModelReference, ModelResolver
from warplab.models.training_provenance import SELECTION_ONLY, TrainingProvenance
from warplab.pretraining import build_method
from warplab.pretraining.base import Method, Teacher
from warplab.training.device import choose_device, choose_precision

PIXELS_PER_MINUTE = 2400 * 224**2  # throughput of a foundation model like the default one
MIN_SIZE = 112
# Limits under a time budget, where a small student gains more from more images than larger ones.
MIN_TEACHER_SIZE = 56
MIN_TEACHER_IMAGES = 64


def resolve_initial_model(config: Config, resolver: ModelResolver) -> ModelReference | None:
    """Return the model that provides the initial weights, or None for random initialization.

    If its file names no architecture, `pretrain.backbone` can provide one.
    """
    settings = config.pretrain
    if not (key := get_initial_model_key(config)):
        return None
    if not getattr(settings, key):
        raise WarplabError(
            f"{settings.method} starts from a foundation model; set pretrain.foundation."
        )
    model = resolver(getattr(settings, key))
    if model.is_third_party and not model.architecture and settings.backbone.startswith(TIMM):
        return replace(model, architecture=settings.backbone.removeprefix(TIMM))
    return model


def resolve_teacher_model(config: Config, resolver: ModelResolver) -> ModelReference | None:
    """Return the teacher, or None if the method declares none."""
    if not get_method_spec(config).has_teacher:
        return None
    if not (reference := get_teacher_reference(config)):
        method_name = config.pretrain.method
        raise WarplabError(f"{method_name} needs a teacher; set {TEACHER_SETTINGS[method_name]}.")
    return resolver(reference)


def create_method(
    config: Config, data: Dataset, resolver: ModelResolver | None = None
) -> Method[Any]:
    """Return the untrained method for `config`. An initial model determines the backbone."""
    resolver = resolver or ModelResolver()
    initial_model = resolve_initial_model(config, resolver)
    encoder = _create_encoder(initial_model, config, data)
    if config.pretrain.layer not in ("auto", *encoder.layers):
        raise WarplabError(
            f"{encoder.spec.backbone} has no {config.pretrain.layer}; set pretrain.layer to auto "
            f"or one of {', '.join(encoder.layers)}."
        )
    teacher_model = resolve_teacher_model(config, resolver)
    teacher = _create_teacher(teacher_model, config, data) if teacher_model else None
    torch.manual_seed(config.seed + 1)
    method = build_method(config, encoder, data.limit_size(encoder.spec.preprocessing.size))
    method.has_initial_model = bool(initial_model)
    if teacher:
        method.set_teacher(teacher)
    return method


def build_data_and_provenance(
    config: Config, method: Method[Any], resolver: ModelResolver
) -> tuple[Dataset, TrainingProvenance]:
    """Return the dataset for layer selection and the provenance of the pretrained model.

    The dataset's `val` split is free of data leakage from the initial model and the teacher.
    """
    data = method.data
    parent_models = (
        resolve_initial_model(config, resolver),
        resolve_teacher_model(config, resolver),
    )
    provenance = sum(
        (TrainingProvenance.from_model(model, data) for model in parent_models),
        TrainingProvenance(),
    )
    # Near-duplicate groups matter here only if there is a val split.
    merged = merge_without_test(data) if len(data.val) else data
    leakage_free_data = EvaluationSplits.from_dataset(merged, provenance).data
    pretraining_provenance = TrainingProvenance(
        unlabeled_hashes=data.pretraining.get_identifiers()["content"]
    )
    if get_method_spec(config).has_teacher:
        pretraining_provenance += TrainingProvenance(
            pseudo_labeled_hashes=method.samples.get_identifiers()["content"]
        )
    inherited = provenance.as_inherited()
    selection = TrainingProvenance.from_labels(leakage_free_data.val, data, SELECTION_ONLY)
    return leakage_free_data, inherited + pretraining_provenance + selection


def _create_encoder(initial_model: ModelReference | None, config: Config, data: Dataset) -> Encoder:
    """Return the encoder to train, with the weights of `initial_model` or random ones."""
    size = None if config.pretrain.size == "auto" else config.pretrain.size
    if not initial_model:
        spec = build_encoder_spec(data, config.pretrain.backbone, size)
        return create_random_encoder(spec, config.seed)
    source = get_trainable_encoder(initial_model.load())
    if not get_method_spec(config).starts_from_foundation:
        return configure_for_dataset(source, data, size, MAX_TRAINING_UPSCALE_FACTOR)
    method_size = getattr(getattr(config.methods, config.pretrain.method), "size", "auto")
    if not size and isinstance(method_size, int):
        size = method_size
    encoder = configure_for_dataset(source, data, size)
    if size or not config.pretrain.minutes:
        return encoder
    image_count = min(len(data.pretraining), get_max_unlabeled_count(encoder))
    size = _compute_input_size(_compute_pixel_budget(config), image_count, encoder, MIN_SIZE)
    return configure_for_dataset(encoder, data, size)


def _create_teacher(model: ModelReference, config: Config, data: Dataset) -> Teacher:
    """Return the teacher, by default at the input size that it was trained at.

    Public weights instead run at a size that decreases with the number of images.
    """
    teachable_mask, minutes = get_pseudo_label_mask(data.pretraining, data), config.pretrain.minutes
    encoder, image_count = model.load(), int(teachable_mask.sum())
    size = getattr(config.methods, config.pretrain.method).size
    pixel_budget = _compute_pixel_budget(config)
    if size != "auto":
        encoder = configure_for_dataset(encoder, data, size)
    elif encoder.spec.unfitted:
        encoder = configure_for_dataset(encoder, data)
        min_size = MIN_TEACHER_SIZE if minutes else MIN_SIZE
        encoder = configure_for_dataset(
            encoder, data, _compute_input_size(pixel_budget, image_count, encoder, min_size)
        )
    if minutes and is_large(encoder):  # the factor 1.3 allows for the rounding of the size
        image_count = min(
            image_count,
            max(MIN_TEACHER_IMAGES, round(1.3 * pixel_budget / encoder.spec.pixel_count)),
        )
    samples = resize_dataset_for_encoder(encoder, data).pretraining.select(teachable_mask)
    return Teacher(encoder, samples.take_by_hash(image_count), teachable_mask)


def _get_relative_speed(device: torch.device) -> float:
    """Return the throughput of `device` relative to a small CPU with bfloat16."""
    if device.type == "cuda":
        return 50
    return 1 if choose_precision(device) == torch.bfloat16 else 0.3


def _compute_pixel_budget(config: Config) -> float:
    """Return the number of pixels that a large encoder may process in its single pass.

    With `pretrain.minutes`, that takes about half of the time budget. Nothing is timed, so the
    result is deterministic.
    """
    if not (minutes := config.pretrain.minutes):
        return MAX_UNLABELED_PIXELS
    return PIXELS_PER_MINUTE * _get_relative_speed(choose_device(config.device)) * minutes / 2


def _compute_input_size(
    pixel_budget: float, image_count: int, encoder: Encoder, min_size: int
) -> int:
    """Return the side length that fits `pixel_budget`, between `min_size` and the encoder's."""
    size = round(math.sqrt(pixel_budget / image_count / encoder.spec.pass_count))
    return min(encoder.spec.size, max(size, min_size))
