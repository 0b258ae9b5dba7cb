"""Build an encoder for a dataset, or configure an existing one for the dataset's images."""

from dataclasses import replace

import torch

from warplab.core.config.data import MAX_SIZE
from warplab.core.config.schema import TIMM
from warplab.core.errors import WarplabError
from warplab.data.dataset import Dataset
from warplab.data.decode.types import NON_SQUARE_ASPECT, STANDARD_BAND_COUNTS
from warplab.models.backbones.resnet import SMALL_STEM_UP_TO
from warplab.models.encoder import Encoder
from warplab.models.spec import EncoderSpec

# Pretrained weights were trained on large images, and perform poorly on small ones unless those are
# upscaled.
MAX_UPSCALED_SIZE = 224
MIN_MULTISPECTRAL_SIZE = 112
MAX_UPSCALE_FACTOR = 7
MAX_TRAINING_UPSCALE_FACTOR = 4  # the maximum upscaling factor when the whole network is pretrained


def create_random_encoder(spec: EncoderSpec, seed: int) -> Encoder:
    torch.manual_seed(seed)
    return Encoder(replace(spec, pretrained=None))


def build_encoder_spec(data: Dataset, backbone: str, size: int | None = None) -> EncoderSpec:
    size = size or data.small_size
    preprocessing = data.limit_size(size).preprocessing
    # Keep three input channels, so that the weights load into torchvision's and timm's models.
    channel_repeats = (
        3 if preprocessing.channels == 1 and backbone.startswith(("resnet", TIMM)) else 1
    )
    mean, std = data.info.mean, [max(value, 1.0) for value in data.info.std]
    return EncoderSpec(
        backbone,
        preprocessing,
        size,
        mean * channel_repeats,
        std * channel_repeats,
        size <= SMALL_STEM_UP_TO,
    )


def configure_if_pretrained(encoder: Encoder, data: Dataset) -> Encoder:
    """Configure third-party weights for `data`'s resolution. Return other encoders unchanged."""
    return configure_for_dataset(encoder, data) if encoder.spec.unfitted else encoder


def configure_for_dataset(
    source: Encoder,
    data: Dataset,
    size: int | None = None,
    upscale_factor: float = MAX_UPSCALE_FACTOR,
) -> Encoder:
    """Return an encoder with `source`'s backbone and no head, configured for `data`."""
    stored_size, band_count = data.preprocessing.size, data.preprocessing.channels
    spec = source.spec
    if spec.unfitted and band_count not in STANDARD_BAND_COUNTS:
        spec = replace(
            spec,
            mean=(spec.mean * band_count)[:band_count],
            std=(spec.std * band_count)[:band_count],
        )
    else:
        _validate_band_count(source, data)
    if spec.pretrained:
        upscaled_size = min(MAX_UPSCALED_SIZE, round(upscale_factor * stored_size))
        max_size = source.backbone.native_size
        if spec.pass_count > 1:  # keep the cost near that of one pass over an RGB image
            max_size = max(MIN_MULTISPECTRAL_SIZE, round(MAX_UPSCALED_SIZE / spec.pass_count**0.5))
        size = size or min(max_size, max(stored_size, upscaled_size))
    size = size or data.small_size
    preprocessing = data.limit_size(size).preprocessing
    return Encoder(
        replace(spec, preprocessing=preprocessing, size=size, classes=None, unfitted=False),
        source.backbone,
    )


def resize_dataset_for_encoder(encoder: Encoder, data: Dataset) -> Dataset:
    """Return `data` at the encoder's input size, so that evaluation matches inference."""
    _validate_band_count(encoder, data)
    if encoder.spec.unfitted:
        return data.with_preprocessing(encoder.spec.preprocessing)
    return data.limit_size(encoder.spec.preprocessing.size)


def describe_resolution_mismatch(encoder: Encoder, data: Dataset) -> str | None:
    """Describe how `data`'s stored pixels differ from what the encoder needs, if they do.

    The reference is the input that the encoder would get from the original image files.
    """
    spec, data_preprocessing = encoder.spec, data.preprocessing
    required_size = min(spec.preprocessing.size, spec.size, data.info.source_size or MAX_SIZE)
    if spec.unfitted:
        required_size = min(required_size, MAX_UPSCALED_SIZE)
    if data_preprocessing.size < required_size:
        return (
            f"it needs {required_size} px images, but the dataset has "
            f"{data_preprocessing.size} px; set data.size={required_size}"
        )
    if data_preprocessing.channels < spec.preprocessing.channels and data.info.source_channels == 3:
        return "it needs colour images, but the dataset is greyscale; set data.channels=3"
    preprocessing = spec.preprocessing
    if preprocessing.bands != data_preprocessing.bands and not spec.unfitted:
        bands = list(preprocessing.bands) if preprocessing.bands else "null"
        return f"it was trained on different bands; set data.bands={bands}"
    # Older datasets record only the median aspect ratio.
    for aspect in (data.info.source_aspect, *data.info.source_aspects):
        if aspect <= NON_SQUARE_ASPECT:
            continue
        if (fit := preprocessing.get_fit_mode(aspect)) != data_preprocessing.get_fit_mode(aspect):
            return f"it uses a different fit mode for {aspect:.2g}:1 images; set data.fit={fit}"
    return None


def supports_bands(encoder: Encoder, data: Dataset) -> bool:
    return encoder.spec.preprocessing.supports_channels(data.preprocessing.channels)


def _validate_band_count(encoder: Encoder, data: Dataset) -> None:
    if not supports_bands(encoder, data):
        raise WarplabError(
            f"The model expects {encoder.spec.preprocessing.channels} bands, but {data.folder} has "
            f"{data.preprocessing.channels}; set data.bands, or pretrain a model on these bands."
        )
