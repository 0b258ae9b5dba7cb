"""Wrap an external model, such as public weights, in the run that a registry version requires."""

from pathlib import Path

from warplab.core.execution import JobRequest, run_cached_job
from warplab.core.runs import Run
from warplab.data.dataset import Dataset
from warplab.models.resolver import ModelReference
from warplab.models.training_provenance import TrainingProvenance


def import_model(model: ModelReference, data: Dataset, out: Path) -> Run:
    """Save `model` and its training provenance as a run in `out`."""
    request = JobRequest("adopt", model.name, {}, {"data": data.lineage, "model": model.lineage})

    def execute_job(run: Run) -> None:
        model.load().save(run.folder)
        TrainingProvenance.from_model(model, data).save(run.folder)

    return run_cached_job(request, out, execute_job)
