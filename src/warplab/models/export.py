"""Export to formats that run without warplab: pt2, ONNX and safetensors."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec

import torch
from safetensors.torch import save
from torch import Tensor, nn

from warplab.core.errors import WarplabError
from warplab.models.encoder import Encoder
from warplab.models.tf32 import set_tf32

Metadata = dict[str, str]  # stored in the exported file


class Inference(nn.Module):
    """A frozen copy of an encoder up to its output layer. Maps uint8 N×H×W×C to N×D."""

    def __init__(self, encoder: Encoder, classify: bool) -> None:
        super().__init__()
        self.encoder = encoder.copy_for_inference(encoder.spec.layer)
        self.classify = classify
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        images = images.to(torch.uint8)  # makes the traced program reject other dtypes
        return self.encoder.probabilities(images) if self.classify else self.encoder.forward(images)


def get_output_name(encoder: Encoder) -> str:
    return "probabilities" if encoder.spec.classes else "embedding"


class ExternalWeights(nn.Module):
    """An `Inference` model that takes some weights as an input, by their keys in its encoder."""

    def __init__(self, model: Inference, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.model = model
        for key in weights:
            module_name, _, name = key.rpartition(".")
            setattr(model.encoder.get_submodule(module_name), name, None)

    def forward(self, weights: dict[str, Tensor], images: Tensor) -> Tensor:
        state = {f"encoder.{key}": value for key, value in weights.items()}
        outputs: Tensor = torch.func.functional_call(self.model, state, images, tie_weights=False)
        return outputs


def build_export_model(encoder: Encoder) -> Inference:
    """Return a CPU model whose output is class probabilities, or else embeddings."""
    model = Inference(encoder, bool(encoder.spec.classes)).cpu()
    for weight in model.parameters():
        if weight.ndim == 4:  # pt2 mistakes channels-last tensors for views
            weight.data = weight.data.clone(memory_format=torch.contiguous_format)
    return model


@set_tf32(allowed=False)
def trace_model(
    encoder: Encoder, external_weights: dict[str, Tensor] | None = None
) -> torch.export.ExportedProgram:
    """Trace with a dynamic batch size. `external_weights` become the program's first input."""
    model, batch_shape = build_export_model(encoder), {0: torch.export.Dim.DYNAMIC}
    # torch.export would specialize a batch dimension of 1 to a constant.
    example = torch.from_numpy(encoder.create_blank_images(2))
    if external_weights is None:
        return torch.export.export(model, (example,), dynamic_shapes=(batch_shape,))
    return torch.export.export(
        ExternalWeights(model, external_weights),
        (external_weights, example),
        dynamic_shapes=(dict.fromkeys(external_weights), batch_shape),
    )


def serialize_pt2(
    encoder: Encoder, metadata: Metadata, external_weights: dict[str, Tensor] | None = None
) -> bytes:
    program = trace_model(encoder, external_weights)
    program.example_inputs = None  # otherwise they are pickled into the archive
    buffer = io.BytesIO()  # with a real file, torch aborts the process if the disk is full
    torch.export.save(program, buffer, extra_files=metadata)
    return buffer.getvalue()


@set_tf32(allowed=False)
def serialize_onnx(encoder: Encoder, metadata: Metadata) -> bytes:
    if not find_spec("onnxscript"):
        raise WarplabError("ONNX export needs more packages; run `pip install 'warplab[onnx]'`.")
    with _suppress_exporter_warnings():
        program = torch.onnx.export(
            trace_model(encoder),
            input_names=["images"],
            output_names=[get_output_name(encoder)],
            dynamic_shapes=({0: "batch"},),
            verbose=False,
        )
    assert program is not None
    program.model.metadata_props.update(metadata)
    return bytes(program.model_proto.SerializeToString())


def serialize_safetensors(encoder: Encoder, metadata: Metadata) -> bytes:
    """Serialize only the weights, with timm's or torchvision's keys for their architectures."""
    state = encoder.state_dict()
    if key_map := encoder.backbone.get_library_key_map(encoder.head):
        state = {
            key: state[internal_key].reshape(shape).clone()
            for key, (internal_key, shape) in key_map.items()
        }
    tensors = {key: value.cpu().contiguous() for key, value in state.items()}
    return save(tensors, metadata)


SERIALIZERS: dict[str, Callable[[Encoder, Metadata], bytes]] = {
    "onnx": serialize_onnx,
    "pt2": serialize_pt2,
    "safetensors": serialize_safetensors,
}


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    """Suppress torch.onnx's warnings about its own deprecations and about unused operators."""
    logger = logging.getLogger("torch.onnx")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        logger.setLevel(previous_level)
