"""Recompute identifiers under earlier settings, to tell changed settings from changed files."""

from collections.abc import Collection, Iterable
from contextlib import closing, suppress
from dataclasses import replace

from warplab.data.decode import ImageDecodeError, Preprocessing
from warplab.data.decode.dicom import is_dicom
from warplab.data.decode.formats import load_raster, read_file
from warplab.data.decode.tiff import TIFF_SIGNATURES
from warplab.data.decode_worker import hash_content
from warplab.data.duplicates import ImageIdentifiers, compute_fingerprints
from warplab.data.parallel_decode import decode_items
from warplab.data.readers.labels import normalize_path
from warplab.data.source import EncodedImage, ImageSource

PAGE_MODES = ("first", "middle", "max", "mean", "bands")


def find_missing_entries(
    paths: Iterable[str], recorded: ImageIdentifiers, images: ImageIdentifiers
) -> list[tuple[str, int]]:
    """Return the path and content hash of each `recorded` image whose hash no current image has."""
    contents = set(images["content"].tolist())
    entries = zip(paths, recorded["content"].tolist(), strict=True)
    return [(normalize_path(path), content) for path, content in entries if content not in contents]


def restore_contents(
    source: ImageSource,
    preprocessing: Preprocessing,
    images: ImageIdentifiers,
    paths: list[str],
    missing: Collection[tuple[str, int]],
) -> ImageIdentifiers:
    """Return `images` with the `missing` content hashes that another `data.pages` gives them.

    It is the only setting that changes a content hash, and a selection file does not record it.
    """
    candidates = {path for path, _ in missing}.intersection(paths)
    if not candidates or preprocessing.pages == "auto":  # `auto` accepts no stacks
        return images
    contents, restored = {content for _, content in missing}, dict[str, int]()
    modes = [mode for mode in PAGE_MODES if mode != preprocessing.pages]
    for item in source.items():
        if (path := normalize_path(item.path)) in candidates and (data := _read_stack(item.image)):
            for mode in modes:
                if (content := _hash_stack(data, replace(preprocessing, pages=mode))) in contents:
                    restored[path] = content
                    modes = [mode, *(other for other in modes if other != mode)]
                    break
    images, current = images.copy(), images["content"].tolist()
    images["content"] = list(map(restored.get, paths, current))
    return images


def restore_fingerprints(
    source: ImageSource,
    previous_preprocessing: Preprocessing,
    images: ImageIdentifiers,
    paths: list[str],
    missing: Collection[tuple[str, int]],
) -> ImageIdentifiers:
    """Return `images` with the fingerprints of `previous_preprocessing` at the `missing` paths."""
    candidates = {path for path, _ in missing}
    indices = {path: index for index, path in enumerate(paths) if path in candidates}
    if not indices:
        return images
    images = images.copy()
    items = (item for item in source.items() if normalize_path(item.path) in indices)
    with closing(decode_items(items, len(indices), previous_preprocessing, True)) as chunks:
        for chunk, (pixels, results) in chunks:
            pairs = zip(chunk, results, strict=True)
            readable = [item.path for item, result in pairs if not isinstance(result, str)]
            images["fingerprint"][[indices[normalize_path(path)] for path in readable]] = (
                compute_fingerprints(pixels)
            )
    return images


def _read_stack(image: EncodedImage) -> bytes | None:
    """Return the file's bytes if its format can have pages."""
    with suppress(ImageDecodeError):
        data = read_file(image) if isinstance(image, str) else image
        if isinstance(data, bytes) and (data.startswith(TIFF_SIGNATURES) or is_dicom(data)):
            return data
    return None


def _hash_stack(data: bytes, preprocessing: Preprocessing) -> int:
    """Return the content hash, or 0 if `preprocessing.pages` cannot decode `data`."""
    try:
        return hash_content(load_raster(data, preprocessing).values)
    except ImageDecodeError:
        return 0
