"""Neither importing warplab nor calling it leaves a change in process-wide state."""

import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest

import warplab
from warplab.integrations.mlflow.defaults import DEFAULT_ENVIRONMENT, use_mlflow_defaults

PROGRAM = Path(__file__).with_name("programs") / "import_all_modules.py"


def test_importing_any_module_changes_no_global_state():
    # An inherited variable would hide an `os.environ.setdefault`.
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("MLFLOW_", "HF_"))
    }
    output = subprocess.check_output([sys.executable, PROGRAM], env=environment)
    changes = json.loads(output)
    assert "warplab.integrations.mlflow.store" in changes
    assert {module: changed for module, changed in changes.items() if changed} == {}


def test_failed_call_restores_environment_and_log_record_factory():
    environment, factory = dict(os.environ), logging.getLogRecordFactory()
    with pytest.raises(warplab.WarplabError, match="no registry"):
        warplab.pull("models:/name/1", "out")
    assert (dict(os.environ), logging.getLogRecordFactory()) == (environment, factory)


def test_mlflow_defaults_do_not_override_user_variables(monkeypatch):
    for name in DEFAULT_ENVIRONMENT:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "7")
    with use_mlflow_defaults():
        assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"
        assert os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] == "7"
    assert DEFAULT_ENVIRONMENT.keys() & os.environ.keys() == {"MLFLOW_HTTP_REQUEST_MAX_RETRIES"}
