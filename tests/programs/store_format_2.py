"""Run with the code of 297502b: store its results for the table of labels in sys.argv[1].

sys.argv[2] is a JSON object of settings.
"""

import json
import sys

import numpy as np
from release_interrupt import interrupt_pretraining

import warplab

settings = json.loads(sys.argv[2])
config = warplab.load_config(settings)
data = warplab.prepare(sys.argv[1], "data", config)
warplab.pretrain("data", "encoder", config)
warplab.transfer("encoder", "data", "classifier", config)
warplab.register(["encoder", "classifier"], "data")
warplab.export("classifier", "classifier.safetensors")
images = [f"{sys.argv[1].rpartition('/')[0]}/{path}" for path in data.train.paths()]
np.savez("expected.npz", images=images, probabilities=warplab.load("classifier").predict(images))
warplab.tune("data", "study", config, trials=1)
interrupt_pretraining(settings, "interrupted")
