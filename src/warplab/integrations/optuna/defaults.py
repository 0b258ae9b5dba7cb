"""The default search space of each method, in the format of `tune.space`, which replaces it."""

from typing import Any

WEIGHT_RANGE = {"low": 0.1, "high": 10, "log": True}
GAMMA_RANGE = {"low": 0.5, "high": 8, "log": True}

DEFAULT_SPACES: dict[str, dict[str, Any]] = {
    "regression": {
        "methods.regression.rotation": {"low": 10, "high": 180, "or_zero": True},
        "methods.regression.translation": {"low": 1, "high": 16, "or_zero": True},
        "methods.regression.scale": {"low": 0.05, "high": 0.7, "or_zero": True},
        "methods.regression.brightness": {"low": 0.1, "high": 0.8, "or_zero": True},
        "methods.regression.contrast": {"low": 0.1, "high": 0.8, "or_zero": True},
        "methods.regression.saturation": {"low": 0.1, "high": 1, "or_zero": True},
        "methods.regression.hue": {"low": 0.02, "high": 0.5, "or_zero": True},
        "methods.regression.weights.rotation": WEIGHT_RANGE,
        "methods.regression.weights.translation": WEIGHT_RANGE,
        "methods.regression.weights.scale": WEIGHT_RANGE,
        "methods.regression.edges": ["black", "free"],
        "methods.regression.angle": ["linear", "circular"],
    },
    "rotnet": {
        "methods.rotnet.pu": [False, True],
        "methods.rotnet.gamma": GAMMA_RANGE,
        "methods.rotnet.pu_start": {"low": 0, "high": 0.9},
        "pretrain.lr": {"low": 0.0005, "high": 0.05, "log": True},
    },
    "decoupling": {
        "methods.decoupling.lambda_c": WEIGHT_RANGE | {"or_zero": True},
        "methods.decoupling.lambda_r": WEIGHT_RANGE | {"or_zero": True},
        "methods.decoupling.lambda_n": WEIGHT_RANGE,
        "methods.decoupling.gamma": GAMMA_RANGE,
        "methods.decoupling.tau": {"low": 0.03, "high": 0.5, "log": True},
    },
    "simclr": {
        "methods.simclr.tau": {"low": 0.05, "high": 1, "log": True},
        "methods.simclr.min_area": {"low": 0.08, "high": 0.9},
        "methods.simclr.colour": {"low": 0.1, "high": 1.2, "or_zero": True},
        "methods.simclr.grey": {"low": 0.05, "high": 0.5, "or_zero": True},
    },
    "warp": {
        "methods.warp.tau": {"low": 0.05, "high": 1, "log": True},
        "methods.warp.min_area": {"low": 0.05, "high": 0.5},
        "methods.warp.max_area": {"low": 0.5, "high": 1},
        "methods.warp.lambda_t": WEIGHT_RANGE | {"or_zero": True},
        "methods.warp.colour": {"low": 0.1, "high": 1.2, "or_zero": True},
        "methods.warp.grey": {"low": 0.05, "high": 0.5, "or_zero": True},
    },
    "frozen": {"pretrain.size": [112, 168, 224]},
    "adapt": {
        "methods.adapt.min_area": {"low": 0.05, "high": 0.5},
        "methods.adapt.max_area": {"low": 0.5, "high": 1},
        "methods.adapt.large_area": {"low": 0.2, "high": 1},
        "methods.adapt.neighbours": {"low": 1, "high": 30, "log": True},
        "methods.adapt.blocks": {"low": 1, "high": 8},
        "methods.adapt.lambda_crops": {"low": 0, "high": 1},
        "methods.adapt.tau": {"low": 0.1, "high": 1, "log": True},
        "methods.adapt.colour": {"low": 0.1, "high": 1.2, "or_zero": True},
    },
    "distil": {
        "methods.distil.min_area": {"low": 0.1, "high": 1},
        "methods.distil.resolution": {"low": 0.5, "high": 1},
        "methods.distil.colour": {"low": 0.05, "high": 0.8, "or_zero": True},
        "pretrain.lr": {"low": 0.003, "high": 0.05, "log": True},
    },
}
COLOR_KEY_SUFFIXES = (".saturation", ".hue", ".grey")  # omitted for grayscale images
