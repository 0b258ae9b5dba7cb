"""The `classes` argument of `train_classifier`, and `--classes` of `warplab train`."""

import subprocess
import sys

import numpy as np

import warplab


def test_integer_labels_index_classes(foundation, make_config):
    labels = np.arange(24) % 2
    images = np.random.default_rng(0).integers(0, 100, (24, 16, 16, 3), np.uint8)
    images[labels == 0] += 150
    settings = {"pretrain.method": "frozen", "pretrain.foundation": foundation, "pretrain.size": 32}
    config = make_config(settings | {"transfer.mode": "linear", "transfer.extra_encoder": None})
    result = warplab.train_classifier(images, labels, classes=["light", "dark"], config=config)
    assert result.classes == ["light", "dark"]
    assert (result.model.predict(images).argmax(1) == labels).all()


def test_classes_option_restricts_the_labels(shapes_directory):
    arguments = ["train", str(shapes_directory), "--out", "out", "--classes", "box,disk,roof"]
    command = [sys.executable, "-m", "warplab", *arguments, "--set", "tracking=false"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode
    assert "'disc', which is not in data.class_names (the closest is 'disk')" in process.stderr
