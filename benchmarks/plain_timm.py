"""Speed baselines for DINOv2, written with timm alone.

python benchmarks/plain_timm.py adapt                  prints views per second
python benchmarks/plain_timm.py embed IMAGES OUT.parquet [--bfloat16]
"""

import argparse
import os
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import timm
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

MODEL_NAME = "vit_small_patch14_dinov2.lvd142m"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def create_dinov2(size):
    return timm.create_model(MODEL_NAME, pretrained=True, num_classes=0, img_size=size).to(DEVICE)


def measure_adapt_throughput(options, pair_count=64, size=112, block_count=4):
    """Print views per second. The views are generated once, so augmentation is not timed."""
    model = create_dinov2(size).requires_grad_(False)
    head = nn.Sequential(nn.Linear(384, 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Linear(512, 128))
    trainable = nn.ModuleList([*model.blocks[-block_count:], model.norm, head.to(DEVICE)])
    optimizer = torch.optim.AdamW(trainable.requires_grad_().parameters(), 2e-4, fused=True)
    views = torch.randn(2 * pair_count, 3, size, size, device=DEVICE)
    partners = torch.arange(2 * pair_count, device=DEVICE).roll(pair_count)
    use_bfloat16 = DEVICE == "cuda" or torch.cpu._is_avx512_bf16_supported()

    def train_step():
        with torch.autocast(DEVICE, torch.bfloat16, enabled=use_bfloat16):
            features = model(views)
        projections = F.normalize(head(features.float()))
        loss = F.cross_entropy(
            (projections @ projections.T / 0.3).fill_diagonal_(-torch.inf), partners
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    train_step().item()
    start, step_count = time.perf_counter(), 0
    while time.perf_counter() - start < options.seconds:
        loss, step_count = train_step(), step_count + 1
    loss.item()
    print(step_count * len(views) / (time.perf_counter() - start))


class ImageFileDataset(Dataset):
    def __init__(self, paths, transform):
        self.paths, self.transform = paths, transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert("RGB"))


@torch.inference_mode()
def embed_images(options, size=224):
    model, paths = create_dinov2(size).eval(), sorted(options.images.iterdir())
    config = timm.data.resolve_model_data_config(model) | {"input_size": (3, size, size)}
    # On a CPU, data loader workers would compete with the model for cores.
    worker_count = os.cpu_count() if DEVICE == "cuda" else 0
    dataset, embeddings = ImageFileDataset(paths, timm.data.create_transform(**config)), []
    for batch in DataLoader(dataset, 64 if DEVICE == "cuda" else 8, num_workers=worker_count):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=options.bfloat16):
            embeddings.append(model(batch.to(DEVICE)).float().cpu())
    columns = {
        "path": [path.name for path in paths],
        "embedding": list(torch.cat(embeddings).numpy()),
    }
    pq.write_table(pa.table(columns), options.out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["adapt", "embed"])
    parser.add_argument("images", type=Path, nargs="?")
    parser.add_argument("out", type=Path, nargs="?")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--bfloat16", action="store_true")
    options = parser.parse_args()
    {"adapt": measure_adapt_throughput, "embed": embed_images}[options.task](options)
