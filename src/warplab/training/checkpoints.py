"""Save and load the last two checkpoints of a run."""

import io
import logging
import zipfile
from pathlib import Path
from typing import Any

import torch

from warplab.core.atomic_io import write_atomically

logger = logging.getLogger(__name__)


LATEST, PREVIOUS = "checkpoint.pt", "previous.pt"


def save_checkpoint(directory: Path, state: dict[str, Any]) -> None:
    buffer = io.BytesIO()  # torch.save would report a full disk as an obscure RuntimeError
    torch.save(state, buffer)
    with write_atomically(directory / LATEST) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())
        if (directory / LATEST).exists():
            (directory / LATEST).replace(directory / PREVIOUS)


def load_checkpoint(directory: Path) -> dict[str, Any] | None:
    """Return the newest intact checkpoint, or None. Delete any corrupt one that is newer."""
    for path in (directory / LATEST, directory / PREVIOUS):
        if not path.exists():
            continue
        if _is_intact(path):
            state: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
            return state
        logger.warning(
            f"{path} is corrupt; resuming from the previous checkpoint, if there is one."
        )
        path.unlink()
    return None


def _is_intact(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not check the CRCs
            return archive.testzip() is None
    except zipfile.BadZipFile:
        return False
