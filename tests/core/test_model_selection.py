"""The rule for selecting one of several scored models."""

import pytest

from warplab.core.model_selection import select_best, select_by_score

SCORES = {
    "first": {"val": 50, "cv": 50, "test": 50},
    "unscored": {},
    "best on test": {"val": 40, "cv": 40, "test": 99},
    "best on cv": {"val": 60, "cv": 80, "test": 10},
    "best on val": {"val": 70, "cv": 60, "test": 10},
    "tied": {"val": 70, "cv": 80, "test": 20},
}


@pytest.mark.parametrize(
    ("splits", "expected"),
    [
        (["test", "cv", "val"], "best on val"),
        (["test", "cv"], "best on cv"),
        (["test"], "first"),
        ([], "first"),
    ],
)
def test_selects_by_val_then_cv_and_never_by_test(splits, expected):
    selected = select_by_score(list(SCORES), splits, lambda name, split: SCORES[name].get(split))
    assert selected == expected


def test_each_challenger_is_compared_with_the_best_so_far():
    wins = {("b", "a"), ("c", "a"), ("d", "b")}
    assert select_best("abcd", lambda challenger, best: (challenger, best) in wins) == "d"
    assert select_best("acbd", lambda challenger, best: (challenger, best) in wins) == "c"
