"""Estimate running times from a few timed steps on this machine."""

import time
from collections.abc import Sequence
from typing import Any

import torch

from warplab.core.config.method_specs import get_method_spec
from warplab.core.config.schema import Config
from warplab.data.dataset import Dataset
from warplab.evaluation.feature_extraction import (
    compute_features,
    count_weights,
    get_max_unlabeled_count,
    is_large,
)
from warplab.experiments.jobs.factory import create_method
from warplab.models.encoder import Encoder
from warplab.models.factory import resize_dataset_for_encoder
from warplab.models.resolver import ModelResolver
from warplab.pretraining.base import Method
from warplab.training.device import choose_device
from warplab.training.loop import count_steps, resolve_auto_settings
from warplab.training.time_estimate import estimate_seconds

OVERHEAD_SECONDS_PER_METHOD = 20  # loading, evaluation, registration and reporting
TIMED_BATCH_FRACTION = 0.25
TRAINING_OVERHEAD = 1.25  # for augmentation, the optimizer and the heads
# Weights × pixels of a DINOv2 that is as slow as the default image-text model.
IMAGE_TEXT_COST = 65e6 * 224**2


def estimate_pretraining_seconds(config: Config, data: Dataset, resolver: ModelResolver) -> float:
    return _estimate_training_seconds(create_method(config, data, resolver), config)


def estimate_pipeline_seconds(
    configs: Sequence[Config], data: Dataset, resolver: ModelResolver, has_image_text_model: bool
) -> float:
    """Return the estimated seconds to pretrain with `configs`, and then to fit the classifier."""
    seconds, image_text_seconds = 0.0, 0.0
    for config in configs:
        method = create_method(config, data, resolver)
        if get_method_spec(config).starts_from_foundation:
            encoder = method.encoder.to(choose_device(config.device))
            image_count = len(data.train) + sum(map(len, data.held_out.values()))
            image_count += min(len(data.unlabeled), get_max_unlabeled_count(encoder))
            pass_seconds = image_count * _measure_seconds_per_image(encoder, data)
            seconds += pass_seconds * (1 + method.trains)  # before and after the training
            cost = count_weights(encoder) * encoder.spec.pixel_count
            image_text_seconds = image_text_seconds or pass_seconds * IMAGE_TEXT_COST / cost
        seconds += _estimate_training_seconds(method, config) + OVERHEAD_SECONDS_PER_METHOD
    return seconds + has_image_text_model * image_text_seconds


def _estimate_training_seconds(method: Method[Any], config: Config) -> float:
    encoder, device = method.encoder, choose_device(config.device)
    if not method.trains:
        return 0
    if config.pretrain.minutes or device.type != "cpu" or not is_large(encoder):
        return estimate_seconds(method, method.samples, config.pretrain, device)
    # Timed steps would take a minute. A backward pass costs twice as much as a forward pass.
    settings = resolve_auto_settings(config.pretrain, method, method.samples, device)
    image_count = count_steps(settings, method.samples) * int(settings.batch_size)
    trained_count = sum(weight.numel() for weight in encoder.parameters() if weight.requires_grad)
    passes_per_view = method.view_area * (1 + 2 * trained_count / count_weights(encoder))
    pass_count = TRAINING_OVERHEAD * image_count * method.views_per_image * passes_per_view
    return pass_count * _measure_seconds_per_image(encoder, method.data)


def _measure_seconds_per_image(encoder: Encoder, data: Dataset) -> float:
    samples = resize_dataset_for_encoder(encoder, data).pretraining
    encoder = encoder.copy_for_inference()
    for _ in range(2):  # the first iteration is a warm-up
        timed_samples = samples.take_by_hash(round(TIMED_BATCH_FRACTION * encoder.batch_size))
        start_time = time.perf_counter()
        features = compute_features(encoder, timed_samples, encoder.main_layers)
        torch.cat([*features.values()], 1).cpu()
    return (time.perf_counter() - start_time) / len(timed_samples)
