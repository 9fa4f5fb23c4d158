"""Models that the Hub does not hand out, against a stand-in Hub on loopback."""

import json
import os
import subprocess
import sys
import threading
from hashlib import md5
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest

from pytest_tokcheck import check
from support.gguf_export import write_gguf
from support.running import run_check
from zoo.weights import healthy_weights

COMMIT = "c" * 40


class Refusing(BaseHTTPRequestHandler):
    def do_GET(self):
        status, code = (403, "GatedRepo") if "gated" in self.path else (404, "RepoNotFound")
        self.send_response(429 if "gpt2" in self.path else status)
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
    command += [f"--tokcheck-report=r.{ending}" for ending in ("json", "md", "html")]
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


@pytest.mark.slow
def test_the_cache_serves_when_offline(tmp_path):
    assert run_check("openai-community/gpt2", "files.load", home=tmp_path).outcome == "pass"
    assert "1 passed" in pytest_with(tmp_path, "openai-community/gpt2", HF_HUB_OFFLINE="1").stdout


@pytest.mark.slow
def test_a_cached_commit_in_place_of_the_hubs_is_named(tmp_path, hub):
    model = "openai-community/gpt2"
    (online,) = check(model, select="files.load").to_dict()["models"]
    assert (len(online["commit"]), online["fallback"], online["checks"][0]["outcome"]) == (40, None, "pass")
    run = pytest_with(tmp_path, model, HF_ENDPOINT=hub)
    (cached,) = json.loads((tmp_path / "r.json").read_text())["models"]
    assert (cached["fallback"], cached["checks"][0]["outcome"]) == ("the Hub answered 429", "warn")
    for text in (run.stdout, (tmp_path / "r.md").read_text(), (tmp_path / "r.html").read_text()):
        assert cached["commit"] in text
        assert "from the cache because the Hub answered 429" in text


class Serving(Refusing):
    """A repo whose only model lies in a subfolder, and only in a pull request."""

    folder = None

    def do_HEAD(self):
        path = unquote(self.path)
        if path.startswith("/api/models/org/repo/revision/refs/pr/7"):
            names = [f"inner/{file.name}" for file in self.folder.iterdir()]
            body = json.dumps({"id": "org/repo", "sha": COMMIT, "siblings": [{"rfilename": n} for n in names]}).encode()
        elif path.startswith(f"/org/repo/resolve/{COMMIT}/inner/"):
            body = (self.folder / path.rpartition("/")[2]).read_bytes()
        else:
            super().do_GET()
            return
        self.send_response(200)
        for name, value in {
            "Content-Length": len(body),
            "X-Repo-Commit": COMMIT,
            "ETag": md5(body).hexdigest(),
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_GET = do_HEAD


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inside", "status", "words"),
    [
        ("/inner", 0, "1 passed"),
        ("/inner/m.gguf", 0, "1 passed"),
        ("", 4, "such as org/repo/inner"),
        ("/outer", 4, "org/repo has no outer"),
    ],
)
def test_a_part_of_a_repo_in_a_pull_request(make, tmp_path, inside, status, words):
    folder = make("smollm").path
    write_gguf(folder, folder / "m.gguf", weights=False)
    with HTTPServer(("127.0.0.1", 0), type("Hub", (Serving,), {"folder": folder})) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_CACHE": str(tmp_path / "cache")}
        run = pytest_with(tmp_path, f"org/repo{inside}@refs/pr/7", **env)
        server.shutdown()
    assert (run.returncode, words in run.stdout + run.stderr) == (status, True), run.stdout + run.stderr


class Moving(Refusing):
    """A repo whose main branch moves. It hands out parts of files, and can be down."""

    commits, head, sent = None, None, None

    def do_GET(self):
        commit, _, name = self.path.removeprefix("/org/repo/resolve/").partition("/")
        if self.head is None:
            status, body = 503, b""
        elif self.path.startswith("/api/"):
            names = [{"rfilename": file.name} for file in self.commits[self.head].iterdir()]
            status, body = 200, json.dumps({"id": "org/repo", "sha": self.head, "siblings": names}).encode()
        else:
            status, body = 200, (self.commits[commit] / name).read_bytes()
        headers = {"X-Repo-Commit": self.head, "ETag": md5(body).hexdigest()}
        if wanted := self.headers.get("Range"):
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            status, body = 206, body[first : last + 1]
        self.send_response(status)
        for header, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(header, str(value))
        self.end_headers()
        if self.command == "GET":
            self.sent.append(len(body))
            self.wfile.write(body)

    do_HEAD = do_GET


@pytest.fixture
def moving(tmp_path):
    handler = type("Hub", (Moving,), {"commits": {}, "sent": []})
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
        }

        def run(*arguments):
            command = [Path(sys.executable).with_name("tokcheck"), *arguments]
            return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

        yield handler, run
        server.shutdown()


@pytest.mark.slow
def test_a_hub_that_is_down_gives_the_last_commit_that_was_seen(make, moving):
    hub, run = moving
    hub.commits["a" * 40] = make("smollm", "a").path
    hub.commits["b" * 40] = make("smollm", "b").edit("generation_config.json", eos_token_id=0).path
    statuses = []
    for hub.head in ("a" * 40, "b" * 40, None):
        statuses.append((done := run("check", "org/repo", "-k", "turn-end or files.load")).returncode)
    assert (statuses, "commit bbbb" in done.stdout) == ([0, 1, 1], True), done.stdout + done.stderr


@pytest.mark.slow
def test_each_gguf_of_a_repo_is_read_by_ranges(make, moving, tmp_path):
    (hub, run), model, folder = moving, healthy_weights(make("smollm")), tmp_path / "export"
    folder.mkdir()
    write_gguf(model.path, folder / "a.gguf")
    write_gguf(model.change_template("{{- content + 'CLOSE' }}", "{{- 'CLOSE' }}").path, folder / "b.gguf")
    hub.commits[COMMIT], hub.head = folder, COMMIT
    done = run("check", "org/repo", "-k", "files.load or template.messages", "--profile=quick")
    assert "FAIL template.messages  org/repo/b.gguf" in done.stdout, done.stdout + done.stderr
    assert "WARN files.load" not in done.stdout
    assert sum(hub.sent) < (folder / "a.gguf").stat().st_size
