"""Mark the words in which two texts differ."""

import difflib
import re

# An id with its piece, an escape, a word, or any one character.
_WORD = re.compile(r'(?<!\S)\d+ "(?:[^"\\]|\\.)*"|\\.|\w+|.', re.DOTALL)


def marked(text: str, other: str) -> list[tuple[bool, str]]:
    """The parts of a text, each marked if the other text lacks it. Texts with little in common get no marks."""
    ours, theirs = _WORD.findall(text), _WORD.findall(other)
    matcher = difflib.SequenceMatcher(None, ours, theirs, autojunk=False)
    shared = sum(len(word) for at, _, size in matcher.get_matching_blocks() for word in ours[at : at + size])
    if not other or shared < max(len(text), len(other)) / 4:
        return [(False, text)]
    parts: list[tuple[bool, str]] = []
    for kind, a, b, _, _ in matcher.get_opcodes():
        part = "".join(ours[a:b])
        # Spaces that happen to match would chop one changed phrase into many.
        changed = kind != "equal" or (not part.strip(" |") and a > 0 and b < len(ours))
        if parts and parts[-1][0] == changed:
            parts[-1] = changed, parts[-1][1] + part
        elif part:
            parts.append((changed, part))
    return parts
