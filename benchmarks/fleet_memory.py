"""Peak memory of one run on many models, against that of the largest alone.

Usage: python benchmarks/fleet_memory.py [COUNT]
"""

import sys
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from speed import measure

from pytest_tokcheck.config.sources import parse_source
from pytest_tokcheck.files.folder import open_folder

MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "google/flan-t5-small",
    "google-bert/bert-base-uncased",
)


def peak_mib(folder: Path, names: list[str]) -> float:
    (folder / "tokcheck.toml").write_text(f'model = {names}\ngenerate = "never"\nbase = "none"\nprofile = "quick"')
    return measure([sys.executable, "-m", "pytest"], str(folder))[1] / 2**20


def main() -> None:
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        roots = [open_folder(parse_source(model, folder)).root for model in MODELS]
        names = []
        for number, root in enumerate(islice(cycle(roots), int(sys.argv[1]) if sys.argv[1:] else 100)):
            (folder / f"m{number}").symlink_to(root)
            names.append(f"m{number}")
        alone = max(peak_mib(folder, [name]) for name in names[: len(MODELS)])
        together = peak_mib(folder, names)
    print(f"largest alone {alone:.0f} MiB, {len(names)} models {together:.0f} MiB: {together / alone:.2f} times")


if __name__ == "__main__":
    main()
