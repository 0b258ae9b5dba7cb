"""WebDataset shards and other directories of tars."""

import io
import json
import os
import tarfile
import zlib

import numpy as np
import pytest
from image_factories import create_scene, encode_tiff, write_files

from warplab.core.errors import WarplabError


def encode_shard(files, mode="w"):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=mode) as tar:
        for name, content in files.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return file.getvalue()


@pytest.fixture
def shard_directory(tmp_path):
    def create_sample(n, suffix, label):
        return {
            f"./s.x/{n}.{suffix}": label.encode(),
            f"./s.x/{n}.tif": encode_tiff(create_scene(n)),
        }

    files = {
        "train-0.tar": encode_shard(create_sample(0, "cls", "0\n") | create_sample(1, "cls", "1")),
        "train-1.tar.gz": encode_shard(create_sample(2, "json", json.dumps({"label": 1})), "w:gz"),
        "train-2.tar": encode_shard(create_sample(3, "txt", "a caption")),
        "test-0.tar": encode_shard(create_sample(4, "cls", "0")),
    }
    return write_files(tmp_path / "shards", files)


def test_directory_of_webdataset_shards_is_read(shard_directory, run_prepare):
    data = run_prepare(shard_directory)
    assert (data.train.labels.tolist(), data.test.labels.tolist()) == ([0, 1, 1], [0])
    assert np.array_equal(data.train.get_images(), [create_scene(n) for n in range(3)])
    assert data.unlabeled.get_paths() == ["train-2.tar/s.x/3.tif"]


def test_single_webdataset_shard_is_read(shard_directory, run_prepare):
    assert run_prepare(shard_directory / "train-0.tar").classes == ["0", "1"]


def test_truncated_shard_is_rejected(shard_directory, run_prepare):
    os.truncate(shard_directory / "train-0.tar", 1700)
    with pytest.raises(WarplabError, match=r"train-0\.tar cannot be extracted"):
        run_prepare(shard_directory)


def encode_image_shard(*names, annotations=None):
    images = {name: encode_tiff(create_scene(zlib.crc32(name.encode()))) for name in names}
    return encode_shard(images | (annotations or {}))


def test_member_directory_determines_split_of_annotated_sample(get_assignments):
    annotations = {"train/a/0.cls": b"x", "test/a/1.cls": b"y"}
    shard = encode_image_shard("train/a/0.tif", "test/a/1.tif", annotations=annotations)
    assignments = get_assignments(write_files("source", {"x.tar": shard}) / "x.tar")
    assert sorted(assignments.values()) == [("test", "y"), ("train", "x")]


def test_json_in_class_directory_is_not_an_annotation(get_assignments):
    annotations = {"a/0.json": b'{"category": "photo"}'}
    shard = encode_image_shard("a/0.tif", "b/1.tif", annotations=annotations)
    assignments = get_assignments(write_files("source", {"x.tar": shard}) / "x.tar")
    assert assignments["b/1.tif"] == ("train", "b")


def test_tar_name_determines_split(get_assignments):
    shards = {
        "train.tar": encode_image_shard("a/0.tif", "b/1.tif"),
        "test.tar": encode_image_shard("a/2.tif", "b/3.tif"),
    }
    assert get_assignments(write_files("source", shards))["test.tar/b/3.tif"] == ("test", "b")


def test_tar_name_determines_class(get_assignments):
    shards = {"n01.tar": encode_image_shard("0.tif"), "n02.tar": encode_image_shard("1.tif")}
    assert get_assignments(write_files("source", shards))["n02.tar/1.tif"] == ("train", "n02")


def test_sample_key_may_contain_dots(get_assignments):
    annotations = {"im.1.cls.txt": b"x", "im.2.json": b'{"cls": "y"}'}
    shard = encode_image_shard("im.1.tif", "im.2.tif", annotations=annotations)
    assert get_assignments(write_files("source", {"0.tar": shard}))["0.tar/im.2.tif"] == (
        "train",
        "y",
    )
