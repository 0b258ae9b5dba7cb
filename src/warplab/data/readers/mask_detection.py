"""Detect directories of segmentation masks, which would otherwise be read as a class."""

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np

from warplab.core.errors import WarplabError
from warplab.data.decode import ImageDecodeError, Preprocessing
from warplab.data.decode.formats import load_raster
from warplab.data.readers.columns import normalize_column_name
from warplab.data.source import escape_surrogates

MASK_NAME_PATTERN = re.compile(
    r"mask|labels|annotation|groundtruth|segmentation|^(gts?|gtfine|gtcoarse|seg)$"
)
IMAGE_NAME_PATTERN = re.compile(r"(image|img|frame|original|input)s?\d*$")
MAX_MASK_COLORS = 64


def validate_no_masks(root: Path, names: list[str]) -> None:
    """Raise `WarplabError` if a directory appears to contain segmentation masks.

    A directory with a mask-like name is confirmed by its file names or by its color count.
    """
    first_files: dict[str, str] = {}
    for name in names:
        first_files.setdefault(name.rpartition("/")[0], name)
    # Maps each directory to its subdirectories, with one sample file for each.
    subdirectories = defaultdict[str, dict[str, str]](dict)
    for name in first_files.values():
        parts = name.split("/")
        for depth, part in enumerate(parts[:-1]):
            subdirectories["".join(f"{ancestor}/" for ancestor in parts[:depth])].setdefault(
                part, name
            )
    for parent, sample_files in subdirectories.items():
        non_mask_files = {
            directory: file
            for directory, file in sample_files.items()
            if not MASK_NAME_PATTERN.search(normalize_column_name(directory))
        }
        for directory in (
            sorted(sample_files.keys() - non_mask_files.keys()) if non_mask_files else ()
        ):
            file = sample_files[directory]
            image_directories = [
                sibling
                for sibling in non_mask_files
                if IMAGE_NAME_PATTERN.search(normalize_column_name(sibling))
            ]
            has_paired_name = any(
                Path(file).stem.startswith(Path(non_mask_files[sibling]).stem)
                for sibling in image_directories
            )
            reference_file = non_mask_files[(image_directories or [*non_mask_files])[0]]
            if has_paired_name or (
                _has_few_colors(root / file) and not _has_few_colors(root / reference_file)
            ):
                raise WarplabError(
                    f"{escape_surrogates(parent + directory)} appears to contain segmentation "
                    "masks, but warplab only classifies whole images; move it out of the source, "
                    "or rename it if it is a class."
                )


def _has_few_colors(file: Path) -> bool:
    with suppress(ImageDecodeError):
        values = load_raster(file, Preprocessing(256, 1)).values
        return len(np.unique(values[..., 0])) <= min(MAX_MASK_COLORS, values[..., 0].size // 8)
    return False
