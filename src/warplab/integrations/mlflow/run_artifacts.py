"""Remove private files that earlier releases uploaded as run artifacts."""

import logging

from mlflow.entities import ViewType
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from warplab.integrations.mlflow.snapshot import MIRRORED_FILES, PREVIEW
from warplab.integrations.mlflow.store import ID_TAG, Store, fetch_all_pages

logger = logging.getLogger(__name__)


def sanitize_run_artifacts(store: Store) -> dict[str, list[str]]:
    """Delete the preview images on a server, and list JSON artifacts that warplab did not write.

    The JSON artifacts are kept, as they may have been logged on purpose. Return the names of the
    deleted files by run URI.
    """
    client, removed_files = store.client, {}
    experiment_ids, query = store.list_experiment_ids(), f"tags.`{ID_TAG}` LIKE '%'"
    for run in fetch_all_pages(
        lambda token: client.search_runs(experiment_ids, query, ViewType.ALL, page_token=token)
    ):
        repository = get_artifact_repository(run.info.artifact_uri, client.tracking_uri)
        uri = f"runs:/{run.info.run_id}"
        names = [file.path for file in repository.list_artifacts("")]
        if PREVIEW in names and not store.is_local:
            repository.delete_artifacts(PREVIEW)
            removed_files[uri] = [PREVIEW]
        for name in names:
            if name.endswith(".json") and name not in MIRRORED_FILES:
                logger.warning(
                    f"{uri}/{name} is not from warplab; if it is private, delete it in MLflow."
                )
    return removed_files
