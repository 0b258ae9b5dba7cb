"""The task type: everything that depends on how labels relate to a classifier's outputs."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from warplab.core.run_details import SparseConfusion


class TaskType(ABC):
    """The target encoding, output activation, decoding, loss and metrics of a classification task.

    `labels` and `predictions` have the same format, which the subclass defines. `scores`, `logits`
    and targets are N×K, for N images and K classes.
    """

    name: str

    @abstractmethod
    def encode_targets(
        self, labels: Tensor, class_count: int, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """Return N×K regression targets in {0, 1}, on the device of `labels`."""

    @abstractmethod
    def compute_probabilities(self, logits: Tensor) -> Tensor:
        """Apply the output activation to `logits`."""

    @abstractmethod
    def decode_scores(self, scores: Tensor) -> Tensor:
        """Return the predictions for `scores`: logits, probabilities, votes or ridge outputs."""

    @abstractmethod
    def compute_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the mean training loss, as a scalar."""

    @abstractmethod
    def compute_batch_accuracy(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the accuracy in percent, as a scalar on the device, without a host sync."""

    @abstractmethod
    def get_correct_mask(self, labels: NDArray[Any], predictions: NDArray[Any]) -> NDArray[np.bool]:
        """Return whether each of the N images is predicted correctly."""

    @abstractmethod
    def compute_accuracy(
        self, labels: NDArray[Any], predictions: NDArray[Any], weights: NDArray[Any] | None = None
    ) -> float:
        """Return the accuracy in [0, 1], with an optional weight for each image."""

    @abstractmethod
    def compute_confusion(self, labels: NDArray[Any], predictions: NDArray[Any]) -> SparseConfusion:
        """Return the nonzero entries of the confusion matrix."""


class Multiclass(TaskType):
    """Each image has exactly one class. Labels and predictions are N class indices."""

    name = "multiclass"

    def encode_targets(
        self, labels: Tensor, class_count: int, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        # F.one_hot would allocate an int64 matrix first, which triples the peak memory.
        targets = labels.new_zeros(len(labels), class_count, dtype=dtype)
        return targets.scatter_(1, labels[:, None], 1.0)

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def decode_scores(self, scores: Tensor) -> Tensor:
        return scores.argmax(1)

    def compute_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels)

    def compute_batch_accuracy(self, logits: Tensor, labels: Tensor) -> Tensor:
        return 100 * (self.decode_scores(logits) == labels).float().mean()

    def get_correct_mask(self, labels: NDArray[Any], predictions: NDArray[Any]) -> NDArray[np.bool]:
        return np.asarray(labels == predictions)

    def compute_accuracy(
        self, labels: NDArray[Any], predictions: NDArray[Any], weights: NDArray[Any] | None = None
    ) -> float:
        return float(np.average(self.get_correct_mask(labels, predictions), weights=weights))

    def compute_confusion(self, labels: NDArray[Any], predictions: NDArray[Any]) -> SparseConfusion:
        # scikit-learn's confusion_matrix is dense: 800 MB for 10,000 classes.
        pairs = np.stack([labels, predictions])
        (true, predicted), counts = np.unique(pairs, axis=1, return_counts=True)
        return SparseConfusion(
            true=true.tolist(), predicted=predicted.tolist(), counts=counts.tolist()
        )


MULTICLASS: TaskType = Multiclass()
