"""Support for what earlier releases stored. All other modules know only the current format.

The functions take parsed JSON of any format version and return current values. No stored file is
rewritten. Format 1 is that of warplab 0.1.0. `legacy_outputs` recognizes the single output files
of earlier releases, which need no conversion.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

LabelUse = Literal["training", "selection"]

# Settings that were added after cache keys were first stored, each with the value that gives the
# earlier behavior. They are omitted from a key at that value, so that stored keys stay valid.
ADDED_SETTINGS = {
    "data.class_names": None,
    "pretrain.size": "auto",
    "transfer.unlabelled": "auto",
    "transfer.teacher": None,
    "transfer.extra_encoder": "auto",
    "methods.adapt.size": "auto",
    "transfer.text_prior": True,
    "methods.decoupling.hidden": 0,
    "methods.decoupling.split": True,
    "methods.decoupling.min_area": 1.0,
    "methods.decoupling.colour": 0.0,
    "methods.decoupling.grey": 0.0,
}
FORMAT_1_CODE_HASH = "017c06364e61c307"
FORMAT_1_SPLIT_FILES = ("images.npy", "labels.npy", "paths.json")
FORMAT_1_CLASSIFIER_NAME = re.compile(r"\b(finetune|freeze|scratch)-")
IMAGENET_MEAN = [123.675, 116.28, 103.53]
UNKNOWN_IMAGENET_WEIGHTS = {"name": "an ImageNet ResNet", "hash": "unknown", "licence": "unknown"}


def drop_added_defaults(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the nested `settings` without those that have their value in `ADDED_SETTINGS`."""
    return {
        key: drop_added_defaults(value, f"{prefix}{key}.") if isinstance(value, Mapping) else value
        for key, value in settings.items()
        if (prefix + key, value) not in ADDED_SETTINGS.items()
    }


def format_job_version(version: int) -> str:
    """Return a job's `version` as it appears in cache keys. Format 1 used a hash of the code."""
    return FORMAT_1_CODE_HASH if version == 1 else str(version)


def get_stored_dataset_key(stored: Mapping[str, Any]) -> str | None:
    """Return the cache key that a dataset.json states, or None if it has to be computed.

    The runs and studies on a format 1 dataset are keyed by its `hash`.
    """
    return stored["hash"] if stored["format_version"] == 1 else None


def migrate_dataset_info(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a dataset.json.

    Without `small_size`, every network trains at the stored size. Format 1 recorded no groups.
    """
    info = dict(stored)
    info.setdefault("small_size", stored.get("preprocessing", {}).get("size"))
    if stored.get("format_version") == 1:
        overlaps = stored["overlap"].values()
        info["has_unrecorded_group_overlap"] = any(overlap["groups"] for overlap in overlaps)
    return info


def migrate_manifest_files(stored: Mapping[str, Any], directory: Path) -> dict[str, int]:
    """Return the size of each file in the manifest of `directory`, by relative path.

    Format 1 listed a dataset's split directories instead of their files.
    """
    if (stored["format_version"], stored["kind"]) != (1, "prepare"):
        return dict(stored["files"])
    split_files = [f"{split}/{name}" for split in stored["files"] for name in FORMAT_1_SPLIT_FILES]
    return {
        name: (directory / name).stat().st_size
        for name in (*stored["files"], *split_files)
        if (directory / name).is_file()
    }


def migrate_details(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a details.json. Format 1 stored dense confusion matrices."""
    if "confusion" not in stored:
        return dict(stored)
    confusion = {
        split: {name: _convert_to_sparse(matrix) for name, matrix in matrices.items()}
        for split, matrices in stored["confusion"].items()
    }
    return {**stored, "confusion": confusion}


def _convert_to_sparse(matrix: list[list[int]] | dict[str, list[int]]) -> dict[str, list[int]]:
    if isinstance(matrix, dict):
        return matrix
    sparse: dict[str, list[int]] = {"true": [], "predicted": [], "images": []}
    for true, row in enumerate(matrix):
        for predicted, count in enumerate(row):
            if count:
                sparse["true"].append(true)
                sparse["predicted"].append(predicted)
                sparse["images"].append(count)
    return sparse


def migrate_encoder_spec(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of the `EncoderSpec` in a model's metadata.

    Format 1 did not record pretrained weights. They were always ImageNet's, with ImageNet's mean.
    """
    fields = dict(stored)
    if fields.pop("format_version") == 1 and fields["mean"] == IMAGENET_MEAN:
        fields["pretrained"] = UNKNOWN_IMAGENET_WEIGHTS
    return fields


def extract_export_hashes(metadata: Mapping[str, Any]) -> tuple[list[int], list[int], list[int]]:
    """Return the per-image hashes in an export's provenance metadata. Only format 2 has any.

    These are the content hashes and the group hashes of the labeled images, and the content hashes
    of the images with a teacher's target.
    """
    return metadata.get("content", []), metadata.get("group", []), metadata.get("taught", [])


def has_classifier_parent(record: Mapping[str, Any]) -> bool:
    """Return whether the format 1 run with the run.json `record` started from a classifier."""
    lineage = record["lineage"]
    parent = lineage.get("init", lineage.get("model", {}))
    return bool(FORMAT_1_CLASSIFIER_NAME.search(parent.get("name", "")))


def infer_label_use(
    record: Mapping[str, Any], dataset_hash: str, is_classifier: bool
) -> dict[str, LabelUse] | None:
    """Return how a format 1 run, which stored no provenance, used the labels of each split.

    Return None unless its run.json, `record`, shows that it trained on the dataset `dataset_hash`.
    """
    subset = record["config"].get("subset")
    if subset is None or record["lineage"]["data"]["hash"] != dataset_hash:
        return None
    if not is_classifier:
        return {"val": "selection"}
    return {"val": "training" if subset["merge_val"] else "selection", "train": "training"}
