"""Hypothesis strategies for text and chats.

They are built from `sampled_from` alone. `text()` and `integers()` mix in constants from whatever modules are imported,
so a seed would not fix them.
"""

from typing import Any

from hypothesis import strategies as st

from pytest_tokcheck.core import alphabet

__all__ = ["chats", "texts", "whitespace"]

_Message = dict[str, Any]


def _joined(parts: st.SearchStrategy[str], min_size: int, max_size: int) -> st.SearchStrategy[str]:
    return st.lists(parts, min_size=min_size, max_size=max_size).map("".join)


def _letter(block: tuple[int, int], high: int, low: int) -> str:
    return chr(block[0] + (high * 16 + low) % block[1])


def whitespace(*, max_size: int = 8) -> st.SearchStrategy[str]:
    """Runs of one to `max_size` kinds of space and line break, ASCII and not."""
    return _joined(st.sampled_from(alphabet.SPACES), 1, max_size)


def texts(*, min_size: int = 0, max_size: int = 16) -> st.SearchStrategy[str]:
    """Text of `min_size` to `max_size` parts: words, whitespace, scripts, combining marks, emoji and controls."""
    # Three small draws: one from more than a hundred items is swayed by those constants too.
    digit = st.sampled_from(range(16))
    letter = st.builds(_letter, st.sampled_from(alphabet.BLOCKS), digit, digit)
    words, spaces, *others = map(
        st.sampled_from, (alphabet.WORDS, alphabet.SPACES, alphabet.MARKED, alphabet.EMOJI, alphabet.CONTROLS)
    )
    return _joined(st.one_of(words, spaces, letter, *others), min_size, max_size)


def chats(
    *,
    content: st.SearchStrategy[str] | None = None,
    system: bool = True,
    max_turns: int = 4,
    tools: bool = False,
    reasoning: bool = False,
    parts: bool = False,
    media: bool = False,
) -> st.SearchStrategy[list[dict[str, Any]]]:
    """Chats that wait for a reply: an optional system message, then up to `max_turns` user turns with replies between.

    Pass `system=False` for a template that refuses system messages. With `tools`, rounds of tool calls and their
    results may follow a user turn. With `reasoning`, a reply may have `reasoning_content`. With `parts`, a user's
    content may be a list of text parts, and with `media` a list that holds images.
    """
    text = texts(min_size=1, max_size=6).filter(str.strip) if content is None else content

    def build(opening: str | None, history: list[tuple[str, str]], last: str) -> list[_Message]:
        turns = [] if opening is None else [("system", opening)]
        for question, answer in history:
            turns += [("user", question), ("assistant", answer)]
        return [{"role": role, "content": said} for role, said in [*turns, ("user", last)]]

    @st.composite
    def enriched(draw: st.DrawFn) -> list[_Message]:
        messages: list[_Message] = []
        for message in draw(plain):
            if message["role"] == "user" and (parts or media) and draw(st.booleans()):
                others = [text.map(_text_part)] * parts + [st.builds(dict, type=st.just("image"))] * media
                listed = [_text_part(message["content"]), *draw(st.lists(st.one_of(others), max_size=2))]
                message = {**message, "content": draw(st.permutations(listed))}
            messages.append(message)
            for _ in range(draw(st.sampled_from(range(3))) if tools and message["role"] == "user" else 0):
                messages += draw(_tool_round(text, len(messages)))
        for message in messages:
            if reasoning and message["role"] == "assistant" and draw(st.booleans()):
                message["reasoning_content"] = draw(text)
        return messages

    history = st.lists(st.tuples(text, text), max_size=max_turns - 1)
    plain = st.builds(build, st.none() | text if system else st.none(), history, text)
    return enriched() if tools or reasoning or parts or media else plain


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


@st.composite
def _tool_round(draw: st.DrawFn, text: st.SearchStrategy[str], number: int) -> list[_Message]:
    values = text | st.sampled_from((0, 7, -1.5, True, False, None)) | st.lists(text, max_size=2)
    arguments = st.dictionaries(st.sampled_from(("query", "limit", "type")), values, max_size=3)
    function = st.fixed_dictionaries({"name": st.sampled_from(("search", "get_weather")), "arguments": arguments})
    functions = draw(st.lists(function, min_size=1, max_size=3))
    # Mistral's templates insist on ids of nine letters and digits.
    calls: list[_Message] = [
        {"id": f"call{number:04}{n}", "type": "function", "function": each} for n, each in enumerate(functions)
    ]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"], "content": draw(text)}
        for call in calls
    ]
    return [{"role": "assistant", "content": draw(st.just("") | text), "tool_calls": calls}, *results]
