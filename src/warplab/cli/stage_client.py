"""Send a DVC stage to the process of `stage_worker`."""

import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from warplab.core.hashing import hash_json
from warplab.integrations.dvc.paths import INPUTS

STAGE_VARIABLE = "DVC_STAGE"  # DVC sets it to the name of the stage
WORKER_STAGES = ("pretrain", "evaluate", "choose", "transfer", "register", "report")


def delegate_stage(arguments: Sequence[str]) -> None:
    """Run `warplab stage NAME` in the worker and exit, or return if this process must run it."""
    name = arguments[1] if len(arguments) > 1 else ""
    # The stages after `prepare` need torch, which the worker can import meanwhile.
    if name == "prepare" and (connection := _connect_to_worker(preloads=True)):
        connection.close()
    elif name in WORKER_STAGES and (connection := _connect_to_worker(preloads=False)):
        exit_code = _run_in_worker(connection, arguments)
        if exit_code is not None:
            sys.exit(exit_code)


def _connect_to_worker(preloads: bool) -> socket.socket | None:
    """Return a connection to this DVC process's worker, which is started if necessary.

    Return None outside DVC, and where Unix sockets are unavailable.
    """
    if STAGE_VARIABLE not in os.environ or os.name != "posix":
        return None
    dvc_process = psutil.Process(os.getppid())
    if dvc_process.cmdline()[-1].startswith("warplab "):  # a shell that runs the stage's command
        dvc_process = psutil.Process(dvc_process.ppid())
    environment = {key: value for key, value in os.environ.items() if key != STAGE_VARIABLE}
    key = hash_json([dvc_process.pid, dvc_process.create_time(), environment])
    address = str(INPUTS / f"worker-{key}.sock")  # relative, as its length is limited
    connection = socket.socket(socket.AF_UNIX)
    try:
        if connection.connect_ex(address):
            _start_worker(address, dvc_process.pid, preloads)
            connection.connect(address)
    except OSError:  # some file systems have no sockets
        connection.close()
        return None
    return connection


def _start_worker(address: str, dvc_pid: int, preloads: bool) -> None:
    for stale_socket in Path(INPUTS).glob("worker-*.sock"):
        stale_socket.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        Path(address).chmod(0o600)
        listener.listen()
        arguments = map(str, (listener.fileno(), dvc_pid, int(preloads)))
        command = [sys.executable, "-P", "-m", "warplab.cli.stage_worker", *arguments]
        subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[listener.fileno()])


def _run_in_worker(connection: socket.socket, arguments: Sequence[str]) -> int | None:
    """Return the exit code of the command `arguments`, or None if the worker did not start it."""
    interrupts: list[int] = []  # the worker gets Ctrl-C too, so wait until it has stopped
    signal.signal(signal.SIGINT, lambda signal_number, _: interrupts.append(signal_number))
    has_started = False
    with connection, connection.makefile("rb") as replies, suppress(ConnectionError):
        connection.sendall(json.dumps(arguments).encode() + b"\n")
        has_started = bool(replies.readline())
        if exit_code := replies.readline():
            return int(exit_code)
    if interrupts:
        return 128 + signal.SIGINT
    if has_started:
        sys.exit("error: The stage's process was killed, possibly because memory ran out.")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return None
