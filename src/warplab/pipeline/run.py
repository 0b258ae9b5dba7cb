"""Run all steps of the pipeline in one process, into one output directory."""

import logging
from pathlib import Path

from warplab.core.config.extra_encoder import may_use_class_names
from warplab.core.config.schema import Config
from warplab.core.errors import StepSkippedError, WarplabError
from warplab.core.output_directory import open_output_directory
from warplab.core.runs import CLASSIFIER_DIRECTORY, TRAIN_COMMAND
from warplab.data.prepare.job import Source, prepare_dataset
from warplab.data.readers.source_resolution import contains_source_files, locate_source
from warplab.models.resolver import ModelResolver
from warplab.pipeline.default_encoders import select_default_encoders
from warplab.pipeline.result import REPORT_FILE, TrainingResult
from warplab.pipeline.steps import (
    Pipeline,
    PipelineDirectories,
    build_encoder_configs,
)
from warplab.reporting.report_file import write_report

logger = logging.getLogger(__name__)


def run_pipeline(
    source: Source, out: Path, config: Config, resolver: ModelResolver, *, force: bool = False
) -> TrainingResult:
    """Prepare `source`, pretrain and evaluate the encoders, fit a classifier and write a report.

    Steps whose results in `out` are up to date are not repeated.
    """
    if isinstance(source, str | Path) and contains_source_files(locate_source(source), out):
        raise WarplabError(f"{out} holds images of the source {source}; choose another --out.")
    config = select_default_encoders(config, resolver)
    directories = PipelineDirectories(
        out / "data", out / "pretrain", out / "evaluate", out / CLASSIFIER_DIRECTORY
    )
    pipeline = Pipeline(config, build_encoder_configs(config), directories, resolver, force)
    with open_output_directory(out, TRAIN_COMMAND, force=force, in_place=True):
        prepare_dataset(source, directories.data, config, force=force)
        if not pipeline.open_dataset().can_train_classifier(may_use_class_names(config)):
            raise WarplabError(
                "A classifier needs labelled images of at least 2 classes; add labels, or name the "
                "classes with --classes. To choose the images to "
                f"label, run `warplab suggest` with --data {directories.data}."
            )
        for name in pipeline.encoder_configs:
            logger.info(f"Encoder {name}, of {', '.join(pipeline.encoder_configs)}.")
            try:
                pipeline.pretrain_encoder(name)
                pipeline.fit_preliminary_classifier(name)
                pipeline.evaluate_encoder(name)
            except StepSkippedError as error:
                logger.warning(error)
        run = pipeline.fit_classifier(pipeline.list_candidate_encoders())
        report = write_report(pipeline.list_run_directories(), out / REPORT_FILE, force=force)
    summary = f"{report.brief_summary}\nMore is in {out / REPORT_FILE}."
    return TrainingResult(out.absolute(), resolver(run.folder).load(), run.scores, summary)
