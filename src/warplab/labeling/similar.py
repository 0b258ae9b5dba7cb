"""Similarity search: the nearest neighbors of query images in a dataset."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from warplab.core.errors import WarplabError
from warplab.data.dataset import Dataset
from warplab.data.samples import NO_LABEL, Pixels, Samples
from warplab.evaluation.nearest_neighbors import find_nearest_neighbors
from warplab.labeling.gallery import FeatureExtractor
from warplab.models.factory import resize_dataset_for_encoder
from warplab.models.inputs import decode_inputs
from warplab.models.resolver import ModelReference


class Neighbor(NamedTuple):
    image: str  # the query image
    path: str
    label: str
    similarity: float  # cosine similarity, after subtracting the dataset's mean feature


def find_similar_images(
    model: ModelReference, images: Sequence[str], data: Dataset, count: int, device: torch.device
) -> list[Neighbor]:
    """Return the `count` nearest neighbors in `data` of each of `images`, the nearest first.

    Each of `images` is an image file, or else a path as stored in the dataset.
    """
    if count < 1 or not images:
        raise WarplabError("Pass at least one image, and a count of 1 or more.")
    samples = data.all_samples
    paths, class_names = samples.get_paths(), [*data.classes, ""]
    pixels: list[Pixels] = []
    index_by_path = {path: index for index, path in enumerate(paths)}
    for image in images:
        if (file := Path(image).expanduser()).is_file():
            pixels += decode_inputs(file, data.preprocessing)
        elif (index := index_by_path.get(image.removeprefix("./"))) is not None:
            pixels.append(samples.get_images(slice(index, index + 1))[0])
        else:
            raise WarplabError(
                f"{image} is neither a file nor an image path in {data.folder}, such as {paths[0]}."
            )
    extractor = FeatureExtractor(model, data, device)
    query_samples = Samples(
        (np.stack(pixels),), np.arange(len(pixels)), np.full(len(pixels), NO_LABEL)
    )
    # Pass the queries as a split, so that they are resized exactly like the dataset's images.
    resized = resize_dataset_for_encoder(extractor.encoder, replace(data, test=query_samples))
    query_features = extractor.extract_features(resized.test)
    similarities, indices = find_nearest_neighbors(
        extractor.extract_features(extractor.data.all_samples), count, query_features
    )
    return [
        Neighbor(image, paths[index], class_names[samples.labels[index]], round(similarity, 4))
        for image, *neighbor_columns in zip(
            images, indices.tolist(), similarities.tolist(), strict=True
        )
        for index, similarity in zip(*neighbor_columns, strict=True)
    ]
