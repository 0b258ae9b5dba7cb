import subprocess
import sys
from pathlib import Path

PROGRAMS = Path(__file__).parents[1] / "programs"


def test_nearest_neighbor_search_has_bounded_peak_memory():
    """The full similarity matrix would take 3,200 MB."""
    assert (
        int(
            subprocess.check_output(
                [sys.executable, PROGRAMS / "measure_neighbor_search_memory.py"]
            )
        )
        < 600
    )
