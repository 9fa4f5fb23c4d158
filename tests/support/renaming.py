"""Copy a model's folder with other spellings for its special tokens and its role headers."""

import json
import re
from random import Random

from pytest_tokcheck.files.folder import CONFIGS

ROLES = {"user": "client", "assistant": "oracle", "model": "sage", "system": "charter"}
STYLES = {"tags": "<|{}|>", "signs": "]~{}[", "brackets": "⟦{}⟧"}


def load(folder):
    """Only the files that can be renamed: a SentencePiece model cannot."""
    names = [name for name in ("tokenizer.json", *CONFIGS) if (folder / name).exists() and name != "chat_template.json"]
    files = {name: json.loads((folder / name).read_text(encoding="utf-8")) for name in names}
    in_config = files["tokenizer_config.json"].pop("chat_template", None)
    own = folder / "chat_template.jinja"
    return files, own.read_text(encoding="utf-8") if own.exists() else in_config


def new_names(files, template, style):
    chance = Random(0)
    named = json.dumps(
        {k: v for k, v in files["tokenizer_config.json"].items() if k.endswith("_token")}, ensure_ascii=False
    )
    tokens = [token["content"] for token in files["tokenizer.json"]["added_tokens"]]
    tokens = [token for token in tokens if re.fullmatch(r"[<\[].+[>\]]", token) and token in template + named]
    return {token: STYLES[style].format("".join(chance.choices("bcdfgkmpvz", k=6))) for token in tokens}


def save(folder, files, template, names, *, roles):
    pattern = re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)")

    def renamed(value):
        if isinstance(value, dict):
            return {names.get(key, key): renamed(item) for key, item in value.items()}
        return list(map(renamed, value)) if isinstance(value, list) else names.get(value, value)

    folder.mkdir(exist_ok=True)
    for name, data in files.items():
        if not (folder / name).exists():
            (folder / name).write_text(json.dumps(renamed(data)), encoding="utf-8")
    # A header is a token and the role's word. Both copies get the filter, so that only the words differ.
    openers = dict.fromkeys(re.findall(r"(<[^<>\s]+>)(?:user|assistant|model|['\"] *\+ *[\w.\[\]'\"]*role)", template))
    steps = [f"replace('{tag}{old}', '{tag}{new if roles else old}')" for tag in openers for old, new in ROLES.items()]
    if steps:
        template = f"{{% filter {' | '.join(steps)} %}}{template.removesuffix(chr(10))}{{%+ endfilter %}}"
    (folder / "chat_template.jinja").write_text(pattern.sub(lambda found: names[found[0]], template), encoding="utf-8")
    return folder
