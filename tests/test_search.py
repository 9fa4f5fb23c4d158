"""Random inputs: fixed by the seed, and shrunk when they go wrong."""

from pytest_tokcheck.config.options import Options
from pytest_tokcheck.core.front import Front
from pytest_tokcheck.engine.run import Run


def run_with(tmp_path, seed=0):
    return Run("a.b", Options(tmp_path, seed=seed), Front())


def test_a_failing_text_is_shrunk(tmp_path):
    assert run_with(tmp_path).search_texts(lambda text: "\n" in text) == "\n"


def test_a_failing_chat_is_shrunk(tmp_path):
    found = run_with(tmp_path).search_chats(lambda chat: "🦜" in chat[-1]["content"] or "é" in chat[-1]["content"])
    assert found in ([{"role": "user", "content": text}] for text in "🦜é")


def test_the_seed_alone_fixes_the_inputs(tmp_path):
    def drawn(seed):
        texts = []
        run_with(tmp_path, seed).search_texts(texts.append)
        return texts

    assert drawn(1) == drawn(1) != drawn(2)
