"""Directory layouts and sidecar tables exported by other tools."""

import pytest
from image_factories import create_scene, encode_tiff, write_files

from warplab.core.errors import WarplabError

TRAIN_PATHS = ("train/a/1.png", "train/b/2.png")


@pytest.mark.parametrize("subdirectory", ["val/images", "test/test", "test/unknown"])
def test_single_subdirectory_of_held_out_split_is_not_a_class(
    write_images, run_prepare, subdirectory
):
    data = run_prepare(write_images(*TRAIN_PATHS, f"{subdirectory}/3.png"))
    assert data.classes == ["a", "b"] and not data.held_out


def test_held_out_split_may_contain_one_known_class(write_images, get_assignments):
    assert get_assignments(write_images(*TRAIN_PATHS, "test/a/3.png"))["test/a/3.png"] == (
        "test",
        "a",
    )


def test_fiftyone_unlabeled_directory_is_recognized(write_images, get_assignments):
    assignments = get_assignments(write_images("a/1.png", "b/2.png", "_unlabeled/3.png"))
    assert assignments["_unlabeled/3.png"] == ("unlabeled", None)


@pytest.mark.parametrize(
    "directories",
    [("images", "masks"), ("train/img", "train/GT"), ("x/a/Images", "x/a/lung masks", "x/b")],
)
def test_mask_directories_beside_images_are_rejected(write_images, run_prepare, directories):
    with pytest.raises(WarplabError, match="segmentation masks"):
        run_prepare(write_images(*(f"{directory}/1.png" for directory in directories)))


@pytest.mark.parametrize("directories", [("train", "train_masks"), ("leftImg8bit", "gtFine")])
def test_masks_are_detected_from_pixel_values(write_images, run_prepare, directories):
    source = write_files(
        write_images(f"{directories[0]}/a.png"),
        {f"{directories[1]}/b.tif": encode_tiff(create_scene() // 128)},
    )
    with pytest.raises(WarplabError, match="segmentation masks"):
        run_prepare(source)


def test_mask_and_labels_are_valid_class_names(write_images, run_prepare):
    classes = ["images", "labels", "mask", "no_mask"]
    assert run_prepare(write_images(*(f"{name}/{name}.png" for name in classes))).classes == classes


def test_prediction_directory_is_unlabeled(write_images, get_assignments):
    names = (
        "seg_train/a/1.png",
        "seg_train/b/2.png",
        "seg_test/a/3.png",
        "seg_pred/seg_pred/4.png",
    )
    assert [get_assignments(write_images(*names))[name][0] for name in names[1:]] == [
        "train",
        "test",
        "unlabeled",
    ]


def write_label_table(write_images, column, labels):
    rows = [f'{n}.png,"{label}"' for n, label in enumerate(labels)]
    directory = write_images(*(f"{n}.png" for n in range(len(labels))))
    return (
        write_files(directory, {"labels.csv": "\n".join([f"image,{column}", *rows])}) / "labels.csv"
    )


@pytest.mark.parametrize(
    ("column", "labels"),
    [
        ("labels", ["rust", "scab", "rust complex", "scab complex"]),
        ("label", ["cat", "dog", "cat, dog"]),
        ("label", ["Mass|Nodule", "Edema|Mass"]),
        ("label", ["['a', 'b']", "['a']"]),
        ("label", ["cat", "cat,dog", "cat,bird"]),
        ("label", ["a", "b", "c", "a b", "a c"]),
        ("target", ["16 0", "25 0 2"]),
    ],
)
def test_multilabel_cells_are_rejected_except_in_class_column(
    write_images, run_prepare, column, labels
):
    with pytest.raises(WarplabError, match="several labels"):
        run_prepare(write_label_table(write_images, column, labels))
    assert sorted(run_prepare(write_label_table(write_images, "class", labels)).classes) == sorted(
        labels
    )


def test_multiword_class_names_are_not_detected_as_multilabel(write_images, run_prepare):
    labels = ["3+3", "3+4", "4+4", "cat", "tiger", "tiger cat", "maillot", "maillot, tank suit"]
    labels += [f"{plant}{part}" for plant in ("apple", "corn", "tomato") for part in ("", " leaf")]
    assert run_prepare(write_label_table(write_images, "label", labels)).classes == sorted(labels)


SIDECAR_TABLES = [
    ("metadata.csv", "file_name,label\n1.png,cat\nsub/2.png,dog\n"),
    ("metadata.csv", "\ufeffFile_Name;Label\r\n./1.png; cat \r\n\r\nsub\\2.png;dog\r\n;\r\n"),
    (
        "metadata.jsonl",
        '\ufeff{"file_name": "1.png", "label": "cat", "text": "a\\nb\u2028c"}\r\n\r\n'
        '{"label": ["dog"], "file_name": "sub/2.png"}\n{"file_name": "3.png", "label": null}',
    ),
    (
        "_classes.csv",
        "filename, cat, dog, Unlabeled\n1.png, 1, 0, 0\nsub/2.png, 0, 1, 0\n3.png, 0, 0, 1",
    ),
    ("_classes.csv", "\ufefffilename;cat;dog;\r\n1.png;TRUE;;\r\nsub/2.png;0,0;1,0;\r\n"),
]


@pytest.mark.parametrize(("name", "text"), SIDECAR_TABLES)
def test_sidecar_table_provides_labels(write_images, get_assignments, name, text):
    names = [f"{split}/{stem}.png" for split in ("train", "valid") for stem in (1, "sub/2", 3)]
    assignments = get_assignments(
        write_files(write_images(*names), {f"train/{name}": text, f"valid/{name}": text})
    )
    assert assignments == {
        "train/1.png": ("train", "cat"),
        "train/sub/2.png": ("train", "dog"),
        "train/3.png": ("unlabeled", None),
        "valid/1.png": ("val", "cat"),
        "valid/sub/2.png": ("val", "dog"),
    }


@pytest.mark.parametrize(
    "text",
    ["file_name,text\na/1.png,a caption", "id,é".encode("cp1252"), "file,split\nx.png,fold1"],
)
def test_sidecar_without_matching_labels_keeps_directory_classes(write_images, run_prepare, text):
    source = write_files(write_images("a/1.png", "b/2.png"), {"metadata.csv": text})
    assert run_prepare(source).classes == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("_classes.csv", "filename,a,b\n1.png,1,1", "Line 2 .* several labels"),
        ("_classes.csv", "filename,a,b\n1.png,yes,0", "'yes' under 'a'"),
        ("_classes.csv", "filename,a,a\n1.png,1,0", "two columns named 'a'"),
        ("metadata.csv", "file_name,label\n1.png,a\n1.png,b", "Line 3 .* several labels"),
        ("metadata.csv", "file_name,label\n1.png,é".encode("cp1252"), "not UTF-8"),
        ("metadata.jsonl", '{"file_name": "1.png", "label": [1, 2]}', "several labels"),
        ("metadata.jsonl", '{"file_name": "1.png"}\n{"file_na', "Line 2 .* JSON"),
    ],
)
def test_invalid_sidecar_error_names_cause(write_images, run_prepare, name, text, message):
    with pytest.raises(WarplabError, match=message):
        run_prepare(write_files(write_images("1.png", "2.png"), {name: text}))
