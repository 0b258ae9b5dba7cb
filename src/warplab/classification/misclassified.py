"""Sample a classifier's errors, which the report shows as thumbnails."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from warplab.data.decode import Preprocessing, resize_to_square
from warplab.evaluation.accumulator import PredictionAccumulator

MAX_SAMPLE_COUNT, THUMBNAIL_SIZE = 24, 96


def sample_misclassified(accumulator: PredictionAccumulator, name: str) -> dict[str, NDArray[Any]]:
    """Return a random sample of the errors in the headline score of the classifier `name`.

    The result has the arrays of mistakes.npz, sorted by true class. It is empty without a score.
    """
    if not (split := next(reversed(accumulator.evaluation_sets), None)):
        return {}
    samples = accumulator.evaluation_sets[split]
    (predictions,) = accumulator.predictions[split, "accuracy", name]
    error_rows = np.random.default_rng(0).permutation(np.flatnonzero(predictions != samples.labels))
    rows = error_rows[:MAX_SAMPLE_COUNT]
    rows = rows[np.argsort(samples.labels[rows], kind="stable")]
    misclassified = samples.select(rows)
    preprocessing = Preprocessing(min(THUMBNAIL_SIZE, samples.shape[1]), samples.shape[3])
    thumbnails = [resize_to_square(image, preprocessing) for image in misclassified.get_images()]
    return {
        "images": np.array(thumbnails, np.uint8),
        "true": misclassified.labels,
        "predicted": predictions[rows],
        "paths": np.array(misclassified.get_paths(), str),
    }
