"""The content of details.json, and the entries of metrics.json besides its score table."""
# ruff: noqa: RUF012 (pydantic copies mutable defaults)

from typing import Annotated, Any

from pydantic import Field

from warplab.core.stored_model import StoredModel

ShortcutScores = dict[str, dict[str, float]]  # R², by ["images", "flat" or "noise"][target]


class InferenceCost(StoredModel):
    size_bytes: Annotated[int, Field(alias="bytes")]  # of the float32 weights
    latency_ms: Annotated[float, Field(alias="milliseconds")]  # for one image


class SparseConfusion(StoredModel):
    """The nonzero entries of a confusion matrix, as three lists of equal length."""

    true: list[int]  # class indices
    predicted: list[int]
    counts: Annotated[list[int], Field(alias="images")]


class RunDetails(StoredModel):
    """What is needed to interpret a run's scores. Each job sets only the fields that apply."""

    # The evaluation sets, by split. `PredictionAccumulator.build_details` sets these.
    image_counts: Annotated[dict[str, int], Field(alias="images")] = {}
    majority_class_counts: Annotated[dict[str, int], Field(alias="commonest")] = {}
    # A hash of the evaluated images and their labels.
    split_hashes: Annotated[dict[str, str], Field(alias="asked")] = {}
    # Each image's group index, separated by spaces. Absent if all images are independent.
    group_indices: Annotated[dict[str, str], Field(alias="units")] = {}
    # Each image's class index, separated by spaces.
    class_indices: dict[str, str] = {}
    # The estimated share of each class among the unlabeled images, for the splits whose accuracy is
    # weighted to match them.
    class_shares: dict[str, list[float]] = {}
    # [split][probe][name][draw]: a string with "1" for each correct prediction, else "0".
    outcomes: dict[str, dict[str, dict[str, list[str]]]] = {}

    # `evaluate` and `transfer`.
    layer: str | None = None  # the encoder's output layer
    classes: list[str] = []
    caveats: list[str] = []
    recipe: str | None = None  # `ModelReference.recipe`
    costs: dict[str, InferenceCost] = {}  # by baseline name, or MODEL_COST_KEY
    pretraining_seconds: Annotated[float | None, Field(alias="seconds")] = None

    # `evaluate`. The last four are as in `PretrainingMetrics`.
    baseline_layers: Annotated[dict[str, str], Field(alias="control_layers")] = {}
    backbone: str | None = None
    method: str | None = None  # the pretraining method
    has_labels: Annotated[bool | None, Field(alias="labelled")] = None
    view_count: Annotated[int | None, Field(alias="views")] = None
    shortcut: ShortcutScores = {}
    rotation_probe: dict[str, float] = {}
    collapsed: bool = False

    # `transfer`.
    head_name: Annotated[str | None, Field(alias="readout")] = None  # the selected classifier
    label_count: Annotated[int, Field(alias="labels")] = 0
    # The number of unlabeled images that had a pseudo-label in training.
    unlabeled_count: Annotated[int, Field(alias="unlabelled")] = 0
    has_teacher: Annotated[bool, Field(alias="taught")] = False
    confusion: dict[str, dict[str, SparseConfusion]] = {}  # [split][head name]


class PretrainingMetrics(StoredModel):
    """The metrics.json of `pretrain`. Its score table is an extra key."""

    seconds: float | None = None
    view_count: Annotated[int | None, Field(alias="views")] = None  # augmented images trained on
    shortcut: ShortcutScores = {}  # for the method `regression`
    rotation_probe: dict[str, float] = {}  # for `decoupling`: accuracy in % from "f1" and "f2"
    # The last row of history.json. Empty for a method that does not train.
    last_history_row: Annotated[dict[str, Any], Field(alias="train")] = {}
    images_per_second: float | None = None
    pu_weight: float | None = None  # the mean positive-unlabeled weight of the rotated images
    layer: str | None = None  # the encoder's output layer
    collapsed: bool = False


class TrialMetrics(StoredModel):
    """The metrics.json of a hyperparameter trial. Its score table is an extra key."""

    score: float  # the objective
    progress: float  # the fraction of the trial that ran; less than 1 if it was pruned
    layer: str | None = None  # the encoder's output layer
    baseline_scores: Annotated[dict[str, float], Field(alias="controls")] = {}
    seconds: float | None = None
