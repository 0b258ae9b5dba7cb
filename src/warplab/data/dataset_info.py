"""The content of dataset.json, which describes a prepared dataset."""
# ruff: noqa: RUF012 (pydantic copies mutable defaults)

from typing import Annotated, Any

from pydantic import Field

from warplab.core.run_record import ImageHashes
from warplab.core.stored_model import StoredModel


class SkippedImage(StoredModel):
    path: str
    reason: str


class DatasetInfo(StoredModel):
    format_version: int
    name: str
    benchmark: Annotated[str | None, Field(alias="source")] = None  # such as "cifar10"
    classes: list[str]  # a class may have no labeled image
    class_descriptions: dict[str, str] = {}  # only of the classes that have one
    hash: str  # of the images, labels, splits and preprocessing
    counts: dict[str, int]  # images per split
    mean: list[float]  # per channel of the pretraining images, in 0–255
    std: list[float]
    preprocessing: dict[str, Any]  # the fields of `Preprocessing`
    small_size: int  # the input size for networks without pretrained weights, in pixels
    source_size: int | None = None  # the typical side of the source images, in pixels
    source_aspect: float = 1  # their median aspect ratio
    source_aspects: list[float] = []  # their distinct aspect ratios at ASPECT_QUANTILES
    source_channels: int | None = None
    fractions: dict[str, Any] | None = (
        None  # the settings `data.val_fraction` and `data.test_fraction`
    )
    flip: bool  # whether a horizontal flip preserves the class
    near_duplicates: bool | None = None  # `data.near_duplicates`, or None for "auto"
    pretrain_on_unlabeled: bool = False  # whether pretraining excludes `train`
    image_hashes: Annotated[ImageHashes | None, Field(alias="images")] = None
    # {label: path} for each set of identical images with different labels.
    label_conflicts: Annotated[list[dict[str, str]], Field(alias="conflicts")] = []
    duplicate_count: Annotated[int, Field(alias="copies")] = 0  # includes near-duplicates
    # The number of "images" and "groups" that two splits share, by keys such as "train/test".
    overlap: dict[str, dict[str, int]] = {}
    # Whether splits share groups that `identities` does not record. Only a migration sets this.
    has_unrecorded_group_overlap: bool = False
    # The number of images that belong to `val` or `test` but cannot be evaluated there.
    withheld_count: Annotated[int, Field(alias="withheld")] = 0
    skipped: list[SkippedImage] = []  # unreadable images
    # The content hashes of random-sample images for which `is_reserved` is false.
    resaved_random: list[int] = []
