"""Time and memory of whole runs, as ratios to a process that only loads the tokenizer and encodes once.

Runs alternate with that floor, and the medians count. Memory is the sum of the peaks of a run's processes.
Run it with the Python of a fresh install, once with torch and once without.
Usage: python benchmarks/speed.py ROUNDS FOLDER_OR_GGUF...
"""

import itertools
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil

import pytest_tokcheck as tokcheck
from pytest_tokcheck import reference
from pytest_tokcheck.inputs.texts import ORDINARY

READ_GGUF = "import sys, pathlib, pytest_tokcheck.backends.gguf_header as h; h.read_header(pathlib.Path(sys.argv[1]))"
RECORD = ("--snapshot-update", "-k", "snapshot")
FLOOR = "import sys; from transformers import AutoTokenizer; AutoTokenizer.from_pretrained(sys.argv[1]).encode('Hi')"


def measure(command: list[str], folder: str) -> tuple[float, int]:
    started, peaks = time.perf_counter(), {0: 0}
    process = psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while True:
        with suppress(psutil.Error):
            peaks |= {p.pid: max(peaks.get(p.pid, 0), p.memory_info().rss) for p in (process, *process.children())}
        with suppress(psutil.TimeoutExpired):
            if process.wait(0.1):
                sys.exit(f"failed: {command}")
            return time.perf_counter() - started, sum(peaks.values())


def ratios(base: list[str], command: list[str], folder: str, rounds: int) -> str:
    pairs = [(measure(base, folder), measure(command, folder)) for _ in range(rounds)]
    seconds, memory = (median(ours[n] / floor[n] for floor, ours in pairs) for n in (0, 1))
    return f"{seconds:.2f} times {median(floor[0] for floor, _ in pairs):.1f} s, {memory:.2f} times the memory"


def pytest_on(*models: object) -> list[str]:
    return [sys.executable, "-m", "pytest", *(f"--tokcheck-model={model}" for model in models)]


def runs(model: str, rounds: int) -> None:
    commands = {"standard": pytest_on(model)}
    if find_spec("torch"):
        commands["without the dry run"] = [*pytest_on(model), "--tokcheck-generate=never"]
    with TemporaryDirectory() as folder:
        measure([*pytest_on(model), *RECORD], folder)
        for name, command in commands.items():
            said = ratios([sys.executable, "-c", FLOOR, model], command, folder, rounds)
            print(f"{Path(model).name}, {name}: {said}", flush=True)


def gguf(file: str, model: str, rounds: int) -> None:
    """Reading the header, against the floor of the folder that it was made from."""
    said = ratios([sys.executable, "-c", FLOOR, model], [sys.executable, "-c", READ_GGUF, file], ".", rounds)
    print(f"{Path(file).name}: {said}", flush=True)


def checkpoints(model: str, rounds: int) -> None:
    """Twenty copies with snapshots, whose configs differ in a trainer's bookkeeping, against one."""
    with TemporaryDirectory() as folder:
        names = [f"checkpoint-{step}" for step in range(20)]
        for name in names:
            config = Path(shutil.copytree(model, Path(folder, name)), "config.json")
            config.write_text(json.dumps(json.loads(config.read_text()) | {"_name_or_path": name}))
        measure([*pytest_on(names[0]), *RECORD], folder)
        for name in names[1:]:
            shutil.copytree(Path(folder, "snapshots", names[0]), Path(folder, "snapshots", name))
        print(f"{Path(model).name}, 20 checkpoints: {ratios(pytest_on(names[0]), pytest_on(*names), folder, rounds)}")


def literal_text(model: str) -> None:
    """The time of the checks, in one process, with 0, 4, 40 and 400 KB of text before the model's template."""
    from transformers import AutoTokenizer

    source, seconds = AutoTokenizer.from_pretrained(model).chat_template, {}
    with TemporaryDirectory() as folder:
        for size in (0, 0, 4, 40, 400):  # The first run imports the checks.
            text = "".join(f"Rule {n} is to answer briefly. " for n in range(size * 32))
            Path(folder, "chat.jinja").write_text(f"{{{{ {json.dumps(text)} }}}}{source}")
            started = time.process_time()
            tokcheck.check(model, template=Path(folder, "chat.jinja"))
            seconds[size] = time.process_time() - started
    print(f"{Path(model).name}, literal text: " + ", ".join(f"{n} KB {s:.1f} s" for n, s in seconds.items()))


def streaming(model: str) -> None:
    from tokenizers.decoders import DecodeStream
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    backend, sample = tokenizer.backend_tokenizer, tokenizer.encode(" ".join(ORDINARY), add_special_tokens=False)
    for length in (1000, 100_000):
        ids, times = list(itertools.islice(itertools.cycle(sample), length)), []
        for _ in range(5):
            stream, started = DecodeStream(skip_special_tokens=True), time.perf_counter()
            theirs = [stream.step(backend, token_id) for token_id in ids]
            middle = time.perf_counter()
            ours = list(reference.stream_decode(tokenizer, [], ids))
            times.append((time.perf_counter() - middle) / (middle - started))
            assert "".join(ours).startswith("".join(filter(None, theirs)))
        print(f"{Path(model).name}, stream_decode of {length:,} tokens: {median(times):.2f} times DecodeStream")


if __name__ == "__main__":
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"  # As in CI, where nothing is left of an earlier run.
    models = [str(Path(folder).resolve()) for folder in sys.argv[2:] if not folder.endswith(".gguf")]
    for file in (each for each in sys.argv[2:] if each.endswith(".gguf")):
        gguf(file, models[0], int(sys.argv[1]))
    for each in models:
        runs(each, int(sys.argv[1]))
        checkpoints(each, 1)
    literal_text(models[0])
    for each in models:
        streaming(each)
