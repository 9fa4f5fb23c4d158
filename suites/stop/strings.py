"""Stop strings: transformers' matcher, and the user's own."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from random import Random

from pytest_tokcheck.backends.streamers import stop_string_lengths
from pytest_tokcheck.config.user_code import describe_failure
from pytest_tokcheck.core.display import piece, quote
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.core.results import short_digest
from pytest_tokcheck.engine.kit import Cost, Fault, Kind, Kinds, Model, Need, Run, check
from pytest_tokcheck.observing.streams import Replies, Reply

# Where a stop string stands: at the edge of tokens, inside one, after each kind of text, and after a false start.
_PLACES = (
    "Done.{} more",
    "Done{}",
    "Done {}ING more",
    "Done.\n{}\nmore",
    "Done.\n\n{}",
    "{} more",
    "Done{half}{} more",
)
_LONG_STOP = "### A stop string that is longer than any buffer of a fixed size would be:"


def _stop_strings(model: Model) -> list[str]:
    stops = [*model.options.stop_strings, *model.config.stop_strings]
    with suppress(Skip):
        stops += [model.chat.ending.spelling] if model.chat.ending.kind == "text" else []
    return list(dict.fromkeys([*stops, "END", "\nUser:", "ell", "🦜"]))


def _texts(stop: str) -> list[str]:
    half = stop[: len(stop) // 2]
    return [place.format(stop, half=half) for place in _PLACES] + [f"Hello{half}", f"Done{half} more"]


STRINGS = Kinds("stop.strings")
MISSES = STRINGS.warn("misses-{which}", "transformers misses the stop string {stop}.")
MISPLACES = STRINGS.warn("misplaces-{which}", "transformers misplaces the stop string {stop}.")


@check("stop.strings", Need.GENERATIVE, Need.TOKENIZER, Need.TORCH, cost=Cost.SLOW)
def strings(model: Model, run: Run) -> Iterator[Fault]:
    """`generate(stop_strings=...)` stops at the token that completes a stop string.

    transformers matches on a table of each token's text, which is not what every decoder writes. It tries your
    `stop-strings` setting, those of generation_config.json, and some of its own. It has to import torch, so the `quick`
    profile skips it.

    Example: under transformers 4, a stop string with an emoji that spans tokens is never found.

    Fix: cut the decoded text with `pytest_tokcheck.reference.truncate`.
    """
    replies, view = Replies(model), model.tokenizer.loaded
    configured = (*run.options.stop_strings, *model.config.stop_strings)
    for stop in _stop_strings(model):
        cases = [view.encode("Say") + replies.whole(text).ids for text in _texts(stop)]
        if stop not in view.decode(cases[0]):
            continue  # The vocabulary cannot spell it.
        try:
            lengths = stop_string_lengths(view.tokenizer, stop, cases)
        except ValueError:  # It found no token that matches.
            lengths = [None] * len(cases)
        for ids, length in run.each(zip(cases, lengths, strict=True)):
            right = next((n for n in range(1, len(ids) + 1) if stop in view.decode(ids[:n])), None)
            if length != right:
                yield (MISSES if length is None else MISPLACES)(
                    stop=quote(stop),
                    which=short_digest(stop) if stop in configured else "a sample",
                    level="warn" if stop in configured else "note",
                    input=view.show(ids),
                    expected=f"stops after {right} ids" if right else "does not stop",
                    actual=f"stops after {length} ids" if length else "does not stop",
                    cause="Its table of each token's text differs from what this decoder writes.",
                    fix="match on the decoded text, with pytest_tokcheck.reference.truncate",
                )
                break


@dataclass(frozen=True)
class _Case:
    chunks: list[str]
    stops: list[str]

    def right_answers(self) -> list[str]:
        """Where stops overlap, the first to complete is right, and so is the first to start."""
        text = "".join(self.chunks)
        matches = [(start + len(stop), start) for stop in self.stops if (start := text.find(stop)) >= 0]
        return [
            text[:start]
            for end, start in sorted(matches)
            if end == min(matches)[0] or start == min(m[1] for m in matches)
        ] or [text]


def _draw_case(chance: Random) -> _Case:
    def fragments(most: int) -> list[str]:
        return ["".join(chance.choices("ab c", k=chance.randint(1, 3))) for _ in range(chance.randint(1, most))]

    return _Case(fragments(4), fragments(2))


OWN = Kinds("stop.user-code")
RAISES = OWN.fail("raises", "{code} raises.", "It must take any chunks and stops.")
LOSES_THE_END = OWN.fail(
    "loses-the-end-of-the-text",
    "{code} loses the end of the text.",
    "Text that was held back as a possible stop is not released at the end.",
)
CUTS_EARLY = OWN.fail(
    "cuts-too-early", "{code} cuts too early.", "It matches what is not a stop string, or drops the text before one."
)
CHANGES = OWN.fail(
    "changes-the-text", "{code} changes the text.", "Its output is not the text before the first stop string."
)
LEAKS_A_PART = OWN.fail(
    "leaks-a-part-of-the-stop-string",
    "{code} leaks a part of the stop string.",
    "A chunk is sent before it is known not to begin a stop string.",
)
KEEPS_THE_STOP = OWN.fail(
    "leaves-the-stop-string-in-the-text",
    "{code} leaves the stop string in the text.",
    "It stops there, and sends the stop string first.",
)
MISSES_THE_STOP = OWN.fail(
    "misses-the-stop-string",
    "{code} misses the stop string.",
    "The earliest of all stops counts, whether it lies inside one chunk or across several.",
)


@check("stop.user-code", Need.USER_CODE, Need.RANDOM_INPUTS)
def user_code(model: Model, run: Run) -> Iterator[Fault]:
    """Your own `truncate` yields exactly the text before the first stop string.

    A stop string can lie inside a chunk, across chunks or at their edge, and its tokens depend on what precedes it.
    Text that could begin one must be held back, and released if the stream ends there.

    Example: a filter that looks at one chunk at a time lets "<|im_" through, and misses the special token.

    Fix: use `pytest_tokcheck.reference.truncate`.
    """
    function, path = run.user_code.function("truncate"), run.user_code.path

    def wrong(case: _Case) -> tuple[str, bool] | None:
        try:
            got = "".join(function(iter(case.chunks), list(case.stops)))
        except Exception as error:
            try:  # It may take the chunks for a list.
                got = "".join(function(list(case.chunks), list(case.stops)))
            except Exception:
                return describe_failure(error, path), True
        return None if got in case.right_answers() else (got, False)

    fixed = list(filter(wrong, run.each(_truncation_cases(model))))
    for case in (*fixed, None if fixed else run.search(_draw_case, wrong)):
        if case and (outcome := wrong(case)):
            yield _finding(run, case, *outcome)


def _finding(run: Run, case: _Case, got: str, crashed: bool) -> Fault:
    path = run.user_code.path
    kind = RAISES if crashed else _diagnose(case, got)
    return kind(
        code=f"truncate in {path.name}",
        input=f"chunks {' | '.join(map(piece, case.chunks))}\nstops {quote(case.stops)}",
        expected=quote(case.right_answers()[0]),
        actual=got if crashed else quote(got),
        fix="use pytest_tokcheck.reference.truncate, which matches on text and holds back a possible beginning",
        file=path.name,
        line=run.user_code.line_of("truncate"),
    )


def _truncation_cases(model: Model) -> Iterator[_Case]:
    try:
        view, stops = Replies(model).view, _stop_strings(model)
    except Skip:
        view, stops = None, [*model.options.stop_strings, "END"]
    for stop in [*stops, "<|im_end|>"]:
        for text in _texts(stop):
            if view:
                yield _Case([chunk for chunk in Reply(view, [], view.encode(text)).chunks() if chunk], [stop])
            yield _Case([text], [stop])
            yield _Case(list(text), ["unused", stop])
    yield _Case(["one two three"], ["three", "two"])
    yield _Case(["a", "a", "a", "b", "c"], ["aab"])
    yield _Case(["a.b", "", "c(d"], ["a*b", "c("])
    yield _Case(["no", " stops"], [])
    yield _Case(["one END two END three"], ["END"])
    yield _Case(["one", "", " two"], ["END"])
    yield _Case(["the end, then the END"], ["END"])
    yield _Case(list("one two six"), [*"ABCDEFG", "two"])
    yield _Case(list(f"a {_LONG_STOP} b"), [_LONG_STOP])


def _diagnose(case: _Case, got: str) -> Kind:
    right, text = case.right_answers()[0], "".join(case.chunks)
    held, extra = text[len(got) :], got.removeprefix(right)
    if right == text and text.startswith(got) and any(stop.startswith(held) for stop in case.stops):
        return LOSES_THE_END
    if right.startswith(got):
        return CUTS_EARLY
    if not got.startswith(right):
        return CHANGES
    if any(stop.startswith(extra) and stop != extra for stop in case.stops):
        return LEAKS_A_PART
    return KEEPS_THE_STOP if extra in case.stops else MISSES_THE_STOP
