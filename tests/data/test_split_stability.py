"""Near-duplicate detection, and stable split assignment across `prepare` runs."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import warplab
from warplab.core.config.data import SPLITS
from warplab.data import duplicates

SPLIT_FRACTIONS = {"data.val_fraction": 0.1, "data.test_fraction": 0.2}


def create_photo(seed, side=48):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize((side, side), Image.Resampling.BICUBIC)


def save_photos(seeds, name_template="{}.jpg", side=48, **options):
    for seed in seeds:
        (directory := Path("source", "ab"[seed % 2])).mkdir(parents=True, exist_ok=True)
        create_photo(seed, side).save(directory / name_template.format(seed), **options)


def prepare_splits(source="source", **overrides):
    data = warplab.prepare(source, "data", warplab.load_config(SPLIT_FRACTIONS | overrides))
    return {Path(path).name: split for split in SPLITS for path in getattr(data, split).get_paths()}


def compute_identities(images):
    identities = np.zeros(len(images), duplicates.IDENTITY)
    identities["content"] = np.arange(len(images))
    identities["fingerprint"] = duplicates.compute_fingerprints(images)
    return identities


def test_copies_at_different_quality_or_size_stay_in_one_split(capsys):
    save_photos(range(200), quality=95)
    save_photos(range(200), "{}-low.jpg", quality=40)
    save_photos(range(0, 200, 5), "{}-small.png", side=30)
    splits_by_original = {}
    for name, split in prepare_splits().items():
        splits_by_original.setdefault(name.replace("-", ".").split(".")[0], set()).add(split)
    assert {len(splits) for splits in splits_by_original.values()} == {1}
    assert set().union(*splits_by_original.values()) == {"train", "val", "test"}
    assert "near-duplicates of another image: 240." in capsys.readouterr().err


def test_uniformly_similar_images_are_not_near_duplicates():
    """Images of parts from one production line are far closer than two JPEGs of one photo."""
    noise = np.random.default_rng(0).normal(0, 2, (300, 48, 48, 3))
    images = (np.array(create_photo(0)) + noise).clip(0, 255).astype(np.uint8)
    assert not len(duplicates.find_near_duplicates(compute_identities(images)))


def test_resized_eurosat_copies_are_detected_with_few_false_positives(public_data):
    with zipfile.ZipFile(public_data / "eurosat/eurosat-3000.zip") as archive:
        names = [name for name in archive.namelist() if name.endswith(".jpg")]
        tiles = [Image.open(archive.open(name)).convert("RGB") for name in names]
    copies = [tile.resize((40, 40)).resize((64, 64)) for tile in tiles[::10]]
    pairs = duplicates.find_near_duplicates(compute_identities(np.stack(tiles + copies)))
    expected_pairs = {(10 * n, len(tiles) + n) for n in range(len(copies))}
    assert len(expected_pairs & set(map(tuple, pairs.tolist()))) >= 0.97 * len(expected_pairs)
    assert len(np.unique(pairs[pairs.max(1) < len(tiles)])) < 0.005 * len(tiles)


def test_split_is_stable_when_images_are_added_renamed_or_reencoded():
    save_photos(range(100))
    before = prepare_splits()
    save_photos(range(100, 170))
    after = prepare_splits()
    assert before.items() <= after.items()
    shutil.rmtree("source")
    save_photos(range(230), "new-{}.png", side=40)
    assert {
        f"new-{n}.png": after[f"{n}.jpg"] for n in range(170)
    }.items() <= prepare_splits().items()
    shutil.rmtree("data")
    reassigned = prepare_splits()
    assert any(after[f"{n}.jpg"] != reassigned[f"new-{n}.png"] for n in range(170))


@pytest.mark.parametrize("change", ["fractions", "groups"])
def test_changed_fractions_or_groups_reassign_splits(change, capsys):
    save_photos(range(100))
    prepare_splits()
    if change == "fractions":
        splits = prepare_splits(**{"data.test_fraction": 0.4})
    else:
        rows = [f"source/{'ab'[n % 2]}/{n}.jpg,{'ab'[n % 2]},{n % 10}" for n in range(100)]
        Path("table.csv").write_text("\n".join(["path,label,group", *rows]))
        splits = prepare_splits("table.csv")
    assert list(splits.values()).count("test") == (40 if change == "fractions" else 20)
    assert "so the splits are reassigned" in capsys.readouterr().err


def test_previous_splits_are_preserved_after_interrupted_replacement(monkeypatch):
    def raise_interrupt(*_):
        Path("data/dataset.json").unlink()
        raise KeyboardInterrupt

    save_photos(range(100))
    before = prepare_splits()
    save_photos(range(100, 170))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("warplab.core.output_directory._publish_directory", raise_interrupt)
        prepare_splits()
    assert before.items() <= prepare_splits().items()
    assert json.loads(Path("data/dataset.json").read_text())["counts"]["test"] == 34


def test_many_copies_of_few_images_are_detected():
    noise = np.random.default_rng(0).integers(-2, 3, (20, 8, 48, 48, 3))
    images = (np.stack([create_photo(n) for n in range(8)]) + noise).clip(0, 255).astype(np.uint8)
    pairs = duplicates.find_near_duplicates(compute_identities(images.reshape(-1, 48, 48, 3)))
    assert len(np.unique(pairs)) == 160 and not np.diff(pairs % 8).any()


def test_splits_are_stable_with_explicit_fractions_and_added_test_image():
    save_photos(range(501), side=16)
    rows = [f"source/{'ab'[n % 2]}/{n}.jpg,{'ab'[n % 2]}," for n in range(501)]
    Path("table.csv").write_text("\n".join(["path,label,split", *rows[1:]]))
    before = prepare_splits("table.csv", **dict.fromkeys(SPLIT_FRACTIONS, "auto"))
    Path("table.csv").write_text("\n".join(["path,label,split", f"{rows[0]}test", *rows[1:]]))
    assert prepare_splits("table.csv") == before | {"0.jpg": "test"}
