"""Read WebDataset tars, in which a sample's files share a base name, without extraction."""

import json
import re
import tarfile
from collections import Counter
from collections.abc import Container, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

from warplab.core.errors import WarplabError
from warplab.data.readers.archive import TAR_SUFFIXES, iter_tar_members, translate_archive_errors
from warplab.data.readers.columns import find_columns, infer_split_from_filename
from warplab.data.readers.directory_layout import infer_directory_layout
from warplab.data.readers.file_listing import is_ignored_name
from warplab.data.readers.groups import get_group_kind, parse_group_keys
from warplab.data.readers.image_directory import IMAGE_SUFFIXES
from warplab.data.readers.mask_detection import MASK_NAME_PATTERN
from warplab.data.readers.multilabel_detection import validate_single_label
from warplab.data.readers.table_parser import format_json_cell
from warplab.data.source import (
    GROUP_COLUMN,
    SPLIT_NAMES,
    GroupKeys,
    ImageSource,
    SourceImage,
    escape_surrogates,
    normalize_label,
)

INSPECTED_MEMBER_COUNT = 16  # to distinguish a shard from an archived directory
MAX_ANNOTATION_BYTES = 2**20
ANNOTATION_PATTERN = re.compile(r"(?is)(.*?)\.(json|(?:cls|class|label)(?:\.txt)?)")
NUMBERED_SHARD_PATTERN = re.compile(r"(.*[-_ ])?\d+|.*(shard|part|batch)\d+")

LabelAndGroup = tuple[str | None, GroupKeys]


class ShardMember(NamedTuple):
    name: str
    offset: int
    size: int
    label: str | None = None
    group_keys: GroupKeys = ()


def is_tar(name: str) -> bool:
    return name.lower().endswith(TAR_SUFFIXES)


def is_shard(file: Path) -> bool:
    """Return whether `file` is a tar that begins with labeled samples.

    JSON files in subdirectories are ignored, since they may be unrelated to the images.
    """
    if not is_tar(file.name):
        return False
    with translate_archive_errors(file):
        first_members = (
            (member.name.removeprefix("./"), content)
            for member, content in islice(iter_tar_members(file), INSPECTED_MEMBER_COUNT)
        )
        return any(
            _parse_annotation(name, content)[0]
            for name, content in first_members
            if not ("/" in name and name.endswith(".json"))
        )


def read_shards(root: Path, names: list[str], labeled: bool) -> ImageSource:
    shards = {name: _index_shard(root, name, labeled) for name in names}
    labels = {member.label for members in shards.values() for member in members if member.label}
    validate_single_label(labels, names[0])
    layout_paths = {
        shard: _get_layout_paths(shard, members, bool(labels)) for shard, members in shards.items()
    }
    all_paths = {path for paths in layout_paths.values() for path in paths.values()}
    layout = (
        infer_directory_layout(all_paths)
        if labeled and all_paths
        else dict.fromkeys(all_paths, (None, None))
    )

    def iter_images() -> Iterator[SourceImage]:
        for shard, members in shards.items():
            shard_split = infer_split_from_filename(shard)
            with translate_archive_errors(root / shard), tarfile.open(root / shard) as tar:
                for name, offset, size, label, group_keys in members:
                    tar.fileobj.seek(offset)
                    directory_label, split = layout[layout_paths[shard][name.rpartition("/")[0]]]
                    metadata = (
                        label if labels else directory_label,
                        split or shard_split,
                        group_keys,
                    )
                    yield SourceImage(
                        escape_surrogates(f"{shard}/{name}"), tar.fileobj.read(size), *metadata
                    )

    return ImageSource(iter_images, sum(map(len, shards.values())))


def _get_layout_paths(shard: str, members: list[ShardMember], has_labels: bool) -> dict[str, str]:
    """Map each directory in `shard` to the path from which its split and class are inferred."""
    directories = {member.name.rpartition("/")[0] for member in members}
    *parents, stem = shard.partition(".t")[0].split("/")
    if has_labels:  # only the split is needed
        return {
            directory: next(
                (part for part in directory.split("/") if part.lower() in SPLIT_NAMES), ""
            )
            for directory in directories
        }
    if len(directories) > 1:
        return {directory: directory for directory in directories}
    # ImageNet has one tar per class, named after the class.
    is_class = not (
        NUMBERED_SHARD_PATTERN.fullmatch(stem.lower()) or infer_split_from_filename(stem)
    )
    return dict.fromkeys(directories, "/".join([*parents, stem] if is_class else parents))


def _index_shard(root: Path, shard: str, labeled: bool) -> list[ShardMember]:
    images, arrays, annotations = [], [], dict[str, LabelAndGroup]()
    with translate_archive_errors(root / shard):
        for info, content in iter_tar_members(root / shard):
            name = info.name.removeprefix("./")
            if not info.isreg() or any(map(is_ignored_name, name.split("/"))):
                continue
            member = ShardMember(name, info.offset_data, info.size)
            if name.lower().endswith(IMAGE_SUFFIXES):
                images.append(member)
            elif name.endswith(".npy"):
                arrays.append(member)
            elif labeled and (match := ANNOTATION_PATTERN.fullmatch(name)):
                current = _parse_annotation(name, content)
                previous = annotations.get(match[1], (None, ()))
                annotations[match[1]] = previous[0] or current[0], previous[1] + current[1]
    members = images or arrays
    keys = [_find_sample_key(member.name, annotations) for member in members]
    view_counts = Counter(keys)
    for index, (member, key) in enumerate(zip(members, keys, strict=True)):
        if labeled and MASK_NAME_PATTERN.search(Path(Path(member.name).stem).suffix[1:].lower()):
            raise WarplabError(
                f"{shard} has segmentation masks, such as {escape_surrogates(member.name)}, "
                "but warplab only classifies whole images; remove them."
            )
        label, group_keys = annotations.get(key, (None, ()))
        has_group = any(get_group_kind(column) == GROUP_COLUMN for column, _ in group_keys)
        # Keep all images of one sample in the same split.
        if key and not has_group and view_counts[key] > 1:
            group_keys += ((GROUP_COLUMN, f"{shard}/{key}"),)
        members[index] = member._replace(label=label, group_keys=group_keys)
    return members


def _find_sample_key(name: str, known_keys: Container[str]) -> str:
    """Return the longest dot-delimited prefix in `known_keys`, such as `7` for `7.rgb.png`."""
    while name and name not in known_keys:
        name = name.rpartition(".")[0]
    return name


def _parse_annotation(name: str, content: IO[bytes]) -> LabelAndGroup:
    if not (match := ANNOTATION_PATTERN.fullmatch(name)):
        return None, ()
    if match[2].lower() != "json":
        return normalize_label(
            content.read(MAX_ANNOTATION_BYTES).decode("utf-8-sig", "surrogateescape")
        ), ()
    try:
        fields = {**json.loads(content.read(MAX_ANNOTATION_BYTES))}
    except (ValueError, TypeError, RecursionError):
        return None, ()
    keys = ["label" if key == "cls" else key for key in fields]
    cells = {
        role: format_json_cell([*fields.values()][index])
        for role, index in find_columns(keys).items()
    }
    group_keys = parse_group_keys((key, format_json_cell(value)) for key, value in fields.items())
    return normalize_label(cells.get("label")), group_keys
