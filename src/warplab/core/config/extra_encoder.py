"""Resolve `transfer.extra_encoder: auto` in the pipeline. This imports no torch."""

from warplab.core.config.method_specs import METHOD_SPECS
from warplab.core.config.schema import Config, PretrainConfig

IMAGE_TEXT_MODEL = "timm/ViT-B-16-SigLIP2"
EXTRA_ENCODER_ROLE = "extra_encoder"  # in the lineage of a classifier


def fits_linear_head(config: Config) -> bool:
    return config.transfer.mode in ("auto", "linear") and not config.transfer.teacher


def may_use_class_names(config: Config) -> bool:
    """Return whether the settings allow a text prior, which can replace the labels."""
    settings = config.transfer
    return bool(settings.text_prior and settings.extra_encoder and fits_linear_head(config))


def get_automatic_extra_encoder(config: Config) -> str | None:
    """Return the model that the pipeline adds to its classifier although no setting names it.

    It is added to the default foundation model, unless a setting limits the cost of that model. It
    is also added for `data.class_names`, which only an image-text model can use.
    """
    settings, defaults = config.pretrain, PretrainConfig()
    if config.transfer.extra_encoder != "auto" or not fits_linear_head(config):
        return None
    uses_default_foundation = (
        config.choose == "best"
        and any(METHOD_SPECS[method].starts_from_foundation for method in config.compare)
        and all(
            getattr(settings, key) == getattr(defaults, key)
            for key in ("foundation", "init", "size", "minutes")
        )
    )
    uses_class_names = config.data.class_names and config.transfer.text_prior
    return IMAGE_TEXT_MODEL if uses_default_foundation or uses_class_names else None
