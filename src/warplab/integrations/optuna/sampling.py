"""Sample the hyperparameters of a new trial."""

from collections.abc import Sequence

import optuna
from optuna.samplers import RandomSampler, TPESampler
from optuna.trial import FrozenTrial

from warplab.core.config.schema import Config
from warplab.core.hashing import hash_json
from warplab.integrations.optuna.space import Overrides, SearchSpace, are_overrides_valid

STARTUP_TRIALS = 8  # random trials before TPE starts to model the scores
# TPE tends to repeat a good point, so later attempts sample at random to find untried ones.
MAX_TPE_ATTEMPTS, MAX_ATTEMPTS = 8, 500


def sample_parameters(
    config: Config, space: SearchSpace, previous_trials: Sequence[FrozenTrial]
) -> Overrides | None:
    """Return valid overrides that no previous trial used, or None if the space is exhausted.

    Sampling uses an in-memory copy of the study, so rejected samples leave no trial.
    """
    if not previous_trials:
        return space.current_values
    # A single seed per study would repeat its first samples whenever the study is resumed.
    seed = int(hash_json([config.seed, len(previous_trials)]), 16) % 2**32
    study_copy = optuna.create_study(direction="maximize")
    study_copy.add_trials(previous_trials)
    random_sampler = RandomSampler(seed)
    tpe_sampler = TPESampler(seed=seed, n_startup_trials=STARTUP_TRIALS, multivariate=False)
    previous_overrides = [trial.user_attrs["settings"] for trial in previous_trials]
    for attempt in range(MAX_ATTEMPTS):
        study_copy.sampler = (
            tpe_sampler
            if config.tune.sampler == "tpe" and attempt < MAX_TPE_ATTEMPTS
            else random_sampler
        )
        overrides = space.suggest_overrides(study_copy.ask())
        if overrides not in previous_overrides and are_overrides_valid(config, overrides):
            return overrides
    return None
