"""Run the stages of one `dvc repro` in one process, which imports torch and MLflow only once.

DVC starts a command for each stage. That command sends its arguments to the worker, and exits with
the worker's result. The worker inherits the first command's streams, environment and process group.
It exits when DVC does, after a failed stage, or when it has been idle for IDLE_TIMEOUT_SECONDS.
"""

import gc
import json
import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from threading import Event, Thread

import psutil

from warplab.cli import run_command, set_up_process
from warplab.integrations.mlflow.background_sync import share_sync_process

IDLE_TIMEOUT_SECONDS, POLL_INTERVAL_SECONDS = 30, 0.05
PRELOADED_MODULES = ("warplab.experiments.jobs.transfer", "warplab.models.backbones.timm")


def _serve_stages(listener: socket.socket, dvc_process: psutil.Process) -> None:
    deadline = time.monotonic() + IDLE_TIMEOUT_SECONDS
    while time.monotonic() < deadline and _is_alive(dvc_process):
        if not select.select([listener], [], [], POLL_INTERVAL_SECONDS)[0]:
            continue
        with listener.accept()[0] as connection, connection.makefile("rb") as requests:
            if request := requests.readline():
                connection.sendall(b"started\n")
                exit_code = _run_stage(connection, json.loads(request))
                if exit_code:
                    listener.close()
                with suppress(ConnectionError):
                    connection.sendall(b"%d\n" % exit_code)
                if exit_code:
                    return
        if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
            gc.collect()
            sys.modules["torch"].cuda.empty_cache()  # a user's own stage may need the GPU
        deadline = time.monotonic() + IDLE_TIMEOUT_SECONDS


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def _run_stage(connection: socket.socket, arguments: list[str]) -> int:
    """Return the exit code of the command. It gets SIGTERM if `connection` is closed first."""
    is_finished = Event()

    def terminate_on_disconnect() -> None:
        while not is_finished.wait(POLL_INTERVAL_SECONDS):
            if select.select([connection], [], [], 0)[0]:
                return os.kill(os.getpid(), signal.SIGTERM)

    (watcher := Thread(target=terminate_on_disconnect, daemon=True)).start()
    try:
        run_command(arguments)
        exit_code = 0
    except SystemExit as error:
        if isinstance(error.code, str):
            print(error.code, file=sys.stderr)
        exit_code = 1 if isinstance(error.code, str) else error.code or 0
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        exit_code = 1
    is_finished.set()
    watcher.join()
    sys.stdout.flush()
    return exit_code


def _exit_once(signal_number: int, _: object) -> None:
    """Ignore a second signal, as the group's SIGTERM also closes the connection."""
    signal.signal(signal_number, signal.SIG_IGN)
    sys.exit(128 + signal_number)


def main(listener_descriptor: int, dvc_pid: int, preloads: int) -> None:
    set_up_process()
    signal.signal(signal.SIGTERM, _exit_once)
    with (
        suppress(KeyboardInterrupt, psutil.NoSuchProcess),
        socket.socket(fileno=listener_descriptor) as listener,
        share_sync_process(),
    ):
        listener.set_inheritable(False)
        dvc_process, address = psutil.Process(dvc_pid), Path(listener.getsockname())
        try:
            for name in PRELOADED_MODULES if preloads else ():
                import_module(name)
            _serve_stages(listener, dvc_process)
        finally:
            address.unlink(missing_ok=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
