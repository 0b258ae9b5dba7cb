"""The SDK calls against podman's Docker API, and the compose files against docker-compose."""

import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
from docker.errors import APIError
from typer.testing import CliRunner

from warplab.api import docker as docker_api
from warplab.cli.docker import app
from warplab.core.errors import WarplabError
from warplab.integrations import docker as containers

ROOT = Path(__file__).parents[2]
PASSWORD = "p@ss/w:rd"
SETTINGS = {"POSTGRES_PASSWORD": PASSWORD, "WARPLAB_IMAGE": "sha256:1234", "WARPLAB_USER": "7:8"}


@pytest.fixture(scope="module")
def podman():
    """Yield the socket URL of a podman service with empty, isolated storage."""
    if not shutil.which("podman"):
        pytest.skip("podman is not installed")
    # Not under tmp_path: a socket's path, and podman's --runroot, must be short.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as directory:
        socket = Path(directory, "api")
        store = [f"--{name}={directory}/{name}" for name in ("root", "runroot", "tmpdir")]
        program = ["podman", *store, "--storage-driver=vfs", "--events-backend=none"]
        with subprocess.Popen([*program, "system", "service", "-t0", f"unix://{socket}"]) as server:
            try:
                deadline = time.monotonic() + 30
                while not socket.exists():
                    assert server.poll() is None and time.monotonic() < deadline
                    time.sleep(0.05)
                yield f"unix://{socket}"
            finally:
                server.terminate()


@pytest.fixture
def client(podman, monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", podman)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "no-logins"))
    with containers.connect_engine() as client:
        yield client


@pytest.fixture
def project(tmp_path, monkeypatch):
    directory = tmp_path / "my project"
    (directory / ".dvc").mkdir(parents=True)
    monkeypatch.chdir(directory)
    return directory


@pytest.fixture
def image(client, tmp_path):
    """Build warplab:latest with only the host's /bin/sh in it, and return its image ID."""
    context = tmp_path / "shell"
    ldd_output = subprocess.run(["ldd", "/bin/sh"], capture_output=True, text=True).stdout
    for file in ["/bin/sh", *re.findall(r"(/\S+) \(", ldd_output)]:
        (context / file[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, context / file[1:])
    return build_test_image(client, context, "FROM scratch\nCOPY . /\n", docker_api.IMAGE)


def build_test_image(client, context, dockerfile, tag, **arguments):
    (context / "docker").mkdir(parents=True, exist_ok=True)
    (context / "docker" / "Dockerfile").write_text(dockerfile)
    return containers.build_image(client, context, tag, arguments)


def make_job(command=("true",), gpus="none", mounts=(), env=(), network="host"):
    return docker_api.build_container_job(command, docker_api.IMAGE, gpus, mounts, env, network)


def get_cli_error(*arguments):
    error = CliRunner().invoke(app, arguments).exception
    assert isinstance(error, WarplabError), error
    assert "\n" not in str(error)
    return str(error)


@pytest.fixture
def no_engine(project, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{project}/absent.sock")


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["build"], "start Docker"),
        (["run", "--", "dvc", "repro"], "start Docker"),
        (["run", "dvc", "repro", "--force"], "start Docker"),
        (["build", "--cpu", "--torch-index", "http://127.0.0.1/"], "only one"),
        (["build", "--torch-index", "http://me:hunter2@127.0.0.1/"], "needs none"),
        (["build", "--torch-index", "http://127.0.0.1/?token=hunter2"], "needs none"),
        (["run", "--mount", "absent", "true"], "existing path"),
        (["run", "--env", "hunter2", "true"], "NAME=value"),
    ],
)
def test_cli_error_is_one_line_without_secrets(no_engine, arguments, hint):
    message = get_cli_error(*arguments)
    assert hint in message
    assert "hunter2" not in message


def test_build_passes_arguments_shows_its_log_and_returns_the_id(client, tmp_path, capsys):
    dockerfile = "FROM scratch\nARG BASE\nLABEL base=$BASE\n"
    image_id = build_test_image(client, tmp_path, dockerfile, "labelled:1", BASE="custom")
    assert re.fullmatch("sha256:[0-9a-f]{64}", image_id)
    assert client.images.get(image_id).labels["base"] == "custom"
    output = capsys.readouterr()
    assert "LABEL base" in output.err
    assert not output.out  # so that $(warplab docker build) is only the id


def test_failed_build_raises_instead_of_returning_older_image(client, image, tmp_path):
    with pytest.raises(WarplabError, match=r"build failed.*absent"):
        build_test_image(
            client, tmp_path / "next", "FROM scratch\nCOPY absent /\n", docker_api.IMAGE
        )


def test_invalid_tag_is_rejected(client):
    assert "lower case" in get_cli_error("build", "--tag", "My Image")


def test_build_context_has_wheel_sources_and_no_data_or_secrets(client, tmp_path):
    hatch = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]
    included_paths = [ROOT / name for name in hatch["build"]["targets"]["wheel"]["force-include"]]
    sources = ("core/runs.py", "data/dataset.py", "templates/dvc-config")
    required_files = {f"src/warplab/{name}" for name in sources} | {
        str(file.relative_to(ROOT))
        for path in included_paths
        for file in (path, *path.rglob("*.yaml"))
        if file.is_file()
    }
    excluded_files = {
        *(".env", "docker/.env", "src/warplab/.env", ".dvc/config.local", ".git/config"),
        *("data/train/images.npy", "photos/a.jpg", "runs/a/run.json", "mlflow.db", ".venv/x"),
        *("pipelines/paper/runs/a/run.json", "src/warplab/__pycache__/runs.pyc"),
        *(".dvc/config", ".gitignore", "params.yaml", "pipelines/paper/params.yaml"),
    }
    context = tmp_path / "checkout"
    for name in required_files | excluded_files:
        (context / name).parent.mkdir(parents=True, exist_ok=True)
        (context / name).touch()
    shutil.copy(ROOT / ".dockerignore", context)
    image_id = build_test_image(client, context, "FROM scratch\nCOPY . /context\n", "context:1")
    container = client.containers.create(image_id, ["none"])
    archive = b"".join(container.get_archive("/context")[0])
    container.remove()
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        context_files = {entry.name.removeprefix("context/") for entry in tar if entry.isfile()}
    assert context_files == required_files


def test_container_has_project_mount_user_id_and_image_id(
    client, image, project, tmp_path, monkeypatch
):
    (project / "pipelines").mkdir()
    (tmp_path / "photos").mkdir()
    monkeypatch.chdir("pipelines")
    host_variables = {"MLFLOW_TRACKING_URI": "http://127.0.0.1:1", "NAMED": "1", "AWS_SECRET": "s"}
    for name, value in {**host_variables, "WARPLAB_IMAGE_ID": "stale"}.items():
        monkeypatch.setenv(name, value)
    owner = "0:0" if os.geteuid() else "1234:5678"  # podman is rootless unless we are root
    monkeypatch.setattr(os, "getuid", lambda: 1234)
    monkeypatch.setattr(os, "getgid", lambda: 5678)
    job_spec = make_job(["dvc", "a b"], "all", ["../../photos", project], ["NAMED", "GIVEN=a=b"])
    with containers.create_container(client, job_spec) as container:
        attributes = container.attrs
    assert not client.containers.list(all=True)

    variables = dict(text.split("=", 1) for text in attributes["Config"]["Env"])
    assert variables["WARPLAB_IMAGE_ID"] == image
    assert variables["MLFLOW_TRACKING_URI"] == host_variables["MLFLOW_TRACKING_URI"]
    assert (variables["NAMED"], variables["GIVEN"]) == ("1", "a=b")
    assert Path(variables["WARPLAB_CACHE"]).parent == project
    assert Path(variables["HF_HUB_CACHE"]).is_relative_to(project)
    assert "AWS_SECRET" not in variables
    assert attributes["Config"]["Cmd"] == ["dvc", "a b"]
    assert attributes["Config"]["WorkingDir"] == str(project / "pipelines")
    assert attributes["Config"]["User"] == owner
    assert {
        (mount["Source"], mount["Destination"], mount["RW"]) for mount in attributes["Mounts"]
    } == {
        (str(project), str(project), True),
        (str(tmp_path / "photos"), str(tmp_path / "photos"), False),
    }
    assert attributes["HostConfig"]["NetworkMode"] == "host"
    assert attributes["HostConfig"]["ShmSize"] == 2 * 1024**3


def test_gpus_are_requested_when_available(project, monkeypatch):
    monkeypatch.setenv("PATH", str(project))
    assert containers.build_gpu_requests(make_job(gpus="auto").gpus) == []
    (project / "nvidia-smi").touch(mode=0o755)
    [all_gpus_request] = containers.build_gpu_requests(make_job(gpus="auto").gpus)
    assert (all_gpus_request["Count"], all_gpus_request["Capabilities"]) == (-1, [["gpu"]])


def test_gpus_are_requested_by_id():
    assert containers.build_gpu_requests("0,2")[0]["DeviceIDs"] == ["0", "2"]


def test_invalid_gpus_value_is_rejected():
    with pytest.raises(WarplabError, match="auto, all, none"):
        containers.build_gpu_requests("yes")


def test_missing_image_is_not_pulled(client, project):
    assert "warplab docker build" in get_cli_error("run", "--image", "localhost/absent", "true")


def test_container_start_failure_is_one_line_error_and_removes_container(client, image, project):
    assert "engine refused" in get_cli_error("run", "--gpus", "none", "no-such-program")
    assert not client.containers.list(all=True)


def test_output_signals_files_and_the_exit_code_pass_through(client, image, project):
    probe_container = client.containers.create(image, ["/bin/sh", "-c", ":"], network_mode="host")
    try:
        probe_container.start()
    except APIError as error:
        pytest.skip(f"podman cannot start containers on this machine: {error.explanation}")
    finally:
        probe_container.remove(force=True)
    script = "trap 'echo bye >&2; exit 7' INT; echo > made; echo ready; while :; do :; done"
    command = [sys.executable, ROOT / "tests/programs/run_in_container.py", "/bin/sh", "-c", script]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        first_line = process.stdout.readline()
        process.send_signal(signal.SIGINT)
        stderr = process.communicate(timeout=30)[1]
    assert (first_line, stderr, process.returncode) == ("ready\n", "bye\n", 7)
    assert (project / "made").stat().st_uid == os.getuid()
    assert not client.containers.list(all=True)


def run_compose_config(settings, *files):
    if not shutil.which("docker-compose"):
        pytest.skip("docker-compose is not installed")
    file_options = [f"--file={ROOT / 'docker' / file}" for file in ("compose.yaml", *files)]
    return subprocess.run(
        [
            "docker-compose",
            *file_options,
            "--env-file=/dev/null",
            "--profile=*",
            "config",
            "--format=json",
        ],
        env={"PATH": os.environ["PATH"], **settings},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("name", SETTINGS)
def test_compose_has_no_default_password_image_or_user(name):
    result = run_compose_config({**SETTINGS, name: ""})
    assert result.returncode != 0
    assert name in result.stderr and "docker/.env" in result.stderr


def test_compose_servers_have_loopback_ports_health_checks_and_volumes():
    stack = json.loads(run_compose_config(SETTINGS).stdout)
    services = stack["services"]
    for name in ("postgres", "mlflow", "dashboard"):
        assert [port["host_ip"] for port in services[name]["ports"]] == ["127.0.0.1"]
        assert services[name]["healthcheck"]["test"]
    for name in ("postgres", "mlflow"):
        assert services[name]["volumes"][0]["source"] in stack["volumes"]
    for name in ("trainer", "tuner"):
        assert services[name]["environment"]["WARPLAB_IMAGE_ID"] == services[name]["image"]
        assert services[name]["user"] == SETTINGS["WARPLAB_USER"]
        assert "ports" not in services[name] and "deploy" not in services[name]
    for service in services.values():
        assert PASSWORD not in str(service.get("command"))
        password_keys = {key for key, value in service["environment"].items() if PASSWORD in value}
        assert password_keys <= {"PGPASSWORD", "POSTGRES_PASSWORD"}


def test_compose_reserves_gpus_only_for_workers():
    services = json.loads(run_compose_config(SETTINGS, "compose.gpu.yaml").stdout)["services"]
    devices = {
        name: service["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"]
        for name, service in services.items()
        if "deploy" in service
    }
    assert devices == {"trainer": ["gpu"], "tuner": ["gpu"]}


def test_image_pins_installed_mlflow_and_optuna_versions(client, tmp_path, monkeypatch):
    dockerfile = (ROOT / "docker/Dockerfile").read_text()
    assert re.search(r"ARG PINS.*\nRUN pip install .*requirements.txt \$PINS", dockerfile)
    (tmp_path / "docker").mkdir()
    (tmp_path / "docker/Dockerfile").write_text('FROM scratch\nARG PINS\nLABEL pins="$PINS"\n')
    monkeypatch.setattr(docker_api, "BUILD_ROOT", tmp_path)
    pins = client.images.get(docker_api.build("pinned:1")).labels["pins"].split()
    assert pins == [f"mlflow=={version('mlflow')}", f"optuna=={version('optuna')}"]
