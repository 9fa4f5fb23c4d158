"""Whether a template with a prelude does all that the template did, on the generated conversations."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.values import in_plain_words
from pytest_tokcheck.prompts.cases import Case
from pytest_tokcheck.prompts.renderer import Renderer
from pytest_tokcheck.repair.flaws import Outcome, outcome_of
from pytest_tokcheck.template.jinja import Template


class Trial(NamedTuple):
    chat: Chat  # as the renderer gets it
    case: Case | None = None

    @property
    def is_short(self) -> bool:
        return (not self.case or self.case.is_single) and len(self.chat.messages) < 9


class Harm(NamedTuple):
    trial: Trial
    what: str  # continues "it would ..."

    def __str__(self) -> str:
        return f"{self.what}: {in_plain_words(self.trial.chat)}"


class Proof:
    """For one engine. What the old template does is rendered once."""

    def __init__(self, old: Renderer, trials: Iterable[Trial]) -> None:
        self.old = old
        self.trials = list(trials)
        self._before: dict[int, tuple[Chat, Outcome]] = {}

    def before(self, chat: Chat) -> Outcome:
        if id(chat) not in self._before:
            self._before[id(chat)] = chat, outcome_of(self.old, chat)
        return self._before[id(chat)][1]

    def changes_what_worked(self, new: Renderer) -> Harm | None:
        for trial in self.trials:
            if not (old := self.before(trial.chat)).flaws and new.attempt_as_is(trial.chat) != old.text:
                return Harm(trial, "change a prompt that works")
        return None

    def harm(self, new: Renderer, trials: Sequence[Trial] | None = None) -> Harm | None:
        found = (Harm(trial, what) for trial in trials or self.trials for what in self._harms(new, trial))
        return next(found, None)

    def _harms(self, new: Renderer, trial: Trial) -> Iterator[str]:
        old, text = self.before(trial.chat), new.attempt_as_is(trial.chat)
        if text != old.text:
            if not old.flaws:
                yield "change a prompt that works"
            elif text is None:
                yield "refuse a request that renders"
            for kind in sorted({kind for kind, _ in outcome_of(new, trial.chat).flaws - old.flaws}):
                if not self._is_the_templates_own(new, trial, partial(_has_flaw, kind)):
                    yield f"give a prompt that {kind}"
        # A conversation that is as it was may begin with one that is not. The short ones show that.
        if old.text and (text != old.text or (trial.is_short and isinstance(new, Template))):
            lost = [each for each in _earlier_requests(trial.chat) if not _is_a_prefix(new, each, text)]
            if any(_is_a_prefix(self.old, each, old.text) for each in lost) and (
                text == old.text or not self._is_the_templates_own(new, trial, _breaks_its_prefix)
            ):
                yield "no longer keep an earlier prompt as its prefix"

    def _is_the_templates_own(self, new: Renderer, trial: Trial, has_it: Callable[[Renderer, Chat], bool]) -> bool:
        """Whether the flaw stays in a smaller chat, down to one which had it before. Another flaw only hid it."""
        if not trial.case:
            return True  # A client's request that still does not work is reported as such.
        case: Case | None = trial.case
        while case and not has_it(self.old, case.given):
            case = next((each for each in case.smaller() if has_it(new, each.given)), None)
        return case is not None


def _has_flaw(kind: str, renderer: Renderer, chat: Chat) -> bool:
    return kind in outcome_of(renderer, chat).kinds


def _breaks_its_prefix(renderer: Renderer, chat: Chat) -> bool:
    text = renderer.attempt_as_is(chat)
    return text is not None and not all(_is_a_prefix(renderer, each, text) for each in _earlier_requests(chat))


def _earlier_requests(chat: Chat) -> Iterator[Chat]:
    """The conversation up to each reply, and up to the end of it."""
    for at, message in enumerate(chat.messages):
        if message["role"] == "assistant" and at:
            yield replace(chat, messages=chat.messages[:at], add_generation_prompt=True, continues=False)
            yield replace(chat, messages=chat.messages[: at + 1], add_generation_prompt=False, continues=False)


def _is_a_prefix(renderer: Renderer, earlier: Chat, text: str | None) -> bool:
    return text is not None and (start := renderer.attempt_as_is(earlier)) is not None and text.startswith(start)
