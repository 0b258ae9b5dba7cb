"""Read Parquet files in the Hugging Face layout, or with a column of image bytes or paths."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from warplab.core.errors import WarplabError
from warplab.data.readers.columns import (
    find_columns,
    infer_split_from_filename,
    parse_boolean,
    parse_split_name,
)
from warplab.data.readers.groups import (
    ROBOFLOW_COLUMN,
    get_group_kind,
    parse_group_keys,
    parse_roboflow_stem,
)
from warplab.data.readers.table import resolve_table_path
from warplab.data.source import ImageSource, SourceImage, escape_surrogates, normalize_label

BATCH_BYTES = 4 * 2**20


def read_parquet(root: Path, names: list[str], labeled: bool) -> ImageSource:
    row_count = 0
    classes: dict[str, None] = {}
    for name in names:
        with _open_parquet(root / name) as file:
            row_count += file.metadata.num_rows
            columns = _resolve_columns(file, root / name, labeled)
            classes |= dict.fromkeys(_read_class_names(file, columns))

    def iter_images() -> Iterator[SourceImage]:
        for name in names:
            yield from _iter_file_images(root, name, labeled)

    return ImageSource(iter_images, row_count, tuple(classes))


def list_referenced_images(root: Path, name: str) -> Iterator[tuple[str, str]]:
    """Yield the display path and file path of each image in a path column, if there is one."""
    with suppress(WarplabError):  # the file may be an unrelated table in an image directory
        with _open_parquet(root / name) as file:
            data_type = file.schema_arrow.field(
                _resolve_columns(file, root / name, False)["image"]
            ).type
        for item in _iter_file_images(root, name, False) if _is_string_type(data_type) else ():
            yield item.path, str(item.image)


@contextmanager
def _open_parquet(path: Path) -> Iterator[Any]:
    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise WarplabError(
            f"{path} is not a valid Parquet file ({str(error).splitlines()[0]}); copy it again."
        ) from None


def _is_string_type(data_type: Any) -> bool:
    return data_type in (pa.string(), pa.large_string(), pa.string_view())


def _is_binary_type(data_type: Any) -> bool:
    if pa.types.is_struct(data_type):
        return bool(data_type.get_field_index("bytes") >= 0)
    return data_type in (pa.binary(), pa.large_binary(), pa.binary_view())


def _resolve_columns(file: Any, path: Path, labeled: bool) -> dict[str, str]:
    schema = file.schema_arrow
    columns = {role: schema.names[i] for role, i in find_columns(schema.names).items()}
    if binary_columns := [field.name for field in schema if _is_binary_type(field.type)]:
        columns["image"] = binary_columns[find_columns(binary_columns).get("image", 0)]
    elif "image" not in columns or not _is_string_type(schema.field(columns["image"]).type):
        raise WarplabError(
            f"{path} has the columns {', '.join(schema.names)}; "
            "it needs a column of encoded image bytes, or a `path` column."
        )
    if not labeled:
        return {"image": columns["image"]}
    class_label_columns = [
        name for name, feature in _read_hub_features(file).items() if "names" in feature
    ]
    if "label" not in columns and len(class_label_columns) == 1:
        columns["label"] = class_label_columns[0]
    if "label" in columns and pa.types.is_nested(schema.field(columns["label"]).type):
        raise WarplabError(f"{path} has several values per row in {columns['label']!r}; keep one.")
    return columns


def _find_group_columns(file: Any, columns: dict[str, str]) -> list[str]:
    return [
        field.name
        for field in file.schema_arrow
        if get_group_kind(field.name)
        and field.name not in columns.values()
        and not pa.types.is_nested(field.type)
    ]


def _read_hub_features(file: Any) -> Any:
    metadata = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    return metadata.get("info", {}).get("features", {})


def _read_class_names(file: Any, columns: dict[str, str]) -> list[str]:
    return list(_read_hub_features(file).get(columns.get("label"), {}).get("names", []))


def _iter_file_images(root: Path, name: str, labeled: bool) -> Iterator[SourceImage]:
    path = root / name
    display_name = escape_surrogates(name)
    default_split = infer_split_from_filename(name)
    directory = path.absolute().parent
    with _open_parquet(path) as file:
        columns = _resolve_columns(file, path, labeled)
        classes = _read_class_names(file, columns)
        group_columns = _find_group_columns(file, columns) if labeled else []
        batch_size = BATCH_BYTES * file.metadata.num_rows // path.stat().st_size
        batches = file.iter_batches(
            min(max(batch_size, 1), 1024),
            columns=[*columns.values(), *group_columns],
            use_threads=False,
        )
        for row_index, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            cells = {role: row[column] for role, column in columns.items()}
            image = cells["image"]
            label = cells.get("label")
            location = f"{display_name}#{row_index}"
            group_keys = parse_group_keys((column, row[column]) for column in group_columns)
            if isinstance(image, dict):
                if stem := parse_roboflow_stem(image.get("path") or ""):
                    group_keys += ((ROBOFLOW_COLUMN, stem),)
                image = image["bytes"] or image.get("path")
            label_row = None
            if isinstance(image, str):
                label_row = None if parse_boolean(cells.get("image_changed")) else location
                location, image = resolve_table_path(image, directory, location)
            if classes and label is not None and label != -1:
                label = _get_class_name(label, classes, location)
            else:
                label = normalize_label(label)
            split = parse_split_name(cells.get("split"), location) or default_split
            label = None if split == "unlabeled" else label
            yield SourceImage(location, image or b"", label, split, group_keys, label_row=label_row)


def _get_class_name(label: object, classes: list[str], location: str) -> str:
    if isinstance(label, int) and 0 <= label < len(classes):
        return classes[label]
    raise WarplabError(
        f"{location} has the label {label!r}, but the file names {len(classes)} classes; "
        "number them from 0."
    )
