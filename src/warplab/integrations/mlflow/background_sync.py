"""Sync a directory to MLflow while a command writes to it.

A subprocess does the work, and not a thread. It imports MLflow in parallel with the command and
never holds the training loop's GIL; it can be killed if the store hangs; and it outlives a command
that is killed, so that it can mark the runs as KILLED.
"""

import json
import logging
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

from warplab.core.redaction import redact_secrets
from warplab.core.runs import find_runs
from warplab.integrations.mlflow.defaults import DEFAULT_ENVIRONMENT

logger = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 5
SHUTDOWN_TIMEOUT_SECONDS = 120  # allows for a cold start under load; HTTP timeouts are shorter
WORKER_ENVIRONMENT = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # the next poll is the retry
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
    "OPENBLAS_NUM_THREADS": "1",
}


class _SyncProcess:
    """A subprocess that syncs one directory at a time."""

    def __init__(self) -> None:
        self.process = Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=PIPE,
            stdout=PIPE,
            stderr=DEVNULL,  # library warnings can contain a URI with its password
            bufsize=0,
            env=DEFAULT_ENVIRONMENT | os.environ | WORKER_ENVIRONMENT,
            start_new_session=True,  # survives Ctrl-C, to record the interruption
        )

    def send_request(self, request: str) -> None:
        assert self.process.stdin
        with suppress(BrokenPipeError):  # `stop_sync` reports it
            self.process.stdin.write(json.dumps(request).encode() + b"\n")

    def stop_sync(self) -> tuple[bool, str]:
        """Return whether the last poll succeeded, and its message."""
        assert self.process.stdout
        self.send_request("stop")
        with ThreadPoolExecutor() as executor:
            reply = executor.submit(self.process.stdout.readline)
            try:
                line = reply.result(SHUTDOWN_TIMEOUT_SECONDS)
            except TimeoutError:
                return False, "MLflow timed out."
            finally:
                if not reply.done():
                    self.process.kill()
        has_succeeded, message = json.loads(line) if line else (False, "Tracking stopped early.")
        return has_succeeded, message

    def close(self) -> None:
        self.process.kill()  # it is idle, or has timed out
        self.process.communicate()


_idle_processes: ContextVar[list[_SyncProcess]] = ContextVar("idle_processes")


@contextmanager
def share_sync_process() -> Iterator[None]:
    """Make successive calls of `sync_in_background` share a subprocess, and so an import of MLflow.

    The working directory and the environment must not change within the block.
    """
    token = _idle_processes.set([])
    try:
        yield
    finally:
        for process in _idle_processes.get():
            process.close()
        _idle_processes.reset(token)


@contextmanager
def sync_in_background(output_directory: Path) -> Iterator[None]:
    """Sync the runs at or under `output_directory` every few seconds, and on exit.

    A sync failure is logged, never raised.
    """
    idle_processes = _idle_processes.get(None)
    process = idle_processes.pop() if idle_processes else _SyncProcess()
    process.send_request(str(output_directory.resolve()))
    try:
        yield
    finally:
        has_succeeded, message = process.stop_sync()
        if has_succeeded and idle_processes is not None:
            idle_processes.append(process)
        else:
            process.close()
        if not has_succeeded:
            logger.warning(f"{message} Run `warplab sync` to upload {output_directory} later.")
    # A pipeline prints the UI address once, at its end.
    if message and has_succeeded and "DVC_ROOT" not in os.environ:
        logger.info(message)


def _sync_until_stopped(output_directory: Path) -> tuple[bool, str]:
    """Poll `output_directory` until stdin has a line, or closes because the command was killed.

    Return whether the last poll succeeded, and its message: the UI addresses, or the error.
    """
    from warplab.integrations.mlflow.store import open_store
    from warplab.integrations.mlflow.uploader import RunUploader

    stop_request = ThreadPoolExecutor().submit(sys.stdin.readline)
    uploader = None
    while True:
        is_last_poll = stop_request.done()
        try:
            with open_store() as store:
                uploader = uploader or RunUploader(store)
                uploader.upload_runs(find_runs(output_directory))
                if is_last_poll:
                    if not stop_request.result():
                        uploader.mark_killed()
                    return True, "\n".join(uploader.list_ui_instructions())
        except Exception as error:  # no error may stop the run, and the next poll may succeed
            if stop_request.done():  # the command is waiting, so do not retry
                return False, " ".join((str(error) or type(error).__name__).split())
        wait([stop_request], POLL_INTERVAL_SECONDS)


if __name__ == "__main__":
    result_stream, sys.stdout = sys.stdout, sys.stderr  # discard what libraries print
    while request := sys.stdin.readline():
        has_succeeded, result = _sync_until_stopped(Path(json.loads(request)))
        print(json.dumps([has_succeeded, redact_secrets(result)]), file=result_stream, flush=True)
    os._exit(0)  # the command is waiting, and interpreter shutdown with MLflow takes 0.5 s
