"""Components of the HTML pages other than tables, and template rendering."""

import base64
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from numpy.typing import NDArray

from warplab.data.decode.resize import to_pil_image
from warplab.reporting.table import Table

THUMBNAIL_SIZE = 96  # side length in pixels


class Tile(NamedTuple):
    uri: str
    label: str
    css_class: str = ""


class Example(NamedTuple):
    uri: str
    lines: Sequence[str]


class Bar(NamedTuple):
    label: str
    percent: float
    text: str


@dataclass(frozen=True)
class Panel:
    title: str
    note: str
    charts: Sequence[str] = ()  # data URIs of phone-width charts, laid out in wrapping rows
    wide_image: str = ""  # data URI of a wide image, which scrolls on narrow screens
    tiles: Sequence[Sequence[Tile]] = ()
    examples: Sequence[Example] = ()
    bars: Sequence[Bar] = ()
    is_half_width: bool = False


ReportElements = Iterator[Panel | Table]


def encode_data_uri(content: bytes, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def encode_thumbnail(pixels: NDArray[Any], size: int = THUMBNAIL_SIZE) -> str:
    image, buffer = to_pil_image(pixels), io.BytesIO()
    image.thumbnail((size, size))
    image_format = "png" if image.width <= THUMBNAIL_SIZE else "jpeg"
    image.save(buffer, image_format, quality=90)
    return encode_data_uri(buffer.getvalue(), image_format)


def render_template(template: str, **values: object) -> bytes:
    """Render `template` to a self-contained HTML page without scripts."""
    environment = Environment(
        loader=PackageLoader("warplab.reporting", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(values).encode(errors="replace")
