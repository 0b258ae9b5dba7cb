"""Patient, subject, lesion, case and video identifiers keep related images in one fold."""

import io
import json
import tarfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from image_factories import encode_dicom, write_files
from PIL import Image

import warplab
from warplab.evaluation.leakage import EvaluationSplits
from warplab.models.training_provenance import TrainingProvenance

PATIENT_COUNT, IMAGES_PER_PATIENT = 60, 4
FORMATS = ("csv", "jsonl", "sidecar", "one-hot", "labels", "parquet", "webdataset", "npz")


def create_images(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, 16, 16), np.uint8)


def encode_png(image):
    Image.fromarray(image).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def format_csv(columns):
    rows = [columns, *zip(*columns.values(), strict=True)]
    return "\n".join(",".join(map(str, row)) for row in rows)


def prepare_source(format_name, images, columns):
    """Write `images` with the table `columns` in a source format, and prepare it."""
    files = {f"{index:03}.png": encode_png(image) for index, image in enumerate(images)}
    table = {"path": list(files), **columns}
    rows = [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]
    source = write_files(Path("images"), files)
    match format_name:
        case "csv":
            (source := source / "table.csv").write_text(format_csv(table))
        case "jsonl":
            (source := source / "table.jsonl").write_text("\n".join(map(json.dumps, rows)))
        case "sidecar":
            (source / "metadata.csv").write_text(format_csv(table))
        case "one-hot":
            labels = table.pop("label")
            table |= {name: [int(label == name) for label in labels] for name in set(labels)}
            (source / "_classes.csv").write_text(format_csv(table))
        case "labels":
            Path("labels.csv").write_text(format_csv(table | {"split": ["train"] * len(rows)}))
            return warplab.prepare(source, "data", labels="labels.csv")
        case "parquet":
            source = "images.parquet"
            pq.write_table(pa.table({"image": list(files.values()), **columns}), source)
        case "webdataset":
            write_files(
                source, {row["path"].replace("png", "json"): json.dumps(row) for row in rows}
            )
            with tarfile.open("shard-0.tar", "w") as archive:
                for file in sorted(source.iterdir()):
                    archive.add(file, file.name)
            source = "shard-0.tar"
        case "npz":
            np.savez(source := "images.npz", images=images, **columns)
    return warplab.prepare(source, "data")


def get_partition(dataset):
    """Return the indices, in path order, of the images of each unit."""
    members = defaultdict(list)
    order = np.argsort(dataset.all_samples.get_paths())
    for index, unit in enumerate(dataset.all_samples.get_units()[order].tolist()):
        members[unit].append(index)
    return sorted(members.values())


def create_patients():
    """Return images that resemble their patient's others, and a random label per patient."""
    patients = np.repeat(np.arange(PATIENT_COUNT), IMAGES_PER_PATIENT)
    images = create_images(PATIENT_COUNT)[patients] // 2 + create_images(len(patients), 1) // 2
    labels = np.random.default_rng(2).permutation(["a", "b"] * (PATIENT_COUNT // 2))[patients]
    return images, labels.tolist(), patients.tolist()


def compute_nearest_neighbor_accuracy(dataset):
    validation = EvaluationSplits.from_dataset(dataset, TrainingProvenance())
    pixels = dataset.train.get_images().reshape(len(dataset.train), -1)
    similarities = np.corrcoef(pixels)
    similarities[validation.folds[:, None] == validation.folds] = -np.inf
    correct = dataset.train.labels[similarities.argmax(1)] == dataset.train.labels
    assert validation.is_scored.sum() == PATIENT_COUNT * IMAGES_PER_PATIENT
    return correct.mean()


@pytest.mark.parametrize("format_name", FORMATS)
def test_random_labels_score_at_chance_with_patient_column(format_name):
    images, labels, patients = create_patients()
    dataset = prepare_source(format_name, images, {"label": labels, "patient_id": patients})
    assert len(set(dataset.train.get_units())) == PATIENT_COUNT
    assert 0.35 < compute_nearest_neighbor_accuracy(dataset) < 0.65
    assert len(set(warplab.prepare("data", "copy").train.get_units())) == PATIENT_COUNT


def test_random_labels_score_above_chance_without_groups():
    images, labels, _ = create_patients()
    dataset = prepare_source("csv", images, {"label": labels})
    assert compute_nearest_neighbor_accuracy(dataset) > 0.95


@pytest.mark.parametrize("format_name", ["directory", "parquet"])
def test_random_labels_score_at_chance_with_roboflow_copies(format_name):
    images, labels, stems = create_patients()
    files = {
        f"{labels[i]}/{stems[i]}_jpg.rf.{i:032x}.jpg": encode_png(image)
        for i, image in enumerate(images)
    }
    source = write_files(Path("images"), files)
    if format_name == "parquet":
        column = [{"bytes": content, "path": path} for path, content in files.items()]
        pq.write_table(pa.table({"image": column, "label": labels}), source := "images.parquet")
    assert 0.35 < compute_nearest_neighbor_accuracy(warplab.prepare(source, "data")) < 0.65


def test_roboflow_copy_of_training_image_is_not_scored():
    names = ["train/a/1_jpg.rf.aa.jpg", "train/b/2.jpg", "valid/a/1_jpg.rf.bb.jpg"]
    names += ["test/b/2_jpg.rf.cc.jpg", "test/a/3_jpg.rf.dd.jpg"]
    write_files(Path("images"), dict(zip(names, map(encode_png, create_images(5)), strict=True)))
    parts = EvaluationSplits.from_dataset(
        warplab.prepare("images", "data"), TrainingProvenance()
    ).evaluation_sets
    assert {split: part.get_paths() for split, part in parts.items()} == {"test": names[4:]}


@pytest.mark.parametrize(
    "column",
    [
        *("PatientID", "Patient ID", "PATIENT", "patient-no", "anon_patient_id", "subject"),
        *("subjectId", "lesion_id", "case_id", "case", "video", "video_name", "StudyInstanceUID"),
    ],
)
def test_column_name_is_recognized(column):
    columns = {"label": list("abab"), column: [1, 1, 2, 2]}
    assert get_partition(prepare_source("csv", create_images(4), columns)) == [[0, 1], [2, 3]]


UNGROUPED = [[index] for index in range(6)]
PAIRS = [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        pytest.param(
            {"patient": "11234 ", "lesion": "7889  ", "group": "   g g"},
            [[0, 1, 2], [3, 5], [4]],
            id="connected components",
        ),
        pytest.param({"patient": "112233", "case_id": "223311"}, PAIRS, id="equal values"),
        pytest.param({"patient_id": "112233", "patient_no": "223311"}, PAIRS, id="same kind"),
        pytest.param({"patient": "112233", "lesion_id": "121212"}, PAIRS, id="nested index"),
        pytest.param({"patient": "112233", "video": "vvvvvv"}, PAIRS, id="constant"),
        pytest.param({"video": "vv    "}, [[0, 1], *UNGROUPED[2:]], id="one video"),
        pytest.param({"patient": ["NA", "NA", "unknown", "Unknown", -1, -1]}, UNGROUPED, id="NA"),
        pytest.param({"patient": ["07", 7, "P1", "p1", "3.0", 3]}, PAIRS, id="spelling"),
        pytest.param({"subject_id": "aaabbb"}, UNGROUPED, id="equals label"),
        pytest.param({"case": "111000"}, UNGROUPED, id="encodes label"),
        pytest.param({"video": ["yes", "no"] * 3}, UNGROUPED, id="boolean"),
        pytest.param({"video_id": "111222"}, [[0, 1, 2], [3, 4, 5]], id="one video per class"),
        pytest.param({"patient_age": "112233", "age_group": "112233"}, UNGROUPED, id="attribute"),
    ],
)
def test_columns_are_joined(columns, expected):
    dataset = prepare_source("csv", create_images(6), {"label": "aaabbb", **columns})
    assert get_partition(dataset) == expected


def test_unlabeled_rows_and_other_tables_contribute_groups():
    prepare_source("csv", create_images(6), {"label": "ab    ", "patient": "12   2"})
    Path("labels.csv").write_text(
        "path,label,PatientID,video\n002.png,,1,v\n003.png,a,,v\n004.png,,3,w\ndeleted.png,,3,\n"
    )
    dataset = warplab.prepare("images/table.csv", "data", labels="labels.csv")
    assert get_partition(dataset) == [[0, 2, 3], [1, 5], [4]]


def test_dicom_patient_id_is_joined_with_table_columns():
    patients = ["P1", "P1", "P2", "P3", "anonymous", "anonymous"]
    images = create_images(7)
    files = {f"{i}.dcm": encode_dicom(images[i], PatientID=name) for i, name in enumerate(patients)}
    files["6.png"] = encode_png(images[6])
    columns = {"path": list(files), "label": "abababa", "group": "ghh    "}
    columns["patient_id"] = [*"      ", "p3"]
    write_files(Path("images"), files | {"table.csv": format_csv(columns)})
    dataset = warplab.prepare("images/table.csv", "data")
    assert get_partition(dataset) == [[0, 1, 2], [3, 6], [4], [5]]


@pytest.mark.parametrize("column", ["patient_id", "group"])
@pytest.mark.parametrize("lesion_numbers", [(1, 2, 3), (1, 1, 1)])
def test_partly_filled_lesion_number_does_not_merge_patients(column, lesion_numbers):
    patients = np.arange(12).repeat(3).tolist()
    lesions = [lesion_numbers[i % 3] if patient % 4 else "" for i, patient in enumerate(patients)]
    columns = {"label": ["ab"[p % 2] for p in patients], column: patients, "lesion_no": lesions}
    dataset = prepare_source("csv", create_images(36), columns)
    assert get_partition(dataset) == np.arange(36).reshape(12, 3).tolist()


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        pytest.param({"lesion": "010010"}, UNGROUPED, id="flag"),
        pytest.param({"patient": "123456", "lesion_no": "112122"}, UNGROUPED, id="one lesion each"),
        pytest.param(
            {"patient": "112233", "video": "vvvv  "}, [[0, 1, 2, 3], [4, 5]], id="shared video"
        ),
    ],
)
def test_only_identifiers_merge_images(columns, expected):
    dataset = prepare_source("csv", create_images(6), {"label": "aaabbb", **columns})
    assert get_partition(dataset) == expected


@pytest.mark.parametrize("format_name", ["directory", "parquet"])
def test_roboflow_stems_of_different_classes_are_unrelated(format_name):
    stems = [("a", 1), ("a", 1), ("a", 2), ("b", 1), ("b", 2), ("b", 2)]
    files = {
        f"{label}/{stem}_jpg.rf.{i}.jpg": encode_png(image)
        for i, ((label, stem), image) in enumerate(zip(stems, create_images(6), strict=True))
    }
    source = write_files(Path("images"), files)
    if format_name == "parquet":
        column = [{"bytes": content, "path": path} for path, content in files.items()]
        pq.write_table(pa.table({"image": column, "label": list("aaabbb")}), source := "x.parquet")
    assert get_partition(warplab.prepare(source, "data")) == [[0, 1], [2], [3], [4, 5]]


def test_unlabeled_roboflow_copy_joins_its_only_class():
    names = ["a/1_jpg.rf.aa.jpg", "b/2_jpg.rf.bb.jpg", "unlabeled/1_jpg.rf.cc.jpg"]
    write_files(Path("images"), dict(zip(names, map(encode_png, create_images(3)), strict=True)))
    assert get_partition(warplab.prepare("images", "data")) == [[0, 2], [1]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (rb"C:\scans\a\9.png,P9", "absolute Windows path"),
        (b"a/9.png,P9,extra", "more cells"),
        (b"a/9.png,M\xfcller", "not UTF-8"),
    ],
)
def test_invalid_row_in_sidecar_with_groups_is_an_error(row, message):
    files = {f"{'ab'[i // 2]}/{i}.png": encode_png(x) for i, x in enumerate(create_images(4))}
    table = format_csv({"file_name": list(files), "patient_id": "1122"}).encode() + b"\n" + row
    with pytest.raises(warplab.WarplabError, match=message):
        warplab.prepare(write_files(Path("images"), files | {"metadata.csv": table}), "data")


def test_unmatched_group_rows_are_counted(capsys):
    prepare_source("csv", create_images(4), {"label": "abab"})
    Path("labels.csv").write_text("path,label,patient_id\n000.jpg,,1\n001.jpg,,1\n002.png,,2\n")
    warplab.prepare("images/table.csv", "data", labels="labels.csv")
    assert "no matching image: 2. Line 2 of labels.csv names '000.jpg'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("column", "expected"), [("lesion_id", True), ("group", False), ("patient_id", False)]
)
def test_unused_columns_are_reported_without_group_or_patient_column(capsys, column, expected):
    prepare_source("csv", create_images(4), {"label": "abab", "mrn": "1122", column: "1234"})
    assert ("Ignoring the columns mrn" in capsys.readouterr().err) == expected
