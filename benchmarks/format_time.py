"""What generate.format adds to the time of the generate suite, on SmolLM2.

Usage: python benchmarks/format_time.py [PAIRS]
"""

import json
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def seconds(selection: str) -> float:
    with TemporaryDirectory() as scratch:
        options = [f"--tokcheck-model={MODEL}", "--tokcheck-report=r.json", "-k", selection]
        subprocess.run([sys.executable, "-m", "pytest", *options], cwd=scratch, capture_output=True, check=True)
        checks = json.loads((Path(scratch) / "r.json").read_text())["models"][0]["checks"]
    return sum(check["seconds"] for check in checks)


def main() -> None:
    pairs = int(sys.argv[1]) if sys.argv[1:] else 5
    added = [seconds("generate.") / seconds("generate. and not generate.format") - 1 for _ in range(pairs)]
    print(f"generate.format adds {median(added):.0%}, from {min(added):.0%} to {max(added):.0%}")


if __name__ == "__main__":
    main()
