"""Decode any source in batches, in constant memory, for inference."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from warplab.core.errors import WarplabError
from warplab.core.progress import Progress
from warplab.data.dataset import is_dataset
from warplab.data.decode import Preprocessing
from warplab.data.decode.types import ValueRangeError
from warplab.data.parallel_decode import ChunkIterator, decode_items
from warplab.data.readers.detect import open_source
from warplab.data.samples import Pixels
from warplab.data.source import ImageSource


@dataclass(frozen=True)
class DecodedBatch:
    paths: list[str]  # of `images`, relative to the source
    images: Pixels
    # The "path" and "reason" of each unreadable image since the previous batch.
    skipped: list[dict[str, str]]


def stream_images(
    source: Path, preprocessing: Preprocessing, batch_size: int
) -> Iterator[DecodedBatch]:
    """Yield all images of `source` in order, reporting progress.

    Every batch but the last has `batch_size` images. The last has none if only skipped images
    remained.
    """
    size = preprocessing.size
    paths: list[str] = []
    pending_images = [np.empty((0, size, size, preprocessing.channels), np.uint8)]
    skipped: list[dict[str, str]] = []
    processed_count = 0
    with TemporaryDirectory(prefix="warplab-") as temp_directory, Progress("read") as progress:
        image_source = open_source(
            source, Path(temp_directory), labeled=False, preprocessing=preprocessing
        )
        if is_dataset(source):  # its bands are already selected
            preprocessing = replace(preprocessing, bands=None, source_bands=None)
        with closing(_decode_chunks(image_source, preprocessing, source)) as chunks:
            for items, (images, results) in chunks:
                for item, result in zip(items, results, strict=True):
                    if isinstance(result, str):
                        skipped.append({"path": item.path, "reason": result})
                    else:
                        paths.append(item.path)
                pending_images.append(images)
                while len(paths) >= batch_size:
                    pixels = (
                        np.concatenate(pending_images)
                        if len(pending_images) > 1
                        else pending_images[0]
                    )
                    yield DecodedBatch(paths[:batch_size], pixels[:batch_size], skipped)
                    paths, pending_images, skipped = paths[batch_size:], [pixels[batch_size:]], []
                processed_count += len(items)
                progress.update(processed_count / image_source.count, processed_count)
    if paths or skipped:
        yield DecodedBatch(paths, np.concatenate(pending_images), skipped)


def _decode_chunks(
    image_source: ImageSource, preprocessing: Preprocessing, source: Path
) -> ChunkIterator:
    try:
        yield from decode_items(
            image_source.items(), image_source.count, preprocessing, for_dataset=False
        )
    except ValueRangeError as error:
        raise WarplabError(f"An array in {source} cannot be read: {error}.") from None
