"""The baseline for `distil`: LightlyTrain's default method, with the same teacher and student.

    python benchmarks/lightly_train_distil.py DATA --epochs 24 [--size 56] [--lr 0.03]

It needs `pip install lightly-train`, with --ignore-requires-python on Python 3.14. It is tuned
for a CPU: a teacher on small views, a student at the images' native size, a tuned learning rate and
no checkpoints. It prints the training seconds and the kNN accuracies as JSON.
"""

import argparse
import json
import os
import time
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from sys import stderr
from tempfile import TemporaryDirectory

import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

from warplab.core.config.schema import Config, EvaluateConfig, SubsetConfig
from warplab.core.huggingface import set_up_hub
from warplab.data.dataset import Dataset
from warplab.evaluation.feature_extraction import update_batch_norm_stats
from warplab.evaluation.layer_probing import (
    compute_validation_accuracies,
    score_layers,
    select_best_layer,
)
from warplab.evaluation.leakage import EvaluationSplits
from warplab.models.factory import build_encoder_spec, create_random_encoder
from warplab.models.training_provenance import TrainingProvenance
from warplab.training.device import choose_precision

IMAGENET_MEAN = [123.675, 116.28, 103.53]
IMAGENET_STD = [58.395, 57.12, 57.375]
os.environ |= {"LIGHTLY_TRAIN_EVENTS_DISABLED": "1", "NO_ALBUMENTATIONS_UPDATE": "1"}
os.environ |= {"LIGHTLY_DID_VERSION_CHECK": "True"}


class Student(nn.Module):
    """A warplab backbone behind LightlyTrain's interface for custom models."""

    def __init__(self, encoder):
        super().__init__()
        self.backbone, self.image_size, self.width = (
            encoder.backbone,
            encoder.spec.size,
            encoder.width,
        )

    def forward_features(self, x):
        x = F.interpolate(x, self.image_size, mode="bilinear", antialias=True)
        x = x.contiguous(memory_format=torch.channels_last)
        return {"features": self.backbone.compute_embedding_and_map(x)[1]}

    def forward_pool(self, x):
        return {"pooled_features": x["features"].mean((2, 3), keepdim=True)}

    def feature_dim(self):
        return self.width

    def get_model(self):
        return self.backbone


def train_student(encoder, images, temporary_directory, options):
    import lightly_train

    set_up_hub()
    use_bfloat16 = choose_precision(torch.device("cpu")) == torch.bfloat16
    teacher = {"pretrained": True, "img_size": options.size}
    lightly_train.pretrain(
        out=temporary_directory / "out",
        data=images,
        model=Student(encoder),
        method_args={"teacher": Config().pretrain.foundation, "teacher_args": teacher},
        transform_args={"image_size": (options.size, options.size)},
        optim_args={"lr": options.lr},
        epochs=options.epochs,
        batch_size=options.batch_size,
        num_workers=0,
        accelerator="cpu",
        precision="bf16-mixed" if use_bfloat16 else "32-true",
        loggers={"tensorboard": None},
        callbacks={"model_checkpoint": None, "model_export": None},
        trainer_args={"enable_checkpointing": False},
    )


def compute_knn_accuracies(encoder, data):
    """Return kNN accuracy on `val` and `test` at the layer selected on `val`, as warplab does."""
    layer = select_best_layer(
        compute_validation_accuracies(encoder, data, encoder.main_layers), "embedding"
    )
    accumulator = score_layers(
        encoder,
        EvaluationSplits.from_dataset(data, TrainingProvenance()),
        [layer],
        EvaluateConfig(shots=[]),
        0,
    )
    return {split: accumulator.values[split]["knn"][layer] for split in ("val", "test")}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--images", type=int, default=10_000)
    parser.add_argument("--epochs", type=int, required=True)
    parser.add_argument("--size", type=int, default=56, help="of the teacher's views")
    parser.add_argument("--lr", type=float, default=0.03, help="at its reference batch of 1,536")
    parser.add_argument("--batch-size", type=int, default=64)
    options = parser.parse_args()
    data = Dataset.open(options.data, SubsetConfig(images=options.images))
    spec = replace(build_encoder_spec(data, "wrn-10-1"), mean=IMAGENET_MEAN, std=IMAGENET_STD)
    encoder = create_random_encoder(spec, 0).train()
    with TemporaryDirectory() as temporary_directory, redirect_stdout(stderr):
        (images := Path(temporary_directory, "images")).mkdir()
        for index, pixels in enumerate(data.pretraining.get_images()):
            Image.fromarray(pixels).save(images / f"{index}.png")
        start = time.perf_counter()
        train_student(encoder, images, Path(temporary_directory), options)
        seconds = time.perf_counter() - start
    update_batch_norm_stats(encoder, data.pretraining)
    print(json.dumps({"seconds": round(seconds), "knn": compute_knn_accuracies(encoder, data)}))
