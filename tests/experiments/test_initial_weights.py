"""Earlier runs and third-party weights files as the jobs' input models."""

import shutil
from pathlib import Path

import pytest
import torch
import torchvision
from safetensors.torch import save_file

import warplab
from warplab.core.errors import WarplabError
from warplab.experiments.jobs.pretrain import pretrain

OUTPUT_DIRECTORY = Path("out")


def test_init_continues_from_an_earlier_run(shapes, make_config, pretrained):
    overrides = {"init": str(pretrained.folder), "lr": 1e-9, "backbone": "nin"}
    run = pretrain(make_config({"pretrain": overrides}), shapes, OUTPUT_DIRECTORY)
    actual, expected = (
        list(warplab.load(source_run.folder).parameters()) for source_run in (run, pretrained)
    )
    torch.testing.assert_close(actual, expected)
    assert run.record.lineage.init.run_id == pretrained.record.id


@pytest.fixture(
    params=[(save_file, "weights.safetensors"), (torch.save, "weights.pth")],
    ids=["safetensors", "pth"],
)
def saved_resnet(request):
    """Return a torchvision ResNet-18 and the path of its saved weights."""
    save, path = request.param
    model = torchvision.models.resnet18()
    save(model.state_dict(), path)
    return model, path


def test_resnet_weights_load_unchanged(saved_resnet):
    model, path = saved_resnet
    loaded = warplab.load(path).backbone.model
    assert torch.equal(loaded.layer4[1].conv2.weight, model.layer4[1].conv2.weight)


def test_resnet_weights_initialize_pretraining(shapes, make_config, saved_resnet):
    model, path = saved_resnet
    run = pretrain(make_config({"pretrain.init": path, "pretrain.lr": 1e-9}), shapes, Path("run"))
    torch.testing.assert_close(
        warplab.load(run.folder).backbone.model.conv1.weight, model.conv1.weight
    )


def test_resnet_weights_are_scored_as_a_baseline(shapes, make_config, pretrained, saved_resnet):
    config = make_config({"evaluate.baseline": saved_resnet[1]})
    run = warplab.evaluate(pretrained.folder, shapes.folder, OUTPUT_DIRECTORY, config)
    assert "baseline" in run.metrics["test"]["knn"]


def test_truncated_weights_raise_descriptive_error(pretrained):
    shutil.copytree(pretrained.folder, OUTPUT_DIRECTORY)
    weights = OUTPUT_DIRECTORY / "encoder.safetensors"
    weights.write_bytes(weights.read_bytes()[:9000])
    with pytest.raises(WarplabError, match="is damaged"):
        warplab.load(OUTPUT_DIRECTORY)


def test_weights_of_unknown_architecture_raise_descriptive_error():
    save_file({"weight": torch.ones(1)}, "other.safetensors")
    with pytest.raises(WarplabError, match="name it after"):
        warplab.load("other.safetensors")
