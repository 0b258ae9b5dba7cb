"""Video frames share a fold, and never score a model that trained on their neighbors."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import warplab
from warplab.evaluation import near_duplicates
from warplab.models.resolver import ModelResolver
from warplab.models.training_provenance import TrainingProvenance

FRAME_COUNT, FRAME_SIZE = 6, 32
FEW_LABELS = {"data.val_fraction": 0, "data.test_fraction": 0, "transfer.mode": "linear"}


def generate_video(seed, frame_count=FRAME_COUNT):
    """Pan by two pixels per frame over a random texture with its own colors and grain."""
    rng = np.random.default_rng(seed)
    cells = rng.normal(size=(*rng.integers(6, 20, 2), 3)) @ rng.normal(0, 25, (3, 3))
    cells = (cells + rng.uniform(70, 180, 3)).clip(0, 255).astype(np.uint8)
    scene = Image.fromarray(cells).resize((FRAME_SIZE + 2 * frame_count, FRAME_SIZE))
    return [scene.crop((x, 0, x + FRAME_SIZE, FRAME_SIZE)) for x in range(0, 2 * frame_count, 2)]


def prepare_videos(config, video_count=24, frame_count=FRAME_COUNT, test_frames=()):
    """The class is the parity of the video's seed, so the accuracy on new videos is 50%."""
    rows = ["path,label,split"]
    Path("videos").mkdir()
    for video in range(video_count):
        for index, frame in enumerate(generate_video(video, frame_count)):
            frame.save(f"videos/{video}-{index}.png")
            split = "test" if (video, index) in test_frames else "train"
            rows.append(f"{video}-{index}.png,class{video % 2},{split}")
    Path("videos/labels.csv").write_text("\n".join(rows))
    return warplab.prepare("videos/labels.csv", "data", config)


def get_video_indices(samples):
    return np.array([int(Path(path).stem.partition("-")[0]) for path in samples.get_paths()])


@pytest.mark.parametrize("with_foundation", [False, True])
@pytest.mark.parametrize("command", [warplab.transfer, warplab.evaluate])
def test_interval_covers_chance_for_meaningless_video_labels(
    make_config, foundation, command, with_foundation
):
    config = make_config(
        FEW_LABELS | {"pretrain.foundation": foundation if with_foundation else None}
    )
    data = prepare_videos(config)
    assert len(np.unique(data.train.get_units())) > 100  # the fingerprints miss them
    scores = command(foundation, data.folder, "run", config).scores
    score = scores.get("cv", "accuracy") or scores.get("cv", "linear")
    assert score.image_count == len(data.train) and len(np.unique(score.group_ids)) <= 30
    assert score.interval[0] < 50 and score.value < 70


def test_frames_share_a_recorded_fold_in_finetuning(make_config, pretrained):
    config = make_config(FEW_LABELS | {"transfer.mode": "finetune", "transfer.control": False})
    data = prepare_videos(config)
    run = warplab.transfer(pretrained.folder, data.folder, "run", config)
    provenance = TrainingProvenance.load_stored(ModelResolver()(run.folder))
    folds = provenance.folds[provenance.folds >= 0]
    videos = get_video_indices(data.train)
    assert sum(len(set(folds[videos == video])) == 1 for video in range(24)) >= 22


def test_leaked_test_frames_are_excluded_equally_for_all_encoders(
    make_config, foundation, pretrained
):
    config = make_config(FEW_LABELS | {"pretrain.foundation": foundation})
    whole_videos = [(video, index) for video in range(4) for index in range(FRAME_COUNT)]
    data = prepare_videos(config, test_frames=whole_videos + [(v, 3) for v in range(4, 14)])
    first, second = (
        warplab.evaluate(model, data.folder, f"run{index}", config).scores
        for index, model in enumerate([foundation, pretrained.folder])
    )
    assert first.evaluation_set_id == second.evaluation_set_id
    assert first.split == "test" and first.get_headline().image_count == len(whole_videos)


def test_cross_validation_replaces_splits_that_mostly_leak(make_config, foundation):
    config = make_config({"transfer.mode": "linear", "data.val_fraction": 0.2})
    data = prepare_videos(config)
    scores = warplab.transfer(foundation, data.folder, "run", config).scores
    assert list(scores.values) == ["cv"] and scores.get_headline().interval[0] < 50
    assert any("The test split is not used" in caveat for caveat in scores.caveats)


def test_pretraining_ignores_a_validation_split_that_mostly_leaks(make_config):
    config = make_config({"data.val_fraction": 0.2})
    data = prepare_videos(config)
    assert "val" not in warplab.pretrain(data.folder, "pretrained", config).metrics


def test_tuning_rejects_a_validation_split_that_mostly_leaks(make_config):
    data = prepare_videos(make_config({"data.val_fraction": 0.2}))
    with pytest.raises(warplab.WarplabError, match=r"in train.*data\.near_duplicates=false"):
        warplab.tune(data.folder, "study", make_config({"tune.objective": "knn"}), trials=1)


def test_near_duplicates_false_keeps_the_splits(make_config, foundation):
    config = make_config({"transfer.mode": "linear", "data.near_duplicates": False})
    data = prepare_videos(config)
    scores = warplab.transfer(foundation, data.folder, "run", config).scores
    assert scores.split == "test" and scores.get_headline().image_count == len(data.test)


def test_benchmark_keeps_its_splits(make_config):
    data = prepare_videos(make_config())
    benchmark = replace(data, info=data.info.model_copy(update={"benchmark": "cifar10"}))
    assert not len(near_duplicates.merge_near_duplicates(data).test)
    assert len(near_duplicates.merge_near_duplicates(benchmark).test) == len(data.test)


def test_unlabeled_frames_keep_their_units_unless_merged(make_config):
    data = prepare_videos(make_config(FEW_LABELS))
    is_labeled = np.arange(len(data.train)) % 3 == 0
    unlabeled = data.train.select(~is_labeled).drop_labels()
    data = replace(data, train=data.train.select(is_labeled), unlabeled=unlabeled)
    linked = near_duplicates.merge_near_duplicates(data, None, len(unlabeled))
    assert len(set(linked.train.get_units())) <= 26
    assert np.isin(linked.unlabeled.get_units(), linked.train.get_units()).mean() < 0.2
    merged = near_duplicates.merge_near_duplicates(data, None, len(unlabeled), merge_unlabeled=True)
    np.testing.assert_array_equal(merged.train.get_units(), data.train.get_units())
    assert np.isin(merged.unlabeled.get_units(), merged.train.get_units()).mean() > 0.9


def prepare_frames(config, get_name, get_group):
    """Frame 3 of each video is in `test`. The callbacks take the video's and the frame's index."""
    rows = ["path,label,split,group"]
    Path("videos").mkdir()
    for video in range(24):
        for index, frame in enumerate(generate_video(video)):
            frame.save(Path("videos", name := get_name(video, index)))
            split = "test" if index == 3 else "train"
            rows.append(f"{name},class{video % 2},{split},{get_group(video, index)}")
    Path("videos/labels.csv").write_text("\n".join(rows))
    return warplab.prepare("videos/labels.csv", "data", config)


@pytest.mark.parametrize("grouped_frames", [range(FRAME_COUNT), (0, 3, 5)], ids=["all", "some"])
def test_explicit_groups_are_never_merged(make_config, grouped_frames):
    data = prepare_frames(
        make_config(FEW_LABELS),
        "{}-{}.png".format,
        lambda video, index: f"part{video}-{index}" if index in grouped_frames else "",
    )
    for original in (data, warplab.prepare("data", "copy", make_config(FEW_LABELS))):
        merged = near_duplicates.merge_near_duplicates(original)
        assert len(merged.test) == len(original.test)
        is_grouped = [
            int(Path(path).stem[-1]) in grouped_frames for path in original.all_samples.get_paths()
        ]
        before, after = (
            set(dataset.all_samples.get_units()[is_grouped]) for dataset in (original, merged)
        )
        assert len(after) == len(before) == len(set(merged.all_samples.get_units()))


def test_roboflow_stems_are_not_explicit_groups(make_config):
    data = prepare_frames(make_config(FEW_LABELS), "{}-{}_png.rf.aa.png".format, lambda *_: "")
    for original in (data, warplab.prepare("data", "copy", make_config(FEW_LABELS))):
        merged = near_duplicates.merge_near_duplicates(original)
        assert not len(merged.test) and len(set(merged.train.get_units())) <= 30
        assert "data.near_duplicates=false" in merged.caveats[0]
