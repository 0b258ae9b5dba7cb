"""Helpers that run warplab in subprocesses, for the fault injection tests."""

import subprocess
import sys
import time


def build_command(*arguments, launcher=(), **settings):
    """Return the argv of a warplab command. In the keys of `settings`, `__` means a dot."""
    settings = {"tracking": "false", "device": "cpu", "pretrain__foundation": "null"} | settings
    set_options = [f"--set={key.replace('__', '.')}={value}" for key, value in settings.items()]
    return [sys.executable, *launcher, "-m", "warplab", *map(str, arguments), *set_options]


def start_process(arguments, **options):
    return subprocess.Popen(
        arguments, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True, **options
    )


def run_to_completion(arguments):
    """Run `arguments`, assert that the exit code is 0, and return stderr."""
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stderr


def wait_until(condition, process, timeout=240):
    deadline = time.monotonic() + timeout
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)
