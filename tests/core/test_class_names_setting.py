"""The forms of `data.class_names` in YAML, in `--set` and in Python."""

from pathlib import Path

import numpy as np
import pytest

from warplab.core.config.job_specs import PREPARE
from warplab.core.config.loading import apply_overrides, load_config
from warplab.core.errors import WarplabError


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("null", None),
        ("[0, 1]", ["0", "1"]),
        ("[07, 1.10, 1e3, 0x1F, 2024-13-01]", ["07", "1.10", "1e3", "0x1F", "2024-13-01"]),
        ("[yes, no, true, False, null]", ["yes", "no", "true", "False", "null"]),
        ("[' great  dane ', 猫, cafe\u0301]", ["great dane", "猫", "caf\u00e9"]),
        ("[a, A]", ["a", "A"]),
        ("cat, dog", ["cat", "dog"]),
        ("{07: ' a  tile ', null: null, true: ''}", {"07": "a tile", "null": None, "true": None}),
    ],
)
def test_class_names_are_read_as_written(text, expected):
    configs = [load_config([f"data.class_names={text}"])]
    for template in ("data:\n  class_names: {}\n", "data.class_names: {}\n"):
        Path("params.yaml").write_text(template.format(text), "utf-8")
        configs.append(load_config())
    configs.append(apply_overrides(configs[0]))
    assert [config.data.class_names for config in configs] == [expected] * 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[cat]", "data.class_names has only the class 'cat'; list at least 2"),
        ("cat dog", "only the class 'cat dog'"),
        ("[]", "has no class"),
        ("[cat, dog, ' cat']", "'cat' more than once"),
        ("{cat: a, cat: b}", "duplicate key"),
        ("[cat, Cat]", "'Cat' and 'cat', which differ only by case"),
        ("cat,dog,", "an empty name"),
        ("[free: no defect, crack]", "not a string or an integer; use a list"),
        ("{cat: 0, dog: 1}", "gives 'cat' the description 0"),
        ("3", "has the type int"),
        ("'[cat, dog]'", "without brackets"),
    ],
)
def test_invalid_class_names_error_names_cause(text, message):
    with pytest.raises(WarplabError, match=message):
        load_config([f"data.class_names={text}"])


@pytest.mark.parametrize(
    "names", [(3, "1"), np.array([3, 1]), [np.int64(3), np.str_("1")], {3: "", 1: ""}.keys()]
)
def test_python_containers_keep_their_order(names):
    assert load_config({"data.class_names": names}).data.class_names == ["3", "1"]


@pytest.mark.parametrize("names", [{"cat", "dog"}, ["cat", None], np.linspace(0, 1, 99)])
def test_invalid_python_values_give_single_line_error(names):
    with pytest.raises(WarplabError, match=r"^data\.class_names has [^\n]*$"):
        load_config({"data.class_names": names})


def test_later_layer_replaces_the_mapping_or_one_description():
    Path("params.yaml").write_text("data: {class_names: {free: no defect, crack: null}}")
    assert load_config(["data.class_names={a: b, c}"]).data.class_names == {"a": "b", "c": None}
    config = load_config(["data.class_names.crack=a thin line"])
    assert config.data.class_names == {"free": "no defect", "crack": "a thin line"}


def test_default_is_omitted_from_the_cache_key():
    assert "class_names" not in PREPARE.select_settings(load_config())["data"]
