"""Pretext tasks. Each has a module, a config schema, a `MethodSpec` and an entry in METHODS."""

from typing import Any

from warplab.core.config.schema import Config
from warplab.data.dataset import Dataset
from warplab.models.encoder import Encoder
from warplab.pretraining.adapt import Adapt, Frozen
from warplab.pretraining.base import Method
from warplab.pretraining.distil import Distil
from warplab.pretraining.feature_decoupling import Decoupling
from warplab.pretraining.rotnet import RotNet
from warplab.pretraining.simclr import SimCLR
from warplab.pretraining.transformation_regression import Regression
from warplab.pretraining.warp import Warp

METHODS: dict[str, type[Method[Any]]] = {
    "regression": Regression,
    "rotnet": RotNet,
    "decoupling": Decoupling,
    "simclr": SimCLR,
    "warp": Warp,
    "frozen": Frozen,
    "adapt": Adapt,
    "distil": Distil,
}


def build_method(config: Config, encoder: Encoder, data: Dataset) -> Method[Any]:
    name = config.pretrain.method
    return METHODS[name](encoder, getattr(config.methods, name), data)
