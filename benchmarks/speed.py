"""Time and memory of whole runs, as ratios to a process that only loads the tokenizer and encodes once.

Runs alternate with that floor, and the medians count. Memory is the sum of the peaks of a run's processes.
Usage: python benchmarks/speed.py ROUNDS FOLDER...
"""

import itertools
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil

from pytest_tokcheck import reference
from pytest_tokcheck.inputs.texts import ORDINARY

BIN = Path(sys.executable).parent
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


def runs(model: str, rounds: int) -> None:
    pytest = [str(BIN / "pytest"), f"--tokcheck-model={model}"]
    commands = {profile: [*pytest, f"--tokcheck-profile={profile}"] for profile in ("standard", "quick", "nightly")}
    commands["tokcheck check"] = [str(BIN / "tokcheck"), "check", model]
    with TemporaryDirectory() as folder:
        measure([*pytest, "--snapshot-update", "-k", "snapshot"], folder)
        for name, command in commands.items():
            pairs = [
                (measure([sys.executable, "-c", FLOOR, model], folder), measure(command, folder)) for _ in range(rounds)
            ]
            seconds, memory = (median(ours[n] / floor[n] for floor, ours in pairs) for n in (0, 1))
            floor = median(floor[0] for floor, _ in pairs)
            print(
                f"{Path(model).name}, {name}: {seconds:.2f} times {floor:.1f} s, {memory:.2f} times the memory",
                flush=True,
            )


def streaming(model: str) -> None:
    from tokenizers.decoders import DecodeStream
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    backend, sample = tokenizer.backend_tokenizer, tokenizer.encode(" ".join(ORDINARY), add_special_tokens=False)
    for length in (1000, 100_000):
        ids, ratios = list(itertools.islice(itertools.cycle(sample), length)), []
        for _ in range(5):
            stream, started = DecodeStream(skip_special_tokens=True), time.perf_counter()
            theirs = [stream.step(backend, token_id) for token_id in ids]
            middle = time.perf_counter()
            ours = list(reference.stream_decode(tokenizer, [], ids))
            ratios.append((time.perf_counter() - middle) / (middle - started))
            assert "".join(ours).startswith("".join(filter(None, theirs)))
        print(f"{Path(model).name}, stream_decode of {length:,} tokens: {median(ratios):.2f} times DecodeStream")


if __name__ == "__main__":
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Users have compiled modules, after their first run.
    models = [str(Path(folder).resolve()) for folder in sys.argv[2:]]
    for each in models:
        runs(each, int(sys.argv[1]))
    for each in models:
        streaming(each)
