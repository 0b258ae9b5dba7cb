"""A tuning trial: a shortened pretraining that is scored periodically and can be pruned."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from warplab.core.config.loading import apply_overrides
from warplab.core.config.schema import Config
from warplab.core.errors import TrainingError, WarplabError
from warplab.core.run_details import TrialMetrics
from warplab.core.runs import DETAILS, METRICS, Row, Run
from warplab.data.dataset import Dataset
from warplab.evaluation.accumulator import PredictionAccumulator
from warplab.evaluation.feature_extraction import update_batch_norm_stats
from warplab.evaluation.layer_probing import (
    evaluate_validation_knn,
    get_knn_accuracies,
    select_best_layer,
)
from warplab.evaluation.near_duplicates import merge_without_test
from warplab.evaluation.unsupervised_metrics import compute_unsupervised_scores, is_collapsed
from warplab.experiments.jobs.factory import build_data_and_provenance, create_method
from warplab.experiments.jobs.launch import launch_job
from warplab.experiments.jobs.pretrain import build_pretrain_request, train
from warplab.models.backbones.base import PIXELS
from warplab.models.encoder import Encoder
from warplab.models.factory import create_random_encoder
from warplab.models.resolver import ModelResolver
from warplab.training.loop import TrainingContext, resolve_auto_settings

# Takes the number of completed intervals and the score; returns True to prune the trial.
PruningCallback = Callable[[int, float], bool]
INTERVAL_COUNT = 8
PRUNING_INTERVALS = (1, 2, 4)  # the rungs of successive halving
COLLAPSE_MESSAGE = "The encoder has collapsed: all images have nearly the same embedding."


class _Pruned(Exception):
    pass


def choose_objective(config: Config, data: Dataset) -> str:
    """Return "knn" if `tune.objective` and the validation labels allow it, else "label-free".

    Raise WarplabError if `tune.objective` is "knn" and no validation label can be used.
    """
    if config.tune.objective == "label-free":
        return "label-free"
    if not (len(data.train) and len(data.val)):
        error_message = (
            f"{data.folder} has no validation labels; set tune.objective=auto, or hold some out "
            "with data.val_fraction."
        )
    elif not len(merge_without_test(data).val):
        error_message = (
            f"Most val images of {data.folder} have near-duplicates in train; give each video "
            "a group, set data.near_duplicates=false if they are independent images, or set "
            "tune.objective=auto."
        )
    else:
        return "knn"
    if config.tune.objective == "knn":
        raise WarplabError(error_message)
    return "label-free"


def run_trial(
    config: Config,
    data: Dataset,
    out: Path,
    should_prune: PruningCallback,
    *,
    score_baselines: bool = False,
    resolver: ModelResolver | None = None,
) -> Run:
    """Pretrain for the fraction `config.tune.effort` of the full length.

    The run of a completed trial can be loaded as a model. With `score_baselines`, the untrained
    encoder and the raw pixels are also scored.
    """
    objective, resolver = choose_objective(config, data), resolver or ModelResolver()

    def execute_job(run: Run, context: TrainingContext) -> None:
        trial = _Trial(config, data, objective, should_prune, resolver, run, context)
        trial.write_results(trial.train_until_pruned(), score_baselines)

    request = build_pretrain_request(config, data, resolver)
    trial_settings = {
        **request.config,
        "tune": {"effort": config.tune.effort, "objective": objective},
    }
    request = replace(request, command="trial", name=f"trial-{out.name}", config=trial_settings)
    return launch_job(request, config, out, execute_job)


class _Trial:
    """The state of a running trial. Its history.json has one score per scored interval."""

    def __init__(
        self,
        config: Config,
        data: Dataset,
        objective: str,
        should_prune: PruningCallback,
        resolver: ModelResolver,
        run: Run,
        context: TrainingContext,
    ) -> None:
        self.start_time = time.monotonic()
        self.config, self.objective, self.should_prune = config, objective, should_prune
        self.run, self.context = run, context
        self.method = create_method(config, data, resolver)
        self.selection_data, self.provenance = build_data_and_provenance(
            config, self.method, resolver
        )
        self.layers = self._list_candidate_layers()
        # Updating BatchNorm statistics must not affect the encoder in training, and a deep copy
        # of a compiled module would still call the original.
        self.encoder_copy = Encoder(self.method.encoder.spec).to(context.device)

    def train_until_pruned(self) -> PredictionAccumulator:
        """Train and save the encoder, and return its kNN predictions (none if it is pruned)."""
        context = replace(
            self.context,
            section="pretrain",
            label=self.run.record.name,
            on_history=None,
            monitor=self._check_pruning,
            monitor_count=INTERVAL_COUNT,
        )
        try:
            train(self.method, self._build_shortened_config(), context)
        except _Pruned:
            return PredictionAccumulator({})
        _, accumulator = self._record_score(INTERVAL_COUNT)
        self.encoder_copy.save(self.run.folder)
        self.provenance.save(self.run.folder)
        return accumulator

    def write_results(self, accumulator: PredictionAccumulator, score_baselines: bool) -> None:
        run, last_row, layer = self.run, self.run.history[-1], self.encoder_copy.spec.layer
        run.update(pruned=last_row["step"] < INTERVAL_COUNT)
        metrics = TrialMetrics(
            score=last_row["score"], progress=last_row["step"] / INTERVAL_COUNT, layer=layer
        )
        if score_baselines:
            metrics.baseline_scores = self._score_baselines(accumulator)
        run.write(DETAILS, accumulator.build_details(excluded_layers=set(self.layers) - {layer}))
        metrics.seconds = round(time.monotonic() - self.start_time, 3)
        run.write(METRICS, metrics.to_stored() | accumulator.values)

    def _list_candidate_layers(self) -> Sequence[str]:
        """As in `pretrain`, kNN accuracy selects the layer, or else the method's default does."""
        if (layer := self.config.pretrain.layer) != "auto":
            return [layer]
        if self.objective == "knn":
            return self.method.encoder.main_layers
        return [self.method.default_layer]

    def _build_shortened_config(self) -> Config:
        config, method = self.config, self.method
        settings = resolve_auto_settings(
            config.pretrain, method, method.samples, self.context.device
        )
        length_key = "minutes" if settings.minutes else "epochs"
        length = getattr(settings, length_key) * config.tune.effort
        return apply_overrides(config, {f"pretrain.{length_key}": length})

    def _check_pruning(self, progress: float) -> Row:
        interval = int(progress * INTERVAL_COUNT)
        if self.config.tune.prune and interval in PRUNING_INTERVALS:
            score, _ = self._record_score(interval)
            if self.should_prune(interval, score):
                raise _Pruned
        return {}

    def _record_score(self, interval: int) -> tuple[float, PredictionAccumulator]:
        encoder, data = self.encoder_copy, self.selection_data
        encoder.load_state_dict(self.method.encoder.state_dict())
        score, accumulator = _score_encoder(encoder, data, self.objective, self.layers)
        # Not for the baselines: LayerScale makes an untrained ViT's output nearly constant.
        if is_collapsed(encoder, data):
            raise TrainingError(COLLAPSE_MESSAGE)
        earlier_rows = [row for row in self.run.history if row["step"] < interval]
        self.run.write("history.json", [*earlier_rows, {"step": interval, "score": score}])
        return score, accumulator

    def _score_baselines(self, accumulator: PredictionAccumulator) -> dict[str, float]:
        """Return each baseline's score, and add its predictions to `accumulator`."""
        untrained = create_random_encoder(self.encoder_copy.spec, self.config.seed)
        untrained.to(self.context.device)
        scores = {}
        for name, layers in (("untrained", self.layers), (PIXELS, [PIXELS])):
            scores[name], baseline_accumulator = _score_encoder(
                untrained, self.selection_data, self.objective, layers
            )
            accumulator.copy_scores(baseline_accumulator, untrained.spec.layer, name)
        return scores


def _score_encoder(
    encoder: Encoder, data: Dataset, objective: str, layers: Collection[str]
) -> tuple[float, PredictionAccumulator]:
    """Update the BatchNorm statistics of `encoder` and set its output to the best of `layers`.

    Return that layer's score and the kNN predictions.
    """
    update_batch_norm_stats(encoder, data.pretraining)
    try:
        accumulator = (
            evaluate_validation_knn(encoder, data, layers)
            if objective == "knn"
            else PredictionAccumulator({})
        )
        scores = get_knn_accuracies(accumulator) or compute_unsupervised_scores(
            encoder, data, layers
        )
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        raise TrainingError("The features are not finite; lower pretrain.lr.") from None
    encoder.spec = replace(encoder.spec, layer=select_best_layer(scores, encoder.spec.layer))
    return scores[encoder.spec.layer], accumulator
