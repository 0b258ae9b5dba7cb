"""Replace a dataset of old.zip with one of new.zip, exiting at each rename or removal in turn."""

import itertools
import os
import shutil
import sys
from pathlib import Path

import warplab
from warplab.data.dataset import Dataset

DATA = Path("project/data")
USER_FILE = DATA / "train/notes.txt"


def exit_at_step(step_index):
    """Exit without cleanup at the rename or removal number `step_index`."""
    step_counter = itertools.count()

    def check_event(event, _arguments):
        if event in ("os.rename", "os.remove", "os.rmdir") and next(step_counter) == step_index:
            os._exit(9)

    sys.addaudithook(check_event)


def read_contents(dataset):
    splits = (dataset.train, dataset.val, dataset.test)
    return dataset.info, [split.get_images().tobytes() for split in splits]


new_contents = read_contents(warplab.prepare("new.zip", DATA))
old_contents = read_contents(warplab.prepare("old.zip", DATA))
USER_FILE.write_text("mine")
shutil.copytree("project", "before")
for step_index in itertools.count():
    shutil.rmtree("project")
    shutil.copytree("before", "project")
    if not os.fork():
        exit_at_step(step_index)
        warplab.prepare("new.zip", DATA)
        os._exit(0)
    exit_status = os.wait()[1]
    assert USER_FILE.read_text() == "mine", step_index
    try:
        assert read_contents(Dataset.open(DATA)) in (old_contents, new_contents), step_index
    except warplab.WarplabError as error:
        assert "run `warplab prepare`" in str(error), step_index
    assert read_contents(warplab.prepare("new.zip", DATA)) == new_contents, step_index
    assert list(DATA.parent.iterdir()) == [DATA], step_index
    if exit_status == 0:
        break
assert step_index > 50, step_index
