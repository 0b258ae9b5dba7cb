"""Set the `torch.backends` attribute sys.argv[1] to sys.argv[2], then check `set_tf32`."""

import json
import sys

import torch

from warplab.models.tf32 import set_tf32

cudnn = torch.backends.cudnn
owner, _, attribute = sys.argv[1].rpartition(".")
setattr(
    getattr(torch.backends, owner) if owner else torch.backends, attribute, json.loads(sys.argv[2])
)
before = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
with set_tf32(allowed=False):  # as on a GPU
    assert (cudnn.conv.fp32_precision, cudnn.allow_tf32) == ("ieee", False)
assert (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == before
