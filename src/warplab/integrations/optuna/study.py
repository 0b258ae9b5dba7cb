"""An Optuna study whose trials run on any number of workers and machines."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import optuna
from optuna.pruners import NopPruner, SuccessiveHalvingPruner
from optuna.storages import RDBStorage
from optuna.trial import FrozenTrial, TrialState

from warplab.core.config.loading import apply_overrides
from warplab.core.config.schema import Config
from warplab.core.errors import WarplabError
from warplab.core.runs import Run
from warplab.experiments.jobs.trial import PruningCallback
from warplab.integrations.optuna.sampling import sample_parameters
from warplab.integrations.optuna.space import SearchSpace
from warplab.integrations.optuna.storage import Storage
from warplab.integrations.optuna.verbosity import suppress_optuna_info

logger = logging.getLogger(__name__)


TrialScorer = Callable[[int, Config, PruningCallback], Run]  # the int is the trial number
# Values that must match for scores to be comparable. Each key describes a mismatch.
StudyIdentity = Mapping[str, str]
POLL_INTERVAL_SECONDS = 0.5
MAX_KILLS = 5  # at the same step; the trial is then assumed to run out of memory


def validate_study_identity(
    subject: str, stored: StudyIdentity, expected: StudyIdentity, hint: str
) -> None:
    for difference, value in expected.items():
        if stored.get(difference) != value:
            raise WarplabError(f"{subject} was started with {difference}; restore that, or {hint}.")


@dataclass(frozen=True)
class Study:
    """A study's name, storage and config. It is picklable, so it can be sent to a worker."""

    name: str
    storage: Storage
    config: Config

    def create_or_validate(self, identity: StudyIdentity) -> None:
        """Create the study, or check that `identity` matches the stored one."""
        with self._open_study() as (study, _), self.storage.lock(self.name):
            if not study.user_attrs and not study.trials:
                study.set_user_attr("identity", identity)
            stored_identity = study.user_attrs.get("identity", {})
            validate_study_identity(
                f"Study {self.name}", stored_identity, identity, "choose another --study"
            )

    def load_trials(self) -> list[FrozenTrial]:
        with self._open_study() as (study, _), self.storage.lock(self.name):
            return study.trials

    def run_trials(
        self, score_trial: TrialScorer, on_progress: Callable[[list[FrozenTrial]], None]
    ) -> None:
        """Run trials until the study has `config.tune.trials` finished ones or exhausts its space.

        `on_progress` is called with all trials at the start and whenever more have finished.
        """
        space, reported_count = SearchSpace(self.config), -1
        with self._open_study() as (study, database):
            while True:
                with ExitStack() as stack:
                    with self.storage.lock(self.name):
                        self._requeue_killed_trials(study, database)
                        trials = study.get_trials(deepcopy=False)
                        finished_count = sum(trial.state.is_finished() for trial in trials)
                        if finished_count != reported_count:
                            on_progress(trials)
                            reported_count = finished_count
                        trial = self._ask_next_trial(study, space, trials)
                        if trial:
                            stack.enter_context(self.storage.lock(self.name, trial.number))
                    if trial:
                        self._run_trial(trial, score_trial, database)
                    elif finished_count == len(trials):
                        return
                    else:  # another worker may be killed, and its trial requeued
                        time.sleep(POLL_INTERVAL_SECONDS)

    @contextmanager
    def _open_study(self) -> Iterator[tuple[optuna.Study, RDBStorage]]:
        halving_pruner = SuccessiveHalvingPruner(min_resource=1, reduction_factor=2)
        with suppress_optuna_info(), self.storage.connect() as database:
            with self.storage.lock(self.name):
                study = optuna.create_study(
                    storage=database,
                    study_name=self.name,
                    direction="maximize",
                    pruner=halving_pruner if self.config.tune.prune else NopPruner(),
                    load_if_exists=True,
                )
            yield study, database

    def _ask_next_trial(
        self, study: optuna.Study, space: SearchSpace, trials: list[FrozenTrial]
    ) -> optuna.Trial | None:
        if any(trial.state == TrialState.WAITING for trial in trials):
            return study.ask()
        if len(trials) >= self.config.tune.trials:
            return None
        if (overrides := sample_parameters(self.config, space, trials)) is None:
            return None
        parameters = space.get_parameters(overrides)
        study.add_trial(  # one transaction, so a kill cannot leave a trial without settings
            optuna.create_trial(
                state=TrialState.WAITING,
                params=parameters,
                distributions={name: space.distributions[name] for name in parameters},
                user_attrs={"settings": overrides},
            )
        )
        return study.ask()

    def _requeue_killed_trials(self, study: optuna.Study, database: RDBStorage) -> None:
        """Requeue killed trials. They keep their number, and therefore their checkpoint."""
        for running_trial in study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
            with self.storage.lock(self.name, running_trial.number, wait=False) as is_acquired:
                trial_id = self._get_trial_id(database, running_trial.number)
                trial = database.get_trial(trial_id)  # it may have finished in the meantime
                if not is_acquired or trial.state != TrialState.RUNNING:
                    continue
                killed_steps = [*trial.user_attrs.get("kills", []), trial.last_step]
                database.set_trial_user_attr(trial_id, "kills", killed_steps)
                if killed_steps.count(trial.last_step) < MAX_KILLS:
                    logger.info(f"Trial {trial.number} was killed, and will be resumed.")
                    database.set_trial_state_values(trial_id, TrialState.WAITING)
                else:
                    reason = (
                        f"Its process was killed {MAX_KILLS} times, probably for lack of memory."
                    )
                    self._fail_trial(database, trial.number, reason)

    def _run_trial(
        self, trial: optuna.Trial, score_trial: TrialScorer, database: RDBStorage
    ) -> None:
        trial_id = self._get_trial_id(database, trial.number)
        reported_steps = set(database.get_trial(trial_id).intermediate_values)

        def should_prune(step: int, value: float) -> bool:
            if step not in reported_steps:  # a resumed trial can repeat a step
                trial.report(value, step)
            # Trial 0 is the baseline for the best trial, so it is never pruned.
            return trial.should_prune() and trial.number > 0

        try:
            run = score_trial(
                trial.number,
                apply_overrides(self.config, trial.user_attrs["settings"]),
                should_prune,
            )
        except WarplabError as error:
            return self._fail_trial(database, trial.number, str(error))
        except (KeyboardInterrupt, SystemExit, OSError):  # not caused by the trial's settings
            database.set_trial_state_values(trial_id, TrialState.WAITING)
            raise
        trial.set_user_attr("metrics", run.metrics)
        trial.set_user_attr("details", run.details.to_stored())
        metrics, pruned = run.trial_metrics, run.record.pruned
        state = TrialState.PRUNED if pruned else TrialState.COMPLETE
        database.set_trial_state_values(trial_id, state, [metrics.score])
        outcome = f"pruned at {metrics.progress:.0%}" if pruned else "complete"
        logger.info(f"Trial {trial.number}: {metrics.score:.2f}, {outcome}.")

    def _fail_trial(self, database: RDBStorage, number: int, reason: str) -> None:
        logger.warning(f"Trial {number} failed. {reason}")
        database.set_trial_user_attr(self._get_trial_id(database, number), "error", reason)
        database.set_trial_state_values(self._get_trial_id(database, number), TrialState.FAIL)

    def _get_trial_id(self, database: RDBStorage, number: int) -> int:
        study_id = database.get_study_id_from_name(self.name)
        return database.get_trial_id_from_study_id_trial_number(study_id, number)
