"""Report panels that analyze a classifier's errors."""

import numpy as np
from scipy.sparse import coo_array

from warplab.core.results import describe_split
from warplab.core.runs import Run
from warplab.reporting import figures
from warplab.reporting.components import Bar, Example, Panel, ReportElements, encode_thumbnail
from warplab.reporting.table import Table

MAX_CONFUSION_ROWS, MAX_CLASS_BARS = 10, 40


def build_error_panels(run: Run) -> ReportElements:
    scores = run.scores
    classes = scores.details.classes
    stored = scores.details.confusion[scores.split][scores.details.head_name or ""]
    shape = len(classes), len(classes)  # one row per true class
    confusion = coo_array((stored.counts, (stored.true, stored.predicted)), shape)
    split_text = describe_split(scores.split, int(confusion.sum()))
    class_totals = confusion.sum(1)
    off_diagonal = np.flatnonzero(confusion.row != confusion.col)
    if len(off_diagonal):
        order = np.argsort(-confusion.data[off_diagonal], kind="stable")
        entries = np.stack([confusion.row, confusion.col, confusion.data], 1)
        rows = [
            [
                f"{classes[true]} predicted as {classes[predicted]}",
                f"{count:,} of {class_totals[true]:,}",
            ]
            for true, predicted, count in entries[off_diagonal[order[:MAX_CONFUSION_ROWS]]]
        ]
        yield Table(f"Most frequent errors {split_text}", "", ["error", "images"], rows)
        yield from _build_misclassified_panel(run, classes, int(confusion.data[off_diagonal].sum()))
    is_half_width = len(classes) <= figures.MAX_ANNOTATED_CLASSES
    if len(classes) <= figures.MAX_PLOTTED_CLASSES:
        note = ""
        if len(classes) > figures.MAX_LABELED_CLASSES:
            note = "Classes are numbered in the order of dataset.json."
        matrix_uri = figures.plot_confusion_matrix(confusion.toarray(), classes)
        yield Panel("Confusion matrix", note, wide_image=matrix_uri, is_half_width=is_half_width)
    bars = [
        Bar(name, 100 * correct / total, f"{correct:,} of {total:,}")
        for name, correct, total in zip(classes, confusion.diagonal(), class_totals, strict=True)
        if total
    ]
    note = (
        "Lowest accuracy first."
        if len(bars) <= MAX_CLASS_BARS
        else f"The {MAX_CLASS_BARS} least accurate of {len(bars):,} classes."
    )
    if len(bars) < len(classes):
        note += f" Classes without evaluation images: {len(classes) - len(bars):,}."
    worst_bars = sorted(bars, key=lambda bar: bar.percent)[:MAX_CLASS_BARS]
    yield Panel("Per-class accuracy", note, bars=worst_bars, is_half_width=is_half_width)
    if class_shares := scores.details.class_shares.get(scores.split):
        largest_shares = sorted(zip(class_shares, classes, strict=True), reverse=True)
        yield Panel(
            "Estimated class shares",
            "Of the unlabelled images, largest first. The accuracy is weighted by them.",
            bars=[
                Bar(name, 100 * share, f"{share:.0%}")
                for share, name in largest_shares[:MAX_CLASS_BARS]
            ],
            is_half_width=is_half_width,
        )


def _build_misclassified_panel(run: Run, classes: list[str], error_count: int) -> ReportElements:
    if not (run.folder / "mistakes.npz").exists():
        return
    with np.load(run.folder / "mistakes.npz") as file:
        columns = [file[name] for name in ("images", "true", "predicted", "paths")]
    examples = [
        Example(
            encode_thumbnail(image), [classes[true], f"predicted: {classes[predicted]}", str(path)]
        )
        for image, true, predicted, path in zip(*columns, strict=True)
    ]
    if len(examples) == error_count:
        sample_note = f"All misclassified images ({error_count})."
    else:
        sample_note = f"A random sample of {len(examples)} of the {error_count:,} errors."
    yield Panel(
        "Misclassified images",
        f"{sample_note} Each has its label in bold, which may itself be wrong.",
        examples=examples,
    )
