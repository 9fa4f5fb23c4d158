"""Real tokenizers cut down to a few thousand tokens, small edits of their files, and edits that only reformat them."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

from transformers import PreTrainedTokenizerFast

from support.models import ModelFolder, Shelf

FAMILIES = {
    "smollm": "byte-level BPE",
    "mistral": "SentencePiece BPE",
    "t5": "Unigram",
    "bert": "WordPiece",
    "gpt2": "vocab.json, merges.txt",
    "tekken": "converted tekken",
}
FILE, CONFIG = "tokenizer.json", "tokenizer_config.json"
_SIZE = 3000


def build(family: str, shelf: Shelf, path: Path) -> ModelFolder:
    model = shelf.copy(family, path)
    if family == "tekken":  # The one family with a split pattern of its own.
        data = model.read("tekken.json")
        data["config"] |= {"default_vocab_size": _SIZE + 100, "default_num_special_tokens": 100}
        model.write("tekken.json", data | {"vocab": data["vocab"][:_SIZE]})
        PreTrainedTokenizerFast.from_pretrained(path).backend_tokenizer.save(str(path / FILE))
        roles = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
        return model.remove("tekken.json").write(CONFIG, {"tokenizer_class": "PreTrainedTokenizerFast", **roles})
    model.remove("spiece.model", "vocab.txt", "vocab.json", "merges.txt").edit(FILE, _shrink)
    data = model.read(FILE)
    if "added_tokens_decoder" in model.read(CONFIG):
        model.edit(CONFIG, added_tokens_decoder={str(token.pop("id")): token for token in data["added_tokens"]})
    if family == "gpt2":
        _write_model(model.remove(FILE), data["model"])
    return model


def _shrink(data: dict[str, Any]) -> None:
    """Keep the first tokens, the characters that they are made of, and the added ones."""
    spec = data["model"]
    scores = dict(spec["vocab"]) if isinstance(spec["vocab"], list) else None
    tokens = list(scores) if scores else sorted(spec["vocab"], key=spec["vocab"].get)
    characters = set("".join(tokens[:_SIZE]))
    wanted = {*tokens[:_SIZE], *characters, *(f"##{c}" for c in characters)}
    wanted |= {token["content"] for token in data["added_tokens"]}
    ids = {token: n for n, token in enumerate(token for token in tokens if token in wanted)}
    spec["vocab"] = [[token, scores[token]] for token in ids] if scores else ids
    if "merges" in spec:
        spec["merges"] = [[a, b] for a, b in map(_pair, spec["merges"]) if a in ids and b in ids and a + b in ids]
    for token in data["added_tokens"]:
        token["id"] = ids[token["content"]]


def _pair(merge: str | list[str]) -> list[str]:
    return merge.split(" ") if isinstance(merge, str) else merge


def _read_model(model: ModelFolder) -> dict[str, Any]:
    if (model.path / FILE).exists():
        return dict(model.read(FILE)["model"])
    merges = (model.path / "merges.txt").read_text("utf-8").split("\n")[1:-1]
    return {"vocab": model.read("vocab.json"), "merges": list(map(_pair, merges))}


def _write_model(model: ModelFolder, spec: dict[str, Any]) -> None:
    if (model.path / FILE).exists():
        model.edit(FILE, model=spec)
    else:
        model.write("vocab.json", spec["vocab"])
        model.write("merges.txt", "#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in spec["merges"]))


@dataclass(frozen=True)
class Edit:
    label: str
    texts: tuple[str, ...] = ()  # inputs that it is likely to touch


# An operator edits the folder, or returns None if it does not apply to this family.
Operator = Callable[[ModelFolder, Random], Edit | None]


def _on_model(change: Callable[[dict[str, Any], Random], Edit | None]) -> Operator:
    def operator(model: ModelFolder, rng: Random) -> Edit | None:
        spec = _read_model(model)
        edit = change(spec, rng)
        _write_model(model, spec)
        return edit

    return operator


def _on_file(change: Callable[[dict[str, Any], Random], Edit | None]) -> Operator:
    def operator(model: ModelFolder, rng: Random) -> Edit | None:
        if not (model.path / FILE).exists():
            return None
        data = model.read(FILE)
        edit = change(data, rng)
        model.write(FILE, data)
        return edit

    return operator


@_on_model
def swap_ids(spec: dict[str, Any], rng: Random) -> Edit:
    vocab, ids = spec["vocab"], rng.sample(range(_SIZE // 2, _SIZE), 2)
    a, b = ids if isinstance(vocab, list) else (token for token, n in vocab.items() if n in ids)
    vocab[a], vocab[b] = vocab[b], vocab[a]
    return Edit(f"swap the ids {ids}")


@_on_model
def lose_merge(spec: dict[str, Any], rng: Random) -> Edit | None:
    merges = spec.get("merges")
    return Edit(f"lose the merge {merges.pop(rng.randrange(len(merges)))}") if merges else None


@_on_model
def swap_merges(spec: dict[str, Any], rng: Random) -> Edit | None:
    if not (merges := spec.get("merges")):
        return None
    a, b = rng.sample(range(len(merges)), 2)
    merges[a], merges[b] = merges[b], merges[a]
    return Edit(f"swap the merges {a} and {b}")


@_on_model
def change_score(spec: dict[str, Any], rng: Random) -> Edit | None:
    if not isinstance(spec["vocab"], list):
        return None
    entry, step = spec["vocab"][rng.randrange(3, _SIZE)], rng.choice((-20, -8, -1, 3))
    entry[1] += step
    return Edit(f"change the score of {entry[0]!a} by {step}")


@_on_model
def respell_token(spec: dict[str, Any], rng: Random) -> Edit | None:
    if "merges" in spec:
        return None
    vocab, n = spec["vocab"], rng.randrange(_SIZE // 2, _SIZE)
    if isinstance(vocab, list):
        vocab[n][0] += "qx"
    else:
        spec["vocab"] = {token + "qx" * (token_id == n): token_id for token, token_id in vocab.items()}
    return Edit(f"respell the token {n}")


def flip_flag(model: ModelFolder, rng: Random) -> Edit | None:
    if not (model.path / FILE).exists():
        return None
    data, config = model.read(FILE), model.read(CONFIG)
    token = rng.choice(data["added_tokens"])
    flag = rng.choice(("special", "normalized", "lstrip", "rstrip", "single_word"))
    token[flag] = not token[flag]
    config.get("added_tokens_decoder", {}).get(str(token["id"]), {})[flag] = token[flag]
    model.write(FILE, data).write(CONFIG, config)
    return Edit(f"flip {flag} of {token['content']}")


def _append(data: dict[str, Any], stage: str, step: dict[str, Any]) -> None:
    key = {"normalizer": "normalizers", "pre_tokenizer": "pretokenizers", "decoder": "decoders"}[stage]
    steps = [data[stage], step] if stage == "decoder" else [step, data[stage]]
    data[stage] = {"type": "Sequence", key: [part for part in steps if part]}


def _replace(old: str, new: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


@_on_file
def normalize_code_point(data: dict[str, Any], rng: Random) -> Edit:
    first, last = rng.choice(((0x21, 0x24F), (0x250, 0xD7FF), (0xE000, 0xFFFF), (0x10000, 0x1FFFF), (0x20000, 0x2FA1F)))
    old, new = chr(rng.randint(first, last)), rng.choice(("", " ", "?", "e"))
    _append(data, "normalizer", _replace(old, new))
    return Edit(f"normalize U+{ord(old):04X} to {new!r}", (old, f"in{old}to", f"in {old} to"))


@_on_file
def normalize_sequence(data: dict[str, Any], rng: Random) -> Edit:
    old, new = rng.choice((("``", '"'), ("''", '"'), ("\r\n", "\n"), ("...", "…"), ("&lt;", "<"), ("\t\t", "\t")))
    _append(data, "normalizer", _replace(old, new))
    return Edit(f"normalize {old!a} to {new!a}", (f"in{old}to",))


@_on_file
def add_step(data: dict[str, Any], rng: Random) -> Edit:
    stage, step = rng.choice(
        (
            *(("normalizer", {"type": kind}) for kind in ("NFC", "NFD", "NFKC", "Lowercase", "StripAccents", "Nmt")),
            ("normalizer", {"type": "Strip", "strip_left": False, "strip_right": True}),
            ("pre_tokenizer", {"type": "Digits", "individual_digits": rng.random() < 0.5}),
            ("pre_tokenizer", {"type": "Punctuation", "behavior": "Isolated"}),
            ("decoder", {"type": "Strip", "content": " ", "start": 1, "stop": 0}),
            ("decoder", _replace(rng.choice((" ,", " ;", "  ", "--", "\t")), "")),
        )
    )
    _append(data, stage, step)
    return Edit(f"add {step} to the {stage}")


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _objects(child)


@_on_file
def change_option(data: dict[str, Any], rng: Random) -> Edit | None:
    """A switch, a number or a choice, in any stage of the pipeline."""
    choices = {"first": "always", "always": "never", "never": "first", "Isolated": "MergedWithPrevious", "##": "#"}
    stages = {stage: list(_objects(data[stage])) for stage in ("normalizer", "pre_tokenizer", "decoder")}
    options = [
        (stage, part, key, value)
        for stage, parts in (stages | {"model": [data["model"]]}).items()
        for part in parts
        for key, value in part.items()
        if isinstance(value, int) or (isinstance(value, str) and value in choices)
    ]
    stage, part, key, value = rng.choice(options)
    step = rng.choice((-1, 1)) if value else 1
    part[key] = not value if isinstance(value, bool) else value + step if isinstance(value, int) else choices[value]
    return Edit(f"set {key} of the {stage} {part.get('type', '')} to {part[key]}", ("e" * 100, "e" * 101))


@_on_file
def drop_step(data: dict[str, Any], rng: Random) -> Edit:
    stage = rng.choice([stage for stage in ("normalizer", "pre_tokenizer", "post_processor", "decoder") if data[stage]])
    if data[stage]["type"] == "Sequence":
        steps = next(value for value in data[stage].values() if isinstance(value, list))
        return Edit(f"drop {steps.pop(rng.randrange(len(steps)))['type'] if steps else 'nothing'} from the {stage}")
    data[stage] = None
    return Edit(f"drop the {stage}")


@_on_file
def edit_pattern(data: dict[str, Any], rng: Random) -> Edit | None:
    if not (patterns := [part for part in _objects(data["pre_tokenizer"]) if "Regex" in part]):
        return None
    part = rng.choice(patterns)
    old = part["Regex"]
    match = rng.choice(list(re.finditer(r"\\p\{\w+\}|\\[rn]|(?<!\()[?*+/]|\(\?!\\S\)", old)))
    new = {"+": "{1,8}", "*": "?", r"\p{N}": r"\p{N}{1,3}"}.get(match[0], "")
    part["Regex"] = old[: match.start()] + new + old[match.end() :]
    return Edit(f"in the split pattern, change {match[0]} at {match.start()} to {new!r}")


@_on_file
def edit_post_processor(data: dict[str, Any], rng: Random) -> Edit | None:
    if not (found := [part for part in _objects(data["post_processor"]) if "single" in part]):
        return None
    form = rng.choice(("single", "pair"))
    items = found[0][form]
    if not (special := [item for item in items if "SpecialToken" in item]):
        return None
    item, how = rng.choice(special), rng.choice(("drop", "repeat", "retype"))
    if how == "retype":
        item["SpecialToken"]["type_id"] ^= 1
    else:
        at = items.index(item)
        items[at : at + 1] = [] if how == "drop" else [item, item]
    return Edit(f"{how} {item['SpecialToken']['id']} in the post-processor's {form}")


@_on_file
def store_limit(data: dict[str, Any], rng: Random) -> Edit:
    length, key = rng.choice((128, 512, 4096)), rng.choice(("truncation", "padding"))
    padding = {"strategy": {"Fixed": length // 32}, "pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]"}
    truncation = {"max_length": length, "strategy": "LongestFirst", "stride": 0}
    data[key] = {"direction": "Right", **(padding if key == "padding" else truncation)}
    return Edit(f"store {key}")


def change_config_id(model: ModelFolder, rng: Random) -> Edit:
    files = [file for file in ("config.json", "generation_config.json") if (model.path / file).exists()]
    file, key = rng.choice([(file, key) for file in files for key in model.read(file) if key.endswith("_token_id")])
    old = model.read(file)[key]
    new = rng.choice((old + 1, None, [old, 7] if key == "eos_token_id" else 7))
    model.edit(file, **{key: new})
    return Edit(f"set {key} in {file} to {new}")


def change_setting(model: ModelFolder, rng: Random) -> Edit:
    config = model.read(CONFIG)
    switches = ("add_bos_token", "add_eos_token", "add_prefix_space", "clean_up_tokenization_spaces", "do_lower_case")
    settings = {key: not config.get(key) for key in (*switches, "split_special_tokens", "legacy")}
    settings |= {"padding_side": "left", "truncation_side": "left", "model_max_length": 300}
    settings |= {"eos_token": "!", "pad_token": "!", "model_input_names": ["input_ids"]}
    key = rng.choice(list(settings))
    model.edit(CONFIG, **{key: settings[key]})
    return Edit(f"set {key} to {settings[key]}")


OPERATORS: tuple[Operator, ...] = (
    *(swap_ids, lose_merge, swap_merges, change_score, respell_token, flip_flag, normalize_code_point),
    *(normalize_sequence, add_step, change_option, change_option, drop_step, *[edit_pattern] * 4),
    *(edit_post_processor, store_limit, change_config_id, change_setting, change_setting),
)


def edits(fresh: Callable[[], ModelFolder], rng: Random, number: int) -> Iterator[Edit]:
    """Distinct edits. While one is being yielded, the folder holds it and no other."""
    seen: set[str] = set()
    for _ in range(number * 20):
        if len(seen) < number and (edit := rng.choice(OPERATORS)(fresh(), rng)) and edit.label not in seen:
            seen.add(edit.label)
            yield edit


def _rewrite_json(model: ModelFolder, **style: Any) -> bool:
    for file in model.path.glob("*.json"):
        model.write(file.name, json.dumps(model.read(file.name), **style))
    return True


def _crlf(model: ModelFolder, _: Random) -> bool:
    _rewrite_json(model, indent=1)
    for file in model.path.iterdir():
        file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    return True


def _merges_as_strings(model: ModelFolder, _: Random) -> bool:
    spec = _read_model(model)
    if applies := "merges" in spec and (model.path / FILE).exists():
        model.edit(FILE, model=spec | {"merges": [" ".join(_pair(merge)) for merge in spec["merges"]]})
    return applies


def _move_template(model: ModelFolder, _: Random) -> bool:
    if applies := (file := model.path / "chat_template.jinja").exists():
        model.edit(CONFIG, chat_template=file.read_text("utf-8")).remove(file.name)
    return applies


FORMATTING: dict[str, Callable[[ModelFolder, Random], object]] = {
    "JSON indented, in ASCII": lambda model, rng: _rewrite_json(model, indent=rng.choice((2, 4, "\t"))),
    "JSON with sorted keys": lambda model, _: _rewrite_json(model, sort_keys=True, ensure_ascii=False),
    "CRLF": _crlf,
    "merges as strings": _merges_as_strings,
    "the template moved between files": _move_template,
    "another library version": lambda model, _: model.edit("config.json", transformers_version="4.99.0"),
}
