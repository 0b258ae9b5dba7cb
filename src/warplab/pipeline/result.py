"""What `train_classifier` returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from warplab.core.confidence_intervals import MetricEstimate
from warplab.core.results import EvaluationResults

if TYPE_CHECKING:
    from warplab.models.encoder import Encoder
    from warplab.models.inputs import ImageInputs

REPORT_FILE = "report.html"


@dataclass(frozen=True, eq=False)
class TrainingResult:
    """A trained classifier and its evaluation.

    It is a path-like object, so functions that take a `model`, such as `export`, accept it.

    Attributes:
        directory: The output directory.
        model: The classifier, as `load` returns it.
        scores: The scores of the classifier and its baselines, on each evaluated split.
        summary: The text that `warplab train` prints, which `str()` also returns.
    """

    directory: Path
    model: "Encoder" = field(repr=False)
    scores: EvaluationResults = field(repr=False)
    summary: str = field(repr=False)

    @property
    def accuracy(self) -> MetricEstimate | None:
        """The held-out accuracy in %, as `.value` with a 95% `.interval`; None if unmeasurable."""
        return self.scores.get_headline()

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of `predict`'s columns. Integer labels become strings."""
        return list(self.model.spec.classes or ())

    @property
    def report(self) -> Path:
        """The path of the HTML report."""
        return self.directory / REPORT_FILE

    def predict(self, images: "ImageInputs") -> NDArray[np.float32]:
        """Return N×K class probabilities, as `model.predict` does."""
        return self.model.predict(images)

    def classify(self, images: "ImageInputs") -> list[str]:
        """Return the most probable class of each image, as `model.classify` does."""
        return self.model.classify(images)

    def __fspath__(self) -> str:
        return str(self.directory)

    def __str__(self) -> str:
        return self.summary
