"""Did an edit change behaviour? This asks transformers and tokenizers, and shares no code or input with the product."""

import json
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from random import Random
from typing import Any

import tokenizers
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import _compile_jinja_template

_WORDS = """station Harbour NASA iPhone isn't WE'VE she'd they'll O'Neil 7 42 365 2048 3.14159 1000000 x86_64 ( ) [] {}
    , . ; : ?! ... -- // /* */ -> == `` '' " # $ % & @ <p> über Ñandú İstanbul ẞ ǅ žluťoučký Москва λόγος 東京 ひらがな
    서울 किताब كتاب ๑๒ Ⅷ ① ﬂ Ａ 🙂 🧑‍🚀 a\u0308 \u200b \x07 \ufffd \u2581 𠮷""".split()  # noqa: SIM905
_GAPS = (" ", " ", " ", " ", "", "", "  ", "    ", "\n", "\n\n", "\r\n", "\t", " \n", "\u00a0", "\u2003")


class Invalid(Exception):
    """The files do not load, so nobody needs a snapshot to notice."""


def _texts() -> list[str]:
    rng = Random(0)
    mixed = ["".join(rng.choice(_GAPS) + rng.choice(_WORDS) for _ in range(rng.randint(1, 9))) for _ in range(400)]
    return [*mixed, *(text + rng.choice(_GAPS) for text in mixed[:50]), *("re" * n for n in range(1, 80)), "", " "]


class Tokenizer:
    def __init__(self, path: Path) -> None:
        self._views = loaded, _ = self._load(path)
        words = [loaded.decode([n]) for n in range(len(loaded))]
        added = [token.content for token in loaded.added_tokens_decoder.values()]
        self._texts = _texts() + words + [f"so {token} on{token}x \n{token.upper()}" for token in added]
        self._expected = list(self._answers(path, self._views))

    def difference(self, path: Path, texts: Sequence[str]) -> str | None:
        """What differs. `texts` are inputs that the edit is likely to touch."""
        views = self._load(path)
        try:
            for text in texts:
                if self._round_trips(self._views, [text]) != self._round_trips(views, [text]):
                    return f"the text {text!a}"
            answers = zip(self._expected, self._answers(path, views), strict=True)
            return next((what for (what, old), (_, new) in answers if old != new), None)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # A panic in Rust is no Exception.
            return f"an input that now raises {error!r}"

    @staticmethod
    def _load(path: Path) -> tuple[Any, Any]:
        file = path / "tokenizer.json"
        try:
            return AutoTokenizer.from_pretrained(path), file.exists() and tokenizers.Tokenizer.from_file(str(file))
        except Exception as error:
            raise Invalid from error

    @staticmethod
    def _round_trips(views: tuple[Any, Any], texts: list[str]) -> list[Any]:
        loaded, raw = views
        batches = [(loaded.backend_tokenizer, loaded(texts).input_ids)]
        batches += [(raw, [encoding.ids for encoding in raw.encode_batch(texts)])] if raw else []
        return [(ids, backend.decode_batch(ids, False), backend.decode_batch(ids, True)) for backend, ids in batches]

    def _answers(self, path: Path, views: tuple[Any, Any]) -> Iterator[tuple[str, Any]]:
        loaded, raw = views
        for file in ("config.json", "generation_config.json"):
            config = json.loads((path / file).read_bytes()) if (path / file).exists() else {}
            yield f"the ids in {file}", {key: value for key, value in config.items() if key.endswith("_token_id")}
        yield "the roles", [getattr(loaded, f"{role}_token_id") for role in ("bos", "eos", "pad", "unk", "sep", "mask")]
        yield "the vocabulary", (loaded.get_vocab(), raw and raw.get_vocab())
        yield "a long text", (loaded("word " * 9000, truncation=True).input_ids, raw and raw.encode("word " * 9000).ids)
        yield "a cut text", loaded("one two three four five six seven", truncation=True, max_length=5).input_ids
        yield "a batch", loaded.pad_token and dict(loaded(["up", "up and away we go"], padding=True))
        yield "a pair", (dict(loaded("left", "right")), raw and raw.encode("left", "right").ids)
        yield "a decoded text", loaded.decode(loaded.encode("Well , it is n't . Is it ?"))
        chats = [chat for chat in conversations(40) if all(m["content"] for m in chat["messages"])]
        yield "a chat", loaded.chat_template and [_render(_compile(loaded.chat_template), chat) for chat in chats]
        yield "the texts", self._round_trips(views, self._texts)


def _tool(name: str, properties: dict[str, Any], **more: Any) -> dict[str, Any]:
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {
        "type": "function",
        "function": {"name": name, "description": f"Do {name}.", "parameters": parameters} | more,
    }


_GUEST = {"type": "object", "description": "Who.", "properties": {"age": {"type": "integer", "description": "Years."}}}
_TOOLS = (
    _tool("find_book", {"title": {"type": "string", "description": "Its title."}}),
    _tool(
        "book_table",
        {
            "seats": {"type": "integer", "description": "How many.", "default": 2},
            "area": {"type": "string", "description": "Where.", "enum": ["inside", "terrace"]},
            "dishes": {"type": "array", "description": "To eat.", "items": {"type": "string"}},
            "guest": _GUEST,
            "tip": {"type": "number", "description": " In percent. ", "nullable": True},
            "quiet": {"type": "boolean", "description": "Away from the bar."},
        },
    ),
    _tool("get_time", {}, **{"return": {"type": "string", "description": "The time."}}),
)
_CALLS = (
    ("find_book", {"title": "Émile & <Sophie>"}),
    ("book_table", {"seats": 3, "dishes": ["soup", "pie"], "guest": {"age": 30}, "quiet": False, "tip": 1.5}),
    ("get_time", {}),
)
_CONTENTS = ("Tell me a joke.", "Sure thing", "  spaced out \n", "Line one\n\nLine two", "¿Qué? 42", "Fine.", "")
_ARGUMENTS = (
    {"enable_thinking": False},
    {"enable_thinking": True},
    {"thinking": True},
    {"reasoning_effort": "high"},
    {"date_string": "01 Mar 2031"},
    {"tools_in_user_message": False},
    {"builtin_tools": ["browser", "python", "code_interpreter"]},
    {"documents": [{"doc_id": 7, "title": "Bees", "text": "Bees dance."}]},
)


def _conversation(rng: Random) -> dict[str, Any]:
    """A chat such as an application sends: mostly well-formed, with tools, reasoning and parts now and then."""
    in_parts, with_tools = rng.random() < 0.15, rng.random() < 0.45

    def say(role: str, **more: Any) -> dict[str, Any]:
        content: Any = rng.choice(_CONTENTS)
        if role == "assistant" and rng.random() < 0.15:
            content = f"<think>\nLet me see.\n</think>\n\n{content}"
        elif role == "assistant" and rng.random() < 0.2:
            more |= dict.fromkeys(("reasoning_content", "thinking"), "\nLet me see. ")
        if in_parts and role != "tool":
            image = [{"type": "image"}] if role == "user" and rng.random() < 0.4 else []
            content = [*image, *[{"type": "text", "text": content}] * rng.randint(1, 2)]
        return {"role": role, "content": content} | more

    messages = [say("system")] if rng.random() < 0.5 else []
    for _ in range(rng.randint(1, 3)):
        messages.append(say("user"))
        while with_tools and rng.random() < 0.4:
            calls = [
                {"id": f"abc{n}def{n}g", "type": "function", "function": {"name": name, "arguments": arguments}}
                for n, (name, arguments) in enumerate(rng.sample(_CALLS, rng.choice((1, 1, 2, 3))))
            ]
            messages.append(say("assistant", tool_calls=calls) | rng.choice(({}, {"content": ""}, {"content": None})))
            messages += [say("tool", tool_call_id=call["id"], name=call["function"]["name"]) for call in calls]
        messages.append(say("assistant"))
        if rng.random() < 0.05:
            messages.append(say(rng.choice(("system", "user", "assistant"))))
    messages = messages[: max(1, len(messages) - rng.choice((0, 1, 1, 1, 2)))]
    return {
        "messages": messages,
        "add_generation_prompt": (messages[-1]["role"] != "assistant") == (rng.random() < 0.85),
        "tools": rng.sample(_TOOLS, rng.randint(1, 3)) if with_tools and rng.random() < 0.9 else None,
        "documents": None,
        **(rng.choice(_ARGUMENTS) if rng.random() < 0.4 else {}),
    }


def conversations(number: int) -> list[dict[str, Any]]:
    rng = Random(0)
    return [_conversation(rng) for _ in range(number)]


def _compile(source: str) -> Any:
    try:
        return _compile_jinja_template(source)
    except Exception as error:
        raise Invalid from error


def _render(template: Any, chat: dict[str, Any]) -> str | None:
    """None stands for any exception."""
    tokens = {"bos_token": "[start]", "eos_token": "[end]", "pad_token": "[pad]", "unk_token": "[unknown]"}
    try:
        return str(template.render(**chat, **tokens, strftime_now=datetime(2031, 3, 1).strftime))
    except Exception:
        return None


class Template:
    def __init__(self, source: str) -> None:
        template = _compile(source)
        self._expected = [(chat, _render(template, chat)) for chat in conversations(300)]
        if not any(text for _, text in self._expected):
            raise Invalid

    def difference(self, source: str) -> str | None:
        template = _compile(source)
        for chat, old in self._expected:
            if (new := _render(template, chat)) != old:
                old, new = old or "(nothing, or an exception)", new or "(nothing, or an exception)"
                at = next(
                    (n for n, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new))
                )
                near = slice(max(0, at - 25), at + 25)
                roles = "".join(message["role"][0] for message in chat["messages"])
                return f"a chat with the roles {roles}: {old[near]!a} became {new[near]!a}"
        return None
