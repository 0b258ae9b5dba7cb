"""A real S3 server on loopback: SeaweedFS, which .ci/s3 installs."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager

import pytest

KEY, SECRET = "warplab", "only-for-this-test"


@contextmanager
def s3_server(directory):
    """Yield the endpoint of a server with one empty bucket, `dvc`."""
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS is not installed; .ci/s3 installs it")
    s3fs = pytest.importorskip("s3fs")
    directory.mkdir()
    user = {"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
    (directory / "s3.json").write_text(json.dumps({"identities": [user | {"actions": ["Admin"]}]}))
    with ExitStack() as stack:
        ports = {
            f"{service}.port{suffix}": stack.enter_context(
                socket.create_server(("127.0.0.1", 0))
            ).getsockname()[1]
            for service in ("master", "volume", "filer", "s3")
            for suffix in ("", ".grpc")
        }
    command = ["weed", "server", "-s3", "-ip=127.0.0.1", "-dir=.", "-s3.config=s3.json"]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=32"]
    command += ["-s3.port.iceberg=0", *(f"-{name}={port}" for name, port in ports.items())]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    with (directory / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=directory, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 120
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", ports["s3.port"])) == 0:
                    break
            assert server.poll() is None and time.monotonic() < deadline, (
                directory / "log"
            ).read_text()
            time.sleep(0.2)
        s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=endpoint).mkdir("dvc")
        yield endpoint
    finally:
        server.kill()
        server.wait()
