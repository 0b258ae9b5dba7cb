"""`distil`: feature distillation from a teacher encoder."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import warplab
from warplab.experiments.jobs.factory import create_method
from warplab.experiments.jobs.pretrain import train
from warplab.models.encoder import Encoder
from warplab.training.loop import TrainingContext

CPU = torch.device("cpu")


def make_distil_config(make_config, teacher, **overrides):
    settings = {"pretrain.method": "distil", "methods.distil.teacher": teacher and str(teacher)}
    return make_config(settings | overrides)


def test_student_learns_per_image_teacher_embeddings(shapes, make_config, pretrained):
    config = make_distil_config(make_config, pretrained.folder, **{"pretrain.epochs": 40})
    method = create_method(config, shapes)
    train(method, config, TrainingContext("pretrain", 0, CPU))
    images = method.samples.get_images()
    expected = torch.from_numpy(warplab.load(pretrained.folder).embed(images))
    predicted = method.project(method.encoder(torch.from_numpy(images)))
    assert F.cosine_similarity(predicted, expected - expected.mean(0)).mean() > 0.4


def test_teacher_embeds_images_only_once(shapes, make_config, foundation, monkeypatch):
    counts, original = [], Encoder.extract_features

    def record_image_count(self, images, layers):
        image_count = int(images.flatten(1).any(1).sum())
        counts.append(image_count if "vit" in self.spec.backbone else 0)
        return original(self, images, layers)

    monkeypatch.setattr(Encoder, "extract_features", record_image_count)
    config = make_distil_config(
        make_config, None, **{"pretrain.foundation": foundation, "pretrain.epochs": 3}
    )
    run = warplab.pretrain(shapes.folder, "run", config)
    assert sum(counts) == len(shapes.pretraining)
    assert run.record.lineage.teacher.name == "test_vit"


def test_pretrained_teacher_size_decreases_with_time_budget(shapes, make_config, foundation):
    def resolve_teacher_size(**overrides):
        config = make_distil_config(make_config, foundation, **overrides)
        return create_method(config, shapes).teacher.encoder.spec.size

    assert resolve_teacher_size() == 112
    assert (
        resolve_teacher_size(**{"pretrain.minutes": 0.001}) == 64
    )  # 56, rounded up to a multiple of the patch size
    assert resolve_teacher_size(**{"methods.distil.size": 32}) == 32


def test_time_budget_limits_image_count_for_large_teacher(
    shapes, make_config, foundation, monkeypatch
):
    monkeypatch.setattr("warplab.evaluation.feature_extraction.LARGE_WEIGHTS", 0)
    short, long = (
        create_method(
            make_distil_config(make_config, foundation, **{"pretrain.minutes": minutes}), shapes
        )
        for minutes in (0.001, 10)
    )
    assert (len(short.samples), len(long.samples)) == (64, len(shapes.pretraining))
    np.testing.assert_array_equal(short.samples.get_images(), short.teacher.samples.get_images())


def test_distil_without_teacher_raises_error(shapes, make_config):
    with pytest.raises(warplab.WarplabError, match="distil needs a teacher"):
        warplab.pretrain(shapes.folder, "run", make_distil_config(make_config, None))


def test_changed_teacher_at_same_path_invalidates_cached_run(shapes, make_config):
    run_ids = []
    for seed in (0, 0, 1):
        warplab.pretrain(shapes.folder, "teacher", make_config({"seed": seed}))
        run_ids.append(
            warplab.pretrain(
                shapes.folder, "run", make_distil_config(make_config, "teacher")
            ).record.id
        )
    assert run_ids[0] == run_ids[1] != run_ids[2]
