"""`prepare` on arrays, tensors, sequences and torch datasets."""

import io
import itertools
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, TensorDataset
from torchvision import datasets, transforms

import warplab
from warplab.core.config.loading import load_config
from warplab.core.errors import WarplabError
from warplab.data import parallel_decode
from warplab.data.dataset import Dataset
from warplab.data.readers.in_memory import open_in_memory
from warplab.models.inputs import decode_inputs

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 20, 24, 3), np.uint8)
TENSORS = torch.from_numpy(IMAGES).permute(0, 3, 1, 2)
LABELS = ["cat"] * 3 + ["dog"] * 3
INDICES = [0, 0, 0, 1, 1, 1]


class ListDataset(torch.utils.data.Dataset):
    def __init__(self, items, **attributes):
        self.items = list(items)
        vars(self).update(attributes)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


class StreamingDataset(IterableDataset):
    def __len__(self):
        return len(IMAGES)

    def __iter__(self):
        return iter(IMAGES)


def prepare_source(source, **settings):
    out = next(path for i in itertools.count() if not (path := Path(f"out{i}")).exists())
    return warplab.prepare(source, out, load_config({"data": settings}))


def write_class_directories(images=IMAGES, suffix="png"):
    paths = [f"pets/{label}/{index}.{suffix}" for index, label in enumerate(LABELS)]
    for path, image in zip(paths, images, strict=True):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    return paths


def get_labels_by_name(data):
    samples = data.train + data.val + data.test + data.unlabeled
    labels = (data.classes[label] if label >= 0 else None for label in samples.labels)
    return dict(zip(samples.get_paths(), labels, strict=True))


def get_labels(data):
    labels = get_labels_by_name(data)
    return [labels[f"images#{index}"] for index in range(len(labels))]


def assert_same_dataset(actual: Dataset, expected: Dataset):
    assert actual.classes == expected.classes
    assert np.array_equal(actual.train.labels, expected.train.labels)
    assert np.array_equal(actual.train.get_images(), expected.train.get_images())


SOURCES = {
    "array": lambda paths: (IMAGES, LABELS),
    "tensor": lambda paths: (TENSORS, np.array(LABELS)),
    "float tensor": lambda paths: ((TENSORS / 255).requires_grad_(), LABELS),
    "half tensor": lambda paths: ((TENSORS / 255).half(), LABELS),
    "uint16": lambda paths: (IMAGES.astype(np.uint16) * 257, LABELS),
    "arrays": lambda paths: (list(IMAGES), tuple(LABELS)),
    "tensors": lambda paths: (list(TENSORS), LABELS),
    "paths": lambda paths: (paths, LABELS),
    "path array": lambda paths: (np.array(paths), LABELS),
    "bytes": lambda paths: ([Path(path).read_bytes() for path in paths], LABELS),
    "PIL": lambda paths: (list(map(Image.fromarray, IMAGES)), LABELS),
    "Series": lambda paths: (
        pd.Series(paths, index=range(6, 0, -1)),
        pd.Series(LABELS, index=range(6, 0, -1), dtype="category"),
    ),
    "pairs": lambda paths: list(zip(map(Path, paths), LABELS, strict=True)),
    "ImageFolder": lambda paths: datasets.ImageFolder("pets"),
    "ToTensor": lambda paths: datasets.ImageFolder("pets", transforms.ToTensor()),
    "Subset": lambda paths: Subset(datasets.ImageFolder("pets"), range(6)),
    "ConcatDataset": lambda paths: ConcatDataset(
        [Subset(datasets.ImageFolder("pets"), rows) for rows in ([0, 1], [2, 3, 4, 5])]
    ),
    "TensorDataset": lambda paths: (TensorDataset(TENSORS), LABELS),
    "Hugging Face": lambda paths: ListDataset(
        (
            {"path": "missing.png", "img": Image.fromarray(image), "label": label}
            for image, label in zip(IMAGES, INDICES, strict=True)
        ),
        features={"label": SimpleNamespace(names=["cat", "dog"])},
    ),
    "Hugging Face without decoding": lambda paths: [
        {"image": {"bytes": None, "path": path}, "label": label}
        for path, label in zip(paths, LABELS, strict=True)
    ],
}


@pytest.mark.parametrize("kind", SOURCES)
def test_source_gives_same_dataset_as_files(kind):
    source = SOURCES[kind](write_class_directories())
    assert_same_dataset(prepare_source(source), prepare_source("pets"))


@pytest.mark.parametrize("convert", [np.asarray, Image.fromarray, torch.from_numpy])
def test_images_of_different_sizes_match_files_and_inference(convert):
    rng = np.random.default_rng(1)
    arrays = [rng.integers(0, 256, (150 + 9 * i, 160 + 20 * i, 3), np.uint8) for i in range(6)]
    write_class_directories(arrays)
    data = prepare_source((images := list(map(convert, arrays)), LABELS))
    assert_same_dataset(data, prepare_source("pets"))
    assert np.array_equal(data.train.get_images(), list(decode_inputs(images, data.preprocessing)))


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "CMYK", "1"])
def test_pil_mode_gives_same_pixels_as_inference(mode):
    images = [Image.fromarray(image).convert(mode) for image in IMAGES]
    data = prepare_source(images)
    expected = list(decode_inputs(images, data.preprocessing))
    assert np.array_equal(data.unlabeled.get_images(), expected)


def test_unloaded_jpeg_is_decoded_like_its_path():
    paths = write_class_directories(IMAGES.repeat(8, 1).repeat(8, 2), "jpg")
    images = list(map(Image.open, paths))
    assert_same_dataset(prepare_source((images, LABELS), size=16), prepare_source("pets", size=16))
    for image in images:
        image.close()


def test_grayscale_batch_gives_same_dataset_as_npz():
    images = IMAGES[..., 0] * np.float32(3) - 100
    np.savez("set.npz", x=images, y=INDICES)
    assert_same_dataset(prepare_source((images, INDICES)), prepare_source("set.npz"))


def test_splits_equal_those_of_files():
    write_class_directories()
    fractions = {"val_fraction": 0.3, "test_fraction": 0.3}
    actual, expected = (
        prepare_source((IMAGES, LABELS), **fractions),
        prepare_source("pets", **fractions),
    )
    assert len(expected.test) == 2
    assert np.array_equal(actual.test.get_images(), expected.test.get_images())


@pytest.mark.parametrize(
    "labels",
    [
        [10, 2, -1, None, 2, 10],
        ["10", "2", "", None, "2", "10"],
        np.array([10, 2, np.nan, -1, 2, 10], np.float32),
        np.array([[10], [2], [-1], [-1], [2], [10]]),
        torch.tensor([10, 2, -1, -1, 2, 10]),
        list(torch.tensor([10, 2, -1, -1, 2, 10])),
        pd.Series([10, 2, None, None, 2, 10], dtype="Int64"),
        pd.DataFrame({"label": [10, 2, None, None, 2, 10]}),
    ],
)
def test_label_types_give_same_classes(labels):
    data = prepare_source((IMAGES, labels))
    assert data.classes == ["2", "10"]
    assert get_labels(data) == ["10", "2", None, None, "2", "10"]


@pytest.mark.parametrize("source", [IMAGES, (IMAGES, None), (IMAGES, [None] * 6)])
def test_source_without_labels_is_unlabeled(source):
    assert get_labels(prepare_source(source)) == [None] * 6


def test_labels_replace_those_of_dataset():
    dataset = ListDataset(zip(IMAGES, INDICES, strict=True), classes=["zebra", "ant"])
    data = prepare_source((dataset, [1, 0, -1, 0, 1, -1]))
    assert data.classes == ["zebra", "ant"]
    assert get_labels(data) == ["ant", "zebra", None, "zebra", "ant", None]


def test_class_names_are_ignored_after_target_transform():
    write_class_directories()
    dataset = datasets.ImageFolder("pets", target_transform=lambda label: 1 - label)
    assert get_labels(prepare_source(dataset)) == ["1", "1", "1", "0", "0", "0"]


def test_classes_with_equal_names_stay_distinct():
    dataset = ListDataset(zip(IMAGES, INDICES, strict=True), classes=[("crane",), ("crane",)])
    assert prepare_source(dataset).classes == ["crane (0)", "crane (1)"]


def test_dataset_class_named_mnist_disables_flip():
    dataset = type("MNIST", (ListDataset,), {})(zip(IMAGES, LABELS, strict=True))
    info = prepare_source(Subset(dataset, range(6))).info
    assert (info.name, info.flip) == ("mnist", False)


def test_dict_items_give_groups_and_splits():
    items = [
        {"image": IMAGES[i], "label": LABELS[i], "patient_id": torch.tensor(i // 2)}
        for i in range(6)
    ]
    items[4]["split"] = items[5]["split"] = "test"
    data = prepare_source(items)
    assert data.test.get_paths() == ["images#4", "images#5"]
    assert np.unique(data.train.get_units(), return_counts=True)[1].tolist() == [2, 2]


def test_paths_are_image_names():
    paths = write_class_directories()
    data = prepare_source((paths, LABELS))
    assert (data.info.name, data.train.get_paths()) == ("pets", paths)


def test_tuple_of_two_paths_is_two_images():
    paths = write_class_directories()[:2]
    assert prepare_source(tuple(paths)).unlabeled.get_paths() == paths


def test_missing_path_is_skipped():
    data = prepare_source([*write_class_directories(), "missing.png"])
    assert [entry.path for entry in data.info.skipped] == ["missing.png"]


@pytest.mark.parametrize("is_absolute", [False, True])
def test_label_table_applies_to_paths(is_absolute):
    paths = [
        str(Path(path).absolute()) if is_absolute else path for path in write_class_directories()
    ]
    Path("pets/labels.csv").write_text(f"path,label\ncat/0.png,a\n{paths[3]},b\n")
    labels = get_labels_by_name(warplab.prepare(paths, "data", labels="pets/labels.csv"))
    assert [labels[path] for path in paths] == ["a", None, None, "b", None, None]


def test_label_table_applies_to_array_rows():
    Path("labels.csv").write_text("path,label\nimages#1,a\n./images#2,b\n")
    data = warplab.prepare(IMAGES, "data", labels="labels.csv")
    assert get_labels(data) == [None, "a", "b", None, None, None]


def test_worker_processes_give_same_pixels(monkeypatch):
    paths = write_class_directories()
    images = [*paths[:2], *map(Image.fromarray, IMAGES[2:4]), *TENSORS[4:]]
    expected = prepare_source("pets")
    monkeypatch.setattr(parallel_decode, "CHUNK_SECONDS", 0)
    monkeypatch.setattr(parallel_decode, "MIN_PARALLEL_SECONDS", 0)
    assert_same_dataset(prepare_source((images, LABELS)), expected)


def test_string_labels_replace_the_classes_of_a_dataset():
    dataset = ListDataset(IMAGES, classes=["site_a", "site_b"])
    assert warplab.prepare((dataset, LABELS), "data").classes == ["cat", "dog"]


def test_hash_depends_on_pixels_labels_and_class_names():
    changed_images = IMAGES.copy()
    changed_images[4, 7, 7, 1] ^= 1
    sources = [
        (IMAGES, INDICES),
        (IMAGES, INDICES[::-1]),
        (changed_images, INDICES),
        (IMAGES.reshape(6, 24, 20, 3), INDICES),
        (ListDataset(IMAGES, classes=["0", "1", "2"]), INDICES),
    ]
    hashes = [open_in_memory(*source).hash for source in sources]
    assert len(set(hashes)) == len(sources)
    assert open_in_memory(TENSORS, torch.tensor(INDICES)).hash == hashes[0]


def test_interrupted_call_is_not_resumed_with_other_labels():
    class InterruptedDataset(ListDataset):
        def __getitem__(self, index):
            if index == 5 and any(Path().glob(".data.warplab/*/state/*.jsonl")):
                raise KeyboardInterrupt
            return super().__getitem__(index)

    with pytest.raises(KeyboardInterrupt):
        warplab.prepare((InterruptedDataset(IMAGES), LABELS), "data")
    assert get_labels(warplab.prepare((IMAGES, LABELS[::-1]), "data")) == LABELS[::-1]


def test_dataset_is_not_materialized(monkeypatch):
    class LargeDataset(ListDataset):
        def __getitem__(self, index):
            return np.random.default_rng(index).integers(0, 256, (1024, 1024), np.uint8)

    monkeypatch.setattr(parallel_decode, "MIN_PARALLEL_SECONDS", np.inf)
    tracemalloc.start()
    try:
        data = prepare_source(LargeDataset(range(80)), size=224)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(data.unlabeled) == 80
    assert peak_bytes < 40 * 2**20


def test_normalized_tensors_are_accepted_with_explicit_range():
    data = prepare_source(TENSORS / 127.5 - 1, range=[-1, 1])
    assert np.array_equal(
        data.unlabeled.get_images(), prepare_source(IMAGES).unlabeled.get_images()
    )


def test_output_directory_with_source_files_is_rejected():
    with pytest.raises(WarplabError, match="cannot be the output"):
        warplab.prepare(write_class_directories(), "pets", force=True)


def encode_truncated_png():
    Image.fromarray(IMAGES[0]).save(file := io.BytesIO(), "PNG")
    return io.BytesIO(file.getvalue()[:200])


NORMALIZED = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))(TENSORS / 255)
INVALID_SOURCES = [
    ((IMAGES, LABELS[:5]), "6 images but 5 labels"),
    ((IMAGES, np.eye(2)[INDICES]), r"2 values.*argmax"),
    (TensorDataset(TENSORS, torch.eye(6)), r"6 values.*argmax"),
    ((IMAGES, np.linspace(0, 1, 6)), "image 1 is 0.2"),
    ((IMAGES, [np.inf] * 6), "image 0 is inf"),
    ((IMAGES, [{"a": 1}] * 6), "type dict"),
    ((IMAGES, "labels"), "single value"),
    ((IMAGES, np.int64(3)), "`labels` has the type int64"),
    ((IMAGES, dict(enumerate(LABELS))), "`labels` has the type dict"),
    ((IMAGES, ["cat", "Cat"] * 3), "'Cat' and 'cat'"),
    ((ListDataset(IMAGES, classes=["a", "b"]), range(6)), "is 2, but there are 2 class"),
    (ConcatDataset([ListDataset(IMAGES, classes=[name]) for name in "ab"]), "different `classes`"),
    ([], "is empty"),
    (([], []), "is empty"),
    (IMAGES[:0], "is empty"),
    (NORMALIZED, "as after `Normalize`"),
    (list(TENSORS / 127.5 - 1), "as after `Normalize`"),
    (ListDataset(NORMALIZED.numpy()), "as after `Normalize`"),
    (IMAGES[0], "like a single image"),
    (TENSORS[0], "like a single image"),
    (Image.fromarray(IMAGES[0]), "is a single image"),
    (IMAGES.reshape(6, -1), r"shape \(6, 1440\)"),
    (np.array(3), r"shape \(\)"),
    (IMAGES.astype(complex), "not real numbers"),
    (IMAGES.tolist(), "nested lists"),
    ([IMAGES[0], None], r"images\[1\]: its type is NoneType"),
    ([TENSORS[0].to_sparse()], r"images\[0\].*Sparse"),
    ([Image.open(encode_truncated_png())], r"images\[0\].*truncated"),
    ([{"pixels": IMAGES[0]}], "has the keys pixels"),
    (["a.png", "b.png"], "No path in `images` is a file"),
    (ListDataset([]) + Subset(IMAGES, [9]), r"images\[0\] raised an exception \(IndexError"),
    (DataLoader(TensorDataset(TENSORS)), "loader.dataset"),
    (StreamingDataset(), "IterableDataset"),
    (pd.DataFrame({"path": ["a.png"]}), "DataFrame"),
    ({"train": IMAGES}, "is a dict"),
    (iter(IMAGES), "no len"),
    (7, "of type int"),
    ((None, LABELS), "of type NoneType"),
    (("pets", LABELS), "cannot be matched"),
]


@pytest.mark.parametrize(
    ("source", "message"), INVALID_SOURCES, ids=[message for _, message in INVALID_SOURCES]
)
def test_invalid_source_is_rejected_before_output_is_written(source, message):
    with pytest.raises(WarplabError, match=message):
        prepare_source(source)
    assert not Path("out0").exists()


@pytest.mark.parametrize("labels", [INDICES, LABELS, np.array(LABELS), torch.tensor(INDICES)])
def test_labels_passed_as_label_tables_are_rejected(labels):
    with pytest.raises(WarplabError, match=r"prepare\(\(images, labels\), out\)"):
        warplab.prepare(IMAGES, "data", labels=labels)


def test_labels_passed_as_output_directory_are_rejected():
    with pytest.raises(WarplabError, match="`out` has the type list"):
        warplab.prepare(IMAGES, LABELS)
