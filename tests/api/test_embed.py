import json
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import warplab
from warplab.cli import app


def read_embeddings(out):
    if out.endswith(".npy"):
        return json.loads(Path(out).with_suffix(".paths.json").read_text()), np.load(out)
    table = pq.read_table(out)
    assert table.column_names == ["path", "embedding"]
    return table["path"].to_pylist(), np.stack(table["embedding"].to_numpy())


@pytest.mark.parametrize("out", ["all.parquet", "all.npy"])
def test_embeddings_match_python_api_and_unreadable_images_are_skipped(
    pretrained, shapes_directory, out, capsys
):
    shutil.copytree(shapes_directory, "photos")
    Path("photos/disc/truncated.png").write_bytes(Path("photos/box/0.png").read_bytes()[:99])
    summary = warplab.embed(pretrained.folder, "photos", out)

    paths, values = read_embeddings(out)
    assert paths == sorted(
        path.relative_to(shapes_directory).as_posix() for path in shapes_directory.glob("*/*")
    )
    expected = warplab.load(pretrained.folder).embed([shapes_directory / path for path in paths])
    np.testing.assert_allclose(values, expected, rtol=0, atol=1e-4)
    assert (summary.count, [skipped["path"] for skipped in summary.skipped]) == (
        120,
        ["disc/truncated.png"],
    )
    assert "disc/truncated.png" in capsys.readouterr().err


def test_order_is_preserved_across_batches(pretrained, monkeypatch):
    monkeypatch.setattr("warplab.data.writers.embeddings.ROW_GROUP_BYTES", 50_000)
    encoder = warplab.load(pretrained.folder)
    count = 2 * encoder.batch_size + 1
    images = np.random.default_rng(0).integers(0, 256, (count, 16, 16, 3), np.uint8)
    np.save("images.npy", images)
    for out in ("all.parquet", "all.npy"):
        warplab.embed(pretrained.folder, "images.npy", out)
        paths, values = read_embeddings(out)
        assert len(set(paths)) == count
        np.testing.assert_allclose(values, encoder.embed(images), rtol=0, atol=1e-4)


def test_cli_accepts_any_file_name_and_counts_unreadable_images(pretrained, shapes_directory):
    Path("photos").mkdir()
    for name in ('naïve, "one".PNG', os.fsdecode(b"latin-\xe9.png")):
        shutil.copy(shapes_directory / "box/0.png", Path("photos", name))
    Path("photos/empty.jpg").touch()
    result = CliRunner().invoke(app, ["embed", str(pretrained.folder), "photos", "--out=e.parquet"])
    assert result.stdout == "Wrote 2 images to e.parquet; skipped 1 unreadable.\n"
    assert 'naïve, "one".PNG' in read_embeddings("e.parquet")[0]


def test_invalid_arguments_raise_and_change_no_file(pretrained, shapes):
    Path("broken").mkdir()
    Path("broken/a.png").write_text("no image")
    shutil.copytree(shapes.folder, "data")
    np.save("images.npy", shapes.val.get_images())
    Path("link.npy").symlink_to("images.npy")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    for images, out, message in [
        ("images.npy", "all.txt", "use .parquet or .npy"),
        ("images.npy", "images.npy", "among this command's inputs"),
        ("link.npy", "images.npy", "among this command's inputs"),
        ("data", "data/val/images.npy", "among this command's inputs"),
        ("broken", "all.npy", "No image in broken can be read"),
        ("nowhere", "all.npy", "nowhere"),
    ]:
        with pytest.raises(warplab.WarplabError, match=message):
            warplab.embed(pretrained.folder, images, out)
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before


def test_bfloat16_is_used_only_when_requested(
    pretrained, shapes_directory, make_config, monkeypatch
):
    monkeypatch.setattr("torch.cpu._is_avx512_bf16_supported", lambda: True)
    embeddings = {}
    for name, overrides in (("default", {}), ("auto", {"precision": "auto"})):
        warplab.embed(pretrained.folder, shapes_directory, f"{name}.npy", make_config(overrides))
        paths, embeddings[name] = read_embeddings(f"{name}.npy")
    expected = warplab.load(pretrained.folder).embed([shapes_directory / path for path in paths])
    errors = {
        name: np.abs(values - expected).max() / expected.max()
        for name, values in embeddings.items()
    }
    assert errors["default"] < 1e-5 < errors["auto"] < 0.05
    assert embeddings["auto"].dtype == np.float32
