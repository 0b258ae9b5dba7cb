"""CSV tables as sources."""

import csv
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from warplab.core.errors import WarplabError
from warplab.data.readers.table import read_table

hypothesis_settings = settings(
    max_examples=100,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


@hypothesis_settings
@given(
    labels=st.lists(st.text('xyé ,;|"', max_size=6), min_size=1, max_size=5),
    separator=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    line_ending=st.sampled_from(["\n", "\r\n", "\r"]),
    header=st.sampled_from([["path", "label"], ["File Name", "CLASS"]]),
    preamble=st.sampled_from([[], [["Images"], []], [["My survey", ""], ["", ""]]]),
    path_separator=st.sampled_from("/\\"),
)
def test_all_csv_dialects_and_encodings_give_same_rows(
    write_images, labels, separator, encoding, line_ending, header, preamble, path_separator
):
    file = write_images("in/0.png") / "labels.csv"
    # Make tokens unique per row: labels that share a token would be detected as multi-label.
    labels = [re.sub(r"(?=[ ,;|])|(?<=[ ,;|])", "abcde"[i], text) for i, text in enumerate(labels)]
    rows = [[f"in{path_separator}{i}.png", label] for i, label in enumerate(labels)]
    with file.open("w", encoding=encoding, newline="") as stream:
        writer = csv.writer(stream, delimiter=separator, lineterminator=line_ending)
        writer.writerows([*preamble, header, *rows, [], ["", ""]])
    parsed_rows = [(item.path, item.label) for item in read_table(file, labeled=True).items()]
    assert parsed_rows == [
        (f"in/{i}.png", " ".join(label.split()) or None) for i, label in enumerate(labels)
    ]


def test_split_names_numeric_labels_and_absolute_paths_are_normalized(
    write_images, get_assignments
):
    file = write_images(*"abcd") / "labels.csv"
    file.write_text(f"path,label,split\na,1.0,Train\nb,1,Validation\nc,,\n{file.parent}/d,2,\n")
    assert get_assignments(file) == {
        "a": ("train", "1"),
        "b": ("val", "1"),
        "c": ("unlabeled", None),
        "d": ("train", "2"),
    }


def test_group_stays_in_one_split(write_images, get_assignments):
    file = write_images(*map(str, range(40))) / "labels.csv"
    file.write_text("path,label,group\n" + "".join(f"{i},{i % 2},p{i // 4}\n" for i in range(40)))
    assignments = get_assignments(file, val_fraction=0.1, test_fraction=0.2)
    assert len({(int(path) // 4, split) for path, (split, _) in assignments.items()}) == 10
    assert {split for split, _ in assignments.values()} == {"train", "val", "test"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a,cat\n", "no header with a `path` column"),
        (b"path,label\na,caf\xe9\n", "CSV UTF-8"),
        (b"path,label\na,cat,dog\n", "Line 2 .* more cells"),
        (b"path,label\n\n,cat\n", "Line 3 .* no path"),
        (b'path,label\na,"cat\na,dog\n', "stray quote"),
        (b"path,split\na,tset\n", "split 'tset'"),
        (b"path,label\na,cat\na,Cat\n", "'Cat' and 'cat'"),
        (b"path,label\na,#N/A\n", "may be a name or a missing value"),
        (b"path,label,Label\na,x,y\n", "two columns"),
        (b"path,label\nelsewhere/a,cat\n", "table's directory"),
    ],
)
def test_invalid_table_error_names_cause(write_images, run_prepare, content, message):
    file = write_images("a") / "labels.csv"
    file.write_bytes(content)
    with pytest.raises(WarplabError, match=message):
        run_prepare(file)


def test_label_whitespace_is_normalized(write_images, run_prepare):
    file = write_images(*"abcd") / "labels.csv"
    file.write_text("path,label\na, red fox \nb,red  fox\nc,red\u00a0fox\nd,owl\n", "utf-8")
    assert run_prepare(file).classes == ["owl", "red fox"]


def test_group_names_are_case_insensitive(write_images, get_assignments):
    file = write_images(*map(str, range(80))) / "labels.csv"
    rows = (f"{i},{i // 2 % 2},{'pP'[i % 2]}{i // 2}\n" for i in range(80))
    file.write_text("path,label,group\n" + "".join(rows))
    assignments = get_assignments(file, val_fraction=0.2, test_fraction=0.4)
    assert len({(int(path) // 2, split) for path, (split, _) in assignments.items()}) == 40


def test_unused_possible_group_column_is_reported(write_images, run_prepare, capsys):
    file = write_images("a", "b") / "labels.csv"
    file.write_text("path,label,scene\na,x,1\nb,y,1\n")
    run_prepare(file)
    assert "columns scene of" in capsys.readouterr().err
