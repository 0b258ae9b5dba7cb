"""Each conversion, on small inputs. test_format_1.py and test_format_2.py use real stored files."""

from pathlib import Path

import pytest

from warplab.core import migrations
from warplab.core.atomic_io import FORMAT_VERSION
from warplab.core.config.job_specs import PRETRAIN, drop_non_semantic_keys
from warplab.core.config.loading import load_config
from warplab.core.hashing import hash_json
from warplab.data.decode import Preprocessing
from warplab.models.spec import EncoderSpec


@pytest.mark.parametrize(
    ("method", "expected_hash"),
    [
        ("regression", "0b34647ac1a1a52b"),
        ("rotnet", "308c5c41049390f3"),
        ("decoupling", "45333df7445f7010"),
        ("simclr", "2a4ed4898fb1e171"),
        ("warp", "83243846f75f2f4f"),
        ("frozen", "c347452e822745bc"),
        ("adapt", "e8d7e180e1c268ca"),
        ("distil", "cfe2b0ccb76b4f9d"),
    ],
)
def test_default_pretraining_settings_hash_as_in_format_2(method, expected_hash):
    """If this fails after a setting was added, add it to `ADDED_SETTINGS`."""
    settings = PRETRAIN.select_settings(load_config({"pretrain.method": method}))
    assert hash_json([drop_non_semantic_keys(settings), PRETRAIN.version_tag]) == expected_hash


def test_added_setting_is_dropped_only_at_its_default():
    settings = {"pretrain": {"size": "auto", "lr": "auto"}, "transfer": {"teacher": "model"}}
    assert migrations.drop_added_defaults(settings) == {
        "pretrain": {"lr": "auto"},
        "transfer": {"teacher": "model"},
    }


def test_only_format_1_dataset_states_its_cache_key():
    assert migrations.get_stored_dataset_key({"format_version": 1, "hash": "abc"}) == "abc"
    assert migrations.get_stored_dataset_key({"format_version": 2, "hash": "abc"}) is None


@pytest.mark.parametrize(
    ("format_version", "group_count", "expected"), [(1, 3, True), (1, 0, False), (2, 3, False)]
)
def test_group_overlap_is_unrecorded_only_in_format_1(format_version, group_count, expected):
    overlap = {"train/test": {"images": 1, "groups": group_count}}
    info = migrations.migrate_dataset_info({"format_version": format_version, "overlap": overlap})
    assert info.get("has_unrecorded_group_overlap", False) is expected


def test_small_size_defaults_to_stored_size():
    stored = {"format_version": 2, "preprocessing": {"size": 96}}
    assert migrations.migrate_dataset_info(stored)["small_size"] == 96
    assert migrations.migrate_dataset_info(stored | {"small_size": 64})["small_size"] == 64


def test_format_1_manifest_lists_split_files_but_no_user_files():
    Path("train").mkdir()
    for name in ("dataset.json", "train/images.npy", "train/notes.txt"):
        Path(name).write_text("abc")
    stored = {"format_version": 1, "kind": "prepare", "files": {"dataset.json": 3, "train": 4096}}
    expected = {"dataset.json": 3, "train/images.npy": 3}
    assert migrations.migrate_manifest_files(stored, Path()) == expected


def test_dense_confusion_matrix_becomes_sparse():
    details = migrations.migrate_details({"confusion": {"test": {"head": [[2, 1], [0, 4]]}}})
    expected = {"true": [0, 0, 1], "predicted": [0, 1, 1], "images": [2, 1, 4]}
    assert details == {"confusion": {"test": {"head": expected}}}
    assert migrations.migrate_details(details) == details


@pytest.mark.parametrize(
    ("format_version", "mean", "is_pretrained"),
    [
        (1, migrations.IMAGENET_MEAN, True),
        (1, [128.0] * 3, False),
        (2, migrations.IMAGENET_MEAN, False),
    ],
)
def test_imagenet_mean_implies_pretrained_weights_only_in_format_1(
    format_version, mean, is_pretrained
):
    fields = migrations.migrate_encoder_spec({"format_version": format_version, "mean": mean})
    assert ("pretrained" in fields) is is_pretrained


def test_encoder_spec_is_written_in_current_format():
    spec = EncoderSpec("wrn-10-1", Preprocessing(32, 3), 32, [128.0] * 3, [64.0] * 3)
    assert spec.to_dict()["format_version"] == FORMAT_VERSION
    assert EncoderSpec.from_stored(spec.to_dict()) == spec


def test_only_format_2_export_has_image_hashes():
    metadata = {"classes": ["cat"], "content": [1], "group": [2], "taught": [3]}
    assert migrations.extract_export_hashes(metadata) == ([1], [2], [3])
    assert migrations.extract_export_hashes({"classes": ["cat"]}) == ([], [], [])


@pytest.mark.parametrize(
    ("lineage", "expected"),
    [
        ({"init": {"name": "finetune-warp-shapes"}}, True),
        ({"model": {"name": "scratch-warp-shapes"}}, True),
        ({"model": {"name": "warp-shapes"}}, False),
        ({}, False),
    ],
)
def test_classifier_parent_is_recognized_by_name(lineage, expected):
    assert migrations.has_classifier_parent({"lineage": lineage}) is expected


@pytest.mark.parametrize(
    ("dataset_hash", "is_classifier", "merge_val", "expected"),
    [
        ("same", False, False, {"val": "selection"}),
        ("same", True, False, {"val": "selection", "train": "training"}),
        ("same", True, True, {"val": "training", "train": "training"}),
        ("other", True, False, None),
    ],
)
def test_label_use_is_inferred_only_on_same_dataset(
    dataset_hash, is_classifier, merge_val, expected
):
    record = {"config": {"subset": {"merge_val": merge_val}}, "lineage": {"data": {"hash": "same"}}}
    assert migrations.infer_label_use(record, dataset_hash, is_classifier) == expected
