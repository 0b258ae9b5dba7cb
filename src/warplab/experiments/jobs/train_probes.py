"""Train several classifier heads jointly, only to compare them, for the paper's tables."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from warplab.classification.heads import HeadSpec, build_head
from warplab.classification.supervised_task import train_classifiers
from warplab.core.config.job_specs import PROBES, TRANSFER
from warplab.core.config.schema import Config
from warplab.core.errors import WarplabError
from warplab.core.execution import JobRequest
from warplab.core.run_details import RunDetails
from warplab.core.run_record import InputLineage
from warplab.core.runs import Run
from warplab.data.dataset import Dataset
from warplab.evaluation.accumulator import PredictionAccumulator
from warplab.evaluation.leakage import EvaluationSplits
from warplab.evaluation.near_duplicates import merge_near_duplicates
from warplab.experiments.jobs.launch import launch_job
from warplab.experiments.jobs.transfer import write_scores
from warplab.experiments.jobs.transfer_inputs import Schedule, select_labeled_subset
from warplab.models.factory import configure_if_pretrained, resize_dataset_for_encoder
from warplab.models.resolver import ModelReference
from warplab.models.training_provenance import TrainingProvenance
from warplab.training.loop import TrainingContext


def build_probes_request(
    config: Config,
    section: Schedule,
    head_specs: Sequence[HeadSpec],
    model: ModelReference,
    data: Dataset,
) -> JobRequest:
    job_spec = TRANSFER if section == "transfer" else PROBES
    settings = (
        job_spec.select_settings(config)
        | PROBES.select_settings(config)
        | {"readouts": [spec.name for spec in head_specs]}
    )
    settings.pop("pretrain", None)  # probes have no foundation baseline
    inputs: dict[str, InputLineage] = {"data": data.lineage, "model": model.lineage}
    return JobRequest("classify", f"{section}-{model.name}", settings, inputs, PROBES.version_tag)


def train_probes(
    config: Config,
    section: Schedule,
    head_specs: Sequence[HeadSpec],
    model: ModelReference,
    data: Dataset,
    out: Path,
) -> Run:
    """Train the heads of `head_specs` jointly with the settings in `section`, and score them."""
    data = select_labeled_subset(config, section, data)
    request = build_probes_request(config, section, head_specs, model, data)
    job = partial(_execute_job, config, section, head_specs, model, data)
    return launch_job(request, config, out, job)


def _execute_job(
    config: Config,
    section: Schedule,
    head_specs: Sequence[HeadSpec],
    model: ModelReference,
    data: Dataset,
    run: Run,
    context: TrainingContext,
) -> None:
    encoder = configure_if_pretrained(model.load(), data)
    merged = merge_near_duplicates(data)
    if len(data.test) and not len(merged.test):  # these classifiers are not cross-validated
        raise WarplabError(merged.caveats[-1])
    splits = EvaluationSplits.from_dataset(
        resize_dataset_for_encoder(encoder, merged), TrainingProvenance.from_model(model, data)
    )
    resized_data, settings = splits.data, getattr(config, section)
    heads = {
        spec.name: build_head(spec, encoder, resized_data, config.probes, config.seed)
        for spec in head_specs
    }
    task = train_classifiers(
        encoder, heads, resized_data, settings, replace(context, section=section)
    )
    accumulator = PredictionAccumulator(resized_data.held_out)
    task.record_scores(accumulator, resized_data.held_out, context.device)
    write_scores(run, accumulator, head_specs[0].name, data, RunDetails(caveats=splits.caveats))
