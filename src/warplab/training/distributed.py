"""Collective operations for torchrun. Each function is a no-op in a single process."""

import atexit
import os

import torch
from torch import Tensor
from torch import distributed as dist


def init_process_group(device: torch.device) -> None:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        atexit.register(dist.destroy_process_group)


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def broadcast_from_rank_zero[T](value: T) -> T:
    """Return rank 0's `value` on every rank."""
    objects = [value]
    if get_world_size() > 1:
        dist.broadcast_object_list(objects, device=torch.device("cpu"))
    return objects[0]


def reduce_max(*values: float) -> list[float]:
    """Return each value's maximum over the ranks, so that all ranks take the same branch."""
    if get_world_size() == 1:
        return list(values)
    tensor = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def gather_rows(tensor: Tensor) -> Tensor:
    """Concatenate `tensor` from all ranks along dimension 0, in rank order, without gradients."""
    if get_world_size() == 1:
        return tensor
    shards = [torch.empty_like(tensor) for _ in range(get_world_size())]
    dist.all_gather(shards, tensor.contiguous())
    return torch.cat(shards)
