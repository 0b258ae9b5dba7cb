"""An encoder's name is independent of its method and of its cache key."""

from pathlib import Path

from warplab.experiments.jobs.pretrain import build_pretrain_request, pretrain
from warplab.models.resolver import ModelResolver


def test_name_becomes_the_name_of_the_model_reference(shapes, make_config):
    pretrain(make_config(), shapes, Path("out"), name="small-crops")
    assert ModelResolver()("out").name == "small-crops"


def test_name_does_not_affect_the_cache_key(shapes, make_config):
    config = make_config({"pretrain.method": "simclr"})
    default = build_pretrain_request(config, shapes)
    named = build_pretrain_request(config, shapes, name="baseline")
    assert default.name.startswith(f"simclr-{config.pretrain.backbone}-")
    assert (named.name, named.key) == ("baseline", default.key)
