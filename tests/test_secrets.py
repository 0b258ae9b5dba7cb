"""Secrets in URLs are redacted from all output. Every address here is on loopback."""

import json
import logging
import os
import socket
import subprocess
import sys
from base64 import b64decode
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest

import warplab
from warplab.core.errors import WarplabError
from warplab.core.redaction import redact_logs, redact_secrets

# Every segment of a secret contains this marker, so that a partial leak is detected too.
SECRET_MARKER = "zq7"
URLS = [
    "http://bob@corp.com:Zq7secret@HOST",
    "http://Zq7secret@HOST",
    "http://Zq7secret:x-oauth-basic@HOST/",
    "http://bob:Zq7a Zq7b@HOST",
    "http://bob:Zq7a'Zq7b\"Zq7c@HOST",
    "http://bob:Zq7a/Zq7b@HOST",
    "http://bob:Zq7a#Zq7b@HOST",
    "http://bob:Zq7a?Zq7b@HOST",
    "http://bob:Zq7a[Zq7b@HOST",
    "http://bob:Zq7a@Zq7b@HOST",
    "http://bob:Zq7a%2FZq7b%40@HOST",
    "http://HOST?token=Zq7secret",
    "http://HOST/?Zq7secret",
    "http://HOST/x?a=1&access_token=Zq7secret&sig=Zq7a%2B=",
    "http://HOST/?X-Amz-Credential=Zq7a/Zq7b&X-Amz-Signature=Zq7c",
    "bob:Zq7secret@HOST",
    "HOST/?token=Zq7secret",
    "htp://bob:Zq7secret@HOST",
]
DATABASE_URLS = [
    "postgresql+psycopg://bob@corp.com:Zq7secret@HOST/db",
    "postgresql+psycopg://bob:Zq7a/Zq7b#Zq7c Zq7d@HOST/db",
    "postgresql+psycopg://Zq7secret@HOST/db",
    "postgresql+psycopg://HOST/db?password=Zq7a Zq7b&sslpassword=Zq7c",
]
PROGRAMS = Path(__file__).with_name("programs")


class EchoErrorHandler(BaseHTTPRequestHandler):
    """Echo the request's path and credentials in an error response, as error pages do."""

    def do_GET(self):
        authorization = self.headers.get("Authorization", "Basic ")
        self.send_response(self.server.status)
        self.end_headers()
        self.wfile.write(f"No {self.path} for {b64decode(authorization[6:]).decode()}".encode())

    do_POST = do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def closed_address():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound_socket.getsockname()[1]}"


@pytest.fixture(params=["closed", 401, 500])
def host(request, closed_address):
    if request.param == "closed":
        yield closed_address
        return
    with ThreadingHTTPServer(("127.0.0.1", 0), EchoErrorHandler) as server:
        server.status = request.param
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def assert_all_fail_with_redacted_error(calls, **variables):
    variables |= {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "WARPLAB_CACHE": "cache"}
    result = subprocess.run(
        [sys.executable, PROGRAMS / "run_cli_batch.py"],
        input=json.dumps(calls),
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    lines = (result.stdout + result.stderr).splitlines()
    assert not [line for line in lines if SECRET_MARKER in line.lower()]
    assert sum(line.startswith("error: ") for line in lines) == len(calls), result.stderr
    assert not [path for path in Path().rglob("*") if SECRET_MARKER in path.name.lower()]


def test_mlflow_uris_are_redacted(host):
    pull = ["pull", "models:/name/1", "--out=out"]
    urls = [url.replace("HOST", host) for url in URLS]
    calls = [({"MLFLOW_TRACKING_URI": url}, pull) for url in urls]
    Path("mlflow.db").touch()
    calls += [({"MLFLOW_REGISTRY_URI": url}, pull) for url in urls]
    assert_all_fail_with_redacted_error(calls, MLFLOW_LOGGING_LEVEL="DEBUG")


def test_proxy_urls_are_redacted(host, closed_address):
    server = {"MLFLOW_TRACKING_URI": f"http://{closed_address}", "no_proxy": "", "NO_PROXY": ""}
    pull = ["pull", "models:/name/1", "--out=out"]
    calls = [({"http_proxy": url.replace("HOST", host)}, pull) for url in URLS[:11]]
    assert_all_fail_with_redacted_error(calls, **server)


def test_database_urls_are_redacted(closed_address, shapes):
    urls = [url.replace("HOST", closed_address) for url in DATABASE_URLS]
    tune = ["tune", f"--data={shapes.folder}", "--out=out", "--set=tracking=false"]
    calls = [({"WARPLAB_STORAGE": url}, tune) for url in urls]
    calls += [({}, [*tune, f"--storage={url}"]) for url in urls]
    assert_all_fail_with_redacted_error(calls)


@pytest.mark.parametrize(
    ("host", "url"), [("closed", URLS[0]), (401, URLS[1]), (401, URLS[11])], indirect=["host"]
)
def test_hugging_face_endpoint_is_redacted(host, url):
    calls = [({}, ["prepare", "cifar10", "--out=out"])]
    assert_all_fail_with_redacted_error(calls, HF_ENDPOINT=url.replace("HOST", host))


def test_library_output_for_unparsable_url_is_redacted(closed_address):
    result = subprocess.run(
        [sys.executable, "-m", "warplab", "prepare", "cifar10", "--out=out"],
        env=os.environ
        | {"HF_ENDPOINT": URLS[5].replace("HOST", closed_address), "WARPLAB_CACHE": "cache"},
        capture_output=True,
        text=True,
    )
    assert "error: cifar10 could not be downloaded" in result.stderr
    assert SECRET_MARKER not in (result.stdout + result.stderr).lower()


def test_source_and_model_urls_are_redacted(closed_address):
    urls = [url.replace("HOST", closed_address) for url in URLS + DATABASE_URLS]
    calls = [
        ({}, [subcommand, url, "--out=out.pt2"])
        for url in urls
        for subcommand in ("prepare", "export")
    ]
    assert_all_fail_with_redacted_error(calls)


def test_output_logs_and_tracebacks_of_a_process_are_redacted():
    command = [sys.executable, PROGRAMS / "print_url_everywhere.py"]
    result = subprocess.run(command, input=URLS[0], capture_output=True, text=True)
    assert "http://***@HOST" in result.stderr
    assert SECRET_MARKER not in (result.stdout + result.stderr).lower()


@pytest.fixture
def capture_logger(caplog):
    """Return a function that gets a logger and sends all its records to `caplog`."""
    with ExitStack() as stack:

        def get_logger(name):
            logger = logging.getLogger(name)
            stack.enter_context(caplog.at_level(logging.DEBUG, name))
            logger.addHandler(caplog.handler)
            stack.callback(logger.removeHandler, caplog.handler)
            return logger

        yield get_logger


@pytest.mark.parametrize("name", ["mlflow.store", "warplab.api"])
def test_log_messages_and_tracebacks_are_redacted(capture_logger, caplog, name):
    logger = capture_logger(name)
    with redact_logs():
        logger.error("at %s", URLS[0])
        logger.error("failed", exc_info=OSError(URLS[0]))
    assert "at http://***@HOST" in caplog.text and "OSError: http://***@HOST" in caplog.text
    assert SECRET_MARKER not in caplog.text.lower()


def test_redaction_lasts_until_the_last_of_overlapping_calls_ends(capture_logger, caplog):
    factory = logging.getLogRecordFactory()
    with ExitStack() as first_call:
        first_call.enter_context(redact_logs())
        with redact_logs():
            first_call.close()  # as if in another thread
            capture_logger("mlflow.store").error(URLS[0])
    assert "http://***@HOST" in caplog.text
    assert logging.getLogRecordFactory() is factory


def test_library_logs_are_redacted_during_python_call(
    capture_logger, caplog, closed_address, monkeypatch
):
    capture_logger("urllib3")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", URLS[11].replace("HOST", closed_address))
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    with pytest.raises(WarplabError):
        warplab.pull("models:/name/1", "out")
    assert "token=***" in caplog.text and SECRET_MARKER not in caplog.text.lower()


@pytest.mark.parametrize("url", URLS + DATABASE_URLS[:3])
def test_url_absent_from_environment_and_arguments_is_redacted(url):
    url = url.replace("HOST", "127.0.0.1:1")
    for text in (f"at {url} failed", f"at {url!r} failed", f"at {Path(url)} failed"):
        message = str(error := WarplabError(text))
        assert SECRET_MARKER not in repr(error).lower()
        assert "127.0.0.1:1" in message and message.endswith(" failed")
        assert redact_secrets(message) == message
    record = {"url": url, "next": ["me@home", 'a "b"\n'], "lr": 1e-3}
    redacted = json.loads(redact_secrets(json.dumps(record)))
    assert redacted == record | {"url": redact_secrets(url)}


@pytest.mark.parametrize(
    "text",
    [
        "models:/warplab-cifar10@champion is version 3; run `mlflow ui`.",
        "http://host:5000 is down; ask me@example.org: why? lr=0.1",
        "https://example.org/photos/cat@2x.png",
        "sqlite:////home/bob@corp.com/mlflow.db?timeout=5",
        r"C:\Users\bob@corp\a.png and C:/Users/bob@corp/a.png",
        "warplab:latest@sha256:1234, git@example.org:me/data.git",
        '{"mlflow": ["http://host:5000", "me@home"],\n "knn@5":1.0, "é":"a=b"}',
    ],
)
def test_text_without_secrets_is_unchanged(text, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "postgresql://warplab:mlflow@host/mlflow")
    assert redact_secrets(text) == text


def test_authorization_header_is_redacted_but_paths_and_usernames_are_not(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://alice.smith:pw@127.0.0.1:1")
    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "bob")
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "S3cretPass")
    plain = "Cannot read /home/alice.smith/img?id=3.png"
    assert str(WarplabError(f"{plain}, Basic Ym9iOlMzY3JldFBhc3M=")) == f"{plain}, Basic ***"
