"""Absolute Windows paths in a table."""

import ntpath
import os
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import pytest

import warplab
from warplab.core.errors import WarplabError
from warplab.data.readers import table


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        (r"C:\data\images\a.png", ("images/a.png", r"C:\data\images\a.png")),
        ("c:/other/a.png", ("../other/a.png", r"c:\other\a.png")),
        (r"D:\a.png", ("D:/a.png", r"D:\a.png")),
        (r"\\server\share\a.png", ("//server/share/a.png", r"\\server\share\a.png")),
    ],
)
def test_absolute_path_is_kept_with_windows_path_rules(monkeypatch, path, expected):
    monkeypatch.setattr(table, "os", SimpleNamespace(path=ntpath, sep="\\"))
    assert table.resolve_table_path(path, PureWindowsPath("C:/data"), "Line 2") == expected


@pytest.mark.skipif(os.name == "nt", reason="the paths are valid on Windows")
@pytest.mark.parametrize("path", [r"C:\data\a.png", "C:/data/a.png", r"\\server\share\a.png"])
@pytest.mark.parametrize("role", ["source", "labels", "sidecar"])
def test_windows_path_on_other_system_names_the_row(write_images, path, role):
    directory = write_images("a.png", "b.png")
    file = directory / "metadata.csv" if role == "sidecar" else Path("table.csv")
    file.write_text(f"path,label\n{directory}/b.png,dog\n{path},cat\n")
    source = file if role == "source" else directory
    labels = file if role == "labels" else None
    with pytest.raises(WarplabError, match=r"Line 3 of .* absolute Windows path .* relative"):
        warplab.prepare(source, "data", labels=labels)
