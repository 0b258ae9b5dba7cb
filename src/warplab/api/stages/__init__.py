"""The DVC stages, which `warplab stage NAME` looks up by name."""

from warplab.api.stages.dependency_hashes import source
from warplab.api.stages.entry_points import (
    choose,
    evaluate,
    prepare,
    pretrain,
    register,
    report,
    transfer,
    version,
)

__all__ = [
    "choose",
    "evaluate",
    "prepare",
    "pretrain",
    "register",
    "report",
    "source",
    "transfer",
    "version",
]
