"""Settings of `prepare`."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, FiniteFloat, model_validator

from warplab.core.class_names import ClassNames, parse_class_names
from warplab.core.config.base import Auto, Count, Proportion, Section

CLASS_NAMES_KEY = "data.class_names"
SPLITS = ("train", "val", "test", "unlabeled")
MIN_SIZE, MAX_SIZE = 16, 518
Size = Annotated[int, Field(ge=MIN_SIZE, le=MAX_SIZE)]
Fraction = Annotated[float, Field(ge=0, le=0.45)]
AUTO_FRACTIONS = {"val": 0.1, "test": 0.2}
# The few-shot thresholds, at which the test split has 100 images and 5 per class.
MIN_LABEL_COUNT, MIN_LABELS_PER_CLASS = 500, 25


def is_few_shot(label_count: int, class_count: int) -> bool:
    """Return whether there are too few labels to hold out val and test splits.

    Such splits would give imprecise scores and take much of the classifier's training data.
    """
    return label_count < max(MIN_LABEL_COUNT, MIN_LABELS_PER_CLASS * class_count)


class DataConfig(Section):
    source: str = "mnist-5k"
    labels: str | list[str] | None = None  # additional label tables, or directories of them
    # None: the classes are those of the labels.
    class_names: Annotated[ClassNames | None, BeforeValidator(parse_class_names)] = None
    size: Size | Auto = "auto"
    fit: Literal["auto", "crop", "pad", "stretch"] = "auto"  # auto discards no part of an image
    channels: Count | Auto = "auto"
    bands: Annotated[list[Count], Field(min_length=1)] | None = None  # 1-based
    pages: Literal["auto", "bands", "first", "middle", "max", "mean"] = "auto"
    range: Annotated[list[FiniteFloat], Field(min_length=2, max_length=2)] | Auto = "auto"
    val_fraction: Fraction | Auto = "auto"
    test_fraction: Fraction | Auto = "auto"
    near_duplicates: bool | Auto = "auto"  # detect them; auto: except in benchmark datasets
    flip: bool | Auto = "auto"
    max_unreadable: Proportion = 0.2  # fraction of the images above which `prepare` fails

    @model_validator(mode="after")
    def _validate_range_and_bands(self) -> Self:
        if self.range != "auto" and self.range[0] >= self.range[1]:
            raise ValueError("needs a range of [low, high] with low below high")
        if self.bands and self.channels not in ("auto", len(self.bands)):
            raise ValueError("sets bands, which determines the channel count; set channels to auto")
        return self

    @property
    def label_tables(self) -> list[str]:
        return [self.labels] if isinstance(self.labels, str) else self.labels or []

    @property
    def fractions(self) -> dict[str, float | str]:
        return {"val": self.val_fraction, "test": self.test_fraction}
