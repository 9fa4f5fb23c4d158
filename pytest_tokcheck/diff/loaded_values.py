"""Each kind of file as its consumers load it, so that two files which differ only in layout are equal."""

import ast
import json
import tomllib
from hashlib import file_digest
from pathlib import PurePosixPath
from typing import Any

from pytest_tokcheck.diff.stored_files import StoredFile
from pytest_tokcheck.files.folder import NAMED_TEMPLATES, read_text
from pytest_tokcheck.files.model_files import TEMPLATE_HOLDERS
from pytest_tokcheck.files.modelfile import instructions_in, read_modelfile
from pytest_tokcheck.template.canonical import canonical
from pytest_tokcheck.tokenizing.views import RAW

# Who saved the file, and from where.
_STAMPS: tuple[str, ...] = (
    "transformers_version",
    "peft_version",
    "__version__",
    "_name_or_path",
    "name_or_path",
    "_commit_hash",
)
_STAMPS += ("is_local", "local_files_only")
_SETS = ("target_modules", "exclude_modules")  # which PEFT writes in any order


class Code:
    """A text that is equal to another if their syntax trees are."""

    def __init__(self, source: str, tree: str) -> None:
        self.source = source
        self.tree = tree

    @classmethod
    def of_template(cls, source: str) -> "Code":
        return cls(source, canonical(source))


def holds_the_chat_template(name: str) -> bool:
    """Such a file's template is compared wherever the other side keeps it."""
    return name == "chat_template.jinja" or PurePosixPath(name).parent.name == NAMED_TEMPLATES == name.partition("/")[0]


def loaded(file: StoredFile) -> Any:
    """None for a kind of file that is only bytes. Raises whatever a damaged one does."""
    path = PurePosixPath(file.name)
    if path.suffix.lower() == ".gguf":
        return _gguf(file)
    if "modelfile" in path.name.lower():
        return _modelfile(file)
    if path.suffix == ".json" or path.name == "params":
        return _json(file)
    if path.suffix not in (".jinja", ".py", ".toml", ".yaml", ".yml", ".txt", ".codes", ".tiktoken"):
        return None
    text = read_text(file.path, file.name) if file.path.stat().st_size else ""
    if path.suffix in (".yaml", ".yml"):
        import yaml

        return {"": yaml.safe_load(text)}
    if path.suffix == ".toml":
        return tomllib.loads(text)
    if path.suffix == ".jinja":
        return Code.of_template(text)
    if path.name.startswith("vocab"):
        return Code(text, text.removesuffix("\n"))
    return Code(text, ast.dump(ast.parse(text)) if path.suffix == ".py" else text)


def _json(file: StoredFile) -> Any:
    value = json.loads(read_text(file.path, file.name))
    name = PurePosixPath(file.name).name
    if not isinstance(value, dict):
        return {"": value}
    if name == RAW and isinstance(merges := value["model"].get("merges"), list):
        value["model"]["merges"] = [merge.split(" ") if isinstance(merge, str) else merge for merge in merges]
    if file.name in TEMPLATE_HOLDERS:
        value.pop("chat_template", None)
    elif isinstance(value.get("chat_template"), str):
        value["chat_template"] = Code.of_template(value["chat_template"])
    if name == "adapter_config.json":
        value |= {key: sorted(value[key]) for key in _SETS if isinstance(value.get(key), list)}
    if "config" in name:
        return {key: item for key, item in value.items() if key not in _STAMPS}
    return value


def _modelfile(file: StoredFile) -> dict[str, Any]:
    by_name: dict[str, list[str]] = {}
    for name, value in instructions_in(read_modelfile(file.path)):
        # The order of messages counts, whatever their roles.
        kind, _, role = name.partition(" ")
        key, value = ("MESSAGE", f"{role}: {value}") if kind == "message" else (f"{kind.upper()} {role}".strip(), value)
        by_name.setdefault(key, []).append(value)
    return {name: values if len(values) > 1 else values[0] for name, values in by_name.items() if name != "LICENSE"}


def _gguf(file: StoredFile) -> dict[str, Any]:
    path, header = file.folder.gguf_header(file.name)
    values = dict(header.metadata)
    for key, value in header.metadata.items():
        if key.startswith("tokenizer.chat_template") and isinstance(value, str):
            values[key] = Code.of_template(value)
    if file.is_remote:
        data = f"unknown, in a file with the checksum {file.stated_digest()}"
    else:
        with path.open("rb") as stream:
            stream.seek(header.data_start)
            data = file_digest(stream, "sha256").hexdigest()
    return values | {"tensors": {name: list(info) for name, info in header.tensors.items()}, "tensor data": data}
