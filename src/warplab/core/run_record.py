"""The content of run.json: a run's identity, status, config and lineage."""
# ruff: noqa: RUF012 (pydantic copies mutable defaults)

from typing import Annotated, Any, Literal

from pydantic import Field

from warplab.core.stored_model import StoredModel

RunStatus = Literal["running", "finished", "failed", "interrupted"]


class ImageHashes(StoredModel):
    """Hashes of a dataset's images that are independent of labels and file order."""

    all: str  # every image, and the settings that affect an encoder
    held_out: str | None  # the images that are excluded from pretraining, if any
    settings: str | None = None  # the part of `all` that is not an image; None in older datasets


class InputLineage(StoredModel):
    """A dataset or a model that a run read."""

    name: str = ""
    hash: str
    cache_key: Annotated[str | None, Field(alias="key")] = None  # replaces `hash` in a job's key
    path: str | None = None  # None for a download


class DatasetLineage(InputLineage):
    counts: dict[str, int] = {}  # images per split
    image_hashes: Annotated[ImageHashes | None, Field(alias="images")] = None


class ModelLineage(InputLineage):
    source: str | None = None  # the reference of a download
    run_id: Annotated[str | None, Field(alias="id")] = None  # of the run that trained the model
    license: Annotated[str | None, Field(alias="licence")] = None  # of third-party weights
    pretrained: dict[str, str] | None = None  # as in `EncoderSpec`


class GitState(StoredModel):
    commit: str | None  # None outside a git repository
    dirty: bool  # whether tracked files had uncommitted changes


class Lineage(StoredModel):
    """A run's inputs, by role, and its environment."""

    data: DatasetLineage | None = None
    model: ModelLineage | None = None  # the model that was evaluated or transferred
    init: ModelLineage | None = None  # the initial weights of pretraining
    teacher: ModelLineage | None = None
    foundation: ModelLineage | None = None
    baseline: ModelLineage | None = None
    git: GitState
    code_hash: Annotated[str, Field(alias="code")]
    container: str | None = None  # the container image's ID
    versions: dict[str, str] = {}  # by package name

    @property
    def inputs(self) -> dict[str, InputLineage]:
        """All inputs by role, including numbered roles such as "candidate 1" and "variant 0"."""
        return {
            role: InputLineage.model_validate(entry)
            for role, entry in self.to_stored().items()
            if isinstance(entry, dict) and "hash" in entry
        }

    @property
    def model_run_id(self) -> str | None:
        """The ID of the run that trained `model`, or None if there is no such run."""
        return self.model.run_id if self.model else None

    def get_data(self) -> DatasetLineage:
        """Return `data`, which the run of every warplab command has."""
        assert self.data is not None
        return self.data

    def get_model(self) -> ModelLineage:
        """Return `model`, for a command that takes a MODEL argument."""
        assert self.model is not None
        return self.model


class RunRecord(StoredModel):
    format_version: int
    id: str
    cache_key: Annotated[str, Field(alias="key")]  # `JobRequest.key`
    command: str
    name: str
    start_time: Annotated[float, Field(alias="started")]  # Unix time
    config: dict[str, Any]  # only the settings that the command reads
    lineage: Lineage
    status: RunStatus = "running"
    end_time: Annotated[float | None, Field(alias="ended")] = None
    device: str | None = None
    world_size: Annotated[int | None, Field(alias="ranks")] = None
    # The values that `auto` settings were given, for `pretrain` and `transfer`.
    resolved_settings: Annotated[dict[str, Any] | None, Field(alias="resolved")] = None
    pruned: bool | None = None  # for a trial
    # For `tune`: the values that must be unchanged for the study to continue.
    study_identity: Annotated[dict[str, str] | None, Field(alias="identity")] = None
    study_name: Annotated[str | None, Field(alias="study")] = None
