"""Edit each kind of file of ten real folders at random, and see whether `tokcheck diff` calls the right ones safe.

    TOKCHECK_CORPUS=path/to/corpus python benchmarks/safe_to_merge.py [EDITS] [SEED]

Whether an edit changes anything is decided by the consumers' own readers, with no code of the product. An edit of a
template that its 300 chats do not show counts neither way.
"""

import json
import os
import shutil
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import gguf
import mutation_oracle
import mutation_templates
from huggingface_hub import hf_hub_download

from pytest_tokcheck.config.settings import load_options
from pytest_tokcheck.diff.changes import compare
from pytest_tokcheck.diff.pull_request import Version, review
from pytest_tokcheck.model.model import Model
from support.gguf_export import write_gguf
from support.models import CHATML_IN_GO, Shelf
from zoo.weights import healthy_weights

CORPUS = (
    *("models/tinyllama-1.1b-chat", "models/mistral-7b-instruct-v0.3", "models/phi-3-mini-128k-instruct"),
    *("wild/ft-phi3-meter-lora", "wild/blip-vqa", "wild/opus-mt-en-mg", "wild/ft-gratefulgpt", "wild/qwen2-vl"),
)
EMBEDDER = (
    *("config.json", "tokenizer.json", "tokenizer_config.json", "vocab.txt", "modules.json", "model.safetensors"),
    *("1_Pooling/config.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
)
WHO_SAVED_IT = {"transformers_version", "_name_or_path", "name_or_path", "__version__", "peft_version"}
MODELFILE = f'FROM m.gguf\nTEMPLATE """{CHATML_IN_GO}"""\nSYSTEM "Be kind."\nPARAMETER temperature 0.7\n'
# What was done, and whether it is a reformatting, changes what a consumer gets, or is not known to.
Edit = tuple[str, str]


def folders(home: Path) -> Iterator[Path]:
    for name in CORPUS:
        yield Path(shutil.copytree(Path(os.environ["TOKCHECK_CORPUS"], name), home / Path(name).name))
    for name in EMBEDDER:
        hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", name, local_dir=home / "minilm")
    yield home / "minilm"
    (home / "gguf").mkdir()
    write_gguf(healthy_weights(Shelf(home).copy("smollm", home / "source")).path, home / "gguf/m.gguf")
    (home / "gguf/Modelfile").write_text(MODELFILE)
    yield home / "gguf"


def edit_template(source: str, chance: Random) -> tuple[str, Edit]:
    if chance.random() < 0.3:
        what = chance.choice(list(mutation_templates.FORMATTING))
        return mutation_templates.FORMATTING[what](source, chance), (what, "reformats")
    what, edited = next(mutation_templates.edits(source, chance, 1))
    try:
        changes = mutation_oracle.Template(source).difference(edited)
    except mutation_oracle.Invalid:
        changes = None
    return edited, (what, "changes" if changes else "unknown")


def edit_json(path: Path, chance: Random) -> Edit:
    data = json.loads(path.read_bytes())
    if isinstance(data, dict) and isinstance(data.get("chat_template"), str) and chance.random() < 0.5:
        data["chat_template"], edit = edit_template(data["chat_template"], chance)
        path.write_text(json.dumps(data))
        return edit
    if chance.random() < 0.25:
        style = {"indent": chance.choice([None, 1, 4]), "sort_keys": chance.random() < 0.5}
        path.write_text(json.dumps(data, **style), newline=chance.choice(["\n", "\r\n"]))
        return f"saved with {style}", "reformats"
    before, what = json.dumps(data, sort_keys=True), edit_value(data, chance)
    path.write_text(json.dumps(data))
    if what.startswith("is_local "):  # The loader overwrites it.
        return what, "unknown"
    return what, "changes" if json.dumps(json.loads(path.read_bytes()), sort_keys=True) != before else "unknown"


def edit_value(holder: Any, chance: Random) -> str:
    keys = list(range(len(holder))) if isinstance(holder, list) else sorted(holder.keys() - WHO_SAVED_IT)
    if not keys:
        return "nothing"
    value = holder[key := chance.choice(keys)]
    if isinstance(value, dict | list) and value and chance.random() < 0.9:
        return f"{key}.{edit_value(value, chance)}"
    if chance.random() < 0.2:
        del holder[key]
        return f"{key} removed"
    changed = {bool: lambda: not value, int: lambda: value + 1, float: lambda: value * 2 + 1, str: lambda: value + "x"}
    holder[key] = changed.get(type(value), lambda: 1)()
    return f"{key} set"


def edit_lines(path: Path, chance: Random) -> Edit:
    lines = path.read_bytes().split(b"\n")
    if chance.random() < 0.25:
        path.write_bytes(b"\r\n".join(lines))
        return "CRLF", "reformats"
    if path.name == "Modelfile" and chance.random() < 0.3:
        path.write_bytes(b"# A comment\n\n" + b"\n".join(lines).replace(b"SYSTEM ", b"system   "))
        return "a comment", "reformats"
    at = chance.choice([n for n, line in enumerate(lines) if b"e" in line and not line.startswith(b"#")])
    lines[at] = b"a".join(lines[at].rsplit(b"e", 1))
    path.write_bytes(b"\n".join(lines))
    return f"line {at + 1}", "changes"


def edit_gguf(path: Path, chance: Random) -> Edit:
    reader = gguf.GGUFReader(path, "r+")
    fields = [field for name, field in reader.fields.items() if not name.startswith("GGUF.")]
    field = chance.choice([*fields, None])
    values = field.parts[chance.choice(field.data)] if field else chance.choice(reader.tensors).data.reshape(-1)
    values.view("u1")[-1 if values.dtype == "u1" else 0] ^= 1
    reader.data.flush()
    return field.name if field else "a tensor", "changes"


def edit_bytes(path: Path, chance: Random) -> Edit:
    data = bytearray(path.read_bytes())
    data[at := chance.randrange(len(data))] ^= 1
    path.write_bytes(data)
    return f"byte {at}", "changes"


def edit_file(path: Path, chance: Random) -> Edit:
    if chance.random() < 0.06:
        path.unlink()
        return "deleted", "changes"
    if path.suffix == ".jinja":
        source, edit = edit_template(path.read_text(), chance)
        path.write_bytes(source.encode())
        return edit
    editors = {".json": edit_json, ".txt": edit_lines, "": edit_lines, ".gguf": edit_gguf}
    return editors.get(path.suffix, edit_bytes)(path, chance)


def is_called_safe(old: Model, new: Path, *, whole: bool) -> bool:
    """The checks can only add to what the files show. They take seconds, so they run only if `whole`."""
    options = load_options({"model": [str(new)], "profile": "quick", "generate": "never"}, new.parent)
    try:
        if compare(old, Model(options.model[0], options)):
            return False
        if not whole:
            return True
    except KeyboardInterrupt:
        raise
    except BaseException:  # It does not load, and the command says so.
        pass
    return review(Version(old.source, old.options), Version(options.model[0], options)).verdict == "safe"


def main(edits: int = 1000, seed: int = 0) -> int:
    chance, counts, wrong = Random(seed), Counter[tuple[str, bool]](), 0
    reformatted: set[tuple[Path, Path]] = set()
    with TemporaryDirectory() as home:
        for folder in reversed(list(folders(Path(home)))):
            print(folder.name, flush=True)
            options = load_options({"model": [str(folder)], "profile": "quick", "generate": "never"}, Path(home))
            old, new = Model(options.model[0], options), Path(home, "new")
            names = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
            names = [name for name in names if not str(name).startswith((".", "LICENSE"))]
            for number in range(edits // 10):
                shutil.rmtree(new, ignore_errors=True)
                shutil.copytree(folder, new)
                what, truth = edit_file(new / (name := names[number % len(names)]), chance)
                whole = truth == "changes" or (truth == "reformats" and (folder, name) not in reformatted)
                reformatted |= {(folder, name)} if truth == "reformats" else set()
                counts[truth, is_safe := is_called_safe(old, new, whole=whole)] += 1
                if (truth, is_safe) in (("changes", True), ("reformats", False)):
                    wrong += 1
                    print(f"WRONG {folder.name}/{name}: {what} {truth}", flush=True)
    for truth in ("changes", "reformats", "unknown"):
        print(f"{truth}: {counts[truth, True] + counts[truth, False]} edits, {counts[truth, True]} called safe")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
