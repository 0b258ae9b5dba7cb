"""The pipeline's steps. Each reads the outputs of earlier steps from disk and writes its own.

`run_pipeline` calls them in one process, and each DVC stage calls one. A step imports PyTorch only
when it runs, so that the stages that need none start quickly.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from warplab.core.config.extra_encoder import (
    fits_linear_head,
    may_use_class_names,
)
from warplab.core.config.loading import apply_overrides
from warplab.core.config.method_specs import get_method_spec, reads_only_foundation
from warplab.core.config.schema import Config
from warplab.core.errors import StepSkippedError, WarplabError, WeightsUnavailableError
from warplab.core.runs import RECORD, Run, is_run
from warplab.data.dataset import Dataset
from warplab.models.resolver import ModelReference, ModelResolver
from warplab.pipeline.extra_encoder import needs_image_text_pass, resolve_extra_encoder

logger = logging.getLogger(__name__)

PRELIMINARY_CAVEAT = "It is preliminary. The rest of the pipeline replaces it with a better one."


@dataclass(frozen=True)
class PipelineDirectories:
    data: Path
    pretrain: Path  # has one run directory for each encoder name
    evaluate: Path  # likewise
    classifier: Path


def build_encoder_configs(config: Config) -> dict[str, Config]:
    """Return one encoder for each method in `config.compare`, named after that method."""
    return {
        method: apply_overrides(config, {"pretrain.method": method}) for method in config.compare
    }


@dataclass(frozen=True)
class Pipeline:
    config: Config
    encoder_configs: Mapping[str, Config]  # the settings that pretrain each encoder, by its name
    directories: PipelineDirectories
    resolver: ModelResolver
    force: bool = False  # write into directories that hold other files

    def open_dataset(self) -> Dataset:
        return Dataset.open(self.directories.data, self.config.subset)

    def pretrain_encoder(self, name: str) -> Run:
        from warplab.experiments.jobs.pretrain import build_pretrain_request, pretrain

        config, out = self.encoder_configs[name], self.directories.pretrain / name
        run_name = None if name == config.pretrain.method else name
        try:
            dataset = self.open_dataset()
            if not (run := self._find_reusable_run(name, dataset)):
                self._log_time_estimate(dataset)
                self._cache_features(name, dataset, None)
            elif not build_pretrain_request(config, dataset, self.resolver).find_finished_run(out):
                logger.info(
                    f"{out} is kept, as few images are new. To retrain, delete its {RECORD}."
                )
                self._cache_features(name, dataset, self.resolver(out))
                return run
            return pretrain(config, dataset, out, self.force, self.resolver, name=run_name)
        except WeightsUnavailableError as error:
            # Skipping would leave the run of an earlier call in use, although it may be stale.
            if not reads_only_foundation(config) or is_run(out):
                raise
            raise StepSkippedError(f"{name} was not run. {error}") from None

    def _find_reusable_run(self, name: str, dataset: Dataset) -> Run | None:
        from warplab.experiments.jobs.pretrain import find_reusable_run

        out = self.directories.pretrain / name
        return find_reusable_run(self.encoder_configs[name], dataset, out, self.resolver)

    def _log_time_estimate(self, dataset: Dataset) -> None:
        """Log the time for the outdated encoders and the classifier, if a foundation is in use."""
        from warplab.experiments.time_estimate import estimate_pipeline_seconds

        specs = map(get_method_spec, self.encoder_configs.values())
        if not any(spec.starts_from_foundation for spec in specs):
            return
        needs_extra_pass = needs_image_text_pass(self.config, dataset, self.directories.classifier)
        # A later step's model may be an earlier step's output, and so be missing or outdated now.
        lookahead = replace(self, resolver=self.resolver.copy())
        with suppress(WarplabError):  # the step itself reports it
            configs = [
                config
                for name, config in self.encoder_configs.items()
                if not lookahead._find_reusable_run(name, dataset)
            ]
            seconds = estimate_pipeline_seconds(
                configs, dataset, lookahead.resolver, needs_extra_pass
            )
            logger.info(f"The pipeline needs about {math.ceil(seconds / 60)} min more here.")

    def _is_primary_encoder(self, name: str) -> bool:
        """Return whether the encoder will be the first member of the classifier's ensemble."""
        combines_encoders = self.config.choose == "best" and fits_linear_head(self.config)
        return combines_encoders and get_method_spec(self.encoder_configs[name]).is_frozen

    def _cache_features(
        self, name: str, dataset: Dataset, kept_model: ModelReference | None
    ) -> None:
        from warplab.classification.head_inputs import cache_primary_features
        from warplab.experiments.encoder_selection import get_pooling_mask
        from warplab.experiments.jobs.factory import create_method
        from warplab.training.device import choose_device

        if self._is_primary_encoder(name):
            encoder = create_method(self.encoder_configs[name], dataset, self.resolver).encoder
            device = choose_device(self.config.device)
            pooling_mask = get_pooling_mask(kept_model, dataset)
            cache_primary_features(encoder.to(device), dataset, pooling_mask, self.config)

    def fit_preliminary_classifier(self, name: str) -> None:
        """Fit a classifier on the encoder `name` alone, if there is none yet and more is to come.

        It takes seconds, as the features are cached. `fit_classifier` replaces it.
        """
        dataset, out = self.open_dataset(), self.directories.classifier
        is_due = self._is_primary_encoder(name) and dataset.can_train_classifier()
        if not is_due or is_run(out) or {*self.list_trained_encoders()} == {*self.encoder_configs}:
            return
        from warplab.experiments.jobs.transfer import transfer

        settings = {"extra_encoder": None, "mode": "linear", "control": False}
        config = apply_overrides(self.config, {"transfer": settings})
        model = self.resolver(self.directories.pretrain / name)
        run = transfer(config, model, dataset, out, self.force, self.resolver, PRELIMINARY_CAVEAT)
        accuracy = run.scores.get_headline()
        logger.info(
            f"{out} has a preliminary classifier"
            + (f", with an accuracy of {accuracy.percent_text}" if accuracy else "")
            + ". `predict` and `suggest` can use it while the pipeline continues."
        )

    def evaluate_encoder(self, name: str) -> Run:
        if name not in self.list_trained_encoders():
            raise StepSkippedError(f"There is no {name} encoder to evaluate.")
        from warplab.experiments.jobs.evaluate import evaluate

        model = self.resolver(self.directories.pretrain / name)
        out = self.directories.evaluate / name
        return evaluate(self.config, model, self.open_dataset(), out, self.force, self.resolver)

    def list_candidate_encoders(self) -> list[str]:
        """Return the encoders that the classifier may be built on, `pretrain.method`'s first."""
        names = self.list_trained_encoders()
        if not names:
            raise WarplabError(
                "No method in `compare` could run; add one that trains from scratch, such as warp."
            )
        return names if self.config.choose == "best" else names[:1]

    def fit_classifier(self, candidate_names: Sequence[str]) -> Run:
        """Fit a classifier on the best of the encoders in `candidate_names`, or on several.

        With `transfer.teacher`, only one is tried: the first distilled encoder, or else the first.
        """
        dataset = self.open_dataset()
        config = resolve_extra_encoder(
            self.config, dataset, self.directories.classifier, self.resolver
        )
        if not dataset.can_train_classifier(may_use_class_names(config)):
            raise StepSkippedError(
                "No classifier was trained, as that needs labelled images of at least 2 classes."
            )
        from warplab.experiments.jobs.transfer import transfer

        if self.config.transfer.teacher:
            # The student should be small, and selection by linear probe favors large networks.
            student_names = [
                name
                for name in candidate_names
                if get_method_spec(self.encoder_configs[name]).has_teacher
            ]
            candidate_names = (student_names or candidate_names)[:1]
        models = [self.resolver(self.directories.pretrain / name) for name in candidate_names]
        out = self.directories.classifier
        return transfer(config, models, dataset, out, self.force, self.resolver)

    def list_trained_encoders(self) -> list[str]:
        """Return the names of the encoders that have a run, `pretrain.method`'s first."""
        names = (name for name in self.encoder_configs if is_run(self.directories.pretrain / name))
        return sorted(names, key=lambda name: name != self.config.pretrain.method)

    def list_run_directories(self) -> list[Path]:
        """Return the finished runs' directories, without those of encoders no longer configured."""
        parents = (self.directories.pretrain, self.directories.evaluate)
        directories = [parent / name for parent in parents for name in self.encoder_configs]
        return [path for path in (*directories, self.directories.classifier) if is_run(path)]
