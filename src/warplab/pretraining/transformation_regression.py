"""Transformation Regression (Guo et al., 2020): transform an image and regress the parameters."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from warplab.core.config import methods as schema
from warplab.core.errors import WarplabError
from warplab.data.dataset import Dataset
from warplab.models.encoder import Encoder
from warplab.models.transforms import sample_uniform, to_float
from warplab.models.transforms.color import adjust_color
from warplab.models.transforms.geometry import (
    REFERENCE_SIZE,
    apply_circular_mask,
    build_affine_matrix,
    resample_images,
)
from warplab.pretraining.base import Method
from warplab.training.task import Batch, Metrics


class TransformSpec(NamedTuple):
    output_count: int
    identity: float  # the value that leaves an image unchanged
    unit: str


TARGETS = {
    "rotation": TransformSpec(1, 0, "°"),
    "translation": TransformSpec(2, 0, " px"),
    "scale": TransformSpec(1, 1, "x"),
    "aspect": TransformSpec(1, 0, ""),
    "shear": TransformSpec(1, 0, "°"),
    "flip": TransformSpec(1, 0, ""),  # 1 for mirrored, -1 for not
    "brightness": TransformSpec(1, 1, "x"),
    "contrast": TransformSpec(1, 1, "x"),
    "saturation": TransformSpec(1, 1, "x"),
    "hue": TransformSpec(1, 0, ""),
}
COLOR_TRANSFORMS = ("brightness", "contrast", "saturation", "hue")


def compute_regression_loss(predicted: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Return equation 2, averaged over images and outputs, with a weight λ for each output."""
    return (weights * (predicted - targets).square()).mean()


class Regression(Method[schema.RegressionConfig]):
    weights: Tensor

    def __init__(self, encoder: Encoder, settings: schema.RegressionConfig, data: Dataset) -> None:
        super().__init__(encoder, settings, data)
        unavailable = ("saturation", "hue") if data.preprocessing.channels != 3 else ()
        self.ranges = {
            name: float(getattr(settings, name))
            for name in TARGETS
            if getattr(settings, name) and name not in unavailable
        }
        if not self.ranges:
            raise WarplabError(
                "Hue and saturation need RGB images; enable another transform in "
                "methods.regression."
            )
        self.output_counts = [
            2 if self._is_circular(name) else TARGETS[name].output_count for name in self.ranges
        ]
        weights = torch.tensor([getattr(settings.weights, name) for name in self.ranges])
        self.register_buffer("weights", weights.repeat_interleave(torch.tensor(self.output_counts)))
        self.head = nn.Linear(encoder.width, sum(self.output_counts))

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        views, values = self.sample_views(to_float(batch.images))
        predicted = self.head(self.extract_features(views))
        loss = compute_regression_loss(predicted, self._encode_targets(values), self.weights)
        errors = self._compute_errors(predicted.detach(), values, views.shape[-1])
        return loss, {f"error_{name}": error for name, error in errors.items()}

    def sample_views(self, images: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Return random views, and the N×K values of each enabled transform in its unit."""
        draws = sample_uniform(images, sum(TARGETS[name].output_count for name in self.ranges))
        draws_by_transform = draws.split([TARGETS[name].output_count for name in self.ranges], 1)
        values = {
            name: torch.where(draw < 0, -1.0, 1.0)
            if name == "flip"
            else TARGETS[name].identity + half_range * draw
            for (name, half_range), draw in zip(
                self.ranges.items(), draws_by_transform, strict=True
            )
        }

        def get_value(name: str) -> Tensor:
            if name in values:
                return values[name].squeeze(1)
            identity = -1 if name == "flip" else TARGETS[name].identity
            return draws.new_full((len(images), TARGETS[name].output_count), identity).squeeze(1)

        if any(name in values for name in COLOR_TRANSFORMS):
            images = adjust_color(images, *map(get_value, COLOR_TRANSFORMS))
        geometry = map(get_value, ("rotation", "translation", "scale", "aspect", "shear"))
        matrix = build_affine_matrix(*geometry, mirror=-get_value("flip"))  # type: ignore[misc]
        if self.settings.edges == "black":
            return resample_images(images, matrix), values
        return apply_circular_mask(resample_images(images, matrix, padding="reflection")), values

    def build_preview(self, images: Tensor) -> tuple[Tensor, list[str]]:
        views, values = self.sample_views(images.repeat(3, 1, 1, 1))
        if "translation" in values:
            values["translation"] *= images.shape[-1] / REFERENCE_SIZE

        def format_value(name: str, row: int) -> str:
            numbers = ", ".join(f"{number:.3g}" for number in values[name][row].round(decimals=2))
            return f"{name} {numbers}{TARGETS[name].unit}"

        return views, [
            "\n".join(format_value(name, row) for name in values) for row in range(len(views))
        ]

    def compute_diagnostics(self, images: Tensor) -> dict[str, Any]:
        """Check for shortcuts: return each target's R² on real, constant and noise images.

        Chance level is 0 or less.
        """
        flat = images.mean((2, 3), keepdim=True).expand_as(images)
        scores = {}
        for content, inputs in (
            ("images", images),
            ("flat", flat),
            ("noise", torch.rand_like(images)),
        ):
            views, values = self.sample_views(inputs)
            batches = views.split(self.encoder.batch_size)
            predicted = self.head(torch.cat([self.extract_features(batch) for batch in batches]))
            targets = self._encode_targets(values)
            squared_errors = (predicted - targets).square().mean(0).split(self.output_counts)
            variances = targets.var(0, correction=0).split(self.output_counts)
            scores[content] = {
                name: round(float(1 - error.sum() / variance.sum().clamp(min=1e-12)), 3)
                for name, error, variance in zip(values, squared_errors, variances, strict=True)
            }
        return {"shortcut": scores}

    def _is_circular(self, name: str) -> bool:
        return name == "rotation" and self.settings.angle == "circular"

    def _get_normalization(self, name: str) -> tuple[float, float]:
        is_raw = self.settings.units == "raw"
        return (0.0, 1.0) if is_raw else (TARGETS[name].identity, self.ranges[name])

    def _encode_targets(self, values: dict[str, Tensor]) -> Tensor:
        """Return the regression targets for the transforms' `values`, one column per output."""
        columns = []
        for name, value in values.items():
            center, half_range = self._get_normalization(name)
            if self._is_circular(name):
                columns += [value.deg2rad().sin(), value.deg2rad().cos()]
            else:
                columns.append((value - center) / half_range)
        return torch.cat(columns, 1)

    def _compute_errors(self, predicted: Tensor, values: dict[str, Tensor], size: int) -> Metrics:
        """Return the mean absolute error of each transform, in degrees, pixels or factors."""
        errors = {}
        for (name, value), output in zip(
            values.items(), predicted.split(self.output_counts, 1), strict=True
        ):
            center, half_range = self._get_normalization(name)
            if self._is_circular(name):
                error = torch.atan2(output[:, :1], output[:, 1:]) * (180 / math.pi) - value
            else:
                error = center + half_range * output - value
            if name == "rotation":
                error = (error + 180) % 360 - 180
            elif name == "translation":
                error = error * (size / REFERENCE_SIZE)
            errors[name] = error.abs().mean()
        return errors
