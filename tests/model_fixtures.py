"""timm models for tests. Use the fixture with `from model_fixtures import NAME`."""

import pytest
from timm.models import register_model
from timm.models.swin_transformer import _create_swin_transformer
from timm.models.swin_transformer import default_cfgs as swins

import warplab
from warplab.core.config.method_specs import METHOD_SPECS
from warplab.models.resolver import ModelResolver

FROM_SCRATCH = [name for name, spec in METHOD_SPECS.items() if not spec.uses_foundation]
# Small models of five architecture families: a ViT, a windowed transformer and three CNNs.
FAMILIES = [
    "timm/test_vit",
    "timm/narrow_swin",
    "timm/test_convnext",
    "timm/test_resnet",
    "timm/mobilenetv3_small_050",
]
SWIN = "timm/swin_tiny_patch4_window7_224"
PRETRAINED_MODELS = [
    "timm/vit_small_patch14_dinov2.lvd142m",
    "timm/resnet18.a1_in1k",
    "timm/resnet50.a1_in1k",
    "timm/mobilenetv3_small_100.lamb_in1k",
]


default_cfgs = {"narrow_swin": swins["swin_tiny_patch4_window7_224"]}  # timm reads this name


@register_model
def narrow_swin(pretrained=False, **options):
    """Create a test-sized Swin Transformer, the one family for which timm has none."""
    sizes = {"embed_dim": 8, "depths": (2, 1, 1, 1), "num_heads": (1, 1, 2, 2)}
    return _create_swin_transformer("narrow_swin", pretrained, **sizes | options)


@pytest.fixture(scope="session")
def download_pretrained():
    """Return a function that downloads a model and returns its name, or skips the test."""

    def download_weights(name):
        try:
            ModelResolver()(name)
        except warplab.WarplabError as error:
            if "Cannot download" not in str(error):
                raise
            pytest.skip(str(error))
        return name

    return download_weights
