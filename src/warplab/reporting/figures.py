"""Charts as SVG data URIs. The browser renders their text, so any writing system displays."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from warplab.core.runs import Row
from warplab.reporting.components import encode_data_uri
from warplab.reporting.metric_labels import get_curve_labels

Trial = Mapping[str, Any]

COLORS = (
    *("#2563eb", "#ea580c", "#059669", "#db2777", "#7c3aed"),
    *("#ca8a04", "#0891b2", "#92400e", "#65a30d", "#1e293b"),
)
WIDTH = 3.4  # inches: 326 px, which a phone shows without shrinking the text
GRAY = "#a8b1bf"
# Class count limits of the confusion matrix.
MAX_PLOTTED_CLASSES = 400  # to plot it at all
MAX_LABELED_CLASSES = 40  # to label the axes with class names
MAX_ANNOTATED_CLASSES = 16  # to print the count in each cell
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a class may be named "$5 or $10"
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "warplab",
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.titlelocation": "left",
    "axes.edgecolor": GRAY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": f"cycler(color={COLORS})",
    "xtick.color": "#5b6575",
    "ytick.color": "#5b6575",
    "axes.labelcolor": "#5b6575",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}


def _render_as_svg[**Arguments](plot: Callable[Arguments, Figure]) -> Callable[Arguments, str]:
    """Decorate a function that returns a Figure so that it returns an SVG data URI."""

    @wraps(plot)
    def render_to_uri(*arguments: Arguments.args, **options: Arguments.kwargs) -> str:
        with matplotlib.rc_context(STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
            buffer = io.BytesIO()
            plot(*arguments, **options).savefig(buffer, format="svg", metadata={"Date": None})
        return encode_data_uri(buffer.getvalue(), "svg+xml")

    return render_to_uri


def _create_figure(title: str, **labels: str) -> tuple[Figure, Axes]:
    figure = Figure((WIDTH, 2.2))
    axes = figure.add_subplot(title=_truncate_label(title, 44), axisbelow=True, **labels)
    axes.grid(axis="y", color="#e8ebf0")
    return figure, axes


def _truncate_label(name: object, max_length: int = 22) -> str:
    # XML does not allow control characters.
    text = "".join(char if char.isprintable() else "?" for char in str(name))
    return (
        text
        if len(text) <= max_length
        else f"{text[: max_length // 2]}…{text[1 - max_length // 2 :]}"
    )


def list_curve_names(history: Sequence[Row]) -> list[str]:
    keys = (key for row in history for key in row)
    return list(dict.fromkeys(key for key in keys if key not in ("step", "epoch")))


@_render_as_svg
def plot_curve(history: Sequence[Row], key: str, heads: Sequence[str] = ()) -> Figure:
    """Plot `key` from `history`, with one line per head from keys such as `scratch/test_loss`."""
    title, y_label = get_curve_labels(key)
    figure, axes = _create_figure(title, xlabel="epoch", ylabel=y_label)
    for head in heads or [""]:
        name = f"{head}/{key}" if head else key
        rows = [row for row in history if row.get(name) is not None]
        x, y = [row.get("epoch", row["step"]) for row in rows], [row[name] for row in rows]
        axes.plot(x, y, linewidth=1.4, marker="." if len(rows) < 5 else "", label=head)
    if heads:
        axes.legend()
    return figure


@_render_as_svg
def plot_confusion_matrix(counts: NDArray[Any], classes: Sequence[str]) -> Figure:
    side = min(8.0, 3.0 + 0.14 * len(classes))
    figure = Figure((side + 0.8, side))
    axes = figure.add_subplot(xlabel="predicted class", ylabel="true class")
    percentages = 100 * counts / counts.sum(1, keepdims=True).clip(min=1)
    image = axes.imshow(percentages, cmap="Blues", vmin=0, vmax=100, interpolation="none")
    figure.colorbar(image, label="% of the true class", shrink=0.6)
    if len(classes) <= MAX_LABELED_CLASSES:
        names = [_truncate_label(name) for name in classes]
        rotation = 90 if max(map(len, names)) > 2 else 0
        axes.set_xticks(range(len(names)), names, rotation=rotation)
        axes.set_yticks(range(len(names)), names)
    if len(classes) <= MAX_ANNOTATED_CLASSES:
        for row, column in zip(*counts.nonzero(), strict=True):
            text_color = "white" if percentages[row, column] > 55 else "#1e293b"
            text = str(counts[row, column])
            axes.text(
                float(column), float(row), text, ha="center", va="center", c=text_color, size=8
            )
    return figure


@_render_as_svg
def plot_embedding_map(
    points: NDArray[Any], labels: NDArray[Any], classes: Sequence[str]
) -> Figure:
    figure = Figure((WIDTH, 4.2))
    axes = figure.add_subplot(xticks=[], yticks=[])
    axes.set(xlabel="first principal component", ylabel="second principal component")
    axes.spines[:].set_visible(False)
    x, y = np.pad(points, ((0, 0), (0, 2 - points.shape[1]))).T  # a single image has one component
    unique_labels, counts = np.unique(labels[labels >= 0], return_counts=True)
    legend_labels = np.sort(unique_labels[np.argsort(-counts, kind="stable")[: len(COLORS)]])
    groups = [
        (_truncate_label(classes[label], 16), labels == label, COLORS[index])
        for index, label in enumerate(legend_labels)
    ]
    if (other_mask := ~np.isin(labels, legend_labels)).any():
        groups.insert(0, ("other or unlabelled", other_mask, GRAY if groups else COLORS[0]))
    handles = [
        axes.scatter(x[mask], y[mask], s=9, color=color, alpha=0.75, lw=0, rasterized=True)
        for _, mask, color in groups
    ]
    if len(legend_labels):
        names = [name for name, *_ in groups]
        column_count = min(5, max(2, 36 // (max(map(len, names)) + 5)))
        figure.legend(handles, names, loc="outside lower center", markerscale=2, ncols=column_count)
    figure.set_dpi(160)
    return figure


@_render_as_svg
def plot_study_history(trials: Sequence[Trial], objective: str) -> Figure:
    figure, axes = _create_figure("", xlabel="trial", ylabel=objective)
    figure.set_figheight(2.7)
    for state, color in (("pruned", GRAY), ("complete", COLORS[0])):
        values = {trial["number"]: trial["value"] for trial in trials if trial["state"] == state}
        if values:
            axes.scatter(list(values), list(values.values()), s=20, color=color, label=state)
    completed = [trial for trial in trials if trial["state"] == "complete"]
    running_best = np.maximum.accumulate([trial["value"] for trial in completed])
    numbers = [trial["number"] for trial in completed]
    axes.step(numbers, running_best, where="post", c=COLORS[1], label="best so far")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside upper left", ncols=3, columnspacing=0.5, handletextpad=0.3)
    return figure


@_render_as_svg
def plot_study_slice(trials: Sequence[Trial], key: str, objective: str, best_number: int) -> Figure:
    figure, axes = _create_figure(key.removeprefix("methods."), xlabel="value", ylabel=objective)
    matching_trials = [trial for trial in trials if key in trial["params"]]
    values = [trial["params"][key] for trial in matching_trials]
    if not all(type(value) in (int, float) for value in values):
        values = [_truncate_label(value, 12) for value in values]

    def get_color(trial: Trial) -> str:
        if trial["number"] == best_number:
            return COLORS[1]
        return COLORS[0] if trial["state"] == "complete" else GRAY

    colors = [get_color(trial) for trial in matching_trials]
    axes.scatter(values, [trial["value"] for trial in matching_trials], s=20, c=colors)
    axes.margins(x=0.1)
    figure.set_figheight(2.4)
    return figure
