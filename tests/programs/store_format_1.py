"""Run with the code of 0.1.0: store its results for the images in sys.argv[1].

sys.argv[2] is a JSON object of settings.
"""

import json
import sys

import numpy as np
import torch
import torchvision
from release_interrupt import interrupt_pretraining

import warplab

assert warplab.__version__ == "0.1.0"
settings = json.loads(sys.argv[2])
config = warplab.load_config(settings)
images = warplab.prepare(sys.argv[1], "data", config).val.images()
warplab.pretrain("data", "encoder", config)
warplab.evaluate("encoder", "data", "scores", config)
warplab.transfer("encoder", "data", "classifier", config)
torch.save(torchvision.models.resnet18().state_dict(), "w.pth")
warplab.pretrain("data", "imagenet", warplab.load_config(settings | {"pretrain.init": "w.pth"}))
warplab.tune("data", "study", config, trials=2)
warplab.register(["encoder", "imagenet", "classifier"], "data")
warplab.register("encoder", "data", promote=True)
for name in ("encoder", "imagenet", "classifier"):
    np.save(f"{name}.npy", warplab.load(name).embed(images))
warplab.init("project")
interrupt_pretraining(settings, "interrupted")
