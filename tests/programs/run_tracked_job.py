"""Usage: run_tracked_job.py OUT SECONDS. Run a job that sleeps, with MLflow sync and no torch."""

import sys
import time
from pathlib import Path

from warplab.core.execution import JobRequest, run_cached_job
from warplab.integrations.mlflow.background_sync import sync_in_background

out, seconds = Path(sys.argv[1]), float(sys.argv[2])
with sync_in_background(out):
    run_cached_job(JobRequest("test", out.name, {}), out, lambda run: time.sleep(seconds))
