"""Any timm model as a backbone. Its weights keep timm's names and shapes."""

import math
import sys
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, Self

import timm
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from warplab.core.errors import WarplabError
from warplab.models.backbones.base import EMBEDDING, PIXELS, Backbone, LearningRateMultipliers
from warplab.models.backbones.multispectral import concatenate_triples, split_into_triples
from warplab.models.backbones.timm_registry import get_timm_config
from warplab.models.backbones.vit import compute_embedding, set_patch_keep_rate
from warplab.models.weights import copy_with_shared_weights

DYNAMIC_SIZE_OPTIONS = ({"dynamic_img_size": True}, {"strict_img_size": False})  # for ViT and Swin
# Without BatchNorm's scale invariance, an update has its full effect, so use lower learning rates.
LAYER_NORM_MULTIPLIERS = LearningRateMultipliers(random_init=0.1, pretrained=0.004)
STRIDE = 32  # of most convolutional networks


@dataclass
class _ArchitectureFacts:
    """What forward passes have shown. A process builds the same network many times."""

    supported_sizes: dict[int, int]  # by requested size
    shapes: dict[torch.Size, dict[str, tuple[int, ...]]] = field(default_factory=dict)  # by input
    # Each block's index in timm's feature maps.
    feature_indices: list[int] = field(default_factory=list)
    used_weight_names: set[str] = field(default_factory=set)


_facts_by_architecture: dict[str, _ArchitectureFacts] = {}


class Timm(Backbone):
    """A timm model. Its blocks are a transformer's blocks or a convolutional network's stages."""

    def __init__(self, name: str, timm_config: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.name, self.timm_config = name, timm_config
        self.native_size = get_timm_config(name, timm_config).input_size[-1]
        self.model = _create_timm_model(name, timm_config).eval()
        module_types = {type(module) for module in self.model.modules()}
        has_layer_norm = any(issubclass(module_type, nn.LayerNorm) for module_type in module_types)
        has_batch_norm = any(issubclass(module_type, _BatchNorm) for module_type in module_types)
        if has_layer_norm or not has_batch_norm:
            self.lr_multipliers = LAYER_NORM_MULTIPLIERS
        self.frozen_modules: list[nn.Module] = []
        facts = self._facts
        facts.feature_indices = self.feature_indices = (
            facts.feature_indices or self._find_feature_indices()
        )
        if not facts.used_weight_names:
            used_weights = set(self._find_weights_up_to(EMBEDDING))
            facts.used_weight_names = {
                name for name, weight in self.named_parameters() if weight in used_weights
            }
        # DDP and Muon need a gradient for each trainable weight.
        for weight_name, weight in self.named_parameters():
            weight.requires_grad_(weight_name in facts.used_weight_names)

    @property
    def _facts(self) -> _ArchitectureFacts:
        return _facts_by_architecture.setdefault(
            repr((self.name, self.timm_config)),
            _ArchitectureFacts({self.native_size: self.native_size}),
        )

    def _find_feature_indices(self) -> list[int]:
        dummy_input = self._make_dummy_input(self.get_supported_size(2 * STRIDE))
        with torch.no_grad():
            maps = self._forward_intermediates(dummy_input, None, False)[1]
        # The stem's map, at half the input size or more, is not a block.
        indices = [
            index
            for index, feature_map in enumerate(maps)
            if 3 * feature_map.shape[-1] < dummy_input.shape[-1]
        ]
        if not indices or any(feature_map.ndim != 4 for feature_map in maps):
            raise WarplabError(
                f"timm provides no feature maps for {self.name}; choose another backbone."
            )
        return indices

    @property
    def blocks(self) -> list[str]:
        return [f"block{index + 1}" for index in range(len(self.feature_indices))]

    def compute_feature_maps(self, x: Tensor, layers: Collection[str]) -> dict[str, Tensor]:
        outputs = {PIXELS: x} if PIXELS in layers else {}
        if (band_count := x.shape[1]) != 3:
            triple_maps = self.compute_feature_maps(
                split_into_triples(x), [name for name in layers if name != PIXELS]
            )
            return outputs | {
                name: concatenate_triples(maps, band_count) for name, maps in triple_maps.items()
            }
        block_indices = {
            block: index
            for block, index in zip(self.blocks, self.feature_indices, strict=True)
            if block in layers
        }
        if not block_indices:
            if EMBEDDING in layers:
                outputs[EMBEDDING] = compute_embedding(self.model, x)
            return outputs
        embedding, maps = self._forward_intermediates(
            x, list(block_indices.values()), EMBEDDING in layers
        )
        outputs |= dict(zip(block_indices, maps, strict=True))
        return outputs if embedding is None else outputs | {EMBEDDING: embedding}

    def compute_shapes(self, x: Tensor) -> dict[str, tuple[int, ...]]:
        if x.shape not in (shapes := self._facts.shapes):
            shapes[x.shape] = super().compute_shapes(x)
        return shapes[x.shape]

    def compute_embedding_and_map(self, x: Tensor) -> tuple[Tensor, Tensor]:
        last_map, embedding = self.compute_feature_maps(x, [self.blocks[-1], EMBEDDING]).values()
        return embedding.float(), last_map

    def copy_up_to(self, block: str, source: Self) -> list[nn.Parameter]:
        weights, modules = self._get_submodel_up_to(block)
        state, source_state = self.state_dict(keep_vars=True), source.state_dict()
        tensors_to_copy = {
            *weights,
            *(buffer for module in modules for buffer in module.buffers(False)),
        }
        self.load_state_dict(
            {key: source_state[key] for key in state if state[key] in tensors_to_copy}, strict=False
        )
        return weights

    def freeze_up_to(self, block: str) -> tuple[str, list[nn.Module]]:
        weights, self.frozen_modules = (
            ([], []) if block == PIXELS else self._get_submodel_up_to(block)
        )
        for weight in weights:
            weight.requires_grad_(False)
        return PIXELS, [self]

    def set_patch_keep_rate(self, keep_rate: float) -> None:
        set_patch_keep_rate(self.model, keep_rate)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.frozen_modules:
            module.training = False
        return self

    def copy_for_inference(self, size: int, last_layer: str = EMBEDDING) -> Self:
        copy = copy_with_shared_weights(self).eval()
        is_vit = hasattr(copy.model, "pos_embed") and hasattr(copy.model, "set_input_size")
        if is_vit and getattr(copy.model, "dynamic_img_size", False):
            copy.model.set_input_size((size, size))  # resamples the position embedding only once
        return copy.requires_grad_(False)

    def get_library_key_map(self, head: nn.Linear | None) -> dict[str, tuple[str, tuple[int, ...]]]:
        state = self.model.state_dict()
        key_map = {
            key: (f"backbone.model.{key}", tuple(value.shape)) for key, value in state.items()
        }
        if head is None:
            return key_map
        with torch.random.fork_rng(devices=[]):
            classifier_state = _create_timm_model(
                self.name, self.timm_config, head.out_features
            ).state_dict()
        for key in classifier_state.keys() - state.keys():
            parameter_name = key.rpartition(".")[2]
            if (
                classifier_state[key].numel()
                != getattr(head, parameter_name, torch.empty(0)).numel()
            ):
                raise WarplabError(
                    f"This classifier's head does not match the head of timm's {self.name}; "
                    "export it as onnx or pt2."
                )
            key_map[key] = (f"head.{parameter_name}", tuple(classifier_state[key].shape))
        return key_map

    def get_supported_size(self, size: int) -> int:
        if size not in (supported_sizes := self._facts.supported_sizes):
            patch_size = getattr(getattr(self.model, "patch_embed", None), "patch_size", (1,))
            patch_side = patch_size if isinstance(patch_size, int) else patch_size[0]
            patch_multiple = patch_side * max(2, round(size / patch_side))
            stride_multiple = STRIDE * math.ceil(size / STRIDE)
            candidates = (patch_multiple, *range(stride_multiple, self.native_size, STRIDE))
            supported_sizes[size] = next(filter(self._supports_size, candidates), self.native_size)
        return supported_sizes[size]

    def load_weights(self, weights: dict[str, Tensor]) -> str | None:
        """Load `weights`, ignoring a classifier. Return a description of a mismatch, if any."""
        # timm converts original checkpoints with this function of the model family's module.
        convert = getattr(sys.modules[type(self.model).__module__], "checkpoint_filter_fn", None)
        state = self.model.state_dict()
        if convert and not all(
            weights.get(key, torch.empty(0)).shape == state[key].shape for key in state
        ):
            with suppress(Exception):  # a failed conversion is reported as a mismatch below
                weights = convert(weights, self.model)
        for key, value in state.items():
            if key not in weights and not key.endswith("num_batches_tracked"):
                return f"missing key {key}"
            if weights.get(key, value).shape != value.shape:
                return f"shape mismatch for {key}"
        # Detect a deeper network of the same family, whose keys are a superset of the expected.
        submodule_names = {key.partition(".")[0] for key in state} - {"head"}
        for key in weights.keys() - state.keys() - dict(self.model.named_buffers()).keys():
            if key.partition(".")[0] in submodule_names and key.endswith(".weight"):
                return f"unexpected key {key}"
        self.model.load_state_dict(weights, strict=False)
        return None

    def _forward_intermediates(
        self, x: Tensor, indices: list[int] | None, embed: bool
    ) -> tuple[Tensor | None, list[Tensor]]:
        """Return the embedding (None unless `embed`) and the feature maps at `indices`, or all."""
        if not hasattr(self.model, "forward_intermediates"):
            return self._forward_with_hooks(x, indices, embed)
        if not embed:
            stop_early = indices is not None
            return None, self.model.forward_intermediates(
                x, indices=indices, stop_early=stop_early, intermediates_only=True
            )
        final_features, maps = self.model.forward_intermediates(x, indices=indices)
        return self.model.forward_head(final_features), maps

    def _forward_with_hooks(
        self, x: Tensor, indices: list[int] | None, embed: bool
    ) -> tuple[Tensor | None, list[Tensor]]:
        """Collect feature maps with hooks, for older families without `forward_intermediates`."""
        names = [stage["module"] for stage in getattr(self.model, "feature_info", ())]
        maps: list[Tensor] = []
        with ExitStack() as hooks:
            for name in names if indices is None else (names[index] for index in indices):
                module = self.model.get_submodule(name)
                hook = module.register_forward_hook(lambda _, __, out: maps.append(out.clone()))
                hooks.enter_context(hook)
            embedding = self.model(x)
        return embedding if embed else None, maps

    def _get_submodel_up_to(self, block: str) -> tuple[list[nn.Parameter], list[nn.Module]]:
        """Return the parameters and modules up to and including `block`.

        The last block includes the final norm and any pre-logits layers, which are also pretrained.
        """
        weights = self._find_weights_up_to(EMBEDDING if block == self.blocks[-1] else block)
        weight_set = set(weights)
        included_modules = [
            module
            for module in self.model.modules()
            if (parameters := {*module.parameters()}) and parameters <= weight_set
        ]
        return weights, [module for parent in included_modules for module in parent.modules()]

    def _find_weights_up_to(self, layer: str) -> list[nn.Parameter]:
        """Return the parameters that `layer`'s output depends on, from the autograd graph."""
        with self.use_eval_mode(), torch.inference_mode(False), torch.enable_grad():
            dummy_input = self._make_dummy_input(self.get_supported_size(2 * STRIDE))
            output = self.compute_feature_maps(dummy_input, [layer])[layer]
        nodes, visited = [output.grad_fn], set()
        while nodes:
            if (node := nodes.pop()) is not None and node not in visited:
                visited.add(node)
                nodes += [input_node for input_node, _ in node.next_functions]
        used_weights = {getattr(node, "variable", None) for node in visited}
        return [weight for weight in self.parameters() if weight in used_weights]

    def _supports_size(self, size: int) -> bool:
        try:
            with self.use_eval_mode(), torch.no_grad():
                self.model(self._make_dummy_input(size))
        except (AssertionError, RuntimeError, ValueError):
            return False
        return True

    def _make_dummy_input(self, size: int) -> Tensor:
        return next(self.parameters()).new_zeros(1, 3, size, size)


def _create_timm_model(name: str, timm_config: dict[str, Any] | None, class_count: int = 0) -> Any:
    """Create a timm model, by default with no classifier, with dynamic input size if supported."""
    arguments: dict[str, Any] = {"num_classes": class_count}
    if timm_config:
        arguments |= timm_config["model_args"]
        arguments["pretrained_cfg_overlay"] = timm_config["pretrained_cfg"]
    for option in DYNAMIC_SIZE_OPTIONS if get_timm_config(name).fixed_input_size else ():
        with suppress(TypeError):
            return timm.create_model(name, **arguments | option)  # type: ignore[arg-type]
    return timm.create_model(name, **arguments)
