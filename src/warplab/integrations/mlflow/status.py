"""Query MLflow for a report: the champions relevant to its models, and the UI address."""

import re
from collections.abc import Collection, Sequence

from warplab.core.runs import Run
from warplab.integrations.mlflow.registry import (
    MANUAL_PROMOTION_REASON,
    MEASURE_TAG,
    REASON_TAG,
    WEIGHTS_TAG,
    RegisteredModel,
    list_versions,
)
from warplab.integrations.mlflow.store import Store, open_store
from warplab.reporting.recommendations import Champion, RegistryStatus

SCORE_TAG_PATTERN = re.compile(r"(?:val|cv)_(?:knn|accuracy)\.(\w+)")


def get_registry_status(runs: Sequence[Run], weights_hashes: Collection[str]) -> RegistryStatus:
    """Return the UI address and the champion of each model with a version in `weights_hashes`.

    `weights_hashes` identifies the models that `runs` trained or evaluated.
    """
    with open_store(create=False) as store:
        versions = list_versions(store)
        names = sorted(
            {version.name for version in versions if version.tags[WEIGHTS_TAG] in weights_hashes}
        )
        champions = [champion for name in names if (champion := _get_champion(store, name))]
        mlflow_run = store.find_run(runs[0].record.id)
        return RegistryStatus(
            champions,
            store.format_ui_instructions(mlflow_run.info.experiment_id) if mlflow_run else "",
        )


def _get_champion(store: Store, name: str) -> Champion | None:
    model = RegisteredModel(store, name)
    if not (champion := model.get_champion()):
        return None
    reason = (
        MANUAL_PROMOTION_REASON
        if model.is_set_manually(champion)
        else champion.tags.get(REASON_TAG, "")
    )
    reason = f"{reason} {model.get_warning()}".strip()
    is_classifier = champion.tags.get(MEASURE_TAG) == "accuracy"
    tag_keys = (key for version in model.list_versions() for key in version.tags)
    dataset_hashes = {match[1] for key in tag_keys if (match := SCORE_TAG_PATTERN.fullmatch(key))}
    weights_hash = champion.tags.get(WEIGHTS_TAG, "")
    return Champion(
        name, int(champion.version), weights_hash, is_classifier, reason, dataset_hashes
    )
