"""The order and the content of training batches."""

import torch

from warplab.training.data_loader import iter_batches

CPU = torch.device("cpu")


def test_epochs_are_distinct_permutations_of_the_samples(shapes):
    samples = shapes.train.select(slice(12))
    batch_iterator = iter_batches(samples, 4, seed=0, first_step=0, device=CPU)
    batches = [next(batch_iterator) for _ in range(6)]
    first, second = torch.cat([index for *_, index in batches]).view(2, 12).tolist()
    assert sorted(first) == sorted(second) == list(range(12)) and first != second
    images, labels, index = batches[4]
    assert (images.numpy() == samples.get_images(index.numpy())).all()
    assert labels.tolist() == samples.labels[index].tolist()
