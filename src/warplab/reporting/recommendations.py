"""The report's summary: the champion or best model, its comparison with baselines, next steps."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from warplab.core.model_selection import get_selection_split, select_by_score
from warplab.core.results import CV
from warplab.core.runs import Run
from warplab.reporting.next_steps import (
    NextStep,
    deduplicate_steps,
    suggest_evaluation,
    suggest_improvements,
    suggest_inference,
    suggest_registration,
)
from warplab.reporting.result_tables import build_run_tables
from warplab.reporting.run_groups import (
    SeedRuns,
    get_foundation_name,
    get_model_kind,
    get_model_name,
    get_unique_model_name,
    group_comparable_runs,
)
from warplab.reporting.score_text import average_over_seeds, describe_scores, uses_no_labels


class Champion(NamedTuple):
    """The version of a registered model that has the alias `champion`."""

    name: str
    version: int
    weights_hash: str
    is_classifier: bool
    reason: str  # why it was promoted
    dataset_hashes: Collection[str]  # of the datasets used to evaluate any version of `name`

    def matches_dataset(self, run: Run) -> bool:
        """Return whether the champion applies to the dataset of `run`.

        One encoder can be registered for several datasets.
        """
        dataset_hash = run.record.lineage.get_data().hash
        return not self.dataset_hashes or dataset_hash in self.dataset_hashes

    @property
    def kind(self) -> str:
        return "classifier" if self.is_classifier else "encoder"

    @property
    def uri(self) -> str:
        return f"models:/{self.name}@champion"


class RegistryStatus(NamedTuple):
    champions: Sequence[Champion] = ()
    message: str = ""  # a sentence on how to open the runs, or why MLflow was not queried
    is_known: bool = True  # false if the registry was unreachable or was not queried
    registration_enabled: bool = True  # false in a pipeline run that must not register


@dataclass(frozen=True)
class Recommendation:
    title: str
    lines: Sequence[str] = ()
    steps: Sequence[NextStep] = ()


ModelSummary = tuple[Recommendation, list[NextStep]]


def build_recommendations(
    runs: Sequence[Run], registry: RegistryStatus | None = None
) -> list[Recommendation]:
    """Return summaries of the classifiers, then the encoders and other runs, then next steps.

    If `registry` is None, the model registry's state is not mentioned.
    """
    runs = [run for run in runs if run.record.status == "finished"]
    recommendations: list[Recommendation] = []
    steps: list[NextStep] = []
    for kind in ("classifier", "encoder"):
        for recommendation, model_steps in _summarize_models(kind, runs, registry):
            recommendations.append(recommendation)
            steps += model_steps
        if kind == "classifier":
            for run in filter(_is_unscored_classifier, runs):
                title = f"The classifier {get_model_name(run)}"
                recommendations.append(Recommendation(title, describe_scores([run.scores])))
                if uses_no_labels(run.scores):
                    steps += [] if steps else [suggest_inference(str(run.folder), kind)]
                    steps += suggest_improvements([run], [])
    for run in runs:
        recommendations += _summarize_ungrouped_run(run)
    if not recommendations and runs and runs[0].record.command == "pretrain":
        steps.append(suggest_evaluation(runs[0]))
    if registry and registry.message:
        steps.append(NextStep(registry.message))
    if steps:
        recommendations.append(Recommendation("Next steps", steps=deduplicate_steps(steps)))
    return recommendations


def _summarize_models(
    kind: str, runs: Sequence[Run], registry: RegistryStatus | None
) -> list[ModelSummary]:
    """Summarize the champions of `kind`, or else the best model of each comparable group."""
    groups = group_comparable_runs([run for run in runs if get_model_kind(run) == kind])
    champions = [
        champion
        for champion in (registry.champions if registry else ())
        if champion.kind == kind and any(map(champion.matches_dataset, runs))
    ]
    if champions:
        return [_summarize_champion(champion, groups, runs) for champion in champions]
    return [_summarize_best_model(group, registry) for group in groups]


def _summarize_champion(
    champion: Champion, groups: Sequence[Sequence[SeedRuns]], runs: Sequence[Run]
) -> ModelSummary:
    reason = champion.reason or "The reason for its promotion is not recorded."
    version_text = f"It is version {champion.version} of {champion.name}. {reason}"
    inference_step = suggest_inference(champion.uri, champion.kind)
    for group in groups:
        if not champion.matches_dataset(group[0][0]):
            continue
        # Any single run could have been selected, so each seed is a separate candidate.
        candidates = [[run] for seeds in group for run in seeds]
        for (run,) in candidates:
            if run.weights_hash == champion.weights_hash:
                title = f"The champion {champion.kind} is {get_unique_model_name(run, group)}"
                lines = [*_describe_model([run], candidates), version_text]
                steps = [inference_step, *suggest_improvements([run], candidates)]
                return Recommendation(title, lines), steps
    is_unscored = any(
        run.weights_hash == champion.weights_hash and not run.scores.values for run in runs
    )
    score_text = "It has no score." if is_unscored else "None of these runs evaluated it."
    title = f"The champion {champion.kind} is {champion.uri}"
    return Recommendation(title, [version_text, score_text]), [inference_step]


def _summarize_best_model(
    group: Sequence[SeedRuns], registry: RegistryStatus | None
) -> ModelSummary:
    seeds = _select_best_model(group)
    run = seeds[0]
    kind, name = get_model_kind(run), get_unique_model_name(run, group)
    title = f"The {kind} {name}"
    if len(group) > 1 and (split := get_selection_split(run.scores.values)):
        criterion = "cross-validation" if split == CV else "validation"
        title = f"The best of {len(group)} {kind}s by {criterion} accuracy is {name}"
    lines = _describe_model(seeds, group)
    if registry and registry.is_known:
        lines.append(f"No {kind} of these runs is registered in MLflow for this dataset.")
    steps = list(suggest_improvements(seeds, group))
    if registry is None or registry.registration_enabled:
        if kind == "classifier":
            steps.insert(0, suggest_inference(str(run.folder), kind))
        steps += suggest_registration(group)
    return Recommendation(title, lines), steps


def _select_best_model(group: Sequence[SeedRuns]) -> SeedRuns:
    """Return the model with the best validation or cross-validation score, else the first.

    Test scores are never used for selection.
    """
    first_results = group[0][0].scores

    def get_mean_score(seeds: SeedRuns, split: str) -> float | None:
        estimate = average_over_seeds([run.scores for run in seeds], split, first_results.probe)
        return estimate.value if estimate else None

    return select_by_score(group, first_results.values, get_mean_score)


def _describe_model(seeds: SeedRuns, candidates: Sequence[SeedRuns]) -> list[str]:
    return describe_scores(
        [run.scores for run in seeds],
        [[run.scores for run in model_runs] for model_runs in candidates],
        get_foundation_name(seeds[0]),
    )


def _is_unscored_classifier(run: Run) -> bool:
    return run.record.command == "transfer" and not run.scores.values


def _summarize_ungrouped_run(run: Run) -> Iterator[Recommendation]:
    """Yield the summary of a grid or a study."""
    if run.record.command not in ("pretrain", "evaluate", "transfer"):
        for table in build_run_tables(run):
            if table.conclusion:
                yield Recommendation(table.conclusion[0], table.conclusion[1:])
