"""Answers questions about a folder with the libraries of the interpreter that runs it.

Its text is handed to another Python, so it imports nothing of this package, and keeps to old syntax.
"""

from __future__ import annotations

import json
import os
import sys
from typing import Any

_STAMPS = (
    "transformers_version",
    "_name_or_path",
    "_from_model_config",
    "_commit_hash",
    "_attn_implementation_autoset",
)


def _flat(section: dict[str, Any], is_version_4: bool, start: str = "") -> dict[str, Any]:
    """With the rotary settings and the type under the names that transformers 5 gives them."""
    section = dict(section)
    if is_version_4 and "rope_theta" in section and "rope_parameters" not in start:
        scaling = dict(section.pop("rope_scaling", None) or {})
        old_name = scaling.pop("type", "default")
        rope = {"rope_type": old_name, **scaling, "rope_theta": section.pop("rope_theta")}
        local = {"rope_type": "default", "rope_theta": section.pop("rope_local_base_freq", None)}
        section["rope_parameters"] = (
            {"full_attention": rope, "sliding_attention": local} if local["rope_theta"] else rope
        )
    if "torch_dtype" in section:
        section["dtype"] = section.pop("torch_dtype")
    flat: dict[str, Any] = {}
    for key, value in section.items():
        if isinstance(value, dict) and "label" not in key:
            flat.update(_flat(value, is_version_4, f"{start}{key}."))
        elif key not in _STAMPS:
            flat[start + key] = value
    return flat


def settings(folder: str) -> dict[str, Any]:
    """For each config file, its values as they are resolved, or the error that loading it raises."""
    from transformers import AutoConfig, GenerationConfig, __version__

    found: dict[str, Any] = {}
    for name, loader in (("config.json", AutoConfig), ("generation_config.json", GenerationConfig)):
        if os.path.exists(os.path.join(folder, name)):  # noqa: PTH110, PTH118
            options = {"trust_remote_code": False} if loader is AutoConfig else {}
            try:
                values = json.loads(loader.from_pretrained(folder, **options).to_json_string(use_diff=False))
                found[name] = _flat(values, __version__.startswith("4."))
            except Exception as error:
                found[name] = f"{type(error).__name__}: {error}"
    return found


class _Session:
    def version(self) -> str:
        import transformers

        return str(transformers.__version__)

    def load(self, folder: str, trust: bool) -> dict[str, Any]:
        from transformers import AutoTokenizer

        self.tokenizer = tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)
        bare, wrapped = tokenizer.encode("Hello", add_special_tokens=False), tokenizer.encode("Hello")
        start = next((n for n in range(len(wrapped)) if wrapped[n : n + len(bare)] == bare), 0)
        added = list(tokenizer.added_tokens_decoder)
        return {
            "tokens": [[n, token] for token, n in tokenizer.get_vocab().items()],
            "hidden": [
                n
                for n in added
                if not tokenizer.decode([n], skip_special_tokens=True) and tokenizer.decode([n]).strip()
            ],
            "prefix": wrapped[:start],
            "suffix": wrapped[start + len(bare) :],
            "has_template": bool(tokenizer.chat_template),
        }

    def encode(self, texts: list[str]) -> Any:
        return self.tokenizer(texts, add_special_tokens=False)["input_ids"] if texts else []

    def decode(self, ids: list[int]) -> Any:
        return self.tokenizer.decode(ids)

    def render(self, messages: list[Any], options: dict[str, Any], now: str) -> Any:
        from datetime import datetime

        clock = datetime.fromisoformat(now).strftime
        return self.tokenizer.apply_chat_template(messages, tokenize=False, strftime_now=clock, **options)

    def settings(self, folder: str) -> Any:
        return settings(folder)


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What a library prints is no answer.
    session = _Session()
    for line in sys.stdin:
        name, arguments = json.loads(line)
        if name == "version" and not arguments.pop():
            sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            answer = {"value": getattr(session, name)(*arguments)}
        except Exception as error:
            answer = {"error": type(error).__name__, "message": str(error)}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    _serve()
