"""The rule for selecting one of several scored models. Test scores never affect the selection."""

from collections.abc import Callable, Container, Sequence

from warplab.core.results import CV

SELECTION_SPLITS = ("val", CV)  # in order of preference


def get_selection_split(splits: Container[str]) -> str | None:
    """Return the one of `splits` whose scores select models: `val`, else `cv`, else None."""
    return next((split for split in SELECTION_SPLITS if split in splits), None)


def select_best[Model](
    candidates: Sequence[Model], is_better: Callable[[Model, Model], bool]
) -> Model:
    """Return the best of the nonempty `candidates`, or the earliest one on a tie.

    Each candidate in turn replaces the best so far if `is_better(candidate, best)`. The comparison
    need not be transitive, as each pair of models may be compared on different images.
    """
    best, *challengers = candidates
    for challenger in challengers:
        if is_better(challenger, best):
            best = challenger
    return best


def select_by_score[Model](
    candidates: Sequence[Model],
    splits: Container[str],
    get_score: Callable[[Model, str], float | None],
) -> Model:
    """Return the candidate with the highest validation score, or else cross-validation score.

    Args:
        candidates: The models, at least one. The first wins a tie, and is also returned if `splits`
            has neither `val` nor `cv`.
        splits: The names of the splits on which the candidates were scored.
        get_score: Returns a candidate's accuracy on a split, or None, which counts as 0. It is
            never called with `test`.
    """
    split = get_selection_split(splits)
    if split is None or len(candidates) == 1:
        return candidates[0]
    scores = [get_score(candidate, split) or 0.0 for candidate in candidates]
    best_index = select_best(range(len(scores)), lambda index, best: scores[index] > scores[best])
    return candidates[best_index]
