"""Find the shortest prelude with which a template takes what agent clients send, and prove that it does no harm."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

from pytest_tokcheck.backends import llama_server
from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.display import listing
from pytest_tokcheck.prompts.cases import Cases
from pytest_tokcheck.prompts.renderer import Renderer
from pytest_tokcheck.prompts.routes import SERVERS
from pytest_tokcheck.renderers.llama_cpp import LlamaCppJinja
from pytest_tokcheck.renderers.minijinja import Minijinja
from pytest_tokcheck.repair.candidates import Candidate, Sketch
from pytest_tokcheck.repair.client_requests import PLAINEST, Request, mixed_forms, requests_of, writes_calls
from pytest_tokcheck.repair.flaws import outcome_of
from pytest_tokcheck.repair.prelude import STEPS, Step, effort_step
from pytest_tokcheck.repair.proof import Harm, Proof, Trial
from pytest_tokcheck.template.jinja import Template

_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
Steps = tuple[Step, ...]
Engine = Callable[[Template], Renderer]


@dataclass
class Repair:
    steps: Steps = ()
    mended: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)  # what still does not work, and why
    engines: list[str] = field(default_factory=list)  # in which it is proved
    conversations: int = 0
    has_calls: bool = True


class Search:
    def __init__(self, cases: Cases, clients: Sequence[str | Path], runtimes: frozenset[str]) -> None:
        assert isinstance(cases.format.renderer, Template)
        self._old, self._has_calls = Candidate(cases.format.renderer), writes_calls(cases)
        self._named_clients = [each for each in clients if isinstance(each, str)]
        given: dict[str, tuple[Request, Chat]] = {}
        for each in requests_of(clients, cases, runtimes):
            given.setdefault(repr(chat := each.given_to(cases)), (each, chat))
        self._requests = list(given.values())
        asked = [Trial(chat) for _, chat in self._requests] + [Trial(chat) for chat in mixed_forms(cases)]
        singles = [*asked, *(Trial(case.given, case) for case in cases.singles)]
        self._quick = Proof(self._old, singles)
        self._proofs: list[tuple[Engine, Proof]] = [
            (lambda template: template, Proof(self._old, [*asked, *(Trial(case.given, case) for case in cases.all)]))
        ]
        # No conversion of another server comes before these engines.
        direct = [Trial(chat) for each, chat in self._requests if each.route not in SERVERS]
        direct += [each for each in singles if each.case and each.case.route == "transformers"]
        for engine in (Minijinja, *[LlamaCppJinja] * llama_server.is_installed()):
            self._proofs.append((engine, Proof(engine(self._old), direct)))
        self._with = cache(partial(Candidate, self._old))
        self._sketch = cache(partial(Sketch, self._old))
        self._refused: dict[Step, str] = {}

    def repair(self, new_finding: Callable[[Steps], str | None]) -> Repair:
        """`new_finding` runs the checks on the template with these steps."""
        broken = [(each, chat) for each, chat in self._requests if self._quick.before(chat).flaws]
        usable = tuple(self._harmless_alone()) if broken else ()
        while steps := self._needed(usable, [chat for _, chat in broken]):
            # A template that takes parts in one role is expected to take them in all.
            if any(step.block == "flatten" for step in steps) and new_finding(steps):
                steps = tuple(step for step in usable if step in steps or step.block in ("flatten", "empty"))
            if not (culprit := self._culprit(steps, new_finding)):
                break
            usable = tuple(step for step in usable if step != culprit)
        left = [(each, chat) for each, chat in broken if outcome_of(self._with(steps), chat).flaws]
        reasons = self._reasons(steps, _named(left))
        if self._named_clients and not self._has_calls:
            reasons[f"the tool loop of {listing(self._named_clients)}"] = "It needs a template that writes tool calls."
        return Repair(
            steps,
            [what for what in _named(broken) if what not in {each.what for each, _ in left}],
            reasons,
            ["transformers", *(proof.old.name for _, proof in self._proofs[1:])],
            len(self._proofs[0][1].trials),
            self._has_calls,
        )

    def _harmless_alone(self) -> Iterator[Step]:
        for step in (*STEPS, *self._effort_steps()):
            if harm := self._quick.changes_what_worked(self._sketch((step,))):
                self._refused[step] = str(harm)
            else:
                yield step

    def _effort_steps(self) -> Iterator[Step]:
        """To the nearest effort that the template takes, and of two to the higher."""
        asking = {each: Chat(examples.ONE_TURN, arguments={"reasoning_effort": each}) for each in _EFFORTS}
        taken = [each for each, chat in asking.items() if self._old.attempt(chat) is not None]
        for sent in (each for each in _EFFORTS if taken and each not in taken):
            yield effort_step(sent, min(taken[::-1], key=lambda each: abs(_EFFORTS.index(each) - _EFFORTS.index(sent))))

    def _needed(self, steps: Steps, chats: list[Chat]) -> Steps:
        """Steps build on each other, so all are put in, and each goes without which as many requests work."""
        working, has_grown = self._working(steps, chats), True
        while has_grown:
            has_grown = False
            for step in steps[::-1]:
                fewer = tuple(each for each in steps if each != step)
                if all(self._works(fewer, chat) for chat in working):
                    gained = self._working(fewer, [chat for chat in chats if chat not in working])
                    steps, working, has_grown = fewer, working + gained, has_grown or bool(gained)
        return steps

    def _working(self, steps: Steps, chats: list[Chat]) -> list[Chat]:
        return [chat for chat in chats if self._works(steps, chat)]

    def _works(self, steps: Steps, chat: Chat) -> bool:
        return not outcome_of(self._sketch(steps), chat).flaws

    def _culprit(self, steps: Steps, new_finding: Callable[[Steps], str | None]) -> Step | None:
        for engine, proof in self._proofs:
            if harm := proof.harm(engine(self._with(steps))):
                where = "" if proof.old is self._old else f" in {proof.old.name}"
                return self._blame(steps, str(harm._replace(what=harm.what + where)), self._harms(engine, proof, harm))
        if said := new_finding(steps):
            return self._blame(steps, f"cause a new finding: {said}", lambda fewer: new_finding(fewer) == said)
        return None

    def _harms(self, engine: Engine, proof: Proof, harm: Harm) -> Callable[[Steps], bool]:
        return lambda steps: proof.harm(engine(self._with(steps)), [harm.trial]) is not None

    def _blame(self, steps: Steps, harm: str, is_harmful: Callable[[Steps], bool]) -> Step:
        guilty = (step for step in steps[::-1] if not is_harmful(tuple(each for each in steps if each != step)))
        self._refused[step := next(guilty, steps[-1])] = harm
        return step

    def _reasons(self, steps: Steps, left: dict[str, Chat]) -> dict[str, str]:
        """Each reason once. What the plainest request shows, its variants show too."""
        alike: dict[str, list[str]] = {}
        for what, chat in left.items():
            alike.setdefault(str(outcome_of(self._with(steps), chat)), []).append(what)
        groups = ([what for what in group if what in PLAINEST][:1] or group for group in alike.values())
        return {listing(group, 4): self._why_left(steps, left[group[0]]) for group in groups}

    def _why_left(self, steps: Steps, chat: Chat) -> str:
        said = f"The template {outcome_of(self._with(steps), chat)}"
        for step, harm in reversed(self._refused.items()):
            if self._works((*steps, step), chat):
                return f"{said}. A step that {step.does} would {harm}"
        return f"{said}, and no rewriting of the request helps."


def _named(found: list[tuple[Request, Chat]]) -> dict[str, Chat]:
    """A client's whole request is named only where none of the single shapes is."""
    shapes = [(each, chat) for each, chat in found if each.is_one_shape]
    named: dict[str, Chat] = {}
    for each, chat in shapes or found:
        named.setdefault(each.what, chat)
    return named
