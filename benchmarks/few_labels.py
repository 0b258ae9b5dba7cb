"""Compare the default pipeline's classifier with a logistic regression on frozen features.

    python benchmarks/few_labels.py DATA --out DIR [--sets NAME...] [--draws 5]

See real_sets.py for DATA. The labels of each set's training images are hidden, except for a random
draw, and every classifier is scored on the whole test split. The encoders and all features are
computed once and cached. For each set, one draw is repeated with the `transfer` job, whose
predictions must agree.

The baseline is benchmarks/ten_lines.py, at the better of 112 and 224 px. The same regression is
also fitted on SigLIP 2's embedding. few_label_ablation.py varies the method without test images.
"""

import numpy as np
import timm
import torch
from few_label_tasks import (
    RANDOM,
    draw_labels,
    fit_on_draw,
    hide_labels,
    parse_arguments,
    print_header,
    print_row,
)
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score

import warplab
from warplab.classification.fit_result import predict_classes
from warplab.evaluation.feature_extraction import extract_features
from warplab.experiments.jobs.transfer import transfer

MODEL_NAME, INPUT_SIZES = "vit_small_patch14_dinov2.lvd142m", (112, 224)
BUDGETS = (4, 16, RANDOM, 0)  # labels per class; with 0, the baselines have 4
MIN_AGREEMENT = 0.97  # the job orders the images differently, which changes the rounding
COLUMNS = ("Set", "Labels", "DINOv2", "SigLIP 2", "warplab", "Balanced", "Error ratio", "Covered")


class DinoBaselineFeatures:
    """The features of ten_lines.py, computed from the image files on demand and cached."""

    def __init__(self, task, size):
        self.model = timm.create_model(MODEL_NAME, pretrained=True, num_classes=0, img_size=size)
        config = timm.data.resolve_model_data_config(self.model) | {"input_size": (3, size, size)}
        self.transform, self.image_directory = (
            timm.data.create_transform(**config),
            task.table.parent,
        )
        self.cache_path = task.directory / f"baseline-{size}.pt"
        self.by_path = torch.load(self.cache_path) if self.cache_path.exists() else {}

    @torch.no_grad()
    def __call__(self, samples):
        paths = samples.get_paths()
        missing_paths = [path for path in paths if path not in self.by_path]
        for start in range(0, len(missing_paths), 8):
            batch = missing_paths[start : start + 8]
            images = [Image.open(self.image_directory / path).convert("RGB") for path in batch]
            features = self.model.eval()(torch.stack([*map(self.transform, images)])).clone()
            self.by_path |= zip(batch, features, strict=True)
        if missing_paths:
            torch.save(self.by_path, self.cache_path)
        return torch.stack([self.by_path[path] for path in paths])


def score_baseline(embed, data, draws):
    """Return the mean test accuracy in % over `draws`. `embed` maps samples to features."""
    test_features, accuracies = embed(data.test), []
    for rows in draws:
        train = data.train.select(rows)
        classifier = LogisticRegression(max_iter=1000).fit(embed(train), train.labels)
        accuracies.append(100 * classifier.score(test_features, data.test.labels))
    return np.mean(accuracies)


def score_pipeline(task, labeled_rows, verifies_job):
    """Return the test accuracy, the balanced one, and whether the reported interval holds it."""
    data, labels = task.data, task.data.test.labels
    pool_rows = np.setdiff1d(np.arange(len(data.train)), labeled_rows)
    draw_data = hide_labels(data, labeled_rows, pool_rows)
    head, estimate = fit_on_draw(
        task.merge_duplicates(draw_data), task.features, labeled_rows, pool_rows
    )
    predictions = head.predict_classes(task.test_features).numpy()
    if verifies_job:
        out = task.directory / "classifier"
        run = transfer(task.config, task.models, draw_data, out, resolver=task.resolver)
        job_predictions = predict_classes(warplab.load(run.folder), data.test).numpy()
        agreement = (job_predictions == predictions).mean()
        assert agreement >= MIN_AGREEMENT, f"{task.name}: the job agrees on only {agreement:.0%}"
    accuracy = 100 * (predictions == labels).mean()
    is_covered = bool(estimate and estimate.interval[0] <= accuracy <= estimate.interval[1])
    return accuracy, 100 * balanced_accuracy_score(labels, predictions), is_covered


def compare_on_set(task, draw_count):
    """Print a row for each budget. Yield it with the accuracies of warplab and both baselines."""
    data, siglip = task.data, task.head_input.encoder.backbone.members[-1]
    dino_features = [DinoBaselineFeatures(task, size) for size in INPUT_SIZES]

    def embed_with_siglip(samples):
        return extract_features(siglip, samples, ["embedding"])["embedding"].cpu()

    for budget in BUDGETS:
        draws = [draw_labels(data.train, budget or 4, seed) for seed in range(draw_count)]
        dino = max(score_baseline(embed, data, draws) for embed in dino_features)
        siglip_accuracy = score_baseline(embed_with_siglip, data, draws)
        draws = draws if budget else [draws[0][:0]]
        scores = [
            score_pipeline(task, rows, verifies_job=(budget, index) == (4, 0))
            for index, rows in enumerate(draws)
        ]
        accuracy, balanced, coverage = np.mean(scores, 0)
        cells = [task.name, budget or "names alone"]
        cells += [f"{value:.1f}" for value in (dino, siglip_accuracy, accuracy, balanced)]
        cells += [f"{(100 - accuracy) / (100 - dino):.2f}"]
        cells += [f"{coverage * len(draws):.0f} of {len(draws)}" if budget else "–"]
        print_row(*cells)
        yield budget, (accuracy, dino, siglip_accuracy)


def main():
    tasks, draw_count = parse_arguments(__doc__, default_draw_count=5)
    print_header(*COLUMNS)
    accuracies = {budget: [] for budget in BUDGETS}
    for task in tasks:
        for budget, row in compare_on_set(task, draw_count):
            accuracies[budget].append(row)
    for budget in filter(None, BUDGETS):
        error, dino_error, siglip_error = 100 - np.array(accuracies[budget]).T
        print(
            f"Labels: {budget}. Mean error ratio: {np.mean(error / dino_error):.2f}, and "
            f"{np.mean(error / np.minimum(dino_error, siglip_error)):.2f} against the better "
            f"baseline. Smallest gain over DINOv2: {np.min(dino_error - error):+.1f} points."
        )


if __name__ == "__main__":
    main()
