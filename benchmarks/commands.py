"""Time every CLI command, startup included, and the Python and HTTP interfaces.

python benchmarks/commands.py SOURCE [--set KEY=VALUE ...]     SOURCE has labels
"""

import argparse
import base64
import io
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import chdir, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import requests
from PIL import Image

import warplab
from warplab.core.runs import Run
from warplab.data.dataset import Dataset

BIN_DIRECTORY = Path(sys.executable).parent
REQUEST_COUNT, REPORT_RUN_COUNT = 50, 500
CHAMPION_URI = "models:/timed@champion"


@contextmanager
def print_elapsed_time(name, count=1):
    start = time.perf_counter()
    yield
    print(f"| {name} | {(time.perf_counter() - start) / count:.3g} s |", flush=True)


def time_commands(source, overrides, methods):
    data_arguments = ["--data", "data"]
    steps = {
        "--help": ["--help"],
        "a misspelt setting": [
            "pretrain",
            *data_arguments,
            "--out",
            "x",
            "--set",
            "pretrain.epoch=1",
        ],
        "prepare": ["prepare", source, "--out", "data", *overrides],
        **{
            f"pretrain, {method}": [
                "pretrain",
                *data_arguments,
                "--out",
                method,
                *overrides,
                f"--set=pretrain.method={method}",
            ]
            for method in methods
        },
        "evaluate": ["evaluate", methods[0], *data_arguments, "--out", "scores", *overrides],
        **{
            f"evaluate, {method}, with cached baselines": [
                "evaluate",
                method,
                *data_arguments,
                "--out=more",
                *overrides,
            ]
            for method in methods[1:2]
        },
        "transfer": ["transfer", methods[0], *data_arguments, "--out", "classifier", *overrides],
        "pretrain, distil": [
            *(
                "pretrain",
                *data_arguments,
                "--out",
                "small",
                *overrides,
                "--set=pretrain.method=distil",
            ),
            f"--set=methods.distil.teacher={methods[0]}",
        ],
        "transfer with a teacher": [
            *("transfer", "small", *data_arguments, "--out", "student", *overrides),
            *("--set=transfer.teacher=classifier", "--set=transfer.labels_per_class=4"),
        ],
        "tune, 2 trials": ["tune", *data_arguments, "--out", "study", "--trials", "2", *overrides],
        "register": ["register", methods[0], *data_arguments, "--name", "timed"],
        "pull": ["pull", CHAMPION_URI, "--out", "pulled"],
        "embed": ["embed", "pulled", source, "--out", "embeddings.parquet"],
        "export to ONNX": ["export", "pulled", "--out", "model.onnx"],
        "report": ["report", methods[0], "scores", "classifier", "--out", "report.html"],
        f"report of {REPORT_RUN_COUNT} runs": ["report", "many", "--out", "many.html"],
    }
    for name, arguments in steps.items():
        if "many" in arguments:
            copy_runs(methods[0], "scores")
        with print_elapsed_time(name):
            result = subprocess.run(
                [BIN_DIRECTORY / "warplab", *arguments], capture_output=True, text=True
            )
        if bool(result.returncode) != ("misspelt" in name):
            raise SystemExit(result.stderr)
    print(f"| HTML file size | {Path('many.html').stat().st_size / 1e6:.1f} MB |")


def copy_runs(pretrain_directory, evaluate_directory):
    """Fill many/ with REPORT_RUN_COUNT copies of the two runs, each pair with its own recipe."""
    for index in range(REPORT_RUN_COUNT // 2):
        for directory in (pretrain_directory, evaluate_directory):
            run = Run.open(Path(shutil.copytree(directory, f"many/{directory}-{index}")))
            run.update(id=f"{directory}-{index}")
        run.record.lineage.model.run_id = f"{pretrain_directory}-{index}"
        run.update()
        run.write("details.json", run.details.model_copy(update={"recipe": str(index)}))


def time_interfaces():
    images = Dataset.open(Path("data")).train.get_images(slice(256))
    model = warplab.load("pulled")
    with print_elapsed_time(f"Python: embed {len(images)} images"):
        model.embed(images)
    Image.fromarray(images[0].squeeze()).save(file := io.BytesIO(), "PNG")
    body = {"inputs": [base64.b64encode(file.getvalue()).decode()]}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    serve_command = [
        "mlflow",
        "models",
        "serve",
        "-m",
        CHAMPION_URI,
        "--env-manager=local",
        f"--port={port}",
    ]
    null_streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    server = subprocess.Popen(serve_command, start_new_session=True, **null_streams)
    try:
        while server.poll() is None and not _is_server_ready(port):
            time.sleep(0.5)
        with print_elapsed_time("HTTP: one image", REQUEST_COUNT):
            for _ in range(REQUEST_COUNT):
                requests.post(f"http://127.0.0.1:{port}/invocations", json=body).raise_for_status()
    finally:
        os.killpg(server.pid, signal.SIGTERM)


def _is_server_ready(port):
    try:
        return requests.get(f"http://127.0.0.1:{port}/ping").ok
    except requests.ConnectionError:
        return False


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=lambda text: Path(text).resolve())
    parser.add_argument("--methods", nargs="+", default=warplab.Config().compare[::-1])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_MODEL_CATALOG_URI="")
    os.environ["PATH"] = f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}"
    with TemporaryDirectory() as temporary_directory, chdir(temporary_directory):
        os.environ["WARPLAB_CACHE"] = f"{temporary_directory}/cache"
        time_commands(
            options.source, [f"--set={setting}" for setting in options.set], options.methods
        )
        time_interfaces()
