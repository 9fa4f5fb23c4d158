"""The data audit's time against only rendering and batch-encoding the same rows, and its memory at ten times the rows.

Then those rows in eight shards, on two cores against one. One row is faulty, and must be found.

Usage: python benchmarks/audit.py [ROWS]
"""

import json
import os
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHARDS = 8


def write_rows(path: Path, rows: int) -> None:
    with path.open("w") as file:
        for number in range(1, rows + 1):
            answer = f"The answer to that is {number * 7}, as far as I know." + "</s>" * (number == rows - 3)
            chat = [
                {"role": "user", "content": f"What is seven times {number}?"},
                {"role": "assistant", "content": answer},
            ]
            file.write(json.dumps({"messages": chat}) + "\n")


def write_shards(folder: Path, source: Path, rows: int) -> None:
    folder.mkdir()
    with source.open() as file:
        for number in range(SHARDS):
            (folder / f"train-{number}.jsonl").write_text("".join(islice(file, -(-rows // SHARDS))))


def floor(path: Path) -> float:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    started = time.perf_counter()
    with path.open() as file:
        while batch := [json.loads(line)["messages"] for line in islice(file, 1000)]:
            tokenizer(tokenizer.apply_chat_template(batch, tokenize=False), add_special_tokens=False)
    return time.perf_counter() - started


def audit(path: Path, rows: int) -> tuple[float, float]:
    """The seconds of the data suite, and the peak memory of its process in MiB."""
    command = [
        sys.executable,
        "-m",
        "pytest",
        f"--tokcheck-model={MODEL}",
        f"--tokcheck-data={path}",
        "--tokcheck-report=r.json",
    ]
    process = subprocess.Popen([*command, "-k", "files.load or data."], cwd=path.parent, stdout=subprocess.DEVNULL)
    usage = os.wait4(process.pid, 0)[2]
    checks = json.loads((path.parent / "r.json").read_text())["models"][0]["checks"]
    if not any(f"row {rows - 3} " in finding["input"] for check in checks for finding in check["findings"]):
        sys.exit("The faulty row was not found.")
    return sum(check["seconds"] for check in checks if check["id"].startswith("data.")), usage.ru_maxrss / 1024


def main() -> None:
    rows = int(sys.argv[1]) if sys.argv[1:] else 100_000
    with TemporaryDirectory() as scratch:
        small, large = Path(scratch) / "small.jsonl", Path(scratch) / "large.jsonl"
        write_rows(small, rows)
        write_rows(large, rows * 10)
        (_, more_memory), (seconds, memory) = audit(large, rows * 10), audit(small, rows)
        least = floor(small)
        write_shards(shards := Path(scratch) / "shards", large, rows * 10)
        times = []
        for cores in (2, 1):
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
            times.append(audit(shards, rows * 10)[0])
    print(f"{rows:,} rows: {seconds:.1f} s against {least:.1f} s, {seconds / least:.2f} times")
    print(f"{rows * 10:,} rows: {more_memory:.0f} MiB against {memory:.0f} MiB, {more_memory / memory:.2f} times")
    print(f"In shards: {times[0]:.0f} s on two cores, {times[1]:.0f} s on one, {times[0] / times[1]:.2f} times")


if __name__ == "__main__":
    main()
