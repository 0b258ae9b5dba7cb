"""Many images, few labels: get the best classifier that they allow, and an honest figure for it.

warplab adapts DINOv2 to your unlabelled images, propagates your labels to them, and tells you what
to label next. It needs no GPU and no server. Start with `train_classifier`.

The public names are imported lazily, so `import warplab` does not import PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from warplab.core import VERSION as __version__
from warplab.core.errors import WarplabError
from warplab.core.logs import configure_package_logger

if TYPE_CHECKING:
    from warplab.api import docker
    from warplab.api.data import prepare
    from warplab.api.experiments import ablate, evaluate, pretrain, preview, reproduce, transfer
    from warplab.api.labeling import audit, similar, suggest
    from warplab.api.models import embed, export, load, predict
    from warplab.api.project import init
    from warplab.api.registry import pull, register, sanitize, sync
    from warplab.api.reports import report
    from warplab.api.training import train_classifier
    from warplab.api.tuning import tune
    from warplab.core.config.loading import load_config
    from warplab.core.config.schema import Config

__all__ = [
    "Config", "WarplabError", "__version__", "ablate", "audit", "docker", "embed", "evaluate",
    "export", "init", "load", "load_config", "predict", "prepare", "pretrain", "preview", "pull",
    "register", "report", "reproduce", "sanitize", "similar", "suggest", "sync",
    "train_classifier", "transfer", "tune",
]  # fmt: skip

_NAMES_BY_MODULE = {
    "api.data": ["prepare"],
    "api.experiments": ["ablate", "evaluate", "pretrain", "preview", "reproduce", "transfer"],
    "api.labeling": ["audit", "similar", "suggest"],
    "api.models": ["embed", "export", "load", "predict"],
    "api.project": ["init"],
    "api.registry": ["pull", "register", "sanitize", "sync"],
    "api.reports": ["report"],
    "api.training": ["train_classifier"],
    "api.tuning": ["tune"],
    "core.config.loading": ["load_config"],
    "core.config.schema": ["Config"],
}

configure_package_logger()


def __getattr__(name: str) -> Any:
    if name == "docker":
        return import_module("warplab.api.docker")
    for module_name, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"warplab.{module_name}"), name)
    raise AttributeError(f"module 'warplab' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
