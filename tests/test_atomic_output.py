"""Kill a real process at every step of committing an output directory and cleaning up."""

import shutil
import sys
from pathlib import Path

import pytest
from processes import run_to_completion

pytestmark = pytest.mark.slow

PROGRAM = Path(__file__).with_name("programs") / "kill_prepare_at_each_step.py"


def test_kill_at_any_step_loses_no_file_and_exposes_no_partial_output(shapes_directory):
    for name, start_index in (("old", 0), ("new", 5)):
        for class_name in ("box", "disc"):
            Path(name, class_name).mkdir(parents=True)
            images = sorted((shapes_directory / class_name).iterdir())
            for image in images[start_index : start_index + 5]:
                shutil.copy(image, Path(name, class_name))
        shutil.make_archive(name, "zip", name)
    run_to_completion([sys.executable, PROGRAM])
