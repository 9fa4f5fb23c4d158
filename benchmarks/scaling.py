"""How processor time and memory grow with ten times the vocabulary, the template, the chat and the number of models.

Each run is capped at 4 GiB and 10 minutes. What loading the libraries costs is left out of both.
Usage: python benchmarks/scaling.py
"""

import itertools
import json
import resource
import string
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
BASELINE = {"vocabulary": 20_000, "template": 0, "chat": 1, "models": 1}
SIZES = {"vocabulary": 20_000, "template": 40, "chat": 1000, "models": 2}


def build(folder: Path, sizes: dict[str, int]) -> None:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    words = ("".join(w) for n in itertools.count(2) for w in itertools.product(string.ascii_lowercase, repeat=n))
    made = list(itertools.islice(words, sizes["vocabulary"]))
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *made]
    tokenizer = Tokenizer(
        models.BPE({t: n for n, t in enumerate(tokens)}, [(w[:-1], w[-1]) for w in made], ignore_merges=True)
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    branches = "".join(
        f"{{% if m.content | length == {10**6 + n} %}}Branch {n}{{% endif %}}" for n in range(sizes["template"])
    )
    for number in range(sizes["models"]):
        (model := folder / f"m{number}").mkdir()
        tokenizer.save(str(model / "tokenizer.json"))
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
        (model / "tokenizer_config.json").write_text(json.dumps(config))
        header = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
        (model / "chat_template.jinja").write_text(f"{{% for m in messages %}}{branches}{TURN}{{% endfor %}}{header}")
    turns = (
        '{ role = "user", content = "Why is that?" }, { role = "assistant", content = "It just is." }, ' * sizes["chat"]
    )
    names = [f"m{number}" for number in range(sizes["models"])]
    (folder / "tokcheck.toml").write_text(f'model = {names}\nprofile = "quick"\nchats = [[{turns}]]')


def check_here() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (4 * 2**30, 4 * 2**30))
    sys.modules["torch"] = None  # type: ignore[assignment]
    from transformers import AutoTokenizer  # noqa: F401

    from pytest_tokcheck.api import run_checks
    from pytest_tokcheck.config.settings import load_options
    from pytest_tokcheck.core.front import Front

    started, loaded = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    assert not run_checks(load_options({"snapshot-update": True}, Path.cwd()), None, Front()).failed
    print(time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - loaded)


def measure(sizes: dict[str, int]) -> list[float]:
    with TemporaryDirectory() as folder:
        subprocess.run([sys.executable, __file__, "build", json.dumps(sizes)], cwd=folder, check=True)
        done = subprocess.run(
            [sys.executable, __file__, "check"], cwd=folder, capture_output=True, check=True, timeout=600
        )
        return list(map(float, done.stdout.split()))


if __name__ == "__main__":
    if sys.argv[1:2] == ["build"]:
        build(Path.cwd(), json.loads(sys.argv[2]))
    elif sys.argv[1:]:
        check_here()
    else:
        for what, size in SIZES.items():
            small, large = (measure(BASELINE | {what: each}) for each in (size, size * 10))
            print(
                f"{what}, {size:,} to {size * 10:,}: time {large[0] / small[0]:.1f}, memory {large[1] / small[1]:.1f}",
                flush=True,
            )
