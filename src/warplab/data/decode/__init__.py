"""Image decoding and preprocessing, shared by training and inference.

A registered model holds a copy of this package under another name, so its modules use relative
imports and import nothing else from warplab.
"""

from .decoder import decode_image
from .resize import resize_to_square
from .types import ImageDecodeError, Preprocessing

__all__ = ["ImageDecodeError", "Preprocessing", "decode_image", "resize_to_square"]
