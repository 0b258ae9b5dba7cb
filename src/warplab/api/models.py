"""Load a model, run inference on images, or export it."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch

from warplab.api.run_context import PathLike, open_resolver
from warplab.core.config.loading import load_config
from warplab.core.config.schema import Config
from warplab.core.errors import WarplabError
from warplab.core.hashing import hash_file
from warplab.core.output_file import OutputFile, format_signature
from warplab.data.stream import stream_images
from warplab.data.writers import Batches
from warplab.data.writers.embeddings import get_embedding_outputs, write_embeddings
from warplab.data.writers.predictions import get_predictions_output, write_predictions
from warplab.models.encoder import Encoder
from warplab.models.export import SERIALIZERS, Inference
from warplab.models.inference import Precision, run_inference
from warplab.models.resolver import ModelReference
from warplab.models.training_provenance import TrainingProvenance, get_export_record_path
from warplab.training.device import choose_device, choose_precision

logger = logging.getLogger(__name__)


@dataclass
class InferenceSummary:
    """The output file of `embed` or `predict`, its image count, and the unreadable images."""

    out: Path
    count: int = 0
    skipped: list[dict[str, str]] = field(default_factory=list)  # each has "path" and "reason"

    def __str__(self) -> str:
        skipped_text = f"; skipped {len(self.skipped):,} unreadable" if self.skipped else ""
        return f"Wrote {self.count:,} images to {self.out}{skipped_text}."


def load(model: PathLike) -> Encoder:
    """Load an encoder or a classifier.

    Args:
        model: A run directory, a `models:/` URI, `timm/NAME` or a weights file.

    Returns:
        A `torch.nn.Module` on the CPU, in eval mode. Its `embed(images)` returns N×D embeddings. A
        classifier also has `predict(images)`, for the probabilities of `spec.classes`, and
        `classify(images)`, for class names.

    Raises:
        WarplabError: If `model` does not exist, cannot be downloaded, or is not a supported model.
    """
    with open_resolver() as resolver:
        return resolver(model).load()


def embed(
    model: PathLike,
    images: PathLike,
    out: PathLike,
    config: Config | None = None,
    *,
    force: bool = False,
) -> InferenceSummary:
    """Compute the embedding of each image, and write the embeddings to a file.

    Args:
        model: A run directory, a `models:/` URI, `timm/NAME` or a weights file.
        images: An image file, or a directory, archive or table of images. Unreadable images are
            reported and skipped.
        out: A .parquet file, with the columns `path` and `embedding`; or a .npy file of shape N×D,
            whose paths go to a .paths.json file beside it.
        config: The settings, of which only `device` and `precision` are used. Defaults to
            `load_config()`.
        force: Write `out` even if it is not an earlier result of this function.

    Returns:
        The output path, the number of images written, and the path and reason of each skipped
        image.

    Raises:
        WarplabError: If `out` has another suffix or may not be overwritten, `model` cannot be
            loaded, or `images` has no readable image.
    """
    outputs, summary = get_embedding_outputs(Path(out), force), InferenceSummary(Path(out))
    with open_resolver() as resolver:
        encoder = _check_outputs_and_load(resolver(model), outputs, Path(images))
    batches = _stream_outputs(encoder, Path(images), summary, config, classify=False)
    write_embeddings(batches, encoder.embed([]).shape[1], outputs)
    return summary


def predict(
    model: PathLike,
    images: PathLike,
    out: PathLike,
    config: Config | None = None,
    *,
    force: bool = False,
) -> InferenceSummary:
    """Classify images, and write the predictions to a CSV file.

    Args:
        model: A classifier made by `transfer`: a run directory, a `models:/` URI or a weights file.
        images: An image file, or a directory, archive or table of images. Unreadable images are
            reported and skipped.
        out: The file to write, ending in .csv. Its columns are `path`, the predicted `class`, its
            `probability`, and `p(NAME)` for every class.
        config: The settings, of which only `device` and `precision` are used. Defaults to
            `load_config()`.
        force: Write `out` even if it is not an earlier result of this function.

    Returns:
        The output path, the number of images written, and the path and reason of each skipped
        image.

    Raises:
        WarplabError: If `out` does not end in .csv or may not be overwritten, `model` cannot be
            loaded or is not a classifier, or `images` has no readable image.
    """
    output, summary = get_predictions_output(Path(out), force), InferenceSummary(Path(out))
    with open_resolver() as resolver:
        encoder = _check_outputs_and_load(resolver(model), [output], Path(images))
    if not (classes := encoder.spec.classes):
        raise WarplabError(f"{model} is not a classifier; train one with `warplab transfer`.")
    write_predictions(
        _stream_outputs(encoder, Path(images), summary, config, classify=True), classes, output
    )
    return summary


def export(
    model: PathLike, out: PathLike, *, format: str | None = None, force: bool = False
) -> Path:
    """Export a model to a file that can be used without warplab.

    ONNX and pt2 models take uint8 N×H×W×C images at the model's input size, and return embeddings
    or a classifier's probabilities. No export contains training images, or their paths or hashes.

    Args:
        model: A run directory, a `models:/` URI, `timm/NAME` or a weights file.
        out: The file to write.
        format: "onnx", "pt2" or "safetensors". Defaults to the suffix of `out`. "onnx" needs the
            `onnx` extra.
        force: Write `out` even if it is not an earlier result of this function.

    Returns:
        The path of the exported file.

    Raises:
        WarplabError: If the format is unknown, `out` has another format's suffix or may not be
            overwritten, `model` cannot be loaded, or the `onnx` extra is needed and missing.
    """
    out = Path(out)
    suffix = out.suffix.lower().removeprefix(".")
    format = format or suffix
    if format not in SERIALIZERS:
        raise WarplabError(
            f"Unknown export format {format!r}; give --format {'|'.join(SERIALIZERS)}."
        )
    if suffix in SERIALIZERS and suffix != format:
        raise WarplabError(f"The suffix of {out} does not match the format; end it in .{format}.")
    output = OutputFile(out, "export", force)
    with open_resolver() as resolver:
        reference = resolver(model)
        encoder = _check_outputs_and_load(reference, [output])
        provenance = None
        if format == "safetensors":  # only this format can be loaded as a model again
            provenance = TrainingProvenance.load_stored(reference)
    metadata = {"origin": format_signature("export")} | encoder.build_metadata()
    if provenance:
        metadata |= provenance.to_export_metadata()
    output.write(SERIALIZERS[format](encoder, metadata))
    if provenance:
        with suppress(OSError):  # the export stays usable, but has no training provenance
            provenance.write_file(get_export_record_path(hash_file(out)))
    return out


def _check_outputs_and_load(
    reference: ModelReference, outputs: Sequence[OutputFile], *inputs: Path
) -> Encoder:
    """Check that `outputs` may be written and overwrite no input, then load the model."""
    for output in outputs:
        output.check([reference.weights, reference.path, *inputs])
    return reference.load()


def _stream_outputs(
    encoder: Encoder, images: Path, summary: InferenceSummary, config: Config | None, classify: bool
) -> Batches:
    """Yield (paths, model outputs) per batch in order, and update the counts in `summary`."""
    config = config or load_config()
    device = choose_device(config.device)
    use_bfloat16 = choose_precision(device, config.precision) == torch.bfloat16
    precision = Precision.BFLOAT16 if use_bfloat16 else Precision.STRICT_FLOAT32
    model = Inference(encoder.to(device), classify)
    for batch in stream_images(images, encoder.spec.preprocessing, encoder.batch_size):
        for failure in batch.skipped:
            logger.warning(f"Cannot read {failure['path']}: {failure['reason']}.")
        summary.skipped += batch.skipped
        summary.count += len(batch.paths)
        if batch.paths:
            (values,) = run_inference(
                model, batch.images, batch_size=len(batch.paths), device=device, precision=precision
            )
            yield batch.paths, values.float().cpu().numpy()
    if not summary.count:
        raise WarplabError(f"No image in {images} can be read; see the warnings above.")
