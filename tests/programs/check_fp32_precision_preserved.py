"""Assert that using the model sys.argv[1] on the dataset sys.argv[2] keeps `fp32_precision`."""

import sys

import torch

import warplab

run, data = sys.argv[1:]
torch.backends.fp32_precision = "ieee"
before = torch.backends.cudnn.conv.fp32_precision  # follows the above, but not in torch 2.11
assert len(warplab.load(run).embed(torch.zeros(2, 16, 16, 3))) == 2
warplab.embed(run, data, "all.npy")
warplab.export(run, "model.pt2")
overrides = ["tracking=false", "transfer={mode: finetune, epochs: 1}", "pretrain.foundation=null"]
warplab.transfer(run, data, "out", warplab.load_config(overrides))
assert torch.backends.cudnn.conv.fp32_precision == before
