"""Models that the Hub does not hand out, against a stand-in Hub on loopback."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from support.running import run_check


class Refusing(BaseHTTPRequestHandler):
    def do_GET(self):
        status, code = (403, "GatedRepo") if "gated" in self.path else (404, "RepoNotFound")
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def pytest_with(tmp_path, model, **env):
    command = [sys.executable, "-m", "pytest", f"--tokcheck-model={model}", "-k", "files.load"]
    return subprocess.run(command, cwd=tmp_path, env=os.environ | env, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("model", "env", "advice"),
    [
        ("org/gated", {}, "org/gated is gated. Accept its terms"),
        ("org/absent", {}, "no such model for you. Check the spelling"),
        ("org/uncached", {"HF_HUB_OFFLINE": "1"}, "Check the connection"),
    ],
)
def test_one_line_says_what_to_do(tmp_path, hub, model, env, advice):
    run = pytest_with(tmp_path, model, HF_ENDPOINT=hub, **env)
    assert run.returncode == 4
    (line,) = run.stderr.strip().splitlines()
    assert advice in line


def test_the_cache_serves_when_offline(tmp_path):
    assert run_check("openai-community/gpt2", "files.load", home=tmp_path).outcome == "pass"
    assert "1 passed" in pytest_with(tmp_path, "openai-community/gpt2", HF_HUB_OFFLINE="1").stdout
