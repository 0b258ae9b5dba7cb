"""Directories and archives as sources."""

import io
import os
import shutil
import tarfile
import zipfile

import numpy as np
import pytest

from warplab.core.errors import WarplabError

LAYOUTS = {
    "flat": {"a.png": ("unlabeled", None), "B.JPG": ("unlabeled", None), "c": ("unlabeled", None)},
    "wrapped": {"x/y/cat/deep/a.png": ("train", "cat"), "x/y/dög #1/b.gif": ("train", "dög #1")},
    "splits": {
        "Train/cat/a.png": ("train", "cat"),
        "Train/dog/a.png": ("train", "dog"),
        "VALID/dog/a.png": ("val", "dog"),
        "test/dog/a.png": ("test", "dog"),
        "unlabelled/day1/a.png": ("unlabeled", None),
    },
    "mixed": {
        "car/a.png": ("train", "car"),
        "train/a.png": ("train", "train"),
        "unlabeled/a.png": ("unlabeled", None),
        "loose.png": ("unlabeled", None),
    },
    "decorated": {
        "seg_train/seg_train/sea/a.png": ("train", "sea"),
        "seg_test/seg_test/hill/a.png": ("test", "hill"),
    },
    "inverted": {"cat/train/a.png": ("train", "cat"), "dog/test/a.png": ("test", "dog")},
    "one class": {"images/a.png": ("unlabeled", None), "unlabeled/a.png": ("unlabeled", None)},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_directory_layout_determines_split_and_class(write_images, get_assignments, layout):
    assert get_assignments(write_images(*LAYOUTS[layout])) == LAYOUTS[layout]


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar", "xztar"])
def test_archive_and_directory_give_same_dataset(write_images, run_prepare, archive_format):
    directory = write_images(*LAYOUTS["splits"], "__MACOSX/Train/cat/._a.png")
    archive = shutil.make_archive("source", archive_format, directory)
    assert run_prepare(archive).info == run_prepare(directory).info


def test_hidden_files_and_non_images_are_ignored(write_images, get_assignments):
    directory = write_images("a.png", ".b.png", ".cache/c.png", "Thumbs.db")
    (directory / "notes.txt").write_text("not an image")
    assert set(get_assignments(directory)) == {"a.png"}


def test_symlink_cycle_is_ignored(write_images, get_assignments):
    directory = write_images("a.png")
    (directory / "again").symlink_to(directory)
    assert set(get_assignments(directory)) == {"a.png"}


def test_non_utf8_file_name_is_escaped(write_images, get_assignments):
    assert set(get_assignments(write_images(os.fsdecode(b"\xe9.png")))) == {"\\xe9.png"}


def test_unlabeled_test_directory_is_excluded_from_pretraining(write_images, run_prepare):
    data = run_prepare(write_images("train/cat/a.png", "train/dog/a.png", "test/a.png"))
    assert (len(data.pretraining), data.info.withheld_count) == (2, 1)


def test_invalid_source_error_names_cause(write_images, run_prepare, tmp_path):
    (tmp_path / "empty").mkdir()
    cases = {
        "no file or directory 'cifar11'": "cifar11",
        "contains no images": "empty",
        "none to pretrain on": write_images("only/test/a/a.png", "only/test/b/a.png") / "only",
        "'extra' beside 'train'": write_images("odd/train/a/a.png", "odd/extra/a.png") / "odd",
    }
    for message, source in cases.items():
        with pytest.raises(WarplabError, match=message):
            run_prepare(source)


def test_archive_path_traversal_is_rejected(run_prepare, tmp_path):
    with zipfile.ZipFile("up.zip", "w") as archive:
        archive.writestr("../../../../escaped.png", b"x")
    with tarfile.open("absolute.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo(str(tmp_path / "escaped.png")), io.BytesIO())
    for name in ("up.zip", "absolute.tar"):
        with pytest.raises(WarplabError, match="points outside"):
            run_prepare(name)
    assert not list(tmp_path.rglob("escaped.png"))


def test_decompression_bomb_is_rejected_before_extraction(run_prepare, tmp_path):
    member = tarfile.TarInfo("huge.png")
    member.size = 2**32
    (tmp_path / "huge.tar").write_bytes(member.tobuf() + bytes(1024))
    with pytest.raises(WarplabError, match="expands to over 200 times"):
        run_prepare("huge.tar")


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar"])
def test_truncated_archive_is_rejected(write_images, run_prepare, archive_format):
    archive = shutil.make_archive(
        "cut", archive_format, write_images(*(f"{i}.png" for i in range(20)))
    )
    os.truncate(archive, 10_240)
    with pytest.raises(WarplabError, match="cannot be extracted"):
        run_prepare(archive)


def test_classes_differing_only_by_case_are_rejected_in_any_source(
    write_images, run_prepare, create_noise
):
    np.savez("arrays.npz", x=create_noise(3, 16, 16), y=["Cat", "cat", "dog"])
    for source in (
        write_images("train/Cat/a.png", "train/dog/a.png", "test/cat/a.png"),
        "arrays.npz",
    ):
        with pytest.raises(WarplabError, match="'Cat' and 'cat'"):
            run_prepare(source)


def test_class_without_training_images_is_reported(write_images, run_prepare, capsys):
    run_prepare(
        write_images("train/cats/a.png", "train/dog/a.png", "test/cat/a.png", "test/dog/a.png")
    )
    assert "no training image, which will score 0: 1 ('cat')" in capsys.readouterr().err
