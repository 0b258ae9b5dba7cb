"""Statistics, hashes and unreadable images in `prepare`, and resuming it."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from warplab.api.data import prepare
from warplab.core.config.loading import load_config
from warplab.core.errors import WarplabError
from warplab.core.output_directory import get_work_directory
from warplab.data import parallel_decode
from warplab.data.decode import decode_image
from warplab.data.readers.source_resolution import hash_source, locate_source
from warplab.data.stream import stream_images

TWO_CLASS_PATHS = [f"{name}/{i}.png" for name in ("cat", "dog") for i in range(10)]
PREPARE_SCRIPT = Path(__file__).parents[1] / "programs" / "prepare_source.py"


def compute_source_hash(source):
    return hash_source(locate_source(source))


def test_statistics_come_from_pretraining_images_only(write_images, run_prepare):
    directory = write_images(*TWO_CLASS_PATHS, "unlabeled/a.png")
    data = run_prepare(directory, val_fraction=0.1, test_fraction=0.2)
    pixels = data.pretraining.get_images().reshape(-1, 3)
    assert data.info.counts == {"train": 14, "val": 2, "test": 4, "unlabeled": 1}
    assert data.info.mean == pytest.approx(pixels.mean(0), abs=1e-3)
    assert data.info.std == pytest.approx(pixels.std(0), abs=1e-3)


def test_dataset_is_independent_of_source_location(write_images, run_prepare):
    directory = write_images(*TWO_CLASS_PATHS, "unlabeled/a.png")
    copy = shutil.copytree(directory, "moved/source")
    fractions = {"val_fraction": 0.1, "test_fraction": 0.2}
    assert run_prepare(copy, **fractions).info == run_prepare(directory, **fractions).info


def test_dataset_hash_depends_on_pixels_labels_and_size(write_images, run_prepare):
    directory = write_images(*TWO_CLASS_PATHS)
    hashes = [run_prepare(directory).info.hash, run_prepare(write_images("cat/0.png")).info.hash]
    (directory / "cat/1.png").rename(directory / "dog/moved.png")
    hashes += [run_prepare(directory).info.hash, run_prepare(directory, size=20).info.hash]
    assert len(set(hashes)) == 4


def test_size_does_not_change_the_split(write_images, get_assignments):
    directory = write_images(*TWO_CLASS_PATHS)
    assert get_assignments(directory, test_fraction=0.3) == get_assignments(
        directory, test_fraction=0.3, size=24
    )


def test_unreadable_images_are_skipped_up_to_max_unreadable(write_images, run_prepare, capsys):
    directory = write_images(*TWO_CLASS_PATHS)
    (directory / "cat/0.png").write_bytes(b"")
    [skipped] = run_prepare(directory).info.skipped
    assert (skipped.path, skipped.reason) == ("cat/0.png", "the file is empty")
    assert "cat/0.png: the file is empty" in capsys.readouterr().err
    for name in TWO_CLASS_PATHS[:5]:
        (directory / name).write_bytes(b"")
    with pytest.raises(WarplabError, match=r"5 of 20 images cannot be read, such as cat/0\.png"):
        run_prepare(directory)
    assert len(run_prepare(directory, max_unreadable=0.5).info.skipped) == 5


def test_overlap_between_user_splits_is_reported(write_images, run_prepare, capsys):
    directory = write_images("train/cat/a.png", "train/dog/a.png", "test/dog/b.png")
    with Image.open(directory / "train/dog/a.png") as image:
        image.save(directory / "test/dog/copy.bmp")
    assert run_prepare(directory).info.overlap == {"train/test": {"images": 1, "groups": 0}}
    assert "train/test splits overlap" in capsys.readouterr().err


def test_intensity_range_is_computed_from_training_images(run_prepare):
    for name, low in (("train/a", 300), ("train/b", 500), ("test/b", 9000)):
        Path("scans", name).mkdir(parents=True)
        ramp = np.arange(low, low + 256, dtype=np.uint16).reshape(16, 16)
        Image.fromarray(ramp).save(f"scans/{name}/0.tif")
    data = run_prepare("scans")
    assert data.preprocessing.intensity == (300, 755)
    assert data.train.get_images().max(axis=(1, 2, 3)).tolist() == [143, 255]


def test_color_image_outside_sample_keeps_three_channels(write_images, create_noise, run_prepare):
    directory = write_images("001.png")
    for i in (0, *range(2, 400)):
        Image.fromarray(create_noise(16, 16)).save(directory / f"{i:03}.png")
    assert run_prepare(directory).preprocessing.channels == 3


@pytest.mark.parametrize("in_workers", [False, True])
def test_prepare_stream_and_decode_agree(
    write_images, create_noise, run_prepare, monkeypatch, in_workers
):
    if in_workers:
        monkeypatch.setattr(parallel_decode, "MIN_PARALLEL_SECONDS", 0)
        monkeypatch.setattr(parallel_decode, "CHUNK_SECONDS", 0)
    directory = write_images()
    directory.mkdir()
    files = [directory / f"{i}.jpg" for i in range(7)]
    for i, file in enumerate(files):
        Image.fromarray(create_noise(300, 280 + 30 * i, 3)).save(file)
    (directory / "9.jpg").write_text("cut")
    data = run_prepare(directory)
    expected = np.stack([decode_image(file, data.preprocessing) for file in files])
    assert expected.shape == (7, 224, 224, 3)
    assert np.array_equal(data.unlabeled.get_images(), expected)
    for source, skipped in ((directory, ["9.jpg"]), (data.folder, [])):
        batches = list(stream_images(source, data.preprocessing, 3))
        assert [batch.paths for batch in batches][1:] == [["3.jpg", "4.jpg", "5.jpg"], ["6.jpg"]]
        assert np.array_equal(np.concatenate([batch.images for batch in batches]), expected)
        assert [entry["path"] for batch in batches for entry in batch.skipped] == skipped
    [single] = stream_images(files[2], data.preprocessing, 3)
    assert np.array_equal(single.images[0], expected[2])


def test_source_hash_changes_with_source_files(write_images):
    directory = write_images("a.png")
    (table := directory / "labels.csv").write_text("path\na.png\n")
    before = [compute_source_hash(directory), compute_source_hash(table)]
    write_images("b.png")
    assert (compute_source_hash(directory) != before[0], compute_source_hash(table)) == (
        True,
        before[1],
    )
    os.utime(directory / "a.png", (0, 0))
    assert compute_source_hash(table) != before[1]


def test_benchmark_hash_is_independent_of_name_spelling():
    assert (
        compute_source_hash("cifar10")
        == compute_source_hash("CIFAR-10")
        != compute_source_hash("svhn")
    )


def test_output_cannot_overwrite_source_images(write_images):
    directory = write_images("a.png", "more/b.png")
    for output_directory, message in (
        (directory, "images of the source"),
        (directory / "more", "images of"),
    ):
        with pytest.raises(WarplabError, match=message):
            prepare(directory, output_directory, force=True)


def test_output_inside_source_is_excluded_from_source_hash(write_images):
    directory = write_images("a.png", "more/b.png")
    before = compute_source_hash(directory)
    prepare(directory, directory / "out")
    assert compute_source_hash(directory) == before


@pytest.fixture(scope="module")
def slow_source(tmp_path_factory):
    """Return a source that takes 1-2 s to prepare, and the dataset of an uninterrupted run."""
    directory, rng = tmp_path_factory.mktemp("slow"), np.random.default_rng(0)
    images = rng.integers(0, 256, (5000, 1, 100), np.uint8).repeat(100, axis=1)
    np.savez(directory / "set.npz", images=images, labels=np.arange(5000) % 3)
    return directory / "set.npz", prepare(directory / "set.npz", directory / "out", load_config())


def assert_prepare_resumes(slow_source, capsys):
    source, expected = slow_source
    assert not Path("out").exists()
    data = prepare(source, Path("out"))
    assert "Resuming after" in capsys.readouterr().err
    assert data.info == expected.info
    assert np.array_equal(data.train.get_images(), expected.train.get_images())
    assert not get_work_directory(Path("out")).exists()


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_interrupted_prepare_resumes(slow_source, capsys, signal_number):
    work_directory = get_work_directory(Path("out"))
    with subprocess.Popen([sys.executable, PREPARE_SCRIPT, slow_source[0]]) as process:
        while sum(file.stat().st_size for file in work_directory.glob("*/state/*.jsonl")) < 20_000:
            assert process.poll() is None
            time.sleep(0.005)
        process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(WarplabError, match="Another warplab command"):
                prepare(slow_source[0], Path("out"))
        finally:
            process.send_signal(signal_number)
            process.send_signal(signal.SIGCONT)
    for file in work_directory.glob("*/state/*.*"):  # simulate partial final writes
        os.truncate(file, file.stat().st_size - 7)
    assert_prepare_resumes(slow_source, capsys)


def test_file_size_limit_error_is_reported_and_prepare_resumes(tmp_path, create_noise, capsys):
    np.save("set.npy", create_noise(3000, 32, 32))
    process = subprocess.run(
        [sys.executable, PREPARE_SCRIPT, "set.npy"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20)),
        capture_output=True,
        text=True,
    )
    assert "Not enough disk space for out" in process.stderr
    assert_prepare_resumes(("set.npy", prepare("set.npy", tmp_path / "whole")), capsys)
