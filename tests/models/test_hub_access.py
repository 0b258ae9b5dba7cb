"""Error messages for repositories to which the Hub denies access, from a server on loopback."""

import os
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from huggingface_hub import constants

import warplab
from warplab.core.errors import WeightsUnavailableError


@pytest.fixture
def hub_response(monkeypatch, tmp_path):
    """Yield the "status" and "headers" of every response. "user_agent" is the last request's."""
    response = {}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            response["user_agent"] = self.headers["User-Agent"]
            self.send_response(response["status"])
            for name, value in (response["headers"] | {"Content-Length": "0"}).items():
                self.send_header(name, value)
            self.end_headers()

        do_GET = do_HEAD

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield response
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "headers", "cause"),
    [
        (401, {"X-Error-Code": "GatedRepo"}, "is gated.*request access at http.*/timm/resnet18"),
        (403, {"X-Error-Code": "GatedRepo"}, "is gated.*request access at http.*/timm/resnet18"),
        (401, {}, "is private"),
        (404, {"X-Error-Code": "RepoNotFound"}, "is private or does not exist"),
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "access token"),
        (403, {}, "access token"),
    ],
)
def test_denied_download_names_cause_and_fix(hub_response, status, headers, cause):
    hub_response.update(status=status, headers=headers)
    with pytest.raises(WeightsUnavailableError, match=f"{cause}.*`hf auth login` or set HF_TOKEN"):
        warplab.load("timm/resnet18.a1_in1k")


def test_download_sends_no_telemetry_and_sets_no_environment_variable(hub_response, monkeypatch):
    monkeypatch.delenv("HF_HUB_DISABLE_TELEMETRY", raising=False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    hub_response.update(status=404, headers={"X-Error-Code": "EntryNotFound"})
    with pytest.raises(WeightsUnavailableError):
        warplab.load("timm/resnet18.a1_in1k")
    assert "torch/" not in hub_response["user_agent"]  # library versions are telemetry
    assert "HF_HUB_DISABLE_TELEMETRY" not in os.environ


def test_missing_file_does_not_suggest_login(hub_response):
    hub_response.update(status=404, headers={"X-Error-Code": "EntryNotFound"})
    with pytest.raises(WeightsUnavailableError, match=r"\(404 .*\); give a weights file"):
        warplab.load("timm/resnet18.a1_in1k")
