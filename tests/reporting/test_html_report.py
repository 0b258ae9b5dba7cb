"""The HTML report, from real runs with special characters in class names."""

import base64
import shutil
from contextlib import chdir
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from warplab.api.reports import report
from warplab.core.errors import WarplabError
from warplab.core.execution import JobRequest, run_cached_job
from warplab.core.run_details import SparseConfusion
from warplab.core.runs import Run
from warplab.data.dataset import Dataset
from warplab.models.resolver import ModelResolver
from warplab.reporting.metric_labels import CURVES
from warplab.reporting.result_tables import build_headline_tables

REGRESSION, DECOUPLING = "regression-wrn-10-1", "decoupling-wrn-10-1"
NO_NETWORK = ["--disable-quic", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND"]


class ReportPage(HTMLParser):
    def __init__(self, *directories):
        super().__init__()
        self.tags, self.links, self.text = set(), [], []
        self.runs = report(directories, "report.html")
        self.feed(Path("report.html").read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text.append(data.strip())

    @property
    def charts(self):
        """The set of text strings in each SVG chart."""
        files = [base64.b64decode(uri.partition(",")[2]) for uri in self.links if "svg+xml" in uri]
        return [set(ElementTree.fromstring(file).itertext()) for file in files]


@pytest.fixture(scope="module")
def page(runs, tmp_path_factory):
    """Return the report of all runs. One of them is also passed separately."""
    with chdir(tmp_path_factory.mktemp("page")):
        return ReportPage(runs, runs / "transfer")


def test_each_run_is_reported_once_with_its_id(page):
    assert len(page.runs) == 5
    assert {run.record.id for run in page.runs} <= set(page.text)


def test_page_has_no_scripts_or_external_resources(page):
    assert all(link.startswith(("data:", "#")) for link in page.links)
    assert "script" not in page.tags


def test_class_names_are_escaped_in_text_and_charts(page, runs):
    class_names = set(Dataset.open(runs.with_name("data")).classes)
    assert "<script>alert(1)" in class_names and class_names <= set(page.text)
    # Two PCA plots and one confusion matrix.
    assert sum(class_names <= words for words in page.charts) == 3


def test_every_training_curve_is_plotted_with_its_title(page, runs):
    for key in Run.open(runs / "decoupling").history[-1].keys() - {"step", "epoch"}:
        assert any({*CURVES[key], "epoch"} <= words for words in page.charts)
    assert any({"scratch", "Loss on validation images"} <= words for words in page.charts)


@pytest.mark.parametrize(
    "expected_text",
    [
        "Shortcut check",
        "rotation-ambiguous",
        "Nearest neighbours",
        "Per-class accuracy",
        "loss rises at first by design",
    ],
)
def test_page_includes_diagnostic_panel(page, expected_text):
    assert any(expected_text in text for text in page.text)


def test_many_classes_get_a_list_of_top_confusions(copy_run):
    run, counts = copy_run("transfer"), 5 * np.eye(150, dtype=int)
    counts[7, 3], counts[9, 9] = 15, 0
    true, predicted = counts.nonzero()
    confusion = SparseConfusion(
        true=true.tolist(), predicted=predicted.tolist(), counts=counts[true, predicted].tolist()
    )
    details = run.details
    details.classes = [f"class {index}" for index in range(150)]
    details.confusion = {"test": {details.head_name: confusion}}
    run.write("details.json", details)
    text = [text for text in ReportPage(run.folder).text if text]
    assert text[text.index("Per-class accuracy") + 1 :][:2] == ["class 7", "5 of 20"]
    top_confusion = text[text.index("Most frequent errors on 760 test images") + 3 :][:2]
    assert top_confusion == ["class 7 predicted as class 3", "15 of 20"]


def test_error_gallery_shows_exactly_the_misclassified_images(runs):
    test, classifier = Dataset.open(runs.with_name("data")).test, ModelResolver()(runs / "transfer")
    is_misclassified = classifier.load().predict(test.get_images()).argmax(1) != test.labels
    assert 0 < is_misclassified.sum() < len(test)
    assert set(ReportPage(runs / "transfer").text) & set(test.get_paths()) == set(
        test.select(is_misclassified).get_paths()
    )


@pytest.mark.parametrize(
    ("fault", "expected_text"),
    [
        ({"collapsed": True}, "has collapsed"),
        (
            {"shortcut": {"flat": {"scale": 0.9}, "noise": {"scale": 0.1}}},
            "predicts scale even when",
        ),
    ],
)
def test_collapse_or_shortcut_gets_a_warning_in_the_results(runs, copy_run, fault, expected_text):
    run = copy_run("regression-scores")
    run.write("details.json", run.details.model_copy(update=fault))
    (table,) = build_headline_tables([Run.open(run.folder), Run.open(runs / "decoupling-scores")])
    assert [row[0] for row in table.rows[:2]] == [f"{REGRESSION} (!)", DECOUPLING]
    assert any(
        text.startswith("(!) regression") and expected_text in text
        for text in ReportPage("copy").text
    )


@pytest.mark.parametrize("width", [1280, 390])
def test_browser_shows_summary_first_and_content_fits_viewport(runs, width):
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    report(runs, "report.html")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=NO_NETWORK)
        page = browser.new_page(viewport={"width": width, "height": 800})
        requested_urls, errors = [], []
        page.on("request", lambda request: requested_urls.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(url := Path("report.html").resolve().as_uri())
        assert (requested_urls, errors) == ([url], [])
        assert page.evaluate("document.documentElement.scrollWidth") == width
        first = page.locator("main li").first
        assert "95% interval" in first.inner_text() and first.bounding_box()["y"] < 400

        page.get_by_role("link", name="Results").click()
        assert 0 < page.locator("#results h2").bounding_box()["y"] < 100
        scores = page.locator("#results td:nth-child(2)").all()
        assert len(scores) == 6  # two encoders, a classifier and their baselines
        assert all((box := cell.bounding_box())["x"] + box["width"] < width for cell in scores)
        assert page.evaluate("[...document.images].every(image => image.naturalWidth)")
        # A chart's text is 12 px at its natural size.
        scale_script = "all => all.map(image => image.width / image.naturalWidth)"
        assert min(page.locator(".chart, .wide-image").evaluate_all(scale_script)) > 0.9


def test_study_is_shown_without_its_trial_runs(runs, shapes):
    outcomes = [("complete", 50.0), ("pruned", 40.0), ("failed", None), ("complete", 60.0)]
    trials = [
        {"number": n, "state": state, "value": value, "params": {"a.tau": n, "a.flip": n > 1}}
        for n, (state, value) in enumerate(outcomes)
    ]
    study = {"objective": "val knn", "trials": trials, "importance": {"a.tau": 0.75}, "best": 3}

    def write_study(run):
        run.write("study.json", study)
        run.write("tables.json", [{"title": "Best", "note": "", "columns": ["a"], "rows": [[3]]}])
        shutil.copytree(runs / "regression", run.folder / "trial")

    run_cached_job(
        JobRequest("tune", "study", {}, {"data": shapes.lineage}), Path("study"), write_study
    )
    page = ReportPage("study")
    assert [run.record.command for run in page.runs] == ["tune"]
    assert {"Best", "75%"} <= set(page.text)
    history, *slices = page.charts
    assert {"pruned", "best so far"} <= history
    assert {"a.tau", "a.flip", "True"} <= set().union(*slices)


def test_output_without_html_suffix_is_rejected(runs):
    with pytest.raises(WarplabError, match=r"must end in \.html"):
        report(runs, runs / "transfer/run.json")


def test_missing_directory_is_rejected(runs):
    with pytest.raises(WarplabError, match="no directory absent"):
        report([runs, "absent"], "report.html")


def test_unfinished_run_is_omitted_with_a_warning(copy_run, capsys):
    run = copy_run("regression")
    run.update(status="interrupted")
    with pytest.raises(WarplabError, match="no finished run"):
        report(run.folder, "report.html")
    assert "has not finished" in capsys.readouterr().err


def test_all_runs_are_compared_but_only_the_newest_get_sections(runs, monkeypatch):
    monkeypatch.setattr("warplab.reporting.html_report.MAX_SECTIONS", 2)
    page = ReportPage(runs)
    assert {REGRESSION, DECOUPLING} <= set(page.text)
    shown = {run.folder.name for run in page.runs if run.record.id in page.text}
    assert shown == {"transfer", "decoupling", "decoupling-scores"}
    assert any("To see the other 1," in text for text in page.text)
