"""Label tables passed through `data.labels`."""

import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import warplab
from warplab.core.errors import WarplabError
from warplab.data.duplicates import is_reserved
from warplab.data.writers.csv_tables import escape_path_cell
from warplab.evaluation.leakage import EvaluationSplits
from warplab.models.training_provenance import TrainingProvenance


@pytest.fixture
def images():
    rng = np.random.default_rng(0)
    for name in ("a.png", "b.png", "é.png", "=1+1.png", "007", "deep/c.png"):
        (file := Path("images/unlabeled", name)).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8)).save(file, "PNG")
    return Path("images/unlabeled")


def get_labels_by_path(data):
    return dict(zip(data.train.get_paths(), np.array(data.classes)[data.train.labels], strict=True))


def prepare_with_tables(source, *tables):
    for index, text in enumerate(tables):
        Path("labels").mkdir(exist_ok=True)
        Path(f"labels/{index}.csv").write_bytes(text.encode())
    return warplab.prepare(source, "data", labels="labels")


@pytest.mark.parametrize(
    "text",
    [
        "path,label\na.png,cat\ndeep/c.png,dog\nb.png,\n",
        "\ufeffPath;Label;Notes\r\n a.png ; cat ;\r\ndeep\\c.png;dog;sure\r\n;;\r\n",
        "path\tlabel\n./a.png\tcat\n../images/unlabeled/deep/c.png\tdog\ngone.png\t\n",
        "path,label\n{root}/a.png,cat\ndeep/c.png,dog\na.png,cat",
    ],
)
def test_label_table_accepts_common_csv_dialects_and_path_styles(images, text):
    data = prepare_with_tables(images, text.format(root=images.absolute()))
    assert (
        get_labels_by_path(data) == {"a.png": "cat", "deep/c.png": "dog"}
        and len(data.unlabeled) == 4
    )


def test_paths_that_spreadsheets_would_parse_are_escaped():
    assert [escape_path_cell(p) for p in ("=1+1.png", "007", "1.5", "a.png", "a.npy#7")] == [
        *("./=1+1.png", "./007", "./1.5", "a.png", "a.npy#7")
    ]


def test_escaped_and_unicode_normalized_paths_match_images(images):
    accented = unicodedata.normalize("NFD", "é.png")
    data = prepare_with_tables(images, f"path,label\n./=1+1.png,'+a\n./007,b\n{accented},b")
    assert get_labels_by_path(data) == {"=1+1.png": "+a", "007": "b", "é.png": "b"}


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        (["path,label\nx.png,cat"], "Line 2 of labels/0.csv names 'x.png', which is not in"),
        (["path,label\na.png,cat", "path,label\na.png,dog"], "1.csv gives 'a.png'.*0.csv gives"),
        (["path,label\na.png,cat", "path,label\nb.png,Cat"], "'Cat' and 'cat'"),
        (["path,label\na.png,07", "path,label\nb.png,7"], "leading zeros"),
        (["path,kind\na.png,cat"], "no `label` column"),
    ],
)
def test_invalid_table_is_rejected_and_dataset_is_unchanged(images, tables, message):
    warplab.prepare(images, "data")
    before = Path("data/dataset.json").read_bytes()
    with pytest.raises(WarplabError, match=message):
        prepare_with_tables(images, *tables)
    assert Path("data/dataset.json").read_bytes() == before


def test_xlsx_file_is_rejected_unless_matching_csv_has_labels(images):
    prepare_with_tables(images, "path,label\na.png,\n")
    Path("labels/0.xlsx").write_bytes(b"PK")
    with pytest.raises(WarplabError, match=r"0\.xlsx .*CSV UTF-8"):
        prepare_with_tables(images)
    assert prepare_with_tables(images, "path,label\na.png,cat\nb.png,dog").classes == ["cat", "dog"]


def test_label_table_extends_and_overrides_source_table(images):
    Path("own.csv").write_text(f"path,label\n{images}/a.png,cat\n{images}/b.png,owl\n{images}/007,")
    data = prepare_with_tables("own.csv", f"path,label\n{images}/b.png,dog\n{images}/007,emu")
    assert list(get_labels_by_path(data).values()) == ["cat", "dog", "emu"]
    assert not data.train.get_actively_selected_mask()[:2].any()


@pytest.fixture
def label_rows(shapes_directory):
    """Copy the shapes to `images` without labels, and return a `path,label` row for each."""
    shutil.copytree(shapes_directory, "images/unlabeled")
    files = shapes_directory.glob("*/*")
    return [f"unlabeled/{file.parent.name}/{file.name},{file.parent.name}" for file in files]


@pytest.fixture
def labeled_data(label_rows):
    return prepare_with_tables("images", "\n".join(["path,label", *label_rows]))


def get_reserved_mask(data):
    return is_reserved(data.train.get_identifiers()["content"])


def test_added_labels_are_actively_selected_unless_reserved(labeled_data):
    reserved_mask = get_reserved_mask(labeled_data)
    assert 15 < reserved_mask.sum() < 45
    assert (labeled_data.train.get_actively_selected_mask() == ~reserved_mask).all()


def test_active_selection_is_kept_when_dataset_is_prepared_again(labeled_data):
    copy = warplab.prepare("data", "again")
    assert (copy.train.get_actively_selected_mask() == ~get_reserved_mask(labeled_data)).all()


def test_only_randomly_sampled_labels_are_scored(labeled_data):
    reserved_mask = get_reserved_mask(labeled_data)
    provenance = TrainingProvenance(
        pseudo_labeled_hashes=labeled_data.train.get_identifiers()["content"]
    )
    splits = EvaluationSplits.from_dataset(labeled_data, provenance)
    pseudo_label_caveat, selection_caveat = splits.caveats
    assert f": {reserved_mask.sum()} of 120 " in pseudo_label_caveat
    assert selection_caveat.startswith(f"{(~reserved_mask).sum()} actively selected labels")


def test_only_randomly_sampled_labels_are_held_out(labeled_data, make_config):
    data = warplab.prepare("images", "split", make_config(), labels="labels")
    assert len(data.test)
    assert data.train.get_actively_selected_mask().sum() == (~get_reserved_mask(labeled_data)).sum()


@pytest.mark.usefixtures("labeled_data")
def test_label_with_explicit_split_is_not_actively_selected(label_rows):
    table = "\n".join(["path,label,split", *(f"{row},train" for row in label_rows)])
    assert not prepare_with_tables("images", table).train.get_actively_selected_mask().any()


def test_identical_images_with_conflicting_labels_are_reported(shapes_directory, capsys):
    shutil.copytree(shapes_directory, "images")
    shutil.copy("images/box/0.png", "images/disc/twin.png")
    shutil.copy("images/box/3.png", "images/box/twin.png")
    data = warplab.prepare("images", "data")
    assert data.info.label_conflicts == [{"box": "box/0.png", "disc": "disc/twin.png"}]
    assert "box/0.png is 'box'; disc/twin.png is 'disc'" in capsys.readouterr().err
