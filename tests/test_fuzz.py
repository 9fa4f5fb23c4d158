"""Each parser of ours, on damaged copies of sound input: it gives a result, or its own error, and soon."""

import io
import json
import struct
from contextlib import suppress
from random import Random

import pytest
from test_replies import writer_of

from pytest_tokcheck.backends.gguf_header import parse_header
from pytest_tokcheck.conversations.requests import read_request_file
from pytest_tokcheck.core.errors import Unusable, UsageError
from pytest_tokcheck.core.json_text import line_of
from pytest_tokcheck.endpoints import framing
from pytest_tokcheck.endpoints.protocol import ServerError
from pytest_tokcheck.files.modelfile import instructions_in
from pytest_tokcheck.replies import parser, samples
from pytest_tokcheck.replies.message import Parsed
from pytest_tokcheck.replies.values import ObjectReader, Unreadable, typed
from pytest_tokcheck.template.canonical import canonical
from pytest_tokcheck.training.csv_rows import csv_rows
from pytest_tokcheck.training.json_rows import json_values
from support.models import FULL_TEMPLATE

ROUNDS = 1500


def damaged(sound, rounds=ROUNDS):
    chance = Random(0)
    noise = ['"', "'", "\\", "{", "}", "[", "]", "(", ",", ":", "\n", " ", "null", "1e999", "\0", "é", "<", "%}"]
    noise = [b"\0", b"\xff" * 8, b"\x09", b"\x08", b"\x7f"] if isinstance(sound, bytes) else noise
    for _ in range(rounds):
        text = sound
        for _ in range(chance.randint(1, 3)):
            start, other = chance.randrange(len(text) + 1), chance.randrange(len(sound))
            piece = chance.choice([sound[:0], chance.choice(noise), sound[other : other + chance.randint(1, 12)]])
            text = text[:start] + piece + text[start + chance.choice([0, 1, len(piece), 9, 999]) :]
        yield text


def string(text):
    return struct.pack("<Q", len(text)) + text


def test_gguf_headers():
    sound = b"GGUF" + struct.pack("<IQQ", 3, 1, 2) + string(b"a") + struct.pack("<II", 4, 7)
    sound += string(b"tokenizer.ggml.tokens") + struct.pack("<IIQ", 9, 8, 2) + string(b"x") + string(b"yz")
    sound += string(b"t") + struct.pack("<IQIQ", 1, 4, 0, 0) + bytes(64)

    def read(data):
        return parse_header(lambda at, length: data[at : at + length], len(data), "m.gguf")

    assert read(sound).metadata == {"a": 7, "tokenizer.ggml.tokens": ["x", "yz"]}
    for data in damaged(sound):
        with suppress(Unusable):
            assert read(data).data_start <= len(data) + 2**32
    absurd = (
        b"GGUF" + struct.pack("<IQQ", 3, 0, 1) + string(b"tokenizer.ggml.tokens") + struct.pack("<IIQ", 9, 0, 2**40)
    )
    with pytest.raises(Unusable, match="is cut short"):
        read(absurd)


def test_arguments():
    for text in damaged("""{"a": [1, 2.5, {"b": null}], c: 'd\\n', "e": (f=True)}"""):
        json.dumps(typed(text, {"type": ["integer", "array"]}), allow_nan=False)
        with suppress(Unreadable):
            assert 0 < ObjectReader("").read(text, 0)[1] <= len(text)


def test_event_streams():
    assert framing.parse('data: {\ndata:  "a": 1\ndata: }\r\n\r\ndata: [DONE]') == [{"a": 1}]
    for text in damaged('event: x\ndata: {"a":\ndata: 1}\n\n: ping\n\ndata: {"b": "c"}\n\ndata: [DONE]\n\n'):
        with suppress(ServerError):
            assert framing.parse(text)


def test_rows():
    for text in damaged('[\n{"text": "a\\u00e9", "n": NaN},\n{"text": "b"}\n]', 500):
        assert all(row.line for row in json_values(io.StringIO(text), in_array=True))
    for text in damaged('Title\nprompt;completion\n"a\n""b""";c\nd;e\n'):
        assert all(row.line for row in csv_rows(iter(io.StringIO(text))))


def test_requests(tmp_path):
    call = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "a"}]},
        {"role": "assistant", "tool_calls": [call]},
    ]
    for text in damaged(json.dumps({"messages": messages, "tools": []}), 500):
        (tmp_path / "chat.json").write_text(text)
        with suppress(UsageError):
            assert all(chat.messages for chat, _ in read_request_file(tmp_path / "chat.json"))


def test_json_lines_of_keys():
    for text in damaged('{"a": {"b": [1, {"c": "}"}],\n "d": 2}}'):
        with suppress(json.JSONDecodeError):
            json.loads(text)
            assert line_of(text, ["a", "d"]) in (None, *range(1, text.count("\n") + 2))


def test_a_modelfile_loses_no_word():
    for text in damaged('FROM a\nSYSTEM """b\nc"""\nPARAMETER stop "d"\nMESSAGE user e\n'):
        read = " ".join(f"{name} {value}" for name, value in instructions_in(text)).lower()
        assert all(word.lower() in read for word in text.split() if word.isalpha())


def test_equal_syntax_trees_are_told_without_a_crash():
    assert len({canonical(text) for text in damaged(FULL_TEMPLATE, 300)}) > 200


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3-coder", "gpt-oss", "mistral-nemo-instruct", "llama-3.1-instruct", "glm-4.5"]
)
def test_damaged_replies_parse_alike_in_any_chunks(corpus, name):
    writer = writer_of(min((corpus / "templates").glob(f"{name}*.jinja")).read_text())
    form = parser.derive(writer)
    for written in list(samples.written_by(writer, samples.ORDINARY))[2:8]:
        for text in damaged(written.text, 60):
            whole, by_character = (
                parser.parse(form, written.prompt, chunks, written.tools) for chunks in ([text], text)
            )
            assert Parsed.of_deltas(whole) == Parsed.of_deltas(by_character), text
