"""The encoder that `warplab.load` returns: a backbone with preprocessing and an optional head."""

import json
import math
from collections.abc import Callable, Collection
from copy import deepcopy
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn
from torch.nn import functional as F

from warplab.core.atomic_io import check_version, write_atomically
from warplab.core.errors import WarplabError
from warplab.core.runs import WEIGHTS
from warplab.data.samples import Pixels
from warplab.models.backbones import build_backbone
from warplab.models.backbones.base import EMBEDDING, PIXELS, Backbone
from warplab.models.backbones.pooling import pool_to_grid
from warplab.models.inference import run_inference
from warplab.models.inputs import ImageInputs, decode_inputs
from warplab.models.patch_pooling import PATCH_LAYERS, PatchPooling
from warplab.models.spec import EncoderSpec
from warplab.models.task_type import MULTICLASS, TaskType
from warplab.models.transforms import to_float
from warplab.models.transforms.color import LUMA
from warplab.models.weights import skip_random_initialization

MAX_FEATURES = 2048
MAX_GRID = 4
PIXELS_PER_BATCH = 256 * 32 * 32


def pool_feature_maps(maps: Tensor, max_grid: int = MAX_GRID) -> Tensor:
    """Average-pool N×C×H×W maps to N×D, over the finest grid with D <= MAX_FEATURES.

    The grid is at least 1×1 and at most `max_grid`×`max_grid`. N×D input is returned unchanged.
    """
    if maps.ndim == 2:
        return maps
    grid = min(max_grid, maps.shape[-1], max(1, math.isqrt(MAX_FEATURES // maps.shape[1])))
    return pool_to_grid(maps, grid).flatten(1)


def _build_backbone_from_spec(spec: EncoderSpec) -> Backbone:
    if spec.members:
        from warplab.models.ensemble import EnsembleBackbone  # it imports this module

        return EnsembleBackbone([Encoder(member) for member in spec.members])
    return build_backbone(spec.backbone, len(spec.mean), spec.small_stem, spec.timm_config)


class Encoder(nn.Module):
    """Maps uint8 N×H×W×C images to the embeddings of its output layer, `spec.layer`."""

    mean: Tensor
    std: Tensor
    task_type: TaskType = MULTICLASS

    def __init__(self, spec: EncoderSpec, backbone: Backbone | None = None) -> None:
        super().__init__()
        self.backbone = backbone or _build_backbone_from_spec(spec)
        self.spec = spec = replace(spec, size=self.backbone.get_supported_size(spec.size))
        for name, values in (("mean", spec.mean), ("std", spec.std)):
            self.register_buffer(name, torch.tensor(values).view(1, -1, 1, 1) / 255, False)
        device = next(self.backbone.parameters()).device
        self.to(device)  # the buffers, as `shapes` runs the backbone
        self.layers = [*self.backbone.blocks, EMBEDDING]
        self.patch_pooling, self.head = None, None
        if spec.patch_block:
            self.patch_pooling = PatchPooling(self.shapes[spec.patch_block][0])
            self.layers += PATCH_LAYERS
        if spec.classes:
            self.head = nn.Linear(self.count_features(spec.layer), len(spec.classes))
        self.to(device).to(memory_format=torch.channels_last)
        self.eval()

    @cached_property
    @torch.no_grad()
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Each layer's output shape for one image. Computed lazily, as it takes a forward pass."""
        dummy_input = self.mean.new_zeros(1, len(self.spec.mean), self.spec.size, self.spec.size)
        shapes = dict(self.backbone.compute_shapes(dummy_input))
        if self.spec.patch_block:
            shapes |= dict.fromkeys(PATCH_LAYERS, shapes[self.spec.patch_block][:1])
        return shapes

    def count_features(self, layer: str) -> int:
        return pool_feature_maps(torch.zeros(1, *self.shapes[layer])).shape[1]

    @property
    def width(self) -> int:
        return self.shapes[EMBEDDING][0]

    @property
    def device(self) -> torch.device:
        return self.mean.device

    @property
    def main_layers(self) -> list[str]:
        """The layers to evaluate: the backbone's main blocks, the embedding and the outputs."""
        main = (*self.backbone.main_blocks, EMBEDDING, *self.output_layers)
        return [layer for layer in self.layers if layer in main]

    @property
    def output_layers(self) -> list[str]:
        """The layers that an ensemble reads from this encoder."""
        return [self.spec.layer, *(PATCH_LAYERS if self.spec.patch_block else ())]

    @property
    def batch_size(self) -> int:
        """The inference batch size: sized for the cache on a CPU, and 4 times that on a GPU."""
        cpu_batch_size = max(8, PIXELS_PER_BATCH // self.spec.pixel_count)
        return cpu_batch_size if self.device.type == "cpu" else 4 * cpu_batch_size

    def normalize_images(self, images: Tensor) -> Tensor:
        """Convert float N×C×H×W images in [0, 1] to the backbone's channels and normalization."""
        if (images.shape[1], len(self.spec.mean)) == (3, 1):
            red, green, blue = images.split(1, dim=1)
            images = LUMA[0] * red + LUMA[1] * green + LUMA[2] * blue
        return ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)

    def resize_and_normalize(self, images: Tensor, size: int | None = None) -> Tensor:
        """Resize to `size` (default: `spec.size`) and apply `normalize_images`."""
        size = size or self.spec.size
        if images.shape[2:] != (size, size):
            is_downscaling = images.shape[-1] > size
            mode = "bilinear" if is_downscaling else self.spec.upscaling_mode
            images = F.interpolate(images, (size, size), mode=mode, antialias=is_downscaling)
            images = images.clamp(0, 1) if mode == "bicubic" else images
        return self.normalize_images(images)

    def copy_for_inference(self, last_layer: str = EMBEDDING) -> Self:
        """Return a frozen copy optimized for inference. It may omit layers after `last_layer`."""
        backbone = self.backbone.copy_for_inference(self.spec.size, last_layer)
        return deepcopy(self, {id(self.backbone): backbone}).eval().requires_grad_(False)

    def extract_features(self, images: Tensor, layers: Collection[str]) -> dict[str, Tensor]:
        return self.extract_float_features(to_float(images), layers)

    def extract_float_features(self, images: Tensor, layers: Collection[str]) -> dict[str, Tensor]:
        """Return the N×D features of `layers`, for float N×C×H×W images in [0, 1]."""
        x, block = self.resize_and_normalize(images), self.spec.patch_block
        if block and self.patch_pooling and any(layer in PATCH_LAYERS for layer in layers):
            maps = self.backbone.compute_feature_maps(x, [*layers, block])
            maps |= self.patch_pooling(maps[block])
        else:
            maps = self.backbone.compute_feature_maps(x, layers)
        return {
            name: pool_feature_maps(value, self.spec.size if name == PIXELS else MAX_GRID)
            for name, value in maps.items()
            if name in layers
        }

    def forward(self, images: Tensor) -> Tensor:
        preprocessing, shape = self.spec.preprocessing, getattr(images, "shape", ())
        input_type = images.dtype if isinstance(images, Tensor) else type(images).__name__
        if (
            input_type != torch.uint8
            or len(shape) != 4
            or not preprocessing.supports_channels(images.shape[3])
        ):
            raise WarplabError(
                f"The model expects a uint8 N×H×W×{preprocessing.channels} tensor, not "
                f"{input_type} {tuple(shape)}; use `embed` or `predict` for other arrays and files."
            )
        return self.extract_features(images, [self.spec.layer])[self.spec.layer]

    def logits(self, images: Tensor) -> Tensor:
        """Return N×K class logits, in the order of `spec.classes`."""
        if self.head is None:
            raise WarplabError("This model is not a classifier; train one with `warplab transfer`.")
        logits: Tensor = self.head(self.forward(images))
        return logits

    def probabilities(self, images: Tensor) -> Tensor:
        return self.task_type.compute_probabilities(self.logits(images).float())

    def embed(self, images: ImageInputs) -> NDArray[np.float32]:
        """Compute the embeddings of images, in eval mode and without gradients.

        Args:
            images: One image or an iterable of images, of any size: file paths, encoded bytes, PIL
                images, NumPy arrays or tensors. An array or tensor may also be a batch.

        Returns:
            A float32 N×D array of the features of `spec.layer`, in input order. N is 1 for a single
                image.

        Raises:
            WarplabError: If an image cannot be read or converted to the model's input.
        """
        return self._compute_outputs(self.forward, images).numpy()

    def predict(self, images: ImageInputs) -> NDArray[np.float32]:
        """Compute the class probabilities of images.

        Args:
            images: One image or an iterable of images, in any form that `embed` accepts.

        Returns:
            A float32 N×K array whose rows sum to 1, with columns in the order of `spec.classes`.

        Raises:
            WarplabError: If the model is not a classifier, or if an image cannot be read or
                converted to the model's input.
        """
        return self._compute_outputs(self.probabilities, images).numpy()

    def classify(self, images: ImageInputs) -> list[str]:
        """Predict the most probable class of each image.

        Args:
            images: One image or an iterable of images, in any form that `embed` accepts.

        Returns:
            A list of N class names from `spec.classes`, in input order.

        Raises:
            WarplabError: If the model is not a classifier, or if an image cannot be read or
                converted to the model's input.
        """
        probabilities = self._compute_outputs(self.probabilities, images)
        class_indices = self.task_type.decode_scores(probabilities).tolist()
        return [(self.spec.classes or [])[index] for index in class_indices]

    def create_blank_images(self, count: int) -> Pixels:
        """Return `count` black images in the model's input format, uint8 N×H×W×C."""
        size, channels = self.spec.preprocessing.size, self.spec.preprocessing.channels
        return np.zeros((count, size, size, channels), np.uint8)

    def _compute_outputs(self, forward: Callable[[Tensor], Tensor], images: ImageInputs) -> Tensor:
        """Decode `images` and return the outputs of `forward` on the CPU, computed in eval mode."""
        run = partial(run_inference, forward, batch_size=self.batch_size, device=self.device)
        was_training = self.training
        self.eval()
        try:
            outputs = [batch.cpu() for batch in run(decode_inputs(images, self.spec.preprocessing))]
            if not outputs:  # an empty result still has the output's width
                outputs = [batch[:0].cpu() for batch in run(self.create_blank_images(1))]
        finally:
            self.train(was_training)
        return torch.cat(outputs)

    def build_metadata(self) -> dict[str, str]:
        return {"warplab": json.dumps(self.spec.to_dict())}

    def save(self, directory: Path) -> None:
        tensors = {key: value.cpu().contiguous() for key, value in self.state_dict().items()}
        with write_atomically(directory / WEIGHTS) as temporary_path:
            temporary_path.write_bytes(save(tensors, self.build_metadata()))

    @classmethod
    def load(cls, path: Path) -> Self:
        """Load a run's weights file or a safetensors export, on the CPU and in eval mode."""
        try:
            with safe_open(path, "pt") as file:
                stored_spec = json.loads((file.metadata() or {})["warplab"])
                tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        except (SafetensorError, KeyError) as error:
            raise WarplabError(f"{path} is damaged ({error}); restore it or train again.") from None
        check_version(stored_spec["format_version"], path)
        with skip_random_initialization():
            encoder = cls(EncoderSpec.from_stored(stored_spec))
        expected_state = encoder.state_dict()
        if tensors.keys() != expected_state.keys():
            key_map = encoder.backbone.get_library_key_map(encoder.head) or {}
            if tensors.keys() != key_map.keys():
                raise WarplabError(
                    f"The keys in {path} do not match {encoder.spec.backbone}; install the timm "
                    "version that its run.json records."
                )
            tensors = {
                internal_key: tensors[library_key].view(expected_state[internal_key].shape)
                for library_key, (internal_key, _) in key_map.items()
            }
        encoder.load_state_dict(tensors)
        return encoder
