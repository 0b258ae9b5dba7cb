"""Compare the values of `data.fit` by the accuracy of a linear probe on frozen DINOv2-S.

    python benchmarks/fit_modes.py pets.zip trash.zip [--cache DIRECTORY]

Each archive has a labels.csv with `path,label,split`. Only the `train` split is read. Each draw
fits a logistic regression to a few images per class and scores it on the remaining ones. All fit
modes share the draws, so their differences are paired.
"""

import argparse
import csv
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZipFile

import numpy as np
import timm
import torch
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score

from warplab.core.huggingface import set_up_hub
from warplab.data.decode import Preprocessing, decode_image

MODEL_NAME, INPUT_SIZE, BATCH_SIZE = "vit_small_patch14_dinov2.lvd142m", 112, 32
FIT_MODES = ("crop", "stretch", "pad")
LABELS_PER_CLASS = (4, 16)


def read_training_images(path: Path, max_per_class: int) -> tuple[list[bytes], NDArray[np.str_]]:
    """Return the encoded images and the labels of the first rows of each class."""
    by_label: dict[str, list[bytes]] = defaultdict(list)
    with ZipFile(path) as archive:
        for row in csv.DictReader(archive.read("labels.csv").decode().splitlines()):
            if row["split"] == "train" and len(by_label[row["label"]]) < max_per_class:
                by_label[row["label"]].append(archive.read(row["path"]))
    labels = np.repeat(list(by_label), [len(images) for images in by_label.values()])
    return [image for images in by_label.values() for image in images], labels


@torch.inference_mode()
def compute_features(images: list[bytes], fit_mode: str) -> NDArray[np.float32]:
    model = timm.create_model(MODEL_NAME, pretrained=True, num_classes=0, img_size=INPUT_SIZE)
    config = timm.data.resolve_model_data_config(model.eval())
    mean, std = (torch.tensor(config[key]).view(3, 1, 1) for key in ("mean", "std"))
    preprocessing = Preprocessing(INPUT_SIZE, 3, fit=fit_mode)
    pixels = torch.from_numpy(np.stack([decode_image(image, preprocessing) for image in images]))
    batches = pixels.permute(0, 3, 1, 2).split(BATCH_SIZE)
    return torch.cat([model((batch / 255 - mean) / std) for batch in batches]).numpy()


def score_draw(
    features: NDArray[np.float32], labels: NDArray[np.str_], labels_per_class: int, seed: int
) -> float:
    """Return the balanced accuracy in % on the images that are held out from the draw."""
    generator, is_training = np.random.default_rng(seed), np.zeros(len(labels), bool)
    for label in np.unique(labels):
        indices = generator.permutation(np.flatnonzero(labels == label))
        is_training[indices[: min(labels_per_class, len(indices) - 1)]] = True
    probe = LogisticRegression(max_iter=1000).fit(features[is_training], labels[is_training])
    return 100 * balanced_accuracy_score(
        labels[~is_training], probe.predict(features[~is_training])
    )


def print_rows(archive: Path, max_per_class: int, draw_count: int, cache: Path) -> None:
    images, labels = read_training_images(archive, max_per_class)
    features = {}
    for fit_mode in FIT_MODES:
        path = cache / f"{archive.stem}-{max_per_class}-{fit_mode}.npy"
        if not path.exists():
            np.save(path, compute_features(images, fit_mode))
        features[fit_mode] = np.load(path)
    for count in LABELS_PER_CLASS:
        crop_accuracies, *other_accuracies = (
            np.array([score_draw(values, labels, count, seed) for seed in range(draw_count)])
            for values in features.values()
        )
        gains = [accuracies - crop_accuracies for accuracies in other_accuracies]
        cells = [f"{np.mean(gain):+.1f} ± {np.std(gain, ddof=1):.1f}" for gain in gains]
        row = [
            archive.stem,
            f"{len(labels):,}",
            str(count),
            f"{crop_accuracies.mean():.1f}",
            *cells,
        ]
        print("|", " | ".join(row), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archives", type=Path, nargs="+")
    parser.add_argument("--max-per-class", type=int, default=70)
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--cache", type=Path, help="an existing directory that keeps the features")
    args = parser.parse_args()
    set_up_hub()
    print("| Dataset | Images | Labels per class | `crop` | `stretch` − `crop` | `pad` − `crop` |")
    print("|---|---|---|---|---|---|")
    with TemporaryDirectory() as temporary_directory:
        for archive in args.archives:
            print_rows(
                archive, args.max_per_class, args.draws, args.cache or Path(temporary_directory)
            )


if __name__ == "__main__":
    main()
