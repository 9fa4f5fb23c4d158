"""Where the turns of a chat lie among its ids, by the probed chat format, and the laws of their order."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.display import excerpt
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.prompts.tags import squeezed
from pytest_tokcheck.training.forms import Trouble
from pytest_tokcheck.training.norms import Norms

_ROLES = ("system", "user", "assistant", "tool", "developer")
_WORD = re.compile(r"\w+|\S")
_BYTE = re.compile(r"<0x([0-7][0-9A-F])>")
_EMPTY_REPLY = 120  # characters, at most, from its header on


@dataclass(slots=True)
class Reply:
    """Places among the ids."""

    header: int
    start: int  # of its first token that is no whitespace
    stop: int  # behind its end-of-turn token, or where the next header or the row ends it
    is_closed: bool


class Spelled:
    """Ids as the text of their pieces, so that a place in the one is a place in the other."""

    def __init__(self, ids: list[int], pieces: list[str]) -> None:
        self.ids, self.pieces, self.text = ids, pieces, "".join(pieces)
        self.stops = list(accumulate(map(len, pieces)))

    def token_at(self, place: int) -> int:
        return bisect_right(self.stops, place)

    def place_of(self, token: int) -> int:
        return self.stops[token - 1] if token else 0


class _Pieces(dict[int, str]):
    def __init__(self, norms: Norms) -> None:
        self._piece = norms.view.piece

    def __missing__(self, token_id: int) -> str:
        piece = self._piece(token_id)
        self[token_id] = chr(int(byte[1], 16)) if (byte := _BYTE.fullmatch(piece)) else piece
        return self[token_id]


class Layout:
    """For a model with a chat template."""

    def __init__(self, model: Model, norms: Norms) -> None:
        self.norms, self._pieces, form = norms, _Pieces(norms), model.chat.format
        self._header, self.user_turn = _loosely(norms.header), _loosely(norms.next_turn)
        self._header_breaks = norms.header[len(norms.header.rstrip()) :].count("\n")
        self.prefill = squeezed(form.prompt_tail.partition(norms.header.strip() or "\0")[2])
        self._think_tags, self._tag = form.think_tags, form.tag
        self.opens_after_result = bool(form.reply_opener) and form.opens_after_result
        self._closes_user_turns = any(end in form.user_end for end in norms.end_texts)
        words = re.findall(r"\w+", form.renderer.source.text)
        self._roles = {*_ROLES, *words}
        self._role = re.compile(rf"{re.escape(form.turn_opener)} ?(\w+)" if form.turn_opener else "(?!)")
        samples = [self.spell(norms.view.encode(text)) for text in _samples(model)]
        followers = [(breaks, opener) for sample in samples for _, breaks, opener in self._after_ends(sample)]
        self._breaks = {breaks for breaks, _ in followers}
        self._openers = {opener for _, opener in followers} | {self._opener(sample.text.lstrip()) for sample in samples}
        self._has_openers = all(not opener[0].isalnum() or opener in words for opener in self._openers if opener)
        # What the template itself does is no fault of a row.
        self._usual: set[str] = set()
        self._usual = {kind for sample in samples for kind, _ in self.judge(sample)}

    def spell(self, ids: list[int]) -> Spelled:
        return Spelled(ids, list(map(self._pieces.__getitem__, ids)))

    def replies(self, row: Spelled) -> list[Reply]:
        headers, found, ends = list(self._header.finditer(row.text)), [], self.norms.ends
        for number, header in enumerate(headers, start=1):
            limit = row.token_at(headers[number].start()) if headers[number:] else len(row.ids)
            start = min(row.token_at(header.end() - 1) + 1, limit)
            while start < limit and row.pieces[start].isspace():
                start += 1
            end = next((at for at in range(start, limit) if row.ids[at] in ends), None)
            found.append(Reply(row.token_at(header.start()), start, limit if end is None else end + 1, end is not None))
        return found

    def words_of(self, row: Spelled, start: int, stop: int | None = None) -> str:
        """Without whitespace, and without what may stand between chats."""
        tokens = zip(row.ids[start:stop], row.pieces[start:stop], strict=True)
        return squeezed("".join(piece for n, piece in tokens if n not in self.norms.separators))

    def judge(self, row: Spelled) -> Iterator[Trouble]:
        laws = (
            *(self._turns_open, self._headers_are_whole, self._roles_are_known),
            *(self._reasoning_is_closed, self._last_reply_says_something),
        )
        return (trouble for law in laws for trouble in law(row) if trouble[0] not in self._usual)

    def _opener(self, text: str) -> str:
        found = self._tag.match(text) or _WORD.match(text)
        return found[0] if found else ""

    def _after_ends(self, row: Spelled) -> Iterator[tuple[int, int, str]]:
        """For each end-of-turn token that a turn follows: its place, the line breaks after it, and the opener."""
        for end in self.norms.ends.intersection(row.ids):
            at = -1
            for _ in range(row.ids.count(end)):
                at = row.ids.index(end, at + 1)
                after = row.text[row.stops[at] : row.stops[at] + 80]
                if rest := after.lstrip():
                    following = row.ids[row.token_at(row.stops[at] + len(after) - len(rest))]
                    if following not in self.norms.separators:
                        yield row.stops[at], after[: len(after) - len(rest)].count("\n"), self._opener(rest)

    def _turns_open(self, row: Spelled) -> Iterator[Trouble]:
        if not (self._has_openers and self._breaks and self.norms.closes_last_reply):
            return
        for place, breaks, opener in self._after_ends(row):
            is_tag = (
                self._tag.fullmatch(opener)
                or row.ids[row.token_at(row.text.index(opener, place))] in self.norms.view.added
            )
            is_cut = len(row.text) - place < 12
            if opener not in self._openers and (not is_tag or opener in self.norms.inner_tags) and not is_cut:
                yield "header-lost", excerpt(row.text, place)
            elif breaks not in self._breaks and not is_cut:
                yield "separator", excerpt(row.text, place)
        if not self._closes_user_turns:
            for turn in self.user_turn.split(row.text)[1:]:
                if not self._header.search(turn) and any(end in turn for end in self.norms.end_texts):
                    yield "header-lost", excerpt(turn, len(turn))

    def _headers_are_whole(self, row: Spelled) -> Iterator[Trouble]:
        for header in self._header.finditer(row.text):
            after = row.text[header.end() : header.end() + 200]
            space = after[: len(after) - len(after.lstrip())]
            if self._header.match(after.lstrip()):
                yield "header-twice", excerpt(row.text, header.end())
            elif space == after:
                continue
            elif space.count("\n") < self._header_breaks:
                yield "separator", excerpt(row.text, header.end())
            elif self._header_breaks:
                boundary = header.end() + len(space) - len(space.split("\n", self._header_breaks)[-1])
                if row.place_of(token := row.token_at(boundary)) != boundary:
                    yield "seam", self.norms.view.show_near(row.ids, token, 6)

    def _reasoning_is_closed(self, row: Spelled) -> Iterator[Trouble]:
        if not self._think_tags or self._think_tags[0] not in row.text:
            return
        opener, closer = self._think_tags
        for reply in self.replies(row):
            text = row.text[row.place_of(reply.start) : row.place_of(reply.stop)].lstrip()
            if reply.is_closed and text.startswith(opener) and closer not in text:
                yield "reasoning-open", excerpt(text)

    def _last_reply_says_something(self, row: Spelled) -> Iterator[Trouble]:
        if not self._header.search(row.text, max(0, len(row.text) - _EMPTY_REPLY)):
            return
        *earlier, last = self.replies(row)
        if not self.prefill.startswith(self.words_of(row, last.start)):
            return
        if earlier and earlier[-1].is_closed and not self.words_of(row, earlier[-1].stop, last.header):
            if self.norms.closes_last_reply:
                yield "prompt-at-end", excerpt(row.text, len(row.text))
        elif last.is_closed:
            yield "empty-reply", excerpt(row.text, len(row.text))

    def _roles_are_known(self, row: Spelled) -> Iterator[Trouble]:
        for found in self._role.finditer(row.text):
            if found[1] not in self._roles and found.end() < len(row.text):
                yield "header-role", excerpt(row.text, found.start())


def _loosely(text: str) -> re.Pattern[str]:
    """Special tokens strip whitespace, and SentencePiece adds some."""
    return re.compile(r"\s*".join(map(re.escape, squeezed(text))) or "(?!)")


def _samples(model: Model) -> list[str]:
    answer = examples.assistant(examples.SECOND_ANSWER)
    chats = (
        Chat((*examples.TWO_TURNS, answer), False),
        Chat((examples.system(examples.INSTRUCTION), *examples.TWO_TURNS, answer), False),
        Chat((*examples.ONE_TURN, examples.reasoned(examples.ANSWER, examples.THOUGHT)), False),
        Chat((*examples.TOOL_ROUND, answer, examples.user(examples.FOLLOW_UP), answer), False, examples.TOOLS),
        Chat((*examples.PARALLEL_ROUND, answer), False, examples.TOOLS),
    )
    return [text for chat in chats if (text := model.chat.renderer.attempt(chat))]
