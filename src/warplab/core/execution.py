"""Cached job execution: skip a finished job, and resume an interrupted one."""

import logging
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from warplab.core.atomic_io import FORMAT_VERSION
from warplab.core.config.job_specs import drop_non_semantic_keys
from warplab.core.environment import describe_environment
from warplab.core.hashing import hash_json
from warplab.core.manifest import is_intact
from warplab.core.output_directory import clear_finished, open_output_directory
from warplab.core.run_record import DatasetLineage, InputLineage, Lineage, ModelLineage, RunRecord
from warplab.core.runs import Run, is_run

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class JobRequest:
    """A job's command, config and inputs. Equal requests share their result and checkpoints."""

    command: str
    name: str
    config: Mapping[str, Any]  # only the settings that this command reads
    inputs: Mapping[str, InputLineage] = field(default_factory=dict)  # by role, as in `Lineage`
    version_tag: str = ""  # identifies the job's version
    extra_input_paths: Sequence[Path] = ()  # additional inputs, recorded by its child runs
    ignores_labels: bool = False  # whether the result stays valid when the dataset's labels change

    @property
    def key(self) -> str:
        hashes = {role: source.cache_key or source.hash for role, source in self.inputs.items()}
        return hash_json(
            [self.command, drop_non_semantic_keys(self.config), hashes, self.version_tag]
        )

    @property
    def paths(self) -> list[Path]:
        return [
            *(Path(source.path) for source in self.inputs.values() if source.path),
            *self.extra_input_paths,
        ]

    def find_finished_run(self, out: Path) -> Run | None:
        """Return the run in `out` if it is this request's finished, intact result, else None."""
        if not is_run(out):
            return None
        request, run = self, Run.open(out)
        stored_lineage = run.record.lineage
        if self.ignores_labels and _has_same_images(stored_lineage.data, self.inputs["data"]):
            request = replace(self, inputs={**self.inputs, "data": stored_lineage.get_data()})
        is_finished = run.record.cache_key == request.key and run.record.status == "finished"
        # With identical weights from another run, the result would have the wrong provenance.
        model = self.inputs.get("model")
        model_run_id = model.run_id if isinstance(model, ModelLineage) else None
        has_same_model = model_run_id == stored_lineage.model_run_id
        return run if is_finished and has_same_model and is_intact(out) else None

    def create_record(self) -> RunRecord:
        """Return the record of a new run of this request, which starts now."""
        inputs = {role: source.to_stored() for role, source in self.inputs.items()}
        return RunRecord(
            format_version=FORMAT_VERSION,
            id=uuid.uuid4().hex,
            cache_key=self.key,
            command=self.command,
            name=self.name,
            start_time=time.time(),
            config=dict(self.config),
            lineage=Lineage.model_validate(inputs | describe_environment()),
        )


def _has_same_images(previous_data: DatasetLineage | None, data: InputLineage) -> bool:
    """Return whether `data` has the same images as `previous_data`, ignoring labels.

    A dataset's first val and test splits may be taken from images that the run was trained on. That
    counts as unchanged, and the scores then carry a caveat.
    """
    assert isinstance(data, DatasetLineage)
    previous, current = previous_data.image_hashes if previous_data else None, data.image_hashes
    if previous is None or current is None:
        return False
    return previous.all == current.all and previous.held_out in (current.held_out, None)


def run_cached_job(
    request: JobRequest,
    out: Path,
    job: Callable[[Run], None],
    in_place: bool = False,
    force: bool = False,
) -> Run:
    """Call `job` to fill a run directory, unless `out` already holds the result of `request`.

    Repeating an interrupted call resumes with the same run and state. With `in_place`, `job` always
    runs, directly in `out`, and sees the files of previous calls.
    """
    if not in_place and (finished_run := request.find_finished_run(out)):
        clear_finished(out, request.key)
        has_same_key = finished_run.record.cache_key == request.key
        reason = "" if has_same_key else ", as only labels have changed"
        logger.info(f"{out} is up to date{reason}.")
        return finished_run
    with open_output_directory(
        out, request.command, request.key, request.paths, force, in_place
    ) as workspace:
        record = Run.open(workspace.directory).record if is_run(workspace.directory) else None
        if record is None or record.cache_key != request.key:
            record = request.create_record()
        run = Run(workspace.directory, record, workspace.state_directory)
        run.update(status="running", end_time=None)
        try:
            job(run)
        except BaseException as error:
            status = "failed" if isinstance(error, Exception) else "interrupted"
            run.update(status=status, end_time=time.time())
            raise
        run.update(status="finished", end_time=time.time())
    return Run.open(out)
