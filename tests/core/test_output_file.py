"""The manifest decides which single output files may be replaced."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from warplab.core.errors import WarplabError
from warplab.core.manifest import FILE_MANIFEST
from warplab.core.output_directory import validate_output_directory
from warplab.core.output_file import OutputFile

PREDICTIONS = b'"path","class","probability","p(=a)","p(b)"\r\n"0.png","\'=a",0.75,0.75,0.25\r\n'


@pytest.fixture
def output():
    output = OutputFile(Path("out/table.csv"), "predict")
    output.write(b"first")
    return output


def assert_refused(output):
    with pytest.raises(WarplabError, match="add --force"):
        output.check()


def test_unchanged_output_may_be_replaced(output):
    assert output.is_unchanged_output()
    output.check()


def test_edited_output_needs_force(output):
    output.path.write_bytes(b"First")
    assert_refused(output)
    OutputFile(output.path, "predict", force=True).check()


def test_output_of_another_command_needs_force(output):
    assert_refused(OutputFile(output.path, "suggest"))


def test_copy_under_another_name_needs_force(output):
    Path("out/copy.csv").write_bytes(b"first")
    assert_refused(OutputFile(Path("out/copy.csv"), "predict"))


def test_restored_earlier_version_may_be_replaced(output):
    output.write(b"second")
    output.path.write_bytes(b"first")
    assert output.is_unchanged_output()


def test_version_with_converted_line_endings_may_be_replaced(output):
    output.write(b"a,b\r\n1,2\r\n")
    output.path.write_bytes(b"a,b\n1,2\n")
    assert output.is_unchanged_output()


def test_manifest_of_another_user_is_replaced_to_add_an_entry(output, monkeypatch):
    open_file = Path.open

    def refuse_appending(path, mode="r", *args, **kwargs):  # file modes do not restrict root
        if mode == "ab":
            raise PermissionError(path)
        return open_file(path, mode, *args, **kwargs)

    monkeypatch.setattr(Path, "open", refuse_appending)
    output.write(b"second")
    assert output.is_unchanged_output()
    output.path.write_bytes(b"first")
    assert output.is_unchanged_output()


def test_manifest_moves_with_its_directory(output):
    Path("out").rename("moved")
    assert OutputFile(Path("moved/table.csv"), "predict").is_unchanged_output()


def test_repeated_content_adds_no_entry(output):
    manifest = Path("out", FILE_MANIFEST).read_bytes()
    output.write(b"first")
    assert Path("out", FILE_MANIFEST).read_bytes() == manifest


@pytest.mark.parametrize("is_replaced", [False, True])
def test_interruption_at_the_rename_leaves_a_recorded_file(output, monkeypatch, is_replaced):
    replace = Path.replace

    def interrupt_replace(path, target):
        if is_replaced:
            replace(path, target)
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupt_replace)
    with pytest.raises(KeyboardInterrupt):
        output.write(b"second")
    assert output.path.read_bytes() == (b"second" if is_replaced else b"first")
    assert output.is_unchanged_output()


def test_truncated_manifest_line_does_not_affect_later_entries(output):
    manifest = Path("out", FILE_MANIFEST)
    manifest.write_bytes(manifest.read_bytes()[:-5])
    output.write(b"second")
    assert output.is_unchanged_output()


def test_concurrent_writers_share_one_manifest():
    outputs = [OutputFile(Path(f"{index}.csv"), "predict") for index in range(32)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda output: output.write(output.path.name.encode()), outputs))
    assert all(output.is_unchanged_output() for output in outputs)
    assert [path.name for path in Path().glob(".*")] == [FILE_MANIFEST]


def test_directory_with_only_a_file_manifest_counts_as_empty(output):
    with pytest.raises(WarplabError, match="did not make"):
        validate_output_directory(Path("out"), "pretrain", [], force=False)
    output.path.unlink()
    validate_output_directory(Path("out"), "pretrain", [], force=False)


@pytest.mark.parametrize(
    ("name", "command", "content", "expected"),
    [
        ("a.csv", "predict", PREDICTIONS, True),
        ("a.csv", "predict", PREDICTIONS.replace(b'"\'=a"', b'"b"'), False),
        ("a.csv", "suggest", b"path,label\r\n0.png,\r\n", True),
        ("a.csv", "suggest", b"path,label\r\n0.png,cat\r\n", False),
        ("a.json", "register", b'{"format_version": 2, "models": []}', True),
        ("a.json", "suggest", b'{"format_version": 3, "dataset": "a", "images": []}', True),
        ("a.json", "suggest", b'{"images": []}', False),
        ("a.json", "register", b'{"models": []}', False),
        ("a.html", "report", b"<p>2 runs. Report by warplab 0.2.0.dev0", True),
        ("a.html", "suggest", b"<p>Written by warplab suggest, version 0.2.0.dev0", True),
        ("a.html", "report", b"<p>Written by warplab suggest, version 0.2.0.dev0", False),
    ],
)
def test_file_from_before_manifests_is_recognized(name, command, content, expected):
    Path(name).write_bytes(content)
    assert OutputFile(Path(name), command).is_unchanged_output() == expected


@pytest.mark.parametrize("name", ["a.npy", "a.paths.json"])
@pytest.mark.parametrize("row_count", [2, 3])
def test_embeddings_from_before_manifests_need_matching_paths(name, row_count):
    np.save("a.npy", np.zeros((row_count, 4), np.float32))
    Path("a.paths.json").write_text('[\n"0.png",\n"1.png"\n]\n')
    assert OutputFile(Path(name), "embed").is_unchanged_output() == (row_count == 2)


def test_content_is_ignored_once_the_name_is_recorded(output):
    output.path.write_bytes(PREDICTIONS)
    assert_refused(output)
