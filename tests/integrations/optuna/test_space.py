"""Search spaces and parameter sampling, without training."""

from typing import get_args

import optuna
import pytest

from warplab.core.config.loading import apply_overrides, load_config
from warplab.core.config.methods import MethodName
from warplab.core.errors import WarplabError
from warplab.integrations.optuna.sampling import sample_parameters
from warplab.integrations.optuna.space import SearchSpace, apply_default_space

REGRESSION = {"pretrain.method": "regression"}
ROTATION = "methods.regression.rotation"


def run_search(overrides, count, score=lambda settings: 0.0):
    """Return the settings of up to `count` sequential trials."""
    config = apply_default_space(load_config(REGRESSION | overrides), has_color=True)
    space, trials = SearchSpace(config), []
    while (
        len(trials) < count and (settings := sample_parameters(config, space, trials)) is not None
    ):
        params = space.get_parameters(settings)
        trials.append(
            optuna.create_trial(
                params=params,
                distributions={name: space.distributions[name] for name in params},
                user_attrs={"settings": settings},
                value=score(settings),
            )
        )
    return [trial.user_attrs["settings"] for trial in trials]


@pytest.mark.parametrize("method", get_args(MethodName))
def test_default_spaces_start_at_current_settings_and_have_no_duplicates(method):
    config = load_config({"pretrain.method": method})
    count = 4 if method == "frozen" else 10  # its space has only image sizes
    samples = [
        apply_overrides(config, sample) for sample in run_search({"pretrain.method": method}, count)
    ]
    assert samples[0] == config
    assert len({sample.model_dump_json() for sample in samples}) == count


def test_grayscale_images_have_no_color_dimensions():
    color_space, grayscale_space = (
        apply_default_space(load_config(REGRESSION), has_color).tune.space
        for has_color in (True, False)
    )
    assert {key.rpartition(".")[2] for key in color_space.keys() - grayscale_space} == {
        "hue",
        "saturation",
    }


def test_finite_space_samples_each_valid_point_once():
    space = {ROTATION: [0, 90], "methods.regression.translation": [0, 4]}
    samples = run_search({"tune.space": space, "methods.regression.scale": 0}, 10)
    points = [tuple(sample.values()) for sample in samples]
    assert points[0] == (180, 10)  # the current settings, although outside the space
    assert sorted(points[1:]) == [(0, 4), (90, 0), (90, 4)]  # (0, 0) leaves nothing to regress


def test_ranges_follow_the_type_of_their_setting():
    space = {
        "pretrain.batch_size": {"low": 8, "high": 64, "log": True},
        ROTATION: {"low": 10, "high": 20, "or_zero": True},
    }
    first, *rest = run_search({"tune.space": space}, 12)
    assert first["pretrain.batch_size"] == "auto"
    assert all(sample["pretrain.batch_size"] in range(8, 65) for sample in rest)
    angles = [sample[ROTATION] for sample in rest]
    assert 0 in angles
    assert all(angle == 0 or 10 <= angle <= 20 for angle in angles)
    assert any(angle % 1 for angle in angles)


def test_tpe_converges_closer_to_optimum_than_random_search():
    def compute_error(settings):
        return abs(settings[ROTATION] - 40)

    def sum_late_errors(sampler):
        overrides = {"tune.space": {ROTATION: {"low": 1, "high": 180}}, "tune.sampler": sampler}
        return sum(
            map(
                compute_error,
                run_search(overrides, 30, lambda settings: -compute_error(settings))[15:],
            )
        )

    assert sum_late_errors("tpe") < 0.7 * sum_late_errors("random")


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"methods.regression.rotaton": [1]}, f"did you mean {ROTATION}"),
        ({ROTATION: {"low": 10, "high": 400}}, "less than or equal to 180"),
        ({ROTATION: {"low": 9, "high": 3}}, "below its high"),
        ({ROTATION: {"low": 0, "high": 3, "log": True}}, "or_zero"),
        ({ROTATION: {"low": 1}}, "a list of choices, or a range"),
        ({ROTATION: []}, "a list of choices, or a range"),
        ({"methods.simclr.tau": [0.1]}, "set pretrain.method=simclr"),
        ({"evaluate.k": [1, 5]}, "only keys under pretrain and methods"),
        ({"ablate.grid.x": [1]}, "tune.space"),
        ({"methods.regression": [None]}, "tune.space"),
    ],
)
def test_invalid_space_raises_descriptive_error(space, message):
    with pytest.raises(WarplabError, match=message):
        SearchSpace(load_config({"tune.space": space}))
