"""A label stays with its image and keeps its selection when files or tables are edited."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import warplab
from warplab.core.errors import WarplabError
from warplab.data.duplicates import is_reserved

IMAGE_COUNT, SUGGESTION_COUNT = 80, 32
CLASSES = ("cat", "dog", "owl")
STALE_MESSAGE = "refers to a different image"


def create_photo(seed):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize((48, 48), Image.Resampling.BICUBIC)


def write_table(file, rows, header=("path", "label")):
    Path(file).parent.mkdir(exist_ok=True)
    with Path(file).open("w", newline="") as stream:
        csv.writer(stream).writerows([header, *rows])


def get_class(path):
    """Return the class of the image that was created at `path`."""
    return CLASSES[int(Path(path).stem) % len(CLASSES)]


def prepare_dataset():
    return warplab.prepare("images", "data", labels="labels")


def get_labels(dataset):
    names = [dataset.classes[label] for label in dataset.train.labels]
    return dict(zip(dataset.train.get_paths(), names, strict=True))


def get_scored_paths(dataset):
    return set(dataset.train.select(~dataset.train.get_actively_selected_mask()).get_paths())


def rename_files(mapping):
    contents = {new: Path("images", old).read_bytes() for old, new in mapping.items()}
    for old in mapping:
        Path("images", old).unlink()
    for new, content in contents.items():
        Path("images", new).write_bytes(content)


def shuffle_files(paths):
    permuted = np.random.default_rng(1).permutation(paths).tolist()
    rename_files(mapping := dict(zip(paths, permuted, strict=True)))
    return mapping


def resave_files(edit):
    for file in Path("images").iterdir():
        content, exif = file.read_bytes(), Image.Exif()
        if edit == "comment":
            file.write_bytes(content[:2] + b"\xff\xfe\x00\x04hi" + content[2:])
            continue
        with Image.open(file) as opened:
            image = opened.resize((30, 30)) if edit == "resize" else opened.copy()
        if edit == "orientation":
            exif[0x0112] = 6
        image.save(file, quality=60, exif=exif)


@pytest.fixture
def paths():
    Path("images").mkdir()
    for index in range(IMAGE_COUNT):
        create_photo(index).save(f"images/{index}.jpg", quality=95)
    return [f"{index}.jpg" for index in range(IMAGE_COUNT)]


@pytest.fixture
def suggestions(paths, pretrained):
    """Return suggestions whose table, labels/1.csv, is filled in but not yet prepared."""
    warplab.prepare("images", "data")
    result = warplab.suggest(
        pretrained.folder, "data", SUGGESTION_COUNT, "labels/1.csv", random=0.25
    )
    write_table(result.out, [(path, get_class(path)) for path in result.paths])
    return result


def get_random_paths(suggestions):
    return set(np.array(suggestions.paths)[suggestions.random].tolist())


def set_up_state(state):
    if state == "prepared":
        prepare_dataset()
    elif state == "clone":
        shutil.rmtree("data")


STATES = pytest.mark.parametrize("state", ["unprepared", "prepared", "clone"])


@STATES
@pytest.mark.parametrize(
    ("edit", "renamed"),
    [
        *((edit, False) for edit in ("comment", "quality", "resize", "orientation")),
        *((edit, True) for edit in ("comment", "quality", "resize")),
    ],
)
def test_selection_survives_resaving(paths, suggestions, state, edit, renamed):
    set_up_state(state)
    resave_files(edit)
    mapping = {path: f"new-{path}" if renamed else path for path in paths}
    rename_files(mapping)
    Path("labels/1.csv").unlink()
    filled = sorted(suggestions.paths[:24])
    write_table("labels/joined.csv", [(mapping[path], get_class(path)) for path in filled])
    expected = {mapping[path] for path in get_random_paths(suggestions) if path in filled}
    assert len(expected) == 6
    assert get_scored_paths(prepare_dataset()) == get_scored_paths(prepare_dataset()) == expected


def test_selection_survives_reuse_of_table_name(suggestions, pretrained):
    Path("labels/1.csv").rename("labels/all.csv")
    prepare_dataset()
    warplab.suggest(pretrained.folder, "data", 8, "labels/1.csv")
    shutil.rmtree("data")
    resave_files("comment")
    assert get_scored_paths(prepare_dataset()) == get_random_paths(suggestions)


def test_unrecognizable_image_counts_as_actively_selected(suggestions):
    shutil.rmtree("data")
    for path in suggestions.paths:
        with Image.open(Path("images", path)) as image:
            image.crop((0, 0, 24, 24)).save(f"images/cropped-{path}")
        Path("images", path).unlink()
    write_table(
        "labels/1.csv", [(f"cropped-{path}", get_class(path)) for path in suggestions.paths]
    )
    dataset = prepare_dataset()
    assert is_reserved(dataset.train.get_identifiers()["content"]).any()
    assert not get_scored_paths(dataset)


@pytest.mark.parametrize("is_prepared", [False, True])
def test_selection_without_selection_file_follows_previous_dataset(paths, is_prepared):
    unlabeled = warplab.prepare("images", "data").unlabeled
    expected = set(
        unlabeled.select(is_reserved(unlabeled.get_identifiers()["content"])).get_paths()
    )
    write_table("labels/own.csv", [(path, get_class(path)) for path in paths])
    if is_prepared:
        prepare_dataset()
    for edit in ("comment", "quality"):
        resave_files(edit)
        assert (
            get_scored_paths(prepare_dataset()) == get_scored_paths(prepare_dataset()) == expected
        )


@STATES
@pytest.mark.parametrize("scope", ["all files", "suggested files"])
def test_renumbered_files_stop_prepare_until_table_is_updated(paths, suggestions, state, scope):
    set_up_state(state)
    mapping = shuffle_files(paths if scope == "all files" else suggestions.paths)
    for _ in range(2):
        with pytest.raises(WarplabError, match=rf"{STALE_MESSAGE}.*Line \d+ of labels/1.csv"):
            prepare_dataset()
    write_table(
        "labels/1.csv", rows := [(mapping[path], get_class(path)) for path in suggestions.paths]
    )
    for _ in range(2):
        dataset = prepare_dataset()
        assert get_labels(dataset) == dict(rows)
        assert get_scored_paths(dataset) == {
            mapping[path] for path in get_random_paths(suggestions)
        }
        shutil.rmtree("data")


@STATES
def test_replaced_file_stops_prepare_until_row_is_confirmed(suggestions, state):
    set_up_state(state)
    replaced = min(get_random_paths(suggestions))
    create_photo(1000).save(Path("images", replaced))
    with pytest.raises(WarplabError, match=rf": 1 \(.*'{replaced}' was replaced.*image_changed"):
        prepare_dataset()
    rows = [
        (path, get_class(path), "yes" if path == replaced else "") for path in suggestions.paths
    ]
    write_table("labels/1.csv", rows, ("path", "label", "image_changed"))
    assert get_scored_paths(prepare_dataset()) == get_random_paths(suggestions) - {replaced}


def test_renumbering_is_detected_after_prepare_with_unfilled_table(paths, suggestions):
    filled = Path("labels/1.csv").read_bytes()
    write_table("labels/1.csv", [(path, "") for path in suggestions.paths])
    shuffle_files(paths)
    prepare_dataset()
    Path("labels/1.csv").write_bytes(filled)
    with pytest.raises(WarplabError, match=STALE_MESSAGE):
        prepare_dataset()


def test_damaged_selection_file_is_named(suggestions):
    Path("labels/1.selection.json").write_text('{"images": [{"path": "0.jpg"}]}')
    with pytest.raises(WarplabError, match=r"1\.selection\.json is corrupt"):
        prepare_dataset()


def test_previous_dataset_without_paths_is_replaced(suggestions):
    Path("data/unlabeled/paths.json").unlink()
    assert get_scored_paths(prepare_dataset()) == get_random_paths(suggestions)


def prepare_user_table(kind, rows):
    if kind == "labels":
        write_table("labels/own.csv", rows)
        return prepare_dataset()
    file = {"source": "images/table.csv", "sidecar": "images/metadata.csv"}.get(kind)
    if file:
        write_table(file, rows)
    else:
        table = pa.table({"path": [row[0] for row in rows], "label": [row[1] for row in rows]})
        pq.write_table(table, file := "images/table.parquet")
    return warplab.prepare("images" if kind == "sidecar" else file, "data")


@pytest.mark.parametrize("kind", ["source", "sidecar", "parquet", "labels"])
@pytest.mark.parametrize("is_resaved", [False, True])
def test_user_table_is_verified_against_previous_dataset(paths, kind, is_resaved):
    rows = [(path, get_class(path)) for path in paths]
    if is_resaved:
        shutil.copytree("images", "originals")
        resave_files("resize")
    prepare_user_table(kind, rows)
    if is_resaved:
        shutil.copytree("originals", "images", dirs_exist_ok=True)
    mapping = shuffle_files(paths)
    wrong_count = sum(get_class(old) != get_class(new) for old, new in mapping.items())
    for _ in range(2):
        with pytest.raises(WarplabError, match=rf"{STALE_MESSAGE}.*: {wrong_count} \("):
            prepare_user_table(kind, rows)
    updated = sorted((mapping[path], label) for path, label in rows)
    assert get_labels(prepare_user_table(kind, updated)) == dict(updated)


def test_renaming_classes_does_not_hide_renumbering(paths):
    prepare_user_table("source", [(path, get_class(path)) for path in paths])
    shuffle_files(paths)
    with pytest.raises(WarplabError, match=STALE_MESSAGE):
        prepare_user_table("source", [(path, f"{get_class(path)}s") for path in paths])


def test_updated_table_passes_with_inserted_replaced_and_relabeled_images(paths):
    rows = dict(zip(paths, sorted(map(get_class, paths)), strict=True))
    prepare_user_table("source", list(rows.items()))
    rename_files(mapping := {f"{i}.jpg": f"{i + 1}.jpg" for i in range(IMAGE_COUNT)})
    create_photo(1000).save("images/0.jpg")
    create_photo(1001).save("images/5.jpg")
    rows = {mapping[path]: label for path, label in rows.items()}
    rows |= {"0.jpg": "cat", "5.jpg": "owl", "9.jpg": "dog"}
    assert get_labels(prepare_user_table("source", list(rows.items()))) == rows


def test_class_directories_may_be_renumbered(shapes_directory):
    shutil.copytree(shapes_directory, "images")
    warplab.prepare("images", "data")
    rename_files({"box/0.png": "disc/1.png", "disc/1.png": "box/0.png"})
    assert len(warplab.prepare("images", "data").train) == 120
