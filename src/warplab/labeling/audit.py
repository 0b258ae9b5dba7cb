"""The audit of a dataset: duplicate images and likely label errors."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from warplab.core.atomic_io import FORMAT_VERSION, read_json, write_json
from warplab.core.config.data import SPLITS
from warplab.core.errors import WarplabError
from warplab.core.hashing import hash_file
from warplab.data.dataset import Dataset
from warplab.data.duplicates import ImageIdentifiers, find_near_duplicates
from warplab.data.prepare.units import find_connected_components
from warplab.data.samples import NO_LABEL, Indices, Samples
from warplab.data.writers.csv_tables import escape_path_cell, serialize_csv
from warplab.evaluation.cross_validation import assign_folds
from warplab.labeling.gallery import FeatureExtractor, build_gallery_examples, render_gallery
from warplab.labeling.label_quality import compute_label_error_scores
from warplab.models.resolver import ModelReference
from warplab.reporting.components import Panel

DUPLICATES_FILE = "duplicates.csv"
LABELS_FILE = "labels.csv"
PAGE_FILE = "audit.html"
RECORD_FILE = "audit.json"
MAX_PANEL_IMAGES = 120
MAX_CLUSTER_IMAGES = 6  # on the page, for each label of the cluster


class DuplicateRow(NamedTuple):
    cluster: int
    path: str
    label: str
    split: str
    match: str  # "exact" if another image of the cluster is identical, else "near"
    conflict: bool  # its cluster has several labels


class LabelErrorRow(NamedTuple):
    path: str
    label: str
    likely: str  # the out-of-fold predicted class
    doubt: float  # the label error score, in [0, 1]; a ranking, not a probability


@dataclass(frozen=True)
class Audit:
    out: Path
    duplicates: list[DuplicateRow]  # conflicts first
    labels: list[LabelErrorRow]  # by descending label error score
    summary_lines: list[str]

    def __str__(self) -> str:
        files_line = f"Wrote {PAGE_FILE}, {DUPLICATES_FILE} and {LABELS_FILE} to {self.out}."
        return "\n".join([*self.summary_lines, files_line])


def validate_unedited(out: Path) -> None:
    """Raise `WarplabError` if a table in `out` was edited, as it may hold corrected labels."""
    hashes = read_json(out / RECORD_FILE)["hashes"] if (out / RECORD_FILE).exists() else {}
    for name, expected_hash in hashes.items():
        file = out / name
        if file.is_file() and hash_file(file) != expected_hash:
            raise WarplabError(f"{file} has been edited; move it elsewhere, or add --force.")


def audit_dataset(
    model: ModelReference, data: Dataset, device: torch.device, work_directory: Path, out: Path
) -> Audit:
    """Write the audit's files to `work_directory`, which the caller then publishes as `out`."""
    samples = data.all_samples
    duplicate_indices, duplicates = _list_duplicates(data)
    label_indices, label_rows = _rank_label_errors(model, data, device)
    conflict_by_cluster = {row.cluster: row.conflict for row in duplicates}
    is_suspect = np.array([row.likely != row.label for row in label_rows], bool)
    summary_lines = [
        f"Clusters of duplicate images: {len(conflict_by_cluster):,}, "
        f"containing {len(duplicates):,} of {len(samples):,} images.",
        f"Clusters with conflicting labels: {sum(conflict_by_cluster.values()):,}.",
        f"Possible label errors (the out-of-fold prediction differs from the label): "
        f"{is_suspect.sum():,} of {len(label_rows):,}."
        if label_rows
        else "There are no labels to audit.",
    ]
    if label_rows and _is_finetuned(model):
        summary_lines.append(
            "This model was fine-tuned on labels, so it may have memorised the wrong ones; audit "
            "with its pretrained encoder instead."
        )

    panels = [
        _build_duplicates_panel(title, samples, duplicate_indices, duplicates, conflict)
        for title, conflict in (
            ("Duplicates with conflicting labels", True),
            ("Other duplicates", False),
        )
    ]
    displayed = np.flatnonzero(is_suspect)[:MAX_PANEL_IMAGES]
    captions = (
        [label_rows[index].label, f"predicted: {label_rows[index].likely}"] for index in displayed
    )
    examples = build_gallery_examples(samples.select(label_indices[displayed]), captions)
    note = _format_truncation_note(len(displayed), int(is_suspect.sum()), LABELS_FILE)
    panels.insert(1, Panel("Possible label errors, the most likely first", note, examples=examples))
    title = f"Audit of {data.info.name}"
    files = {
        DUPLICATES_FILE: serialize_csv(
            DuplicateRow._fields,
            (row._replace(path=escape_path_cell(row.path)) for row in duplicates),
        ),
        LABELS_FILE: serialize_csv(
            LabelErrorRow._fields,
            (row._replace(path=escape_path_cell(row.path)) for row in label_rows),
        ),
        PAGE_FILE: render_gallery(
            "audit", title, summary_lines, [panel for panel in panels if panel.examples]
        ),
    }
    for name, content in files.items():
        (work_directory / name).write_bytes(content)
    hashes = {name: hash_file(work_directory / name) for name in (DUPLICATES_FILE, LABELS_FILE)}
    lineage = {"data": data.lineage, "model": model.lineage}
    write_json(
        work_directory / RECORD_FILE, {"format_version": FORMAT_VERSION, "hashes": hashes} | lineage
    )
    return Audit(out, duplicates, label_rows, summary_lines)


def _is_finetuned(model: ModelReference) -> bool:
    """Return whether `transfer` trained more of `model` than a linear head."""
    settings = model.run.record.resolved_settings if model.run else None
    return bool(settings and settings.get("mode", "linear") != "linear")


def _list_duplicates(data: Dataset) -> tuple[Indices, list[DuplicateRow]]:
    """Return the duplicates' indices in `data.every`, and their table rows.

    Clusters with conflicting labels come first, and larger clusters before smaller ones.
    """
    samples = data.all_samples
    identifiers, paths = samples.get_identifiers(), samples.get_paths()
    class_names = [*data.classes, ""]  # NO_LABEL indexes the last entry
    splits = np.repeat(SPLITS, [len(getattr(data, split)) for split in SPLITS])
    content_hashes = identifiers["content"].tolist()
    hash_counts = Counter(content_hashes)

    def has_conflict(cluster: list[int]) -> bool:
        return len({*samples.labels[cluster].tolist()} - {NO_LABEL}) > 1

    clusters = _find_duplicate_clusters(identifiers)
    clusters.sort(key=lambda cluster: (not has_conflict(cluster), -len(cluster), paths[cluster[0]]))
    indices, rows = [], []
    for number, cluster in enumerate(clusters, 1):
        indices += cluster
        conflict = has_conflict(cluster)
        for index in cluster:
            label, split = class_names[samples.labels[index]], str(splits[index])
            match = "exact" if hash_counts[content_hashes[index]] > 1 else "near"
            rows.append(DuplicateRow(number, paths[index], label, split, match, conflict))
    return np.array(indices, np.int64), rows


def _find_duplicate_clusters(images: ImageIdentifiers) -> list[list[int]]:
    """Return the indices of each cluster of two or more exact or near duplicates."""
    _, first_indices, inverse = np.unique(images["content"], return_index=True, return_inverse=True)
    roots = find_connected_components(find_near_duplicates(images[first_indices]).tolist())
    clusters: dict[int, list[int]] = {}
    for index, unique_index in enumerate(inverse.tolist()):
        clusters.setdefault(roots.get(unique_index, unique_index), []).append(index)
    return [cluster for cluster in clusters.values() if len(cluster) > 1]


def _rank_label_errors(
    model: ModelReference, data: Dataset, device: torch.device
) -> tuple[Indices, list[LabelErrorRow]]:
    """Return the labeled images' indices in `data.every` and their rows, highest score first."""
    indices = np.flatnonzero(data.all_samples.labels != NO_LABEL)
    if len(indices) < 2:
        return indices[:0], []
    extractor = FeatureExtractor(model, data, device)
    labeled = extractor.data.all_samples.select(indices)
    folds = assign_folds(labeled.labels, labeled.get_units())
    features = extractor.extract_features(labeled)
    scores, predictions = (
        tensor.numpy() for tensor in compute_label_error_scores(features, labeled.labels, folds)
    )
    order, paths = np.argsort(-scores, kind="stable"), labeled.get_paths()
    return indices[order], [
        LabelErrorRow(
            path=paths[index],
            label=data.classes[labeled.labels[index]],
            likely=data.classes[predictions[index]],
            doubt=round(float(scores[index]), 5),
        )
        for index in order.tolist()
    ]


def _build_duplicates_panel(
    title: str, samples: Samples, indices: Indices, duplicates: list[DuplicateRow], conflict: bool
) -> Panel:
    """Return a panel of the `duplicates` whose `conflict` field equals `conflict`."""
    matching = [index for index, row in enumerate(duplicates) if row.conflict == conflict]
    counts = Counter[tuple[int, str]]()
    displayed = []
    for index in matching:
        key = duplicates[index].cluster, duplicates[index].label
        counts[key] += 1
        if counts[key] <= MAX_CLUSTER_IMAGES:
            displayed.append(index)
    displayed = displayed[:MAX_PANEL_IMAGES]
    rows = (duplicates[index] for index in displayed)
    captions = ([f"Cluster {row.cluster}", row.label or "no label"] for row in rows)
    examples = build_gallery_examples(samples.select(indices[displayed]), captions)
    return Panel(
        title,
        _format_truncation_note(len(displayed), len(matching), DUPLICATES_FILE),
        examples=examples,
    )


def _format_truncation_note(displayed_count: int, total: int, table: str) -> str:
    if displayed_count >= total:
        return ""
    return f"Showing {displayed_count:,} of {total:,}; {table} lists all."
