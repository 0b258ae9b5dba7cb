"""Sources in npy, npz and Parquet files."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from image_factories import encode_npy, write_files

from warplab.core.errors import WarplabError
from warplab.data.decode import Preprocessing
from warplab.data.stream import stream_images


def test_npz_with_splits_channels_first_and_one_hot_labels_is_read(create_noise, run_prepare):
    images = create_noise(6, 16, 16, 3)
    train = {"x_train": images[:4].transpose(0, 3, 1, 2), "y_train": np.eye(2)[[0, 1, 1, 0]]}
    np.savez_compressed("set.npz", **train, x_test=images[4:], y_test=[[1], [1]])
    data = run_prepare("set.npz", val_fraction=0)
    assert np.array_equal((data.train + data.test).get_images(), images)
    assert (data.train + data.test).labels.tolist() == [0, 1, 1, 0, 1, 1]


def test_float_npy_is_scaled_to_original_uint8_pixels(create_noise, run_prepare):
    images = create_noise(5, 20, 20)
    np.save("floats.npy", images / 255)
    data = run_prepare("floats.npy")
    assert (data.classes, data.preprocessing.intensity) == ([], (0, 1))
    assert np.array_equal(data.unlabeled.get_images()[..., 0], images)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.zeros((5, 784))}, "reshape"),
        ({"x": np.zeros((5, 8, 8)), "y": np.zeros(4)}, "5 images but 4 labels"),
        ({"x": np.zeros((5, 8, 8)), "masks": np.zeros((5, 8, 8))}, "Several arrays"),
        ({"x": np.array([{}, {}])}, "without Python objects"),
    ],
)
def test_invalid_npz_error_names_cause(run_prepare, arrays, message):
    np.savez("set.npz", **arrays)
    with pytest.raises(WarplabError, match=message):
        run_prepare("set.npz")


def test_parquet_accepts_column_of_bytes_or_paths(write_images, get_assignments):
    directory = write_images("a", "b", "c")
    other_columns = {"Label": ["x", "y", None], "split": ["train", "test", ""]}
    expected = [("train", "x"), ("test", "y"), ("unlabeled", None)]
    for column in ({"path": list("abc")}, {"scan": [(directory / n).read_bytes() for n in "abc"]}):
        pq.write_table(pa.table(column | other_columns), directory / "set.parquet")
        assert list(get_assignments(directory / "set.parquet").values()) == expected


def test_truncated_parquet_is_rejected(run_prepare, tmp_path):
    pq.write_table(pa.table({"path": ["a"]}), file := tmp_path / "set.parquet")
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(WarplabError, match="not a valid Parquet file"):
        run_prepare(file)


def test_bundled_mnist_has_expected_splits_shape_and_labels(run_prepare):
    data = run_prepare("mnist-5k")
    assert data.info.counts == {"train": 3500, "val": 500, "test": 1000, "unlabeled": 0}
    assert (data.train.shape[1:], data.info.flip) == ((28, 28, 1), False)
    mean_intensities = [
        data.train.get_images()[data.train.labels == digit].mean() for digit in range(10)
    ]
    assert (np.argmin(mean_intensities), np.argmax(mean_intensities)) == (1, 0)


def test_public_cifar10_matches_published_channel_means(public_data, run_prepare):
    info = run_prepare(public_data / "cifar10", val_fraction=0).info
    assert (info.benchmark, info.counts["test"], info.classes[3]) == (
        "cifar10",
        10_000,
        "cat",
    )
    assert info.mean == pytest.approx([125.307, 122.950, 113.865], abs=1e-3)


def test_public_eurosat_keeps_native_resolution(public_data, run_prepare):
    data = run_prepare(public_data / "eurosat" / "eurosat-3000.zip")
    assert (data.train.shape, len(data.classes)) == ((2100, 64, 64, 3), 10)


@pytest.mark.parametrize("shape", [(3, 16, 20), (1, 3, 16, 20), (16, 20, 3), (16, 20), (1, 16, 20)])
def test_one_npy_file_per_image_is_read(tmp_path, create_noise, get_assignments, shape):
    files = {f"{'ab'[n % 2]}/x0_y{n}.npy": encode_npy(create_noise(*shape)) for n in range(6)}
    source = write_files(tmp_path / "arrays", files)
    assert get_assignments(source) == {name: ("train", name[0]) for name in files}
    (batch,) = stream_images(source, Preprocessing(16, 3), 64)
    assert batch.paths == sorted(files)


def test_multiple_npy_files_are_read_as_image_stacks_unless_bands_match(tmp_path, create_noise):
    source = write_files(
        tmp_path / "stacks", {f"{n}.npy": encode_npy(create_noise(40, 16, 16)) for n in range(3)}
    )
    assert len(next(stream_images(source, Preprocessing(16, 3), 256)).paths) == 120
    assert len(next(stream_images(source, Preprocessing(16, 40), 256)).paths) == 3


def test_narrow_grayscale_array_is_read_as_image_stack(tmp_path, create_noise, run_prepare):
    source = write_files(tmp_path, {"x.npy": encode_npy(create_noise(100, 28, 12))}) / "x.npy"
    assert len(run_prepare(source).unlabeled) == 100
