"""The audit of duplicates and label errors."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import warplab
from warplab.core.errors import WarplabError
from warplab.evaluation.cross_validation import assign_folds
from warplab.labeling.label_quality import compute_label_error_scores


def read_rows(file):
    with Path(file).open(encoding="utf-8-sig", newline="") as text:
        return list(csv.DictReader(text))


@pytest.fixture
def audit_directory(pretrained):
    """Audit two classes with an exact duplicate, a near duplicate and a wrong label."""
    rng = np.random.default_rng(0)
    for name, tint in (("=red", (90, 0, 0)), ("<b>é", (0, 0, 90))):
        Path("images", name).mkdir(parents=True)
        for index in range(30):
            blocks = (rng.integers(0, 120, (4, 4, 1)) + tint).astype(np.uint8)
            Image.fromarray(blocks).resize((32, 32)).save(f"images/{name}/{index}.png")
    shutil.copy("images/=red/0.png", "images/<b>é/twin.png")
    shutil.move("images/=red/1.png", "images/<b>é/stray.png")
    Image.open("images/=red/2.png").resize((48, 48)).save("images/=red/large.jpg")
    warplab.prepare("images", "data")
    return warplab.audit(pretrained.folder, "data", "audit").out


def test_corrupted_labels_have_the_highest_error_scores(create_clusters):
    features, labels = create_clusters([60] * 5)
    noisy_labels, corrupted_indices = labels.copy(), np.arange(0, 300, 20)
    noisy_labels[corrupted_indices] = (noisy_labels[corrupted_indices] + 1) % 5
    error_scores, predicted_labels = compute_label_error_scores(
        features, noisy_labels, assign_folds(noisy_labels, np.arange(300, dtype=np.uint64))
    )
    assert sorted(error_scores.topk(15).indices.tolist()) == corrupted_indices.tolist()
    assert (predicted_labels.numpy() == labels).all()


def test_duplicate_clusters_are_listed_with_match_type_and_conflict(audit_directory):
    duplicates = {
        row["path"]: (row["cluster"], row["match"], row["conflict"])
        for row in read_rows(audit_directory / "duplicates.csv")
    }
    assert duplicates == {
        **dict.fromkeys(["./=red/0.png", "./<b>é/twin.png"], ("1", "exact", "True")),
        **dict.fromkeys(["./=red/2.png", "./=red/large.jpg"], ("2", "near", "False")),
    }


def test_wrong_labels_rank_first_with_escaped_names(audit_directory):
    top_rows = {
        (row["path"], row["likely"]) for row in read_rows(audit_directory / "labels.csv")[:2]
    }
    assert top_rows == {("./<b>é/stray.png", "'=red"), ("./<b>é/twin.png", "'=red")}
    page = (audit_directory / "audit.html").read_text()
    assert "&lt;b&gt;é/stray.png" in page and "<b>é" not in page


def test_edited_label_table_is_preserved_and_accepted_by_prepare(audit_directory, pretrained):
    warplab.audit(pretrained.folder, "data", audit_directory)  # unedited tables are replaced
    table = audit_directory / "labels.csv"
    table.write_bytes(table.read_bytes().replace("stray.png,<b>é".encode(), b"stray.png,'=red"))
    with pytest.raises(WarplabError, match="has been edited"):
        warplab.audit(pretrained.folder, "data", audit_directory)
    data = warplab.prepare("images", "data", labels=table)
    assert np.bincount(data.train.labels).tolist() == [31, 31]


def test_unlabeled_dataset_is_audited_for_duplicates_only(unlabeled_dataset, pretrained):
    shutil.copy("images/unlabeled/box/0.png", "images/unlabeled/twin.png")
    warplab.prepare("images", "data")
    audit = warplab.audit(pretrained.folder, "data", "audit")
    assert "no labels to audit" in str(audit) and not audit.labels
    assert [duplicate.match for duplicate in audit.duplicates].count("exact") == 2
