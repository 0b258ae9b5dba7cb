"""Interrupt pretraining, through only those functions that every release has."""

from contextlib import suppress
from pathlib import Path

import torch

import warplab


def interrupt_pretraining(settings, output_name):
    """Pretrain on `data` with `settings`, and interrupt the step after the first checkpoint."""

    def raise_after_checkpoint(*_):
        if any(Path(f".{output_name}.warplab").glob("*/state/[!.]*")):
            raise KeyboardInterrupt

    config = warplab.load_config(settings | {"pretrain.checkpoint_seconds": 0})
    hook = torch.nn.modules.module.register_module_forward_hook(raise_after_checkpoint)
    with hook, suppress(KeyboardInterrupt):
        warplab.pretrain("data", output_name, config)
    assert not Path(output_name, "run.json").exists()
