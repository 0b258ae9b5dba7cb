"""The config schema, with defaults and bounds."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from warplab.core.config.base import Auto, Count, NonNegative, Positive, Section
from warplab.core.config.data import DataConfig, Size
from warplab.core.config.methods import MethodName, MethodsConfig
from warplab.core.config.tune import TuneConfig

Seed = Annotated[int, Field(ge=0, lt=2**32, strict=True)]
BatchSize = Annotated[int, Field(ge=2, strict=True)]
Optimizer = Literal["adamw", "sgd", "muon"]
Precision = Literal["auto", "float32", "bfloat16"]
TIMM = "timm/"  # prefix of timm model names


def _validate_backbone(name: str) -> str:
    wide_resnet_match = re.fullmatch(r"wrn-(\d+)-([1-9]\d*)", name)
    if wide_resnet_match and int(wide_resnet_match[1]) in range(10, 1000, 6):
        return name
    if name in ("nin", "resnet18", "resnet50") or re.fullmatch(rf"{TIMM}[\w.-]+", name):
        return name
    raise ValueError(
        "must be timm/NAME, nin, resnet18, resnet50 or wrn-D-K with D one of 10, 16, 22…"
    )


def _validate_layer(name: str) -> str:
    if re.fullmatch(r"auto|embedding|block[1-9]\d*", name):
        return name
    raise ValueError("must be auto, embedding, or block1, block2…")


def _validate_device(name: str) -> str:
    if re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name):
        return name
    raise ValueError("must be auto, cpu, mps, cuda or cuda:N")


class TrainingConfig(Section):
    """Length, optimizer and performance settings of the training loop."""

    epochs: Positive | Auto = "auto"
    views: Positive = 16.0  # for `epochs: auto`: forward passes per image over the whole run
    minutes: Positive | None = None
    batch_size: BatchSize | Auto = "auto"
    optimizer: Optimizer = "adamw"
    lr: Positive | Auto = "auto"
    weight_decay: NonNegative | Auto = "auto"
    schedule: Literal["cosine", "constant", "steps"] = "cosine"
    precision: Precision = "auto"
    compile: bool | Auto = "auto"
    checkpoint_seconds: NonNegative = 60.0


class PretrainConfig(TrainingConfig):
    optimizer: Optimizer = "muon"
    method: MethodName = "warp"
    backbone: Annotated[str, AfterValidator(_validate_backbone)] = "wrn-10-1"
    init: str | None = None
    # The pretrained model that `adapt` and `frozen` start from; also a baseline and a teacher.
    foundation: str | None = f"{TIMM}vit_small_patch14_dinov2.lvd142m"
    layer: Annotated[str, AfterValidator(_validate_layer)] = "auto"
    size: Size | Auto = "auto"  # the network's input size in pixels during training


class SupervisedConfig(TrainingConfig):
    shift: Annotated[int, Field(ge=0, le=16)] = 4  # maximum translation in pixels, at size 32
    flip: bool | Auto = "auto"


class ProbesConfig(SupervisedConfig):
    """The paper's trained probes."""

    mlp_width: Count = 400
    conv_width: Count = 128
    conv_units: Count = 6  # two convolutions each


class TransferConfig(SupervisedConfig):
    mode: Literal["auto", "linear", "finetune", "freeze", "scratch"] = "auto"
    blocks: Count | Literal["all"] = "all"  # the number of pretrained blocks to keep
    labels_per_class: Count | None = None
    # Number of unlabeled images to use for label propagation, or for a teacher to pseudo-label.
    unlabelled: Annotated[int, Field(ge=0, strict=True)] | Auto = "auto"
    teacher: str | None = None  # a model whose classifier pseudo-labels the unlabeled images
    # A further encoder for the linear head. In the pipeline, auto is an image-text model.
    extra_encoder: str | None = "auto"
    text_prior: bool = True  # use the class names, if `extra_encoder` is an image-text model
    control: bool = True  # also train a baseline without pretraining


class EvaluateConfig(Section):
    k: Count = 20
    shots: list[Count] = Field(default=[10])
    probes: list[Literal["mlp", "conv"]] = Field(default=[])  # besides kNN and linear
    max_images: Count = 50_000  # per split, for kNN and the linear probe
    baseline: str | None = None  # a model reference, evaluated as an additional baseline


class SubsetConfig(Section):
    """The subset of a prepared dataset that the commands train on."""

    images: Count | None = None
    merge_val: bool = False  # train on the validation split too


class AblateConfig(Section):
    preset: Literal["transforms", "decoupling"] = "transforms"
    # Takes precedence over `preset`.
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default={})
    seeds: Annotated[list[Seed], Field(min_length=1)] = Field(default=[0, 1, 2])


class Config(Section):
    """All settings, by section. Create one with `load_config`."""

    seed: Seed = 0
    device: Annotated[str, AfterValidator(_validate_device)] = "auto"
    tracking: bool = True
    precision: Precision = "float32"  # of `embed` and `predict`
    # For `dvc repro`: the methods to compare, and which encoder the classifier is built on.
    compare: list[MethodName] = Field(
        default=["regression", "rotnet", "decoupling", "simclr", "warp"]
    )
    choose: Literal["method", "best"] = "method"  # `pretrain.method`'s, or the best of `compare`
    data: DataConfig = Field(default_factory=DataConfig)
    subset: SubsetConfig = Field(default_factory=SubsetConfig)
    pretrain: PretrainConfig = Field(default_factory=PretrainConfig)
    methods: MethodsConfig = Field(default_factory=MethodsConfig)
    evaluate: EvaluateConfig = Field(default_factory=EvaluateConfig)
    probes: ProbesConfig = Field(default_factory=ProbesConfig)
    transfer: TransferConfig = Field(default_factory=TransferConfig)
    ablate: AblateConfig = Field(default_factory=AblateConfig)
    tune: TuneConfig = Field(default_factory=TuneConfig)

    def select_keys(self, *keys: str) -> dict[str, Any]:
        """Return only the dotted `keys`, as a nested JSON-compatible dictionary."""
        selected: dict[str, Any] = {}
        for key in keys:
            *parents, leaf = key.split(".")
            source, target = self.model_dump(mode="json"), selected
            for parent in parents:
                source, target = source[parent], target.setdefault(parent, {})
            target[leaf] = source[leaf]
        return selected
