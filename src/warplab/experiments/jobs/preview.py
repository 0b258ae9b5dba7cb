"""Render the augmented views that a pretraining method trains on, with their targets."""

import io
from typing import Any

import torch
from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from warplab.data.decode.resize import to_pil_image
from warplab.data.samples import Samples
from warplab.models.transforms import to_float
from warplab.pretraining.base import Method

COLUMN_COUNT = 6
TILE_SIZE, TILE_GAP, LINE_HEIGHT = 160, 12, 16  # in pixels


@torch.no_grad()
def draw_preview(method: Method[Any], samples: Samples, seed: int, png_comment: str = "") -> bytes:
    """Return PNG bytes with one column per image: the original on top, its views below."""
    torch.manual_seed(seed)
    originals = to_float(torch.from_numpy(samples.subsample_to(COLUMN_COUNT, seed).get_images()))
    views, captions = method.build_preview(originals)
    tiles = [*originals, *views]
    captions = ["original"] * len(originals) + captions
    cell_width = TILE_SIZE + TILE_GAP
    cell_height = (
        TILE_SIZE + TILE_GAP + LINE_HEIGHT * max(text.count("\n") + 1 for text in captions)
    )
    size = (
        TILE_GAP + cell_width * len(originals),
        TILE_GAP + cell_height * (len(tiles) // len(originals)),
    )
    canvas = Image.new("RGB", size, "white")
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(13)
    for index, (tile, caption) in enumerate(zip(tiles, captions, strict=True)):
        row, column = divmod(index, len(originals))
        left, top = TILE_GAP + column * cell_width, TILE_GAP + row * cell_height
        canvas.paste(_render_tile(tile), (left, top))
        draw.text((left, top + TILE_SIZE + 2), caption, "black", font, spacing=2)
    buffer, metadata = io.BytesIO(), PngInfo()
    metadata.add_text("Comment", png_comment)
    canvas.save(buffer, "PNG", compress_level=1, pnginfo=metadata)
    return buffer.getvalue()


def _render_tile(image: Tensor) -> Image.Image:
    pixels = (255 * image).round().byte().permute(1, 2, 0).numpy()
    return to_pil_image(pixels).resize((TILE_SIZE, TILE_SIZE), Image.Resampling.NEAREST)
