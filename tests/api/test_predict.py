import csv
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import warplab
from warplab.models.encoder import Encoder


def save_classifier(pretrained, classes):
    encoder = Encoder(replace(warplab.load(pretrained.folder).spec, classes=classes))
    encoder.save(Path("classifier"))
    return encoder


def read_rows(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_rows_contain_top_class_and_all_probabilities(pretrained, shapes_directory):
    classes = ["path", "007", 'a, "b"']
    encoder = save_classifier(pretrained, classes)
    assert warplab.predict("classifier", shapes_directory, "out.csv").count == 120
    table = read_rows("out.csv")
    expected = encoder.predict([shapes_directory / row["path"] for row in table])
    actual = [[float(row[f"p({name})"]) for name in classes] for row in table]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)
    assert [row["class"] for row in table] == [classes[index] for index in expected.argmax(1)]
    assert [float(row["probability"]) for row in table] == list(map(max, actual))


def test_csv_formula_prefixes_are_escaped(pretrained, shapes_directory):
    save_classifier(pretrained, ["=1+1", "@SUM(1)"])
    Path("photos").mkdir()
    for name in ("=2+2.png", "\t-3.png", "+4.png", "plain.png"):
        shutil.copy(shapes_directory / "box/0.png", Path("photos", name))
    warplab.predict("classifier", "photos", "out.csv")
    table = read_rows("out.csv")
    assert {"'=2+2.png", "'+4.png", "plain.png"} < {row["path"] for row in table}
    cells = [cell for row in table for pair in row.items() for cell in pair]
    assert not [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@"))]


def test_invalid_arguments_raise_descriptive_errors(pretrained, shapes_directory):
    save_classifier(pretrained, ["a", "b"])
    Path("list.csv").write_text(f"path\n{shapes_directory}/box/0.png\n")
    for model, images, out, message in [
        (pretrained.folder, shapes_directory, "out.csv", "is not a classifier"),
        ("classifier", shapes_directory, "out.xlsx", "the extension .csv"),
        ("classifier", "list.csv", "list.csv", "among this command's inputs"),
    ]:
        with pytest.raises(warplab.WarplabError, match=message):
            warplab.predict(model, images, out)
