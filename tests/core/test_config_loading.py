from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warplab.core.config.loading import RECIPES, list_config_keys, load_config
from warplab.core.config.schema import Config
from warplab.core.errors import WarplabError

hypothesis_settings = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def test_config_layers_apply_in_precedence_order():
    Path("params.yaml").write_text("seed: 1\npretrain: {epochs: 1, lr: 1, batch_size: 8}\n")
    Path("mine.yaml").write_text("pretrain: {epochs: 3, lr: 1e-2}\n")
    config = load_config(["pretrain.epochs=4"], "paper", "mine.yaml")
    pretrain = config.pretrain
    assert (config.seed, pretrain.batch_size, pretrain.lr, pretrain.epochs) == (1, 256, 0.01, 4)


def test_last_training_duration_setting_takes_precedence():
    Path("params.yaml").write_text("pretrain: {minutes: 5}\n")
    assert load_config().pretrain.minutes == 5
    assert load_config(["pretrain.epochs=2"]).pretrain.minutes is None
    assert load_config(["pretrain.minutes=1", "pretrain.epochs=2"]).pretrain.minutes is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_windows_encodings_and_line_endings_are_read(encoding):
    Path("params.yaml").write_text("# λ\r\npretrain:\r\n  lr: 1e-3\r\nmethods:\r\n", encoding)
    assert load_config().pretrain.lr == 0.001


@pytest.mark.parametrize("path", ["2024", "scans #2", "a: b", "C:\\images", "true"])
def test_path_overrides_are_parsed_as_strings(path):
    assert load_config([f"data.source={path}"]).data.source == path


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("pretrain.epoch=3", "no setting pretrain.epoch; did you mean pretrain.epochs"),
        ("methods.frozen=0", "it has no settings"),
        ("methods.decoupling.lamda_n=0", "did you mean methods.decoupling.lambda_n"),
        ("backbone=nin", "did you mean pretrain.backbone"),
        ("pretrain.epochs=0", "pretrain.epochs is 0, but should be greater than 0"),
        ("pretrain.epochs=true", "pretrain.epochs is True"),
        ("pretrain.lr=.nan", "pretrain.lr is nan"),
        ("pretrain.lr=0,1", "pretrain.lr is '0,1'"),
        ("pretrain.backbone=wrn-41-2", "D one of 10, 16"),
        ("pretrain=3", "pretrain is a section"),
        ("methods.regression={rotation: 0, translation: 0, scale: 0}", "needs one transform"),
        ("evaluate.shots=[1, 0]", "evaluate.shots.1 is 0"),
        ("seed", "key=value"),
    ],
)
def test_invalid_override_error_names_cause(assignment, message):
    with pytest.raises(WarplabError, match=message):
        load_config([assignment])


@pytest.mark.parametrize("text", ["seed: 1\nseed: 2\n", "pretrain:\n\tlr: 1\n", "- seed\n"])
def test_invalid_yaml_error_names_file(text):
    Path("params.yaml").write_text(text)
    with pytest.raises(WarplabError, match=r"params\.yaml"):
        load_config()


@pytest.mark.parametrize("recipe", sorted(file.stem for file in RECIPES.iterdir()))
def test_every_recipe_differs_from_default_config(recipe):
    assert load_config(recipe=recipe) != Config()


@hypothesis_settings
@given(st.sampled_from(list(list_config_keys(Config()))), st.text(max_size=12))
def test_arbitrary_override_gives_valid_config_or_single_line_error(key, text):
    try:
        config = load_config([f"{key}={text}"])
    except WarplabError as error:
        assert "\n" not in str(error)
    else:
        assert Config.model_validate(config.model_dump()) == config


@hypothesis_settings
@given(st.floats(1e-9, 1e3))
def test_float_overrides_round_trip_in_repr_and_scientific_notation(value):
    for text in (repr(value), f"{value:.17e}"):
        assert load_config([f"pretrain.lr={text}"]).pretrain.lr == value
