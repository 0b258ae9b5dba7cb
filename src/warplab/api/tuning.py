"""Hyperparameter search with an Optuna study."""

import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from optuna.trial import FrozenTrial

from warplab.api.run_context import PathLike, open_run_context
from warplab.core.config.job_specs import TUNE
from warplab.core.config.loading import apply_overrides, load_config
from warplab.core.config.schema import TIMM, Config
from warplab.core.errors import WarplabError
from warplab.core.execution import JobRequest, run_cached_job
from warplab.core.migrations import drop_added_defaults
from warplab.core.output_directory import validate_output_directory
from warplab.core.runs import Run, is_run
from warplab.data.dataset import Dataset
from warplab.experiments.jobs.factory import create_method
from warplab.experiments.jobs.pretrain import build_pretrain_request
from warplab.experiments.jobs.trial import PruningCallback, choose_objective, run_trial
from warplab.experiments.verification import TrialVerification
from warplab.experiments.workers import run_jobs
from warplab.integrations.optuna.results import rank_trials, write_results
from warplab.integrations.optuna.space import SearchSpace, apply_default_space
from warplab.integrations.optuna.storage import resolve_storage
from warplab.integrations.optuna.study import Study, StudyIdentity, validate_study_identity
from warplab.models.resolver import ModelResolver
from warplab.training.device import choose_device

logger = logging.getLogger(__name__)


def tune(
    data: PathLike,
    out: PathLike,
    config: Config | None = None,
    *,
    trials: int | None = None,
    workers: int = 1,
    study: str | None = None,
    storage: str | None = None,
    force: bool = False,
) -> Run:
    """Search the hyperparameters in `config.tune.space` with Optuna, and write `out`/best.yaml.

    An empty space means the method's default one. best.yaml holds the best trial's settings if they
    beat the current settings in full-length training on `config.tune.checks` new seeds, and
    otherwise the current settings; with 0 checks, the best trial is not verified. A repeated call
    resumes the study, and a higher `trials` extends it.

    Args:
        data: The directory of a dataset made by `prepare`.
        out: The run directory to write.
        config: The settings. Defaults to `load_config()`.
        trials: The total number of trials in the study, including pruned and failed ones. Defaults
            to `config.tune.trials`.
        workers: The number of processes, which share the cores and GPUs. With more than 1, call
            this function under `if __name__ == "__main__":`.
        study: The name of the study; machines with the same name and `storage` share it. Defaults
            to the name of `out` and a hash of the settings and inputs.
        storage: A SQLite or PostgreSQL URL. Defaults to the project's optuna.db.
        force: Write `out` even if it holds something other than an earlier result of this function.

    Returns:
        The finished run of the study.

    Raises:
        WarplabError: If the search space or `storage` is invalid, `data` is not a prepared dataset,
            the existing study has other data, settings or objective, `out` may not be overwritten,
            or every trial fails.
    """
    base_config, out = config or load_config(), Path(out)
    database = resolve_storage(storage)
    with open_run_context(base_config, out) as (config, resolver):
        trial_count = config.tune.trials if trials is None else trials
        # Trials need the validation split, even if the final training will include it.
        config = apply_overrides(config, {"tune.trials": trial_count, "subset.merge_val": False})
        dataset = Dataset.open(Path(data), config.subset)
        config = apply_default_space(config, has_color=dataset.preprocessing.channels == 3)
        objective = choose_objective(config, dataset)
        request = _build_tune_request(config, dataset, objective, resolver)
        validate_output_directory(out, request.command, request.paths, force)
        _validate_training_setup(config, dataset, resolver)
        optuna_study = Study(study or f"{out.resolve().name}-{request.key[:8]}", database, config)
        identity = {
            "other data": dataset.key,
            "another objective": objective,
            "another version of warplab": request.version_tag,
            "other settings": request.key,
            "another --study": optuna_study.name,
        }
        if is_run(out):
            stored_identity = Run.open(out).record.study_identity or identity
            validate_study_identity(
                f"The study in {out}", stored_identity, identity, "choose another --out"
            )
        optuna_study.create_or_validate(identity)  # before `out` is created
        job = _TuningJob(
            optuna_study, identity, Path(data), base_config, objective, workers, resolver
        )
        return run_cached_job(request, out, job.run_study, in_place=True, force=force)


def _validate_training_setup(config: Config, dataset: Dataset, resolver: ModelResolver) -> None:
    """Raise WarplabError for an invalid device, method or backbone, which would fail each trial."""
    choose_device(config.device)
    create_method(config, dataset, resolver)
    if backbones := config.tune.space.get("pretrain.backbone"):
        from warplab.models.backbones.timm_registry import get_timm_config

        for name in map(str, backbones.choices or ()):
            if name.startswith(TIMM):
                get_timm_config(name.removeprefix(TIMM))


def _build_tune_request(
    config: Config, dataset: Dataset, objective: str, resolver: ModelResolver
) -> JobRequest:
    """Return the job request of the study.

    It excludes `tune.trials` and `tune.checks`, so that an extended study keeps its cache key.
    """
    pretrain_request = build_pretrain_request(config, dataset, resolver)
    inputs = {
        f"variant {index}": resolver(model).lineage
        for index, model in enumerate(TUNE.list_varied_models(config))
    }
    method_settings = drop_added_defaults(
        config.select_keys(*(f"methods.{name}" for name in SearchSpace(config).methods))
    )
    tune_settings = config.tune.model_dump(
        mode="json", exclude={"trials", "checks"}, exclude_none=True
    )
    settings = {
        **pretrain_request.config,
        **method_settings,
        "tune": tune_settings | {"objective": objective},
    }
    return JobRequest(
        "tune",
        f"tune-{pretrain_request.name}",
        settings,
        {**pretrain_request.inputs, **inputs},
        pretrain_request.version_tag,
    )


@dataclass(frozen=True)
class _TuningJob:
    """Runs a study's remaining trials and verifies the best. It is pickled for each worker."""

    study: Study
    identity: StudyIdentity
    data: Path
    base_config: Config  # the user's config, which best.yaml is derived from
    objective: str
    workers: int
    resolver: ModelResolver

    def run_study(self, run: Run) -> None:
        study, trial_count = self.study, self.study.config.tune.trials
        run.update(study_identity=dict(self.identity), study_name=study.name)
        finished_count = sum(trial.state.is_finished() for trial in study.load_trials())
        logger.info(
            f"Study {study.name} in {study.storage}: "
            f"{finished_count} of {trial_count} trials are finished."
        )
        worker_count = max(1, min(self.workers, trial_count - finished_count))
        run_jobs([partial(self._run_worker, run.folder)] * worker_count, self.workers)
        trials = study.load_trials()
        if not (ranked_trials := rank_trials(trials)):
            raise WarplabError("Every trial failed; see the errors above.")
        if len(trials) < trial_count:
            logger.info(f"tune.space is exhausted after {len(trials)} distinct trials.")
        if study.config.tune.checks and ranked_trials[0].number:  # trial 0 is the current config
            verification = self._verify_trial(ranked_trials[0], len(trials), run.folder)
            write_results(run.folder, self.base_config, self.objective, trials, verification)

    def _run_worker(self, run_directory: Path) -> None:
        dataset = Dataset.open(self.data, self.study.config.subset)

        def score_trial(number: int, config: Config, should_prune: PruningCallback) -> Run:
            out = run_directory / "trials" / f"{number:04}"
            return run_trial(
                config,
                dataset,
                out,
                should_prune,
                score_baselines=number == 0,
                resolver=self.resolver,
            )

        on_progress = partial(write_results, run_directory, self.base_config, self.objective)
        self.study.run_trials(score_trial, on_progress)

    def _verify_trial(
        self, trial: FrozenTrial, trial_count: int, run_directory: Path
    ) -> TrialVerification:
        return TrialVerification.run(
            self.study.config,
            trial.number,
            trial.user_attrs["settings"],
            candidate_count=trial_count if self.objective == "knn" else 1,
            data=self.data,
            output_directory=run_directory / "checks",
            workers=self.workers,
            resolver=self.resolver,
        )
