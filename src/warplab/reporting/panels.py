"""The report panels of each kind of run, other than its result tables."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from warplab.core.config.method_specs import PU_EXAMPLES
from warplab.core.runs import Run
from warplab.reporting import figures
from warplab.reporting.components import (
    Bar,
    Panel,
    ReportElements,
    Tile,
    encode_data_uri,
    encode_thumbnail,
)
from warplab.reporting.error_analysis import build_error_panels
from warplab.reporting.metric_labels import FEATURE_HALVES_NOTE, RISING_LOSS_NOTE
from warplab.reporting.table import Table


def build_panels(run: Run) -> ReportElements:
    command = run.record.command
    if command == "transfer" and run.metrics:
        yield from build_error_panels(run)
    if command == "pretrain":
        yield from _build_pretraining_panels(run)
    elif keys := [name.split("/") for name in figures.list_curve_names(run.history) if "/" in name]:
        heads, metric_names = (list(dict.fromkeys(names)) for names in zip(*keys, strict=True))
        note = ""
        if len(heads) > 1:
            note = "Training from the pretrained encoder, compared with training from scratch."
        charts = [figures.plot_curve(run.history, key, heads) for key in metric_names]
        yield Panel("Training curves", note, charts)
    if command == "evaluate":
        yield from _build_embedding_panels(run)
    if study := run.read("study.json"):
        yield from _build_study_panels(study)


def _build_pretraining_panels(run: Run) -> ReportElements:
    metrics = run.pretraining_metrics
    if names := figures.list_curve_names(run.history):
        warmup = run.record.config["methods"].get("decoupling", {}).get("bank_warmup")
        notes = [FEATURE_HALVES_NOTE] if "f2_spread" in names else []
        if warmup:
            notes.append(RISING_LOSS_NOTE.format(epochs=warmup))
        charts = [figures.plot_curve(run.history, name) for name in names]
        yield Panel("Pretraining curves", " ".join(notes), charts)
    if (preview := run.folder / "preview.png").exists():
        preview_uri = encode_data_uri(preview.read_bytes(), "png")
        yield Panel(
            "Augmented views",
            "Each image is shown above its augmented views and their training targets.",
            wide_image=preview_uri,
        )
    if shortcut := metrics.shortcut:
        targets = list(shortcut["images"])
        yield Table(
            "Shortcut check: R² of each predicted transform parameter",
            "The trained network predicts each transform parameter from real images, a flat colour "
            "and noise. Chance is 0 or less. A high R² without real images means that the "
            "parameter can be inferred from edge or interpolation artefacts, so it teaches little.",
            ["input", *targets],
            [
                [name, *(f"{row[target]:.2f}" for target in targets)]
                for name, row in shortcut.items()
            ],
        )
    if metrics.pu_weight is not None and (run.folder / PU_EXAMPLES).exists():
        with np.load(run.folder / PU_EXAMPLES) as file:
            rows = [
                [
                    Tile(encode_thumbnail(image), f"{weight:.2f}")
                    for image, weight in zip(*row, strict=True)
                ]
                for row in zip(file["images"], file["weights"], strict=True)
            ]
        yield Panel(
            "Most (top) and least (bottom) rotation-ambiguous images",
            "The number is the loss weight of the image's rotated copies, which is low if they "
            f"look upright. The mean over all images is {metrics.pu_weight:.2f}.",
            tiles=rows,
        )


def _build_embedding_panels(run: Run) -> ReportElements:
    if not (run.folder / "views.npz").exists():
        return
    details = run.details
    classes = details.classes

    def build_tile(image: NDArray[Any], label: int, query_label: int) -> Tile:
        is_other_class = label != query_label and min(label, query_label) >= 0
        caption = classes[label] if label >= 0 else ""
        return Tile(encode_thumbnail(image), caption, "other" if is_other_class else "")

    with np.load(run.folder / "views.npz") as file:
        rows = [
            [
                build_tile(image, label, labels[0])
                for image, label in zip(images, labels, strict=True)
            ]
            for images, labels in zip(file["neighbours"], file["neighbour_labels"], strict=True)
        ]
        map_uri = figures.plot_embedding_map(file["points"], file["point_labels"], classes)
        image_count = len(file["points"])
    note = (
        f"Each row shows a random query, then its nearest neighbours among {image_count:,} images."
    )
    if classes:
        note += " Neighbours of another class are outlined."
    yield Panel(
        f"Nearest neighbours in layer '{details.layer}'", note, tiles=rows, is_half_width=True
    )
    note = f"The same {image_count:,} images, projected onto their first two principal components."
    yield Panel("PCA of the embeddings", note, [map_uri], is_half_width=True)


def _build_study_panels(study: dict[str, Any]) -> ReportElements:
    scored_trials = [trial for trial in study["trials"] if trial["value"] is not None]
    if not scored_trials:
        return
    history_chart = figures.plot_study_history(scored_trials, study["objective"])
    importance = study["importance"]
    yield Panel(
        "Optimisation history",
        "A pruned trial shows its last score.",
        [history_chart],
        is_half_width=bool(importance),
    )
    if importance:
        ranked = sorted(importance.items(), key=lambda pair: -pair[1])
        yield Panel(
            "Hyperparameter importance",
            "Each hyperparameter's estimated effect on the score. It is noisy with few trials.",
            bars=[Bar(key, 100 * fraction, f"{fraction:.0%}") for key, fraction in ranked],
            is_half_width=True,
        )
    if keys := list(dict.fromkeys(key for trial in scored_trials for key in trial["params"])):
        note = "Each point is a trial. The best trial is orange, and pruned trials are grey."
        charts = [
            figures.plot_study_slice(scored_trials, key, study["objective"], study["best"])
            for key in keys
        ]
        yield Panel("Score by hyperparameter", note, charts)
