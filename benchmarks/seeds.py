"""Check stock SmolLM2, under each profile and many seeds. It must never fail.

Usage: python benchmarks/seeds.py [SEEDS]
"""

import sys
from contextlib import chdir
from tempfile import TemporaryDirectory

from pytest_tokcheck import check

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> int:
    failures = 0
    with TemporaryDirectory() as scratch, chdir(scratch):
        for profile in ("quick", "standard", "nightly"):
            for seed in range(int(sys.argv[1]) if sys.argv[1:] else 20):
                # The seed reaches the weights only through nightly's sampling, which can warn and cannot fail.
                generate = "auto" if seed < (3 if profile == "nightly" else 1) else "never"
                report = check(MODEL, profile=profile, seed=seed, generate=generate)
                results = [result for _, result in report.results()]
                failures += sum(result.failed for result in results)
                unusual = [f"{r.id} {r.outcome}" for r in results if r.outcome not in ("pass", "skip")]
                print(profile, seed, ", ".join(unusual), flush=True)
    print(f"{failures} failures")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
