"""Read benchmark datasets in their original formats: IDX, CIFAR, SVHN and STL-10."""

import gzip
import pickle
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warplab.core.errors import WarplabError
from warplab.data.readers.arrays import ImageStack, create_stacked_source, iter_mapped_rows
from warplab.data.source import ImageSource

DIGIT_CLASSES = tuple("0123456789")
FASHION_MNIST_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
CORRUPTION_ERRORS = (
    *(ValueError, LookupError, TypeError, AttributeError),
    *(EOFError, OSError, zlib.error, pickle.PickleError),
)

# Takes the dataset directory and the benchmark name inferred from its path.
BenchmarkReader = Callable[[Path, str | None], ImageSource]


def read_benchmark_files(
    root: Path, names: list[str], benchmark_hint: str | None
) -> ImageSource | None:
    """Read the benchmark dataset among the files `names`, or return None if there is none."""
    readers_by_directory = {
        name.rpartition("/")[0]: READERS[base_name]
        for name in names
        if name.endswith(MARKER_FILE_NAMES) and (base_name := name.rpartition("/")[2]) in READERS
        # `meta` is a common file name, so it also requires a sibling `train`.
        if base_name != "meta" or f"{name.removesuffix(base_name)}train" in names
    }
    if len(readers_by_directory) > 1:
        raise WarplabError(
            f"{root} contains several datasets ({', '.join(readers_by_directory)}); pass one of "
            "them."
        )
    if not readers_by_directory:
        return None
    [(directory, reader)] = readers_by_directory.items()
    try:
        return reader(root / directory, benchmark_hint)
    except CORRUPTION_ERRORS as error:
        raise WarplabError(
            f"The dataset's files are incomplete or corrupt ({error}); download them again."
        ) from None


def _create_stack(
    name: str, images: NDArray[Any], labels: Any, classes: tuple[str, ...], split: str | None
) -> ImageStack:
    return ImageStack(
        name, len(images), lambda: images, _map_to_class_names(labels, classes), split
    )


def _map_to_class_names(labels: Any, classes: tuple[str, ...]) -> list[str]:
    names_by_index = dict(enumerate(classes))
    return [names_by_index[label] for label in np.ravel(labels).tolist()]


def _read_class_names(file: Path) -> tuple[str, ...]:
    return tuple(file.read_text("utf-8").split())


def _read_idx(directory: Path, benchmark_hint: str | None) -> ImageSource:
    def read_array(pattern: str) -> NDArray[np.uint8]:
        files = sorted(directory.glob(f"{pattern}[-.]idx*-ubyte*"))
        if not files:
            raise FileNotFoundError(f"there is no {pattern} file")
        data = files[0].read_bytes()
        data = gzip.decompress(data) if files[0].suffix == ".gz" else data
        shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
        return np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape.tolist())

    # MNIST and Fashion-MNIST use the same file names.
    dataset = benchmark_hint if benchmark_hint in ("mnist", "fashion-mnist") else None
    file_prefixes = {"train": "train", "test": "t10k"}
    labels = {split: read_array(f"{prefix}-labels") for split, prefix in file_prefixes.items()}
    numeric_classes = tuple(
        map(str, range(int(max(split_labels.max() for split_labels in labels.values())) + 1))
    )
    classes = FASHION_MNIST_CLASSES if dataset == "fashion-mnist" else numeric_classes
    stacks = [
        _create_stack(split, read_array(f"{prefix}-images"), labels[split], classes, split)
        for split, prefix in file_prefixes.items()
    ]
    return create_stacked_source(stacks, classes=classes, benchmark=dataset)


class _NumpyStub:
    """A replacement for the NumPy classes in a pickle that only stores the pickled state."""

    def __init__(self, *arguments: object) -> None:
        self.state: Any = None

    def __setstate__(self, state: object) -> None:
        self.state = state


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _NumpyStub
        raise pickle.UnpicklingError(
            f"a pickle references {module}.{name}, which CIFAR files do not use"
        )


def _load_pickle(file: Path) -> Any:
    with file.open("rb") as stream:
        return _RestrictedUnpickler(stream, encoding="bytes").load()


def _read_cifar(
    directory: Path, benchmark_hint: str | None, *, is_cifar100: bool, binary: bool
) -> ImageSource:
    train_batches = ["train"] if is_cifar100 else [f"data_batch_{i}" for i in range(1, 6)]
    label_key = b"fine_label" if is_cifar100 else b"label"
    if binary:
        classes = _read_class_names(
            directory / ("fine_label_names.txt" if is_cifar100 else "batches.meta.txt")
        )
    else:
        metadata = _load_pickle(directory / ("meta" if is_cifar100 else "batches.meta"))
        classes = tuple(str(name, "utf-8") for name in metadata[label_key + b"_names"])
    stacks = []
    for name in (*train_batches, "test" if is_cifar100 else "test_batch"):
        if binary:  # each row: the coarse label if any, the label, then three planes
            label_bytes = 2 if is_cifar100 else 1
            rows = np.fromfile(directory / f"{name}.bin", np.uint8).reshape(-1, label_bytes + 3072)
            planes, labels = rows[:, -3072:], rows[:, -3073]
        else:  # the last element of an ndarray's pickled state is its buffer
            batch = _load_pickle(directory / name)
            planes = np.frombuffer(batch[b"data"].state[-1], np.uint8).reshape(-1, 3072)
            labels = batch[label_key + b"s"]
        images = planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        stacks.append(
            _create_stack(
                name, images, labels, classes, "train" if name in train_batches else "test"
            )
        )
    return create_stacked_source(
        stacks, classes=classes, benchmark="cifar100" if is_cifar100 else "cifar10"
    )


def _read_svhn(directory: Path, benchmark_hint: str | None) -> ImageSource:
    from scipy.io.matlab import MatReadError, loadmat

    stacks = []
    for split in ("train", "test"):
        try:
            with (directory / f"{split}_32x32.mat").open("rb") as file:
                mat = loadmat(file)
        except MatReadError as error:
            raise ValueError(error) from None
        # X is H×W×C×N, and y encodes the digit 0 as 10.
        stacks.append(
            _create_stack(split, np.moveaxis(mat["X"], 3, 0), mat["y"] % 10, DIGIT_CLASSES, split)
        )
    return create_stacked_source(stacks, classes=DIGIT_CLASSES, benchmark="svhn")


def _read_stl10(directory: Path, benchmark_hint: str | None) -> ImageSource:
    def open_images(split: str) -> NDArray[Any]:
        planes = np.memmap(directory / f"{split}_X.bin", np.uint8, "r").reshape(-1, 3, 96, 96)
        return planes.transpose(0, 3, 2, 1)  # each plane is stored column by column

    dataset = benchmark_hint if benchmark_hint and benchmark_hint.startswith("stl10") else "stl10"
    merge_splits = dataset != "stl10"
    classes = _read_class_names(directory / "class_names.txt")
    stacks = []
    for split in ("train", "test") if dataset == "stl10-10k" else ("train", "test", "unlabeled"):
        stack = ImageStack(
            split,
            len(open_images(split)),
            partial(iter_mapped_rows, partial(open_images, split)),
            None,
            split,
        )
        if split != "unlabeled":
            labels = _map_to_class_names(
                np.fromfile(directory / f"{split}_y.bin", np.uint8) - 1, classes
            )
            stack = stack._replace(labels=labels, split=None if merge_splits else split)
        stacks.append(stack)
    return create_stacked_source(
        stacks,
        classes=classes,
        benchmark=dataset,
        test_fraction=3_000 / 13_000 if merge_splits else None,  # as in the paper
        pretrain_on_unlabeled=dataset == "stl10-100k",
    )


# Keyed by a file name that is unique to the format.
READERS: dict[str, BenchmarkReader] = {
    "train-images-idx3-ubyte": _read_idx,
    "train-images-idx3-ubyte.gz": _read_idx,
    "train-images.idx3-ubyte": _read_idx,
    "data_batch_1.bin": partial(_read_cifar, is_cifar100=False, binary=True),
    "data_batch_1": partial(_read_cifar, is_cifar100=False, binary=False),
    "fine_label_names.txt": partial(_read_cifar, is_cifar100=True, binary=True),
    "meta": partial(_read_cifar, is_cifar100=True, binary=False),
    "train_32x32.mat": _read_svhn,
    "train_X.bin": _read_stl10,
}
MARKER_FILE_NAMES = tuple(READERS)
