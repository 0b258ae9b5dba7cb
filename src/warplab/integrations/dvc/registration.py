"""Decide whether a pipeline stage may write to the model registry."""

import os

from warplab.core.config.schema import Config


def is_dvc_stage() -> bool:
    """Return whether DVC started this process as the command of a stage."""
    return "DVC_STAGE" in os.environ


def get_registration_skip_reason(config: Config) -> str | None:
    """Return the message that explains why a stage must not register, or None if it may."""
    if not config.tracking:
        return "No model was registered, because tracking is false."
    if "DVC_EXP_BASELINE_REV" in os.environ:
        return (
            "No model was registered, because this is a DVC experiment. To register its result, "
            "apply it with `dvc exp apply`, and run `dvc repro`."
        )
    return None
