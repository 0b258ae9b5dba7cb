"""warplab restores the caller's TF32 settings. Each case needs a process of its own."""

import json
import sys
from pathlib import Path

import pytest
from processes import run_to_completion

PROGRAMS = Path(__file__).parents[1] / "programs"


@pytest.mark.parametrize(
    ("attribute", "value"),
    [("cudnn.allow_tf32", False), ("fp32_precision", "tf32"), ("fp32_precision", "ieee")],
)
def test_tf32_is_disabled_and_restored_for_all_precision_apis(attribute, value):
    run_to_completion(
        [sys.executable, PROGRAMS / "check_tf32_restored.py", attribute, json.dumps(value)]
    )


def test_api_preserves_caller_fp32_precision(pretrained, shapes):
    program = PROGRAMS / "check_fp32_precision_preserved.py"
    run_to_completion([sys.executable, program, pretrained.folder, shapes.folder])
