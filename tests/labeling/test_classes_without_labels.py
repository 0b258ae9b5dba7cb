"""The jobs and the labeling commands on a dataset with classes that have no labels."""

import shutil
from pathlib import Path

import pytest

import warplab

AUTO_FRACTIONS = {"data.val_fraction": "auto", "data.test_fraction": "auto"}


@pytest.mark.parametrize("labeled_classes", [[], ["box", "roof"]])
def test_class_names_change_no_encoder_and_no_score(labeled_classes, shapes_directory, make_config):
    shutil.copytree(shapes_directory, "images/unlabeled")
    for name in labeled_classes:
        shutil.move(f"images/unlabeled/{name}", "images")
    results = []
    for names in (None, {"arch": None, "box": "a square", "disc": None, "roof": None, "z": None}):
        config = make_config(AUTO_FRACTIONS | {"data.class_names": names})
        warplab.prepare("images", "data", config)
        run = warplab.pretrain("data", "encoder", config)
        evaluation = warplab.evaluate("encoder", "data", "scores", config)
        audit = warplab.audit("encoder", "data", "audit", config)
        results.append((run.record.id, evaluation.metrics, str(audit)))
        warplab.report(["encoder", "scores"], "report.html")
    assert results[0] == results[1]
    suggestions = warplab.suggest("encoder", "data", 8, "labels.csv", config=config)
    assert "arch, box, disc, roof, z" in Path(suggestions.page).read_text("utf-8")
