"""Baselines for a model's scores: its untrained architecture and the frozen foundation model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch

from warplab.core.config.schema import Config
from warplab.core.errors import WeightsUnavailableError
from warplab.core.results import DEPLOYABLE_BASELINES, MODEL_COST_KEY
from warplab.core.run_details import InferenceCost
from warplab.core.run_record import InputLineage
from warplab.data.dataset import Dataset
from warplab.evaluation.feature_extraction import update_batch_norm_stats
from warplab.evaluation.near_duplicates import merge_near_duplicates
from warplab.models.encoder import Encoder
from warplab.models.factory import (
    configure_for_dataset,
    configure_if_pretrained,
    create_random_encoder,
    resize_dataset_for_encoder,
)
from warplab.models.profiling import measure_inference_cost
from warplab.models.resolver import ModelReference, ModelResolver

FOUNDATION, SINGLE_ENCODER = "foundation", "single_encoder"


def create_untrained_baseline(encoder: Encoder, data: Dataset, seed: int) -> Encoder:
    baseline = create_random_encoder(encoder.spec, seed).to(encoder.device)
    update_batch_norm_stats(baseline, resize_dataset_for_encoder(encoder, data).pretraining)
    return baseline


def measure_inference_costs(
    encoder: Encoder, baselines: Mapping[str, Encoder]
) -> dict[str, InferenceCost]:
    """Return the inference costs of `encoder` and each deployable baseline, for details.json."""
    deployable = {name: model for name, model in baselines.items() if name in DEPLOYABLE_BASELINES}
    return {
        name: measure_inference_cost(model)
        for name, model in {MODEL_COST_KEY: encoder, **deployable}.items()
    }


def derives_from_foundation(model: ModelReference) -> bool:
    """Return whether the run that trained `model` read the setting `pretrain.foundation`."""
    return model.run is not None and FOUNDATION in model.run.record.config.get("pretrain", ())


@dataclass(frozen=True)
class FoundationBaseline:
    """The frozen foundation model: a baseline on custom datasets and for models derived from it."""

    model: ModelReference | None = None
    caveat: str = ""  # why `model` is unavailable

    @classmethod
    def from_config(
        cls, config: Config, model: ModelReference, data: Dataset, resolver: ModelResolver
    ) -> Self:
        name = config.pretrain.foundation
        if not name or (data.info.benchmark and not derives_from_foundation(model)):
            return cls()
        try:
            return cls(resolver(name))
        except WeightsUnavailableError as error:
            return cls(caveat=f"The frozen foundation model is unavailable as a baseline. {error}")

    @classmethod
    def from_models_if_used(
        cls,
        config: Config,
        models: Sequence[ModelReference],
        data: Dataset,
        resolver: ModelResolver,
    ) -> Self:
        """Return the foundation baseline only if one of `models` used it as init or as baseline."""
        for model in models:
            has_baseline = model.run and model.run.record.lineage.foundation is not None
            if has_baseline or derives_from_foundation(model):
                return cls.from_config(config, model, data, resolver)
        return cls()

    @property
    def inputs(self) -> dict[str, InputLineage]:
        return {FOUNDATION: self.model.lineage} if self.model else {}

    @property
    def caveats(self) -> list[str]:
        return [self.caveat] if self.caveat else []

    def supersedes_untrained(self, encoder: Encoder) -> bool:
        """Return whether this baseline says more about `encoder` than its random weights would."""
        return bool(self.model and encoder.spec.pretrained)

    def merge_near_duplicates(self, data: Dataset, device: torch.device) -> Dataset:
        """Return `data` with near-duplicates grouped, independently of the evaluated model."""
        encoder = (
            configure_if_pretrained(self.model.load(), data).to(device) if self.model else None
        )
        return merge_near_duplicates(data, encoder)

    def create_baselines(self, encoder: Encoder, data: Dataset) -> dict[str, Encoder]:
        """Return the foundation encoder by its baseline name, or {} if there is none.

        If `encoder` was initialized from the foundation model, the baseline uses `encoder`'s input
        size, so that only their training differs.
        """
        if not self.model:
            return {}
        baseline, origin = self.model.load(), encoder.spec.pretrained or {}
        if baseline.spec.unfitted and origin.get("hash") == self.model.hash:
            baseline = configure_for_dataset(baseline, data, encoder.spec.size)
        return {FOUNDATION: configure_if_pretrained(baseline, data).to(encoder.device)}
