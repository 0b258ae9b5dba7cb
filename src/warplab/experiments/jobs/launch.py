"""Run a job on its device, in a single process or under torchrun."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from warplab.core.config.schema import Config
from warplab.core.execution import JobRequest, run_cached_job
from warplab.core.out_of_memory import DEFAULT_MEMORY_HINT, translate_oom_errors
from warplab.core.runs import Run
from warplab.training import distributed
from warplab.training.device import choose_device, describe_device
from warplab.training.loop import TrainingContext


def launch_job(
    request: JobRequest,
    config: Config,
    output_directory: Path,
    execute_job: Callable[[Run, TrainingContext], None],
    force: bool = False,
) -> Run:
    """Call `execute_job` unless `output_directory` already holds the finished run.

    Only rank 0 accesses `output_directory`. The other ranks work in a temporary directory, and
    return a `Run` whose status is "running".
    """
    device = choose_device(config.device)
    distributed.init_process_group(device)

    def execute_on_device(run: Run) -> None:
        run.update(device=describe_device(device), world_size=distributed.get_world_size())
        write_history = partial(run.write, "history.json")
        with translate_oom_errors(DEFAULT_MEMORY_HINT):
            execute_job(
                run,
                TrainingContext(
                    request.command, config.seed, device, run.state_directory, write_history
                ),
            )

    is_rank_zero = distributed.get_rank() == 0
    is_finished = distributed.broadcast_from_rank_zero(
        is_rank_zero and request.find_finished_run(output_directory) is not None
    )
    if is_rank_zero:
        return run_cached_job(request, output_directory, execute_on_device, force=force)
    if not is_finished:
        with TemporaryDirectory() as temporary_directory:
            execute_on_device(Run(Path(temporary_directory), request.create_record()))
    return Run(output_directory, request.create_record())
