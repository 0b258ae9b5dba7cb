"""Add and download versions of a registered model, and move its champion alias."""

import json
import math
import re
import uuid
from dataclasses import dataclass
from pathlib import Path

from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from mlflow.utils.mlflow_tags import MLFLOW_MODEL_VERSIONS

from warplab.core.errors import WarplabError
from warplab.integrations.mlflow.store import (
    Store,
    fetch_all_pages,
    open_store,
    suppress_already_exists,
)
from warplab.integrations.mlflow.version_files import VersionFiles

CHAMPION_ALIAS = "champion"
WEIGHTS_TAG = "warplab.weights"  # hash of the weights, which identifies duplicate versions
MEASURE_TAG = "warplab.measure"  # "knn" for an encoder, "accuracy" for a classifier
WIN_TOKEN_TAG = "warplab.won"  # a random token, replaced each time the version is promoted by score
# How a version was promoted. A FORMER version that has the alias was given it directly in MLflow.
PROMOTION_TAG, BY_SCORE, MANUAL, FORMER = "warplab.champion", "by score", "by hand", "former"
REASON_TAG = "warplab.reason"  # why the version was promoted, or last kept the alias
REJECTED_TAG = "warplab.rejected_against"  # the champion whose labels this version's contradict
WARNING_TAG = "warplab.warning"  # on a registered model: why its champion is out of date
MANUAL_PROMOTION_REASON = "It was promoted manually, so it stays until the next `--promote`."
MODEL_URI_PATTERN = re.compile(r"models:/([^/@]+)(?:@([\w-]+)|/(\d+|latest))/?")


@dataclass(frozen=True)
class RegisteredModel:
    """A named model in the MLflow model registry."""

    store: Store
    name: str

    def create(self) -> None:
        with suppress_already_exists():
            self.store.client.create_registered_model(self.name)

    def exists(self) -> bool:
        try:
            self.get_aliases()
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False
        return True

    def list_versions(self) -> list[ModelVersion]:
        quote = '"' if "'" in self.name else "'"
        query = f"name = {quote}{self.name}{quote}"
        versions = fetch_all_pages(
            lambda token: self.store.client.search_model_versions(query, page_token=token)
        )
        return sorted(versions, key=lambda version: int(version.version))

    def get_aliases(self) -> dict[str, str]:
        aliases = self.store.client.get_registered_model(self.name).aliases
        return {alias: str(version) for alias, version in aliases.items()}

    def get_champion(self) -> ModelVersion | None:
        version = self.get_aliases().get(CHAMPION_ALIAS)
        return self.store.client.get_model_version(self.name, version) if version else None

    def find_by_weights(self, weights_hash: str) -> ModelVersion | None:
        return next(
            (v for v in self.list_versions() if v.tags.get(WEIGHTS_TAG) == weights_hash), None
        )

    def add_version(
        self,
        model_directory: Path,
        run_directory: Path,
        run_id: str,
        tags: dict[str, str],
        description: str,
    ) -> ModelVersion:
        """Create a version from `model_directory`, or return the one with the same weights."""
        client = self.store.client
        with self.store.lock:
            if existing_version := self.find_by_weights(tags[WEIGHTS_TAG]):
                return existing_version
            # Use a logged model, since `mlflow gc` deletes run artifacts with their run. It keeps
            # a logged model that a version uses, even if the whole experiment was deleted.
            experiment_id = client.get_run(run_id).info.experiment_id
            logged_model = client.create_logged_model(experiment_id, "model", source_run_id=run_id)
            client.log_model_artifacts(logged_model.model_id, str(model_directory))
            files = VersionFiles.open(logged_model.artifact_location, client.tracking_uri)
            files.upload_records(run_directory)
            client.finalize_logged_model(logged_model.model_id, "READY")
            version = client.create_model_version(
                self.name,
                logged_model.artifact_location,
                run_id,
                tags,
                None,
                description,
                model_id=logged_model.model_id,
            )
            # Only a server sets this tag automatically. Without it, the UI shows "Not registered".
            link = json.dumps([{"name": self.name, "version": str(version.version)}])
            client.set_logged_model_tags(logged_model.model_id, {MLFLOW_MODEL_VERSIONS: link})
            return version

    def set_version_tag(self, version: ModelVersion, key: str, value: object) -> None:
        self.store.client.set_model_version_tag(self.name, version.version, key, value)

    def get_warning(self) -> str:
        return str(self.store.client.get_registered_model(self.name).tags.get(WARNING_TAG, ""))

    def set_warning(self, warning: str) -> None:
        if warning:
            self.store.client.set_registered_model_tag(self.name, WARNING_TAG, warning)
        elif self.get_warning():
            self.store.client.delete_registered_model_tag(self.name, WARNING_TAG)

    def promote(self, version: ModelVersion) -> None:
        self._set_champion_alias(version, MANUAL)

    def is_set_manually(self, champion: ModelVersion) -> bool:
        """Return whether `champion` got the alias through `--promote` or directly in MLflow."""
        champion = self.store.client.get_model_version(self.name, champion.version)
        if promotion_type := champion.tags.get(PROMOTION_TAG):
            return bool(promotion_type != BY_SCORE and self.is_champion(champion))
        promoted_numbers = [
            version.version for version in self.list_versions() if WIN_TOKEN_TAG in version.tags
        ]
        return promoted_numbers[-1:] != [champion.version]  # warplab 0.1.0 set only WIN_TOKEN_TAG

    def is_champion(self, version: ModelVersion) -> bool:
        return self.get_aliases().get(CHAMPION_ALIAS) == str(version.version)

    def _set_champion_alias(self, version: ModelVersion, promotion_type: str) -> None:
        """Move the champion alias to `version`, and tag earlier champions as FORMER.

        The tag is written before the alias, so that a concurrent process cannot mistake a promotion
        by score for a manual one.
        """
        with self.store.lock:
            earlier_versions = [
                v for v in self.list_versions() if v.tags.get(PROMOTION_TAG) != FORMER
            ]
            self.set_version_tag(version, PROMOTION_TAG, promotion_type)
            self.store.client.set_registered_model_alias(self.name, CHAMPION_ALIAS, version.version)
            for earlier_version in earlier_versions:
                was_promoted = earlier_version.tags.keys() & {PROMOTION_TAG, WIN_TOKEN_TAG}
                if was_promoted and not self.is_champion(earlier_version):
                    self.set_version_tag(earlier_version, PROMOTION_TAG, FORMER)

    def get_win_tokens(self) -> dict[str, str | None]:
        return {
            version.version: version.tags.get(WIN_TOKEN_TAG) for version in self.list_versions()
        }

    def promote_best(
        self, winner: ModelVersion, score_tag: str, win_tokens: dict[str, str | None]
    ) -> None:
        """Promote `winner`, unless a better version was promoted since `win_tokens` was read.

        MLflow has no compare-and-set. Each process therefore sets the alias, writes a new token,
        and then reads all tokens: of two concurrent processes, at least one sees the other's token
        and restores the better version.
        """
        self._set_champion_alias(winner, BY_SCORE)
        self.set_version_tag(winner, WIN_TOKEN_TAG, uuid.uuid4().hex[:8])
        while champion := self.get_champion():
            concurrent_winners = [
                v
                for v in self.list_versions()
                if v.tags.get(WIN_TOKEN_TAG) != win_tokens.get(v.version)
            ]
            best = max(
                [champion, *concurrent_winners],
                key=lambda v: float(v.tags.get(score_tag, -math.inf)),
            )
            if best is champion:
                return
            self._set_champion_alias(best, BY_SCORE)

    def get_uri(self, version: ModelVersion) -> str:
        return f"models:/{self.name}/{version.version}"

    def open_files(self, version: ModelVersion) -> VersionFiles:
        source = self.store.client.get_model_version_download_uri(self.name, version.version)
        return VersionFiles.open(source, self.store.client.tracking_uri)

    def download_run(self, version: ModelVersion, run_directory: Path) -> None:
        """Download the run's weights and records, without executing or unpickling anything."""
        uri = self.get_uri(version)
        if WEIGHTS_TAG not in version.tags:
            raise WarplabError(f"{uri} was not registered by warplab; choose another model.")
        files = self.open_files(version)
        if not files.list_run_files():
            source = files.model.artifact_uri
            raise WarplabError(f"The files of {uri} are missing from {source}; restore them.")
        files.download_run(run_directory)


def list_versions(store: Store) -> list[ModelVersion]:
    """Return every version that warplab registered in `store`, under any name."""
    query = f"tags.`{WEIGHTS_TAG}` LIKE '%'"
    return fetch_all_pages(
        lambda token: store.client.search_model_versions(query, page_token=token)
    )


def parse_model_name(model: str) -> str | None:
    """Return the registered model name if `model` is a `models:/` URI, else None."""
    return match[1] if (match := MODEL_URI_PATTERN.fullmatch(model)) else None


def download_version(uri: str, run_directory: Path) -> None:
    """Download the files of the run behind the model `uri` into the empty `run_directory`."""
    if not (match := MODEL_URI_PATTERN.fullmatch(uri)):
        raise WarplabError(
            f"{uri} has no version or alias; use models:/NAME@champion or models:/NAME/3."
        )
    name, alias, number = match.groups()
    with open_store(create=False) as store:
        model = RegisteredModel(store, name)
        if not model.exists():
            available = ", ".join(other.name for other in store.client.search_registered_models())
            hint = f"use one of {available}" if available else "run `warplab register` first"
            raise WarplabError(f"The registry has no model {name}; {hint}.")
        aliases = model.get_aliases()
        versions = {str(version.version): version for version in model.list_versions()}
        requested_number = aliases.get(alias) if alias else number
        if requested_number == "latest":
            requested_number = next(reversed(versions), None)
        if requested_number not in versions:
            available = ", ".join(
                [*(f"@{key}" for key in aliases), *(f"/{v}" for v in versions)][:12]
            )
            raise WarplabError(f"There is no {uri}; {name} has {available or 'no versions'}.")
        model.download_run(versions[requested_number], run_directory)
