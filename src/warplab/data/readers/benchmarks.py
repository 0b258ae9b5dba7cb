"""The benchmark datasets that `prepare` accepts by name."""

import re
from typing import NamedTuple


class Benchmark(NamedTuple):
    flip: bool  # whether a horizontal flip preserves the label
    repository: str | None = None  # on the Hugging Face Hub
    directory: str = ""  # of the Parquet files in `repository`


BENCHMARKS = {
    "mnist-5k": Benchmark(False),
    "mnist": Benchmark(False, "ylecun/mnist", "mnist"),
    "fashion-mnist": Benchmark(True, "zalando-datasets/fashion_mnist", "fashion_mnist"),
    "cifar10": Benchmark(True, "uoft-cs/cifar10", "plain_text"),
    "cifar100": Benchmark(True, "uoft-cs/cifar100", "cifar100"),
    "svhn": Benchmark(False, "ufldl-stanford/svhn", "cropped_digits"),
    "stl10": Benchmark(True),
    "stl10-10k": Benchmark(True),
    "stl10-100k": Benchmark(True),
}


def find_benchmark(text: str) -> str | None:
    """Return the benchmark name that `text` matches, such as `CIFAR-10`, or None."""
    normalized = re.sub(r"[-_ ]", "", text.lower())
    return next((name for name in BENCHMARKS if name.replace("-", "") == normalized), None)
