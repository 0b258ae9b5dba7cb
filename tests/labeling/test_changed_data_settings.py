"""A changed `data.*` setting does not make `prepare` report a labeled file as replaced."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import warplab
from warplab.core.config.loading import apply_overrides, load_config

IMAGE_COUNT = 24


def create_config(settings):
    return apply_overrides(load_config(), settings)


def create_photo(seed, size=(32, 32)):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def write_stack(path, seed):
    pages = [np.asarray(create_photo(3 * seed + page).convert("L")) for page in range(3)]
    tifffile.imwrite(path, np.stack(pages), photometric="minisblack")


def write_table(file, paths):
    rows = [f"{path},{'ab'[index % 2]}" for index, path in enumerate(paths)]
    Path(file).write_text("\n".join(["path,label", *rows]))


@pytest.fixture
def stacks():
    Path("images").mkdir()
    for index in range(IMAGE_COUNT):
        write_stack(f"images/{index}.tif", index)
    return [f"{index}.tif" for index in range(IMAGE_COUNT)]


@pytest.mark.parametrize("pages", ["middle", "max", "mean", "bands"])
def test_changed_pages_report_only_the_replaced_stack(stacks, pages):
    write_table(source := "images/table.csv", stacks)
    warplab.prepare(source, "data", create_config({"data.pages": "first"}))
    assert (
        len(warplab.prepare(source, "data", create_config({"data.pages": pages})).all_samples)
        == IMAGE_COUNT
    )
    write_stack("images/5.tif", 100)
    with pytest.raises(warplab.WarplabError, match=r": 1 .*'5\.tif' was replaced"):
        warplab.prepare(source, "data", create_config({"data.pages": "first"}))


@pytest.mark.parametrize("has_previous_dataset", [False, True])
def test_selection_survives_changed_pages(stacks, pretrained, has_previous_dataset):
    warplab.prepare("images", "data", create_config({"data.pages": "first"}))
    suggestions = warplab.suggest(pretrained.folder, "data", 8, "labels/1.csv")
    write_table(suggestions.out, suggestions.paths)
    if not has_previous_dataset:
        shutil.rmtree("data")
    for pages in ("max", "mean"):
        train = warplab.prepare(
            "images", "data", create_config({"data.pages": pages}), labels="labels"
        ).train
        scored = train.select(~train.get_actively_selected_mask()).get_paths()
        assert set(scored) == set(np.array(suggestions.paths)[suggestions.random])


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("is_resaved", [False, True])
@pytest.mark.parametrize(
    "settings", [{"data.fit": "auto"}, {"data.fit": "pad"}, {"data.bands": [1]}], ids=str
)
def test_non_square_images_survive_changed_preprocessing(suffix, is_resaved, settings):
    def write_images(size):
        for index, path in enumerate(paths):
            create_photo(index, size).save(Path("images", path))

    Path("images").mkdir()
    paths = [f"{index}.{suffix}" for index in range(IMAGE_COUNT)]
    write_images((72, 48))
    write_table(source := "images/table.csv", paths)
    warplab.prepare(source, "data", create_config({"data.fit": "crop"}))
    if is_resaved:
        write_images((60, 40))
    assert len(warplab.prepare(source, "data", create_config(settings)).all_samples) == IMAGE_COUNT
