"""Real servers on loopback. Each yields its base URL, and skips the test when its program is not installed."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPException
from importlib.util import find_spec
from pathlib import Path
from string import Template

import pytest

HOST = "127.0.0.1"
TRITON_MODELS = Path(__file__).parent / "triton_models"
# Generous, because transformers can take a minute to import on a busy machine.
START_SECONDS = 240

_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
_WITHOUT_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def llama_cpp(gguf: Path, *extra_args: str) -> Iterator[str]:
    """`extra_args` come last, so they override the defaults."""
    program, port = _program("llama-server"), _free_port()
    command = [program, "-m", gguf, "--host", HOST, "--port", port, "-t", 1, "-tb", 1, "-c", 2048]
    with _serving([*command, "--offline", "--no-ui", *extra_args], port, "/health") as url:
        yield url


@contextmanager
def ollama(gguf: Path, *lines: str, name: str = "tokcheck") -> Iterator[str]:
    """It has one model, which it loads at the first request. `lines` go into the Modelfile."""
    program, port = _program("ollama"), _free_port()
    with tempfile.TemporaryDirectory() as home:
        env = {"HOME": home, "OLLAMA_MODELS": f"{home}/models", "OLLAMA_HOST": f"{HOST}:{port}", "OLLAMA_NO_CLOUD": "1"}
        modelfile = Path(home, "Modelfile")
        modelfile.write_text(
            "\n".join((f'FROM "{gguf.resolve()}"', "PARAMETER num_thread 1", *lines, "")), encoding="utf-8"
        )
        with _serving([program, "serve"], port, "/api/version", env) as url:
            command = [program, "create", name, "-f", modelfile]
            created = subprocess.run(command, env=os.environ | env, capture_output=True, timeout=START_SECONDS)
            if created.returncode:
                pytest.fail(f"ollama create failed:\n{created.stderr.decode(errors='replace')[-4000:]}")
            yield url


@contextmanager
def transformers_serve(folder: Path) -> Iterator[str]:
    """Its only model is named `str(folder)`."""
    if missing := [name for name in ("fastapi", "uvicorn", "openai") if not find_spec(name)]:
        pytest.skip(f"transformers serve needs {', '.join(missing)}: install the dev extra")
    program, port = _program("transformers", Path(sys.executable).parent), _free_port()
    command = [program, "serve", folder, "--host", HOST, "--port", port, "--device", "cpu"]
    env = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    with _serving(command, port, "/health", env) as url:
        yield url


@contextmanager
def triton(folder: Path, *, healthy: bool) -> Iterator[str]:
    """Serves `preprocessing` and `ensemble` from triton_models, with the folder's tokenizer."""
    root = Path(os.environ.get("TOKCHECK_TRITON_ENV", ""))
    found = root.glob("lib/python3.11/site-packages/pytriton/tritonserver") if root.name else ()
    if not (package := next(iter(found), None)):
        pytest.skip("Triton is not installed: source .ci/programs, which sets TOKCHECK_TRITON_ENV")
    port = _free_port()
    with tempfile.TemporaryDirectory() as scratch:
        models = shutil.copytree(TRITON_MODELS, Path(scratch, "models"), ignore=shutil.ignore_patterns("__pycache__"))
        for config in models.glob("*/config.pbtxt"):
            text = Template(config.read_text()).substitute(tokenizer_dir=folder.resolve(), healthy=str(healthy).lower())
            config.write_text(text, encoding="utf-8")
        command = [package / "bin/tritonserver", "--model-repository", models]
        command += ["--backend-directory", package / "backends"]
        # Left alone, it opens three ports on every interface.
        command += ["--http-address", HOST, "--http-port", port, "--allow-grpc", "false", "--allow-metrics", "false"]
        env = {"PATH": f"{root / 'bin'}{os.pathsep}{os.environ['PATH']}", "LD_LIBRARY_PATH": str(root / "lib")}
        with _serving(command, port, "/v2/health/ready", env | {"PYTHONHOME": str(root), "PYTHONPATH": ""}) as url:
            yield url


def environment_of(server: str, home: Path) -> tuple[Path, dict[str, str]]:
    """The folder of programs of vLLM or SGLang, and the variables that keep it offline and on loopback."""
    if not (root := os.environ.get(f"TOKCHECK_{server.upper()}_ENV")):
        pytest.skip(f"{server} is not installed: source .ci/programs")
    site = Path(__file__).with_name({"vllm": "vllm_plugin", "sglang": "sglang_site"}[server])
    quiet = dict.fromkeys(("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK", "VLLM_NO_USAGE_STATS"), "1")
    local = {"VLLM_HOST_IP": HOST, "SGLANG_HOST_IP": HOST, "GLOO_SOCKET_IFNAME": "lo", "HOME": str(home)}
    bytecode = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{root}/bytecode"}
    # With that folder, Harmony's library does not download its vocabulary.
    return Path(root, "bin"), quiet | local | bytecode | {"PYTHONPATH": str(site), "TIKTOKEN_ENCODINGS_BASE": str(home)}


@contextmanager
def vllm(folder: Path, replies: Path, *flags: str, command: tuple[str, ...] = ("serve",)) -> Iterator[str]:
    """Needs no weights: see vllm_plugin."""
    (programs, env), port = environment_of("vllm", replies.parent), _free_port()
    arguments = [folder, "--host", HOST, "--port", port, "--enforce-eager", "--max-model-len", 4096, *flags]
    with _serving(
        [programs / "vllm", *command, *arguments], port, "/v1/models", env | {"REPLIES": str(replies)}
    ) as url:
        yield url


@contextmanager
def sglang(folder: Path, *flags: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as home:
        (programs, env), port = environment_of("sglang", Path(home)), _free_port()
        env |= {"SGLANG_USE_CPU_ENGINE": "1", "TORCHDYNAMO_DISABLE": "1"}
        env |= {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{home}/rendezvous"}  # in place of a port
        command = [programs / "python", "-m", "sglang.launch_server", "--model-path", folder, "--device", "cpu"]
        command += ["--host", HOST, "--port", port, "--attention-backend", "torch_native", "--sleep-on-idle"]
        command += ["--sampling-backend", "pytorch", "--disable-overlap-schedule", "--max-total-tokens", 4096]
        with _serving([*command, *flags], port, "/health", env) as url:
            yield url


def _program(name, folder=None):
    return shutil.which(name, path=folder) or pytest.skip(f"{name} is not installed: see .ci/programs")


def _free_port():
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


def _answers(url):
    try:
        with _WITHOUT_PROXY.open(url, timeout=5):
            return True
    except (OSError, HTTPException):
        return False


@contextmanager
def _serving(command, port, ready_path, env=None):
    url = f"http://{HOST}:{port}"
    with tempfile.NamedTemporaryFile() as log:
        # A process group of its own, because Ollama and Triton start children that must end too.
        process = subprocess.Popen(
            [str(part) for part in command],
            env=os.environ | _ONE_THREAD | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _answers(url + ready_path):
                if process.poll() is not None or time.monotonic() > deadline:
                    tail = Path(log.name).read_text(encoding="utf-8", errors="replace")[-4000:]
                    pytest.fail(f"{command[0]} did not get ready (exit status {process.returncode}):\n{tail}")
                time.sleep(0.1)
            yield url
        finally:
            try:
                # Asked first, so that Triton frees its shared memory.
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(10)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
