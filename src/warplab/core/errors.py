"""Errors that the user can fix."""

from warplab.core.redaction import redact_secrets


class WarplabError(Exception):
    """A one-line error that states the cause and the fix. The CLI prints it with no traceback."""

    def __init__(self, message: str) -> None:
        # The message may quote user input or a library's error, and so contain credentials.
        super().__init__(" ".join(redact_secrets(message).splitlines()))


class TrainingError(WarplabError):
    """Training diverged or ran out of memory. A study or a grid continues without that run."""


class WeightsUnavailableError(WarplabError):
    """Pretrained weights cannot be downloaded at present. Steps that need them may be skipped."""


class StepSkippedError(WarplabError):
    """A step lacks an input, such as labels or downloaded weights. Later steps can still run."""
