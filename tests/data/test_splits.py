"""Properties of the split assignment."""

from collections import Counter, defaultdict

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from warplab.data.prepare.decode_buffer import ImageRecord
from warplab.data.prepare.splits import WITHHELD, assign_splits, find_overlap
from warplab.data.prepare.units import find_connected_components

hypothesis_settings = settings(max_examples=150, derandomize=True, deadline=None, database=None)
TYPICAL_FRACTIONS, LARGE_FRACTIONS = {"val": 0.1, "test": 0.2}, {"val": 0.2, "test": 0.3}
AUTO_FRACTIONS = dict.fromkeys(TYPICAL_FRACTIONS, "auto")


def make_records_strategy(splits):
    rows = st.tuples(
        st.sampled_from([None, "a", "b", "c"]),
        st.sampled_from(splits),
        st.sampled_from([None] * 8 + list("pqrstu")),
        st.integers(0, 80),
    )
    return st.lists(rows.map(lambda row: ImageRecord("", *row, row[-1])), max_size=50)


def create_distinct_records(labels, seed=0):
    keys = np.random.default_rng(seed).integers(0, 2**62, len(labels)).tolist()
    return [
        ImageRecord("", label, None, None, key, key)
        for label, key in zip(labels, keys, strict=True)
    ]


@hypothesis_settings
@given(make_records_strategy([None, "train"]))
def test_duplicates_and_groups_never_span_assigned_splits(images):
    splits = assign_splits(images, LARGE_FRACTIONS)
    assert find_overlap(images, splits) == {}
    training_flags = defaultdict(set)
    for image, split in zip(images, splits, strict=True):
        assert (image.label is None) == (split in ("unlabeled", WITHHELD))
        training_flags[image.pixel_hash].add(split in ("train", "unlabeled"))
    assert all(len(flags) == 1 for flags in training_flags.values())


@hypothesis_settings
@given(make_records_strategy([None, "train", "val", "test"]))
def test_user_held_out_images_stay_held_out(images):
    for image, split in zip(images, assign_splits(images, LARGE_FRACTIONS), strict=True):
        if image.split in ("val", "test"):
            assert split == (image.split if image.label else WITHHELD)


@hypothesis_settings
@given(make_records_strategy([None]))
def test_assignment_is_independent_of_image_order(images):
    assert assign_splits(images[::-1], LARGE_FRACTIONS)[::-1] == assign_splits(
        images, LARGE_FRACTIONS
    )


@hypothesis_settings
@given(st.integers(10, 200), st.integers(1, 5), st.integers(0, 99))
def test_adding_images_reassigns_few_existing_images(initial_count, added_count, seed):
    images = create_distinct_records("a" * (initial_count + added_count), seed)
    before, after = (
        assign_splits(images[:initial_count], TYPICAL_FRACTIONS),
        assign_splits(images, TYPICAL_FRACTIONS),
    )
    assert sum(old != new for old, new in zip(before, after, strict=False)) <= 2 * added_count


def test_splits_are_stratified_and_every_class_has_training_image():
    images = create_distinct_records("a" * 100 + "b" * 10 + "ccc" + "d")
    counts = Counter(
        zip(
            (image.label for image in images), assign_splits(images, TYPICAL_FRACTIONS), strict=True
        )
    )
    table = [[counts[label, split] for split in ("train", "val", "test")] for label in "abcd"]
    assert table == [[70, 10, 20], [7, 1, 2], [1, 1, 1], [1, 0, 0]]


@hypothesis_settings
@given(st.integers(10, 200), st.integers(1, 60), st.integers(0, 99))
def test_previous_splits_are_kept_and_new_images_restore_fractions(
    initial_count, added_count, seed
):
    images = create_distinct_records("a" * (initial_count + added_count), seed)
    before = assign_splits(images[:initial_count], TYPICAL_FRACTIONS)
    after = assign_splits(images, TYPICAL_FRACTIONS, [*before, *[None] * added_count])
    assert after[:initial_count] == before
    assert abs(after.count("test") - 0.2 * len(after)) <= 1


@hypothesis_settings
@given(make_records_strategy([None, "train"]), st.data())
def test_previous_splits_never_separate_duplicates_or_groups(images, data):
    splits = st.sampled_from([None, "train", "val", "test", "unlabeled"])
    previous_splits = data.draw(st.lists(splits, min_size=len(images), max_size=len(images)))
    assert find_overlap(images, assign_splits(images, LARGE_FRACTIONS, previous_splits)) == {}


def test_auto_fractions_hold_out_nothing_with_few_labels_or_groups():
    def count_held_out(images):
        return len(images) - assign_splits(images, AUTO_FRACTIONS).count("train")

    records = create_distinct_records("ab" * 250)
    assert (count_held_out(records), count_held_out(records[:-1])) == (150, 0)
    assert count_held_out(create_distinct_records([str(n % 30) for n in range(600)])) == 0
    assert (
        count_held_out([record._replace(group=str(n % 20)) for n, record in enumerate(records)])
        == 0
    )


def test_training_images_stay_in_train_as_label_count_grows():
    images = create_distinct_records("ab" * 400)
    assert set(assign_splits(images, AUTO_FRACTIONS, ["train"] * 400 + [None] * 400)) == {"train"}
    splits = assign_splits(images, AUTO_FRACTIONS, ["train"] * 200 + ["unlabeled"] * 600)
    assert set(splits[:200]) == {"train"} and splits.count("test") == 160


def test_newly_labeled_pretraining_image_is_assigned_to_train():
    images = create_distinct_records("a" * 150)
    before = assign_splits(images[:100], TYPICAL_FRACTIONS)
    assert set(assign_splits(images, TYPICAL_FRACTIONS, before + ["unlabeled"] * 50)[100:]) == {
        "train"
    }


def test_connected_components_map_64_bit_nodes_to_lowest_node():
    top = 2**64 - 1
    edges = [(top, top - 1), (5, 5), (top - 2, top), (9, 7), (7, 9), (8, 9)]
    expected = {5: 5, 7: 7, 8: 7, 9: 7, top: top - 2, top - 1: top - 2, top - 2: top - 2}
    assert find_connected_components(edges) == expected
