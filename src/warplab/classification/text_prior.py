"""A zero-shot head from the class names, for the features of an image-text model."""

import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from warplab.models.resolver import ModelReference
from warplab.models.text_encoder import embed_texts

PROMPT_TEMPLATES = ("a photo of a {}",)
FULL_AGREEMENT_GAIN = 0.5  # as a fraction of the way from chance to a recall of 1
LOGIT_SCALE = 112.0  # SigLIP's learned factor from cosines to logits


def build_zero_shot_weights(
    model: ModelReference, classes: Sequence[str], descriptions: Mapping[str, str]
) -> Tensor:
    """Return the D×K weights that map `model`'s unit-norm image embeddings to zero-shot logits."""
    prompts = [list_prompts(name, descriptions.get(name)) for name in classes]
    embeddings = embed_texts(model, [prompt for group in prompts for prompt in group])
    means = [group.mean(0) for group in embeddings.split([len(group) for group in prompts])]
    return LOGIT_SCALE * F.normalize(torch.stack(means)).T


def compute_name_agreement(logits: Tensor, labels: Tensor) -> float:
    """Return how well the N×K zero-shot `logits` agree with `labels`: 0 at chance, and at most 1.

    It follows the mean recall of the labeled classes, and is 1 without labels.
    """
    label_counts, chance = torch.bincount(labels), 1 / logits.shape[1]
    recall_sum = float(((logits.argmax(1) == labels) / label_counts[labels]).sum())
    mean_recall = recall_sum / max(1, int(label_counts.count_nonzero()))
    smoothed_recall = (len(labels) * mean_recall + 1) / (len(labels) + 1)
    gain_over_chance = max(0.0, smoothed_recall - chance) / (1 - chance)
    return min(1.0, gain_over_chance / FULL_AGREEMENT_GAIN) ** 2


def list_prompts(name: str, description: str | None) -> list[str]:
    """Return a class's prompts. A description replaces the name, which may be a mere code."""
    if description:
        return [description]
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[-_/.]", " ", name)  # as in SeaLake and golden_retriever
    return [template.format(words) for template in PROMPT_TEMPLATES]
