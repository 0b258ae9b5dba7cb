"""Read a directory tree of image files."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from warplab.data.decode import ImageDecodeError
from warplab.data.decode.dicom import is_dicom
from warplab.data.decode.formats import HEADER_BYTES, open_image, read_file
from warplab.data.decode.tiff import TIFF_SIGNATURES
from warplab.data.readers.directory_layout import LabelAndSplit, infer_directory_layout
from warplab.data.readers.mask_detection import validate_no_masks
from warplab.data.readers.sidecars import read_sidecars
from warplab.data.source import ImageSource, SourceImage, escape_surrogates, validate_label_case

# Includes unsupported formats, so that such files are reported instead of silently skipped.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif", ".dcm"),
    *(".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw"),
)


def is_image(root: Path, name: str) -> bool:
    if name.lower().endswith(IMAGE_SUFFIXES):
        return True
    try:
        header = read_file(root / name, HEADER_BYTES)
        if not is_dicom(header) and header[:4] not in TIFF_SIGNATURES:
            open_image(str(root / name), header).close()
    except ImageDecodeError:
        return False
    return True


def read_image_directory(
    root: Path, names: list[str], labeled: bool, sidecars: Sequence[str] = ()
) -> ImageSource:
    directories = {name.rpartition("/")[0] for name in names}
    layout: dict[str, LabelAndSplit] = dict.fromkeys(directories, (None, None))
    sidecar_rows = {}
    if labeled:
        validate_no_masks(root, names)
        layout = infer_directory_layout(directories)
        has_classes = len({label for label, _ in layout.values() if label}) > 1
        sidecar_rows = read_sidecars(root, sidecars, names, has_classes) if sidecars else {}

    def iter_images() -> Iterator[SourceImage]:
        prefix = f"{root.absolute()}/"
        for name in names:
            item = SourceImage(
                escape_surrogates(name), prefix + name, *layout[name.rpartition("/")[0]]
            )
            if row := sidecar_rows.get(name):
                split = row.split or item.split
                label = item.label if row.label is None else row.label or None
                label = None if split == "unlabeled" else label
                item = row.to_source_image(item.path, prefix + name)._replace(
                    label=label, split=split
                )
            yield item

    validate_label_case(
        [item.label for item in iter_images()]
        if sidecar_rows
        else [label for label, _ in layout.values()]
    )
    return ImageSource(iter_images, len(names))
