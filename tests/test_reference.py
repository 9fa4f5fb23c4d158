import itertools
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from pytest_tokcheck import reference
from pytest_tokcheck.strategies import texts

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)


@pytest.fixture(scope="module", params=["smollm", "mistral", "t5"])
def tokenizer(request, shelf, tmp_path_factory):
    return AutoTokenizer.from_pretrained(shelf.copy(request.param, tmp_path_factory.mktemp("model")).path)


def streamed(tokenizer, ids, prompt="Say"):
    return list(reference.stream_decode(tokenizer, tokenizer.encode(prompt), ids))


@seeded
@given(text=texts(max_size=40))
def test_chunks_join_to_the_whole_decode(tokenizer, text):
    ids = tokenizer.encode(text, add_special_tokens=False)
    whole = tokenizer.backend_tokenizer.decode(tokenizer.encode("Say") + ids)
    assert "Say" + "".join(streamed(tokenizer, ids)) == whole


def test_a_prompt_that_ends_in_a_split_character(tokenizer):
    assert "".join(streamed(tokenizer, tokenizer.encode("a b", add_special_tokens=False), "x 🦜𠀀")).strip() == "a b"


@pytest.mark.parametrize("unit", ["word ", "\ufffd", "🦜", "𠀀", None], ids=ascii)
def test_the_work_for_a_token_does_not_grow(tokenizer, unit):
    lengths = []

    class Counting:
        def decode(self, ids, **_):
            lengths.append(len(ids))
            return tokenizer.backend_tokenizer.decode(ids)

    ids = tokenizer.encode(unit * 2000, add_special_tokens=False) if unit else [tokenizer.eos_token_id] * 2000
    text = "".join(reference.stream_decode(Counting(), [], ids))
    assert text == tokenizer.backend_tokenizer.decode(ids)
    assert max(lengths) < 64


def test_text_is_sent_before_the_next_id_is_read(tokenizer):
    ids = itertools.cycle(tokenizer.encode("on and on", add_special_tokens=False))
    assert "".join(itertools.islice(reference.stream_decode(tokenizer, [], ids), 3)) == "on and on"


@seeded
@given(st.lists(st.text("ab ", max_size=4)), st.lists(st.text("ab ", max_size=3), max_size=3))
def test_truncate_keeps_the_text_before_the_first_stop_to_complete(chunks, stops):
    text = expected = "".join(chunks)
    for end in range(len(text) + 1):
        if complete := [stop for stop in stops if stop and text[:end].endswith(stop)]:
            expected = text[: end - max(map(len, complete))]
            break
    assert "".join(reference.truncate(chunks, stops)) == expected


def test_truncate_reads_no_further_than_the_stop():
    chunks = iter(["Hi<|im", "_end|>x", "unread"])
    assert list(reference.truncate(chunks, "<|im_end|>")) == ["Hi"]
    assert list(chunks) == ["unread"]


def test_it_imports_no_test_tool():
    code = "import sys, pytest_tokcheck.reference; print({'pytest', 'hypothesis', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("stops", ["", [""], []])
def test_an_empty_stop_string_stops_nothing(stops):
    assert "".join(reference.truncate(["One. ", "Two."], stops)) == "One. Two."
