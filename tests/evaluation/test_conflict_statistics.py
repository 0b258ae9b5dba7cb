"""Detection of systematic conflicts between new and earlier labels from confusion counts."""

from collections import Counter

import pytest

from warplab.evaluation.conflict_statistics import (
    find_prediction_conflicts,
    find_relabeling_conflicts,
)

ACCURATE = {"aa": 10, "bb": 10, "cc": 10}


def make_confusion(counts):
    return Counter({tuple(pair): count for pair, count in counts.items()})


@pytest.mark.parametrize(
    ("earlier", "new", "expected"),
    [
        pytest.param(ACCURATE, {"ab": 3, "ba": 2, "cc": 9}, {"ab", "ba"}, id="swap"),
        pytest.param(ACCURATE, {"ab": 8, "aa": 1, "bb": 9}, {"ab"}, id="one class"),
        pytest.param(ACCURATE, {"ab": 2, "bc": 2, "ca": 2}, {"ab", "bc", "ca"}, id="shift"),
        pytest.param(ACCURATE, {"ab": 35, "aa": 65, "ba": 35, "bb": 65}, set(), id="hard images"),
        pytest.param(ACCURATE, {"ab": 10, "aa": 10, "ba": 10, "bb": 10}, {"ab", "ba"}, id="half"),
        pytest.param(ACCURATE, {"ab": 1, "bb": 5, "cc": 5}, set(), id="one error"),
        pytest.param({"bb": 50, "ab": 4, "aa": 1}, {"ab": 27, "aa": 3}, set(), id="rare class"),
        pytest.param(ACCURATE, {}, set(), id="no new label"),
    ],
)
def test_only_systematic_errors_beyond_the_earlier_rate_are_conflicts(earlier, new, expected):
    conflicts = find_prediction_conflicts(make_confusion(earlier), make_confusion(new))
    assert {conflict.label + conflict.expected for conflict in conflicts} == expected


@pytest.mark.parametrize(
    ("changes", "class_size", "is_conflict"),
    [({"ab": 3, "ba": 3}, 6, True), ({"ab": 3, "ba": 3}, 30, False), ({"ab": 2}, 3, False)],
)
def test_relabeling_is_a_conflict_from_five_labels_and_a_third_of_a_class(
    changes, class_size, is_conflict
):
    sizes = dict.fromkeys("ab", class_size)
    assert bool(find_relabeling_conflicts(make_confusion(changes), sizes)) == is_conflict
