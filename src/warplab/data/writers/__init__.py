"""Streaming writers for model outputs."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

Batches = Iterator[tuple[list[str], NDArray[np.float32]]]  # (N image paths, N×D values)
