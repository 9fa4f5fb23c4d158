"""The time and the memory of the dry run, beyond importing torch and transformers and loading the tokenizer.

    python benchmarks/dry_run.py

Each size runs in a process of its own, with SmolLM2's tokenizer, and with weights that are only a header.
"""

import json
import math
import os
import resource
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support.models import Shelf
from support.running import run_checks

_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SIZES = {"135M": (576, 1536, 30, 9, 3), "8B": (4096, 14336, 32, 32, 8), "70B": (8192, 28672, 80, 64, 8)}


def write_sparse_weights(folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    header, end = {}, 0
    for name, parameter in model.named_parameters():
        start, end = end, end + 2 * math.prod(parameter.shape)
        header[name] = {"dtype": "BF16", "shape": list(parameter.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(folder / "model.safetensors", 8 + len(text) + end)


def measure(folder: Path) -> None:
    started = time.process_time()
    import transformers.modeling_utils  # noqa: F401

    run_checks(folder, "files.load")
    floor, memory = time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    results = run_checks(folder, "dryrun.*")
    seconds = time.process_time() - started - floor
    more = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory) >> 10
    passed = sum(result.outcome == "pass" for result in results.values())
    print(
        f"{folder.name}: {passed} checks, {seconds:.1f} s of CPU ({seconds / floor:.2f} of the floor), {more} MB more"
    )


def main() -> None:
    with TemporaryDirectory() as home:
        for name, size in SIZES.items():
            model = Shelf(Path(home)).copy("smollm", Path(home, name))
            write_sparse_weights(model.edit("config.json", **dict(zip(_KEYS, size, strict=True))).path)
            subprocess.run([sys.executable, __file__, model.path], check=True)


if __name__ == "__main__":
    measure(Path(sys.argv[1])) if sys.argv[1:] else main()
