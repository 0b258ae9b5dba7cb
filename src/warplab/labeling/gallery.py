"""Feature extraction and HTML image galleries for `suggest`, `audit` and `similar`."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from warplab.core import VERSION
from warplab.core.output_file import format_signature
from warplab.data.dataset import Dataset
from warplab.data.samples import Samples
from warplab.evaluation.feature_extraction import extract_features
from warplab.models.factory import configure_if_pretrained, resize_dataset_for_encoder
from warplab.models.resolver import ModelReference
from warplab.reporting.components import Example, Panel, encode_thumbnail, render_template

THUMBNAIL_SIZE = 224  # pixels


class FeatureExtractor:
    """Extracts the features of an encoder's output layer.

    Take samples from its `data` attribute, which is the dataset resized for the encoder.
    """

    def __init__(self, model: ModelReference, data: Dataset, device: torch.device) -> None:
        self.encoder = configure_if_pretrained(model.load(), data).to(device)
        self.data = resize_dataset_for_encoder(self.encoder, data)

    def extract_features(self, samples: Samples) -> Tensor:
        """Return N×D features on the CPU, with non-finite values replaced."""
        (features,) = extract_features(self.encoder, samples, [self.encoder.spec.layer]).values()
        return features.cpu().nan_to_num_()


def build_gallery_examples(samples: Samples, captions: Iterable[Sequence[str]]) -> list[Example]:
    """Return a thumbnail of each sample, captioned with its entry of `captions` and its path."""
    return [
        Example(
            encode_thumbnail(samples.get_images(slice(index, index + 1))[0], THUMBNAIL_SIZE),
            [*caption, path],
        )
        for index, (caption, path) in enumerate(zip(captions, samples.get_paths(), strict=True))
    ]


def render_gallery(
    command: str, title: str, lines: Sequence[str], panels: Sequence[Panel]
) -> bytes:
    signature = f"{format_signature(command)}, version {VERSION}"
    return render_template(
        "gallery.html", title=title, signature=signature, lines=lines, panels=panels
    )
