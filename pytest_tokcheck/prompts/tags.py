"""The tags that a renderer writes. They are the tokenizer's added tokens, and whatever else looks like one."""

import re
from collections.abc import Collection, Iterable, Mapping

from pytest_tokcheck.core.display import common_length

# Text that is meant as a special token, whether or not the vocabulary has it.
SPECIAL_TOKEN_SHAPE = re.compile(r"<[|｜][^\s<>]{1,40}[|｜]>|</?[^\W\d][\w▁|-]{0,40}>|\[/?[A-Z][A-Z_]{1,30}\]")
# Those, and any other tag: <|turn>, <seed:eos>, <function=name>, <invoke name="x">.
TAG = re.compile(
    r"""<[/|｜]?[^\W\d][^\s<>"=]{0,48}(?:(?:=| \w+=)[^<>\n]{0,80})?>|<[|｜]/\w+[|｜]>|\[/?[A-Z][A-Z_]{1,30}\]"""
)
# What a template writes when it takes a list of parts for a string.
PYTHON_PARTS = "'type': '"

# Spelling is further evidence where a faulty template never writes the tag that would show its job.
_ENDS = (("begin", "end"), ("start", "end"), ("START", "END"), ("BEGIN", "END"), ("prefix", "suffix"))
_CLOSER = re.compile(r"^.\|?/|(?<![a-z])(end|eo[a-z]|suffix|return|stop)(?![a-z])|endof|^<\w+\|>$", re.IGNORECASE)
# An XML element with one of these in its name is closed, even if the template never writes its end.
_ALWAYS_CLOSED = re.compile(r"<\w*(tool|call|function|param|arg|invoke|response|result)\w*>")


def tag_pattern(known: Iterable[str]) -> re.Pattern[str]:
    """Matches these tags, the longest first, and all that look like one."""
    unusual = sorted((tag for tag in set(known) if not TAG.fullmatch(tag)), key=lambda tag: (-len(tag), tag))
    return re.compile("|".join([*map(re.escape, unusual), TAG.pattern]))


def squeezed(text: str) -> str:
    """Whitespace is not compared, since special tokens strip some and SentencePiece adds some."""
    return "".join(text.split())


def between(text: str | None, first: str, second: str | None = None) -> str | None:
    """What stands between two messages, or after the last."""
    if text is None or first not in text:
        return None
    rest = text[text.rindex(first) + len(first) :]
    return rest if second is None else rest[: rest.index(second)] if second in rest else None


def shared_start(first: str, second: str, tag: re.Pattern[str] = TAG) -> str:
    """The common beginning, without the half of a tag or of a word."""
    length = common_length(first, second)
    whole = re.finditer(rf"{tag.pattern}|\w+", first)
    return first[: next((match.start() for match in whole if match.start() < length < match.end()), length)]


def tag_name(tag: str) -> str:
    """A tag without its attributes."""
    return re.sub("[ =].*", ">", tag) if "=" in tag and TAG.fullmatch(tag) else tag


def is_spelt_as_closer(tag: str) -> bool:
    return bool(_CLOSER.search(tag))


def closer_by_spelling(tag: str, others: Collection[str]) -> str | None:
    if tag == "<s>" or is_spelt_as_closer(tag):  # BOS and EOS are no pair.
        return None
    slashed = f"{tag[0]}/{tag[1:]}"
    spellings = [slashed, tag.replace("|", "|/", 1), *(tag.replace(start, end) for start, end in _ENDS)]
    spellings += [f"<{tag[2:-1]}|>"] if tag.startswith("<|") else []
    found = next((each for each in spellings if each != tag and each in others), None)
    return found or (slashed if _ALWAYS_CLOSED.fullmatch(tag) else None)


class AddedTokens:
    """Those of a tokenizer. A token that closes a block mostly has the id after the one that opens it."""

    def __init__(self, texts: Mapping[int, str], special: Collection[int] = ()) -> None:
        # Added words and runs of whitespace are no tags.
        self._texts = {n: text for n, text in texts.items() if text.strip() and (n in special or _is_odd(text))}
        self.ids = {text: n for n, text in self._texts.items()}
        self.visible = {text for n, text in self._texts.items() if n not in special}

    def neighbour(self, tag: str, step: int) -> str | None:
        return self._texts.get(self.ids[tag] + step) if tag in self.ids else None


def _is_odd(text: str) -> bool:
    return len(text) > 2 and not text.strip(" ▁").isalnum() and len(set(text)) > 1
