"""The champion/challenger comparison: decide which version gets the champion alias, and why."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from mlflow.entities.model_registry import ModelVersion

from warplab.experiments.label_conflicts import describe_conflicts, find_label_conflicts
from warplab.experiments.model_comparison import (
    describe_comparison,
    describe_corrected_estimate,
    describe_label_changes,
    select_best_model,
)
from warplab.experiments.model_scoring import score_model
from warplab.experiments.scored_model import ScoredModel
from warplab.integrations.mlflow.registry import (
    MANUAL_PROMOTION_REASON,
    REASON_TAG,
    REJECTED_TAG,
    RegisteredModel,
)
from warplab.models.resolver import ModelResolver


@dataclass(frozen=True)
class Decision:
    reason: str = ""  # why the champion has the alias
    rejection: str = ""  # why the best challenger's labels block its promotion
    held_back: ScoredModel | None = None  # the challenger that beats a manually promoted champion


class ChampionSelection:
    """Compares `challengers` with the champion of `model`, and moves the alias."""

    def __init__(
        self,
        model: RegisteredModel,
        challengers: dict[ScoredModel, ModelVersion],
        device: torch.device,
    ) -> None:
        self.model, self.device = model, device
        self.challengers = list(challengers)
        self.versions = dict(challengers)  # also gets the champion's, once that is scored
        self.comparison, measure = self.challengers[0].comparison, self.challengers[0].metric_name
        self.score_tag = f"{self.comparison.split}_{measure}.{self.comparison.data.info.hash}"

    def promote_manually(self) -> Decision:
        """Promote the best challenger, whatever the champion's score."""
        self._write_score_tags()
        if not (best := select_best_model(self.challengers)):
            return Decision()
        self.model.promote(self.versions[best])
        return Decision(MANUAL_PROMOTION_REASON)

    def promote_by_score(self, accept_labels: bool) -> Decision:
        """Promote the best challenger if it beats the champion and nothing blocks that."""
        win_tokens = self.model.get_win_tokens()  # read first, to detect concurrent promotions
        champion = self._score_champion()
        self._write_score_tags()
        if not (best := select_best_model(self.challengers, champion)):
            return Decision()

        rejection = ""
        if champion and best is not champion and not accept_labels:
            rejection = self._check_label_conflicts(best, champion)
        if champion and self.model.is_set_manually(self.versions[champion]):
            held_back = None if rejection or best is champion else best
            return Decision(MANUAL_PROMOTION_REASON, rejection, held_back)
        if rejection:
            return Decision(rejection=rejection)

        best_version, reason = self.versions[best], self._describe_selection(best)
        was_compared = any(best.compare_with(other) for other in self.versions if other is not best)
        if best is not champion or was_compared:
            self.model.set_version_tag(best_version, REASON_TAG, reason)
        if best is not champion:
            self.model.promote_best(best_version, self.score_tag, win_tokens)
        if not self.model.is_champion(best_version):
            return Decision("It was promoted by a concurrent registration.")
        return Decision(
            f"{reason} {describe_corrected_estimate(best, list(self.versions))}".strip()
        )

    def describe_outdated_champion(self, champion_number: int | None) -> str:
        """Return how the champion's labels differ from the dataset's, or "" if that is harmless."""
        for candidate, version in self.versions.items():
            changes = candidate.label_changes
            if int(version.version) == champion_number and changes and changes.format_summary():
                is_subset_by_design = candidate.is_fitted_on_data and not any(changes.staleness)
                return "" if is_subset_by_design else f"The champion {changes.format_summary()}."
        return ""

    def _score_champion(self) -> ScoredModel | None:
        if not (champion_version := self.model.get_champion()):
            return None
        for challenger, version in self.versions.items():
            if version.version == champion_version.version:
                return challenger
        champion = self._score_version(champion_version)
        self.versions[champion] = champion_version
        return champion

    def _score_version(self, version: ModelVersion) -> ScoredModel:
        with TemporaryDirectory() as run_directory:
            self.model.download_run(version, Path(run_directory))
            return score_model(self.comparison, ModelResolver()(run_directory), self.device)

    def _write_score_tags(self) -> None:
        for candidate, version in self.versions.items():
            if score := candidate.estimate_accuracy():
                self.model.set_version_tag(version, self.score_tag, score.value)

    def _check_label_conflicts(self, challenger: ScoredModel, champion: ScoredModel) -> str:
        """Return the message that blocks the promotion of `challenger`, or "" if none does."""
        version, champion_number = self.versions[challenger], str(self.versions[champion].version)
        rejected_versions = [
            other
            for other in self.model.list_versions()
            if other.tags.get(REJECTED_TAG) == champion_number
        ]
        if conflicts := find_label_conflicts(champion, challenger):
            self.model.set_version_tag(version, REJECTED_TAG, champion_number)
        elif rejected_versions:
            # Labels added since the last rejection must not dilute a conflict that remains.
            last_rejected = self._score_version(rejected_versions[-1])
            conflicts = find_label_conflicts(champion, challenger, last_rejected)
        if not conflicts:
            return ""
        command = ["warplab", "register", self.model.get_uri(version)]
        command += ["--data", str(self.comparison.data.folder), "--accept-labels"]
        return (
            f"Version {version.version} was not promoted, because its labels contradict those of "
            f"version {champion_number}: {describe_conflicts(conflicts)}. Correct the labels; or, "
            f"if they are correct, run `{shlex.join(command)}`."
        )

    def _describe_selection(self, best: ScoredModel) -> str:
        numbers = {candidate: version.version for candidate, version in self.versions.items()}
        others = [other for other in numbers if numbers[other] != numbers[best]]
        if not others:
            return "There was no other version to compare it with."
        scores = {
            other: score.value
            for other in others
            if (score := other.estimate_accuracy()) and best.compare_with(other)
        }
        runner_up = max(others, key=lambda other: scores.get(other, -1))
        name = f"version {numbers[runner_up]}"
        label_changes = describe_label_changes(best, runner_up, name)
        comparison = f"{label_changes} {describe_comparison(best, runner_up, name)}".strip()
        if not scores:
            return f"{comparison} Use `--promote` to move the alias manually."
        if len(scores) > 1:
            return f"None of {len(scores)} other versions beat it. {comparison}"
        return comparison
