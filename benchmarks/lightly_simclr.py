"""Speed baseline: lightly's SimCLR as its CIFAR-10 example sets it up, on warplab's backbone.

Trains for a fixed time, then prints JSON: views per second, and kNN accuracy by warplab's protocol.

    python benchmarks/lightly_simclr.py DATA --backbone wrn-10-2 --minutes 10
"""

import argparse
import json
import math
import os
import time
from itertools import chain, repeat
from pathlib import Path

os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # disables the version request at import

import torch
from lightly.loss import NTXentLoss
from lightly.models.modules import SimCLRProjectionHead
from lightly.transforms import SimCLRTransform
from PIL import Image
from torch.utils.data import DataLoader

from warplab.data.dataset import Dataset
from warplab.evaluation.feature_extraction import update_batch_norm_stats
from warplab.evaluation.layer_probing import compute_validation_accuracies
from warplab.models.factory import build_encoder_spec, create_random_encoder
from warplab.training.device import choose_precision

LEARNING_RATE, WARMUP_STEPS = 0.06, 3


class ViewDataset(torch.utils.data.Dataset):
    def __init__(self, images, spec):
        self.images = images
        normalization = {
            key: [value / 255 for value in getattr(spec, key)] for key in ("mean", "std")
        }
        self.transform = SimCLRTransform(
            input_size=spec.size, cj_strength=0.5, gaussian_blur=0.0, normalize=normalization
        )

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.images[index]))


def train_simclr(data, backbone, batch_size, minutes, score):
    data, device = Dataset.open(data), "cuda" if torch.cuda.is_available() else "cpu"
    encoder = create_random_encoder(build_encoder_spec(data, backbone), seed=0)
    head = SimCLRProjectionHead(encoder.width, 512, 128)
    model = torch.nn.Sequential(encoder.backbone, head).train()
    model.to(device, memory_format=torch.channels_last)
    use_bfloat16 = choose_precision(torch.device(device)) == torch.bfloat16
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, momentum=0.9, weight_decay=5e-4)
    loader = DataLoader(
        ViewDataset(data.train.get_images(), encoder.spec),
        batch_size,
        shuffle=True,
        drop_last=True,
        num_workers=os.cpu_count(),
        persistent_workers=True,
    )
    criterion, start = NTXentLoss(), time.perf_counter()
    for step, views in enumerate(chain.from_iterable(repeat(loader)), -WARMUP_STEPS):
        start = time.perf_counter() if step <= 0 else start
        progress = (time.perf_counter() - start) / (60 * minutes)
        if progress >= 1:
            break
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 + math.cos(math.pi * progress)) / 2
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=use_bfloat16):
            projections = [
                model(view.to(device, memory_format=torch.channels_last)) for view in views
            ]
        criterion(*(projection.float() for projection in projections)).backward()
        optimizer.step()
    result = {"rate": 2 * batch_size * step / (time.perf_counter() - start)}
    if score:
        update_batch_norm_stats(encoder.to(device), data.train)
        result["val_knn"] = compute_validation_accuracies(encoder, data, encoder.layers)
        encoder.save(score)
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a prepared RGB dataset")
    parser.add_argument("--backbone", default="wrn-10-1")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument(
        "--score", type=Path, metavar="DIR", help="evaluate the encoder, and save it here"
    )
    print(json.dumps(train_simclr(**vars(parser.parse_args()))))
