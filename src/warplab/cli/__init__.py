"""The command-line interface. Each command parses arguments, calls the API and prints."""

import atexit
import errno
import gc
import signal
import sys
from typing import Annotated

from typer import Exit, Option, Typer

import warplab
from warplab.cli import docker, experiments, labeling, models, project, report, train, tune
from warplab.core.errors import WarplabError
from warplab.core.out_of_memory import DEFAULT_MEMORY_HINT, translate_oom_errors
from warplab.core.process_setup import apply_cpu_quota, configure_allocator
from warplab.core.redaction import redact_output

# rich's help would double the start-up time, and its tracebacks can show passwords.
app = Typer(no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
for command_module in (train, project, experiments, tune, report, labeling, models):
    app.add_typer(command_module.app)
app.add_typer(docker.app, name="docker")


@app.callback(invoke_without_command=True)
def handle_global_options(
    version: Annotated[bool, Option("--version", help="Print the version.")] = False,
) -> None:
    """Many images, few labels: get the best classifier that they allow, and an honest figure for
    it.

    warplab adapts DINOv2 to your unlabelled images, propagates your labels to them, and tells you
    what to label next. It needs no GPU and no server.
    """
    if version:
        print(warplab.__version__)
        raise Exit


def _skip_final_gc() -> None:
    if "triton" not in sys.modules:  # triton would report each frozen object as a leak
        gc.freeze()


def set_up_process() -> None:
    # Garbage collection over torch's objects, during import and at exit, would take two seconds.
    gc.set_threshold(50_000)
    atexit.register(_skip_final_gc)
    redact_output()
    configure_allocator()
    apply_cpu_quota()
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))


def run_command(arguments: list[str] | None = None) -> None:
    try:
        with translate_oom_errors(DEFAULT_MEMORY_HINT):
            app(arguments, prog_name="warplab")
    except WarplabError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        hint = "; free some space and run it again" if error.errno == errno.ENOSPC else ""
        sys.exit(f"error: {error}{hint}.")


def main() -> None:
    if sys.argv[1:2] == ["stage"]:
        from warplab.cli.stage_client import delegate_stage

        delegate_stage(sys.argv[1:])
    set_up_process()
    run_command()
