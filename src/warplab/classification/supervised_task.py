"""Train several classifiers at once, sharing one augmented pass through the frozen blocks."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from warplab.classification.heads import Head
from warplab.core.config.schema import SupervisedConfig
from warplab.core.out_of_memory import translate_oom_errors
from warplab.core.runs import Row
from warplab.data.dataset import Dataset
from warplab.data.samples import Samples
from warplab.evaluation.accumulator import PredictionAccumulator
from warplab.evaluation.feature_extraction import enable_batch_statistics
from warplab.evaluation.layer_probing import get_label_tensor
from warplab.models.backbones.base import PIXELS
from warplab.models.backbones.sequential import SequentialBackbone
from warplab.models.encoder import Encoder
from warplab.models.inference import Precision, run_inference
from warplab.models.transforms import to_float
from warplab.models.transforms.geometry import apply_shift_and_flip
from warplab.training.loop import TrainingContext, fit, resolve_auto_settings
from warplab.training.task import Batch, Metrics, Task

CURVE_POINTS = 10
CURVE_IMAGES = 1000
CLASS_MEAN_SHOTS = 32  # images per class that estimate its mean
CLASS_MEAN_LOGIT = 4.0  # the logit of a typical feature vector that is parallel to a class mean
MIN_FEATURE_NORM = 0.1  # keeps the weights bounded when all images look alike


class SupervisedTask(Task):
    """Trains heads that share only their batches, so each ends as if it had trained alone."""

    resolved_settings: dict[str, Any]  # the settings that it was trained with

    def __init__(
        self,
        source: Encoder,
        heads: Mapping[str, Head],
        shift: int,
        flip: bool,
        as_published: bool = True,
        use_rotations: bool = False,
    ) -> None:
        super().__init__()
        self.task_type = source.task_type
        self.input_layers = {name: head.input_layer for name, head in heads.items()}
        self.heads = nn.ModuleDict({name: head.network for name, head in heads.items()})
        self.heads.to(memory_format=torch.channels_last)
        deepest_layer = max(self.input_layers.values(), key=[PIXELS, *source.layers].index)
        frozen = SequentialBackbone({}) if deepest_layer == PIXELS else source.backbone
        self.trunk = frozen.copy_for_inference(source.spec.size, deepest_layer)
        self.resize_and_normalize, self.batch_size = source.resize_and_normalize, source.batch_size
        self.shift, self.flip, self.as_published = shift, flip, as_published
        self.use_rotations = use_rotations
        self.lr_multipliers = {
            parameter: multiplier
            for head in heads.values()
            for parameter, multiplier in head.lr_multipliers.items()
        }
        # One small network leaves most of a GPU idle, so each head gets a separate CUDA stream.
        use_streams = source.device.type == "cuda" and len(heads) > 1
        self.streams = {name: torch.cuda.Stream() for name in heads if use_streams}

    def get_lr_multipliers(self) -> dict[nn.Parameter, float]:
        return self.lr_multipliers

    def train(self, mode: bool = True) -> "SupervisedTask":
        super().train(mode)
        self.trunk.eval()
        return self

    @torch.no_grad()
    def initialize_from_class_means(
        self, samples: Samples, batch_size: int, device: torch.device
    ) -> None:
        """Initialize each head's last layer as a nearest-class-mean classifier by cosine.

        The gradients from a random last layer distort pretrained features (Kumar et al., 2022).
        """
        rows = np.random.default_rng(0).permutation(
            samples.sample_per_class(CLASS_MEAN_SHOTS, seed=0)
        )
        labels = get_label_tensor(samples.select(rows), device)
        enable_batch_statistics(self.to(device))
        feature_batches: dict[str, list[Tensor]] = {name: [] for name in self.heads}
        # Use shuffled batches of similar size, as BatchNorm sees them in training.
        for batch_rows in np.array_split(rows, max(1, len(rows) // batch_size)):
            x = self.resize_and_normalize(
                to_float(torch.from_numpy(samples.get_images(batch_rows)).to(device))
            )
            feature_maps = self.trunk.compute_feature_maps(x, set(self.input_layers.values()))
            for name, head in self.heads.items():
                feature_batches[name].append(head[:-1](feature_maps[self.input_layers[name]]))  # type: ignore[index]
        for name, head in self.heads.items():
            output_layer, features = head[-1], torch.cat(feature_batches[name])  # type: ignore[index]
            center = features.mean(0)
            features -= center
            mean_norm = features.norm(dim=1).mean().clamp(min=MIN_FEATURE_NORM)
            class_sums = torch.zeros_like(output_layer.weight).index_add_(0, labels, features)
            output_layer.weight.copy_(F.normalize(class_sums) * CLASS_MEAN_LOGIT / mean_norm)
            output_layer.bias.copy_(-output_layer.weight @ center)

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        padding = "zeros" if self.as_published else "reflection"
        views = apply_shift_and_flip(
            to_float(batch.images), self.shift, self.flip, padding, self.use_rotations
        )
        metrics = {}
        for name, logits in self.logits(views).items():
            metrics[f"{name}/train_loss"] = self.task_type.compute_loss(logits, batch.labels)
            metrics[f"{name}/train_accuracy"] = self.task_type.compute_batch_accuracy(
                logits, batch.labels
            )
        losses = [metrics[f"{name}/train_loss"] for name in self.heads]
        # Report the first head's loss rather than its sum with the baseline's.
        primary_loss = {} if self.as_published else {"loss": losses[0]}
        return torch.stack(losses).sum(), primary_loss | metrics

    def logits(self, images: Tensor) -> dict[str, Tensor]:
        x = self.resize_and_normalize(images)
        logits = {}
        with self.autocast(x):
            with torch.no_grad():
                feature_maps = self.trunk.compute_feature_maps(x, set(self.input_layers.values()))
            for name, head in self.heads.items():
                if stream := self.streams.get(name):
                    stream.wait_stream(torch.cuda.current_stream())
                    feature_maps[self.input_layers[name]].record_stream(stream)
                with torch.cuda.stream(stream) if stream else nullcontext():
                    logits[name] = head(feature_maps[self.input_layers[name]]).float()
        for stream in self.streams.values():
            torch.cuda.current_stream().wait_stream(stream)
        return logits

    def compute_logits(self, samples: Samples, device: torch.device) -> dict[str, Tensor]:
        batches = list(self._iter_logits(samples, device))
        return {name: torch.cat([batch[name] for batch in batches]) for name in self.heads}

    def predict_classes(self, samples: Samples, device: torch.device) -> dict[str, Tensor]:
        """Return each head's N predicted classes, without holding all N×K logits in memory."""
        batches = [
            {name: self.task_type.decode_scores(logits) for name, logits in batch.items()}
            for batch in self._iter_logits(samples, device)
        ]
        return {name: torch.cat([batch[name] for batch in batches]) for name in self.heads}

    def _iter_logits(self, samples: Samples, device: torch.device) -> Iterator[dict[str, Tensor]]:
        return run_inference(
            lambda images: self.logits(to_float(images)),
            samples,
            batch_size=self.batch_size,
            device=device,
            precision=Precision.FLOAT32,  # `logits` applies the task's own autocast
        )

    def record_scores(
        self, accumulator: PredictionAccumulator, parts: Mapping[str, Samples], device: torch.device
    ) -> None:
        for split, samples in parts.items():
            for name, predictions in self.predict_classes(samples, device).items():
                accumulator.add_predictions(
                    split, "accuracy", name, predictions, balanced="balanced"
                )


def train_classifiers(
    source: Encoder,
    heads: Mapping[str, Head],
    data: Dataset,
    settings: SupervisedConfig,
    context: TrainingContext,
    as_published: bool = True,
    use_rotations: bool = False,
) -> SupervisedTask:
    """Train `heads` on `data.train`, and return the trained task.

    With `as_published`, as in the paper, the heads start from random weights and shifted views have
    zero padding, which adds edges that real images lack. Both lower the accuracy, so a classifier
    for deployment is trained without it, and then `test` is not monitored during training either.
    `use_rotations` adds random 90° rotations.
    """
    device = context.device
    flip = data.info.flip if settings.flip == "auto" else settings.flip
    task = SupervisedTask(
        source.to(device), heads, settings.shift, flip, as_published, use_rotations
    )
    monitored_splits = [split for split in data.held_out if as_published or split == "val"]
    monitored_samples = {
        split: data.held_out[split].subsample_to(CURVE_IMAGES) for split in monitored_splits
    }

    def compute_curve_point(_: float) -> Row:
        row = {}
        for split, samples in monitored_samples.items():
            labels = get_label_tensor(samples, device)
            for name, logits in task.compute_logits(samples, device).items():
                row[f"{name}/{split}_loss"] = float(task.task_type.compute_loss(logits, labels))
                row[f"{name}/{split}_accuracy"] = float(
                    task.task_type.compute_batch_accuracy(logits, labels)
                )
        return row

    settings = resolve_auto_settings(settings, task, data.train, device)
    task.resolved_settings = settings.model_dump(mode="json") | {"flip": flip}
    if not as_published:
        with translate_oom_errors(task.get_memory_hint(context.section)):
            task.initialize_from_class_means(data.train, int(settings.batch_size), device)
    # A short run gets fewer curve points, so that monitoring costs about a tenth of the training.
    monitored_count = sum(map(len, monitored_samples.values()))
    budgeted_points = float(settings.epochs) * len(data.train) / (3 * monitored_count + 1)
    point_count = (
        CURVE_POINTS if settings.minutes else max(2, min(CURVE_POINTS, round(budgeted_points)))
    )
    check_count = point_count if context.on_history else 0
    fit(
        task,
        data.train,
        settings,
        replace(context, monitor=compute_curve_point, monitor_count=check_count),
    )
    if any(head.classifier for head in heads.values()):
        task.precision = torch.float32  # evaluate in the precision that `predict` uses
    return task
