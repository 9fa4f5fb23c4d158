"""Choose the chats that show a template's behaviour, and measure which of its branches they take."""

from collections.abc import Iterable
from dataclasses import replace

from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.errors import Broken, RenderError
from pytest_tokcheck.template.exploration import COMBINED, FIXED, argument_chats, suggested_chats
from pytest_tokcheck.template.jinja import Template
from pytest_tokcheck.template.sandbox import Branch


class Coverage:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._taken: set[tuple[str, int]] = set()
        self._crashes: list[tuple[Chat, Broken, set[tuple[str, int]]]] = []

    def render(self, chat: Chat) -> str | RenderError:
        """Render a chat as it is, and count the branches that it takes."""
        outcome, taken = self._try(chat)
        self._taken |= taken
        return outcome

    def explore(self) -> dict[str, Chat]:
        """The fixed chats, those in which an argument matters, and those that take a branch which no other does."""
        template = self._template
        chosen = {title: template.dialect.adapt(chat) for title, chat in (FIXED | COMBINED).items()}
        for chat in chosen.values():
            self.render(chat)
        for name in template.sources:
            try:
                tree = template.program(name).tree
            except Broken:
                continue
            pick = {} if name == "default" else {"chat_template": name}
            suffix = f" (template {name})" if pick else ""
            candidates = list(FIXED.items()) if pick else []
            for label, pairs in argument_chats(tree, template.free_variables):
                for number, (plain, varied) in enumerate(pairs):
                    candidates.append((f"{label}, case {number + 1}", varied))
                    plain, varied = self._prepared(plain, pick), self._prepared(varied, pick)
                    outcome = self._try(varied)[0]
                    if label + suffix not in chosen and isinstance(outcome, str) and outcome != self._try(plain)[0]:
                        chosen[label + suffix] = varied
                        self.render(varied)
                # A switch set to its default changes nothing, and that must stay so.
                switch = self._prepared(pairs[0][1], pick)
                if label + suffix not in chosen and any(
                    type(value) is bool for value in pairs[0][1].arguments.values()
                ):
                    chosen[label + suffix] = switch
                    self.render(switch)
            for title, chat in [*candidates, *suggested_chats(tree)]:
                chat = self._prepared(chat, pick)
                outcome, taken = self._try(chat)
                if taken - self._taken and not isinstance(outcome, Broken) and title + suffix not in chosen:
                    chosen[title + suffix] = chat
                    self._taken |= taken
        return chosen

    def count(self, name: str, taken: Iterable[int]) -> None:
        self._taken.update((name, n) for n in taken)

    def dead_ends(self) -> list[tuple[Chat, Broken]]:
        """The crashes in branches that no chat gets through. Others may only show that a guessed value was wrong."""
        return [(chat, error) for chat, error, taken in self._crashes if taken - self._taken]

    def unreached(self) -> list[Branch]:
        return [branch for key, branch in self.branches() if key not in self._taken]

    def branches(self) -> Iterable[tuple[tuple[str, int], Branch]]:
        for name in sorted(self._template.sources):
            try:
                yield from (((name, n), branch) for n, branch in enumerate(self._template.program(name).branches))
            except Broken:
                continue

    def _prepared(self, chat: Chat, arguments: dict[str, str]) -> Chat:
        return self._template.dialect.adapt(replace(chat, arguments={**chat.arguments, **arguments}))

    def _try(self, chat: Chat) -> tuple[str | RenderError, set[tuple[str, int]]]:
        name = self._template.name_for(chat)
        try:
            return self._template.render_as_is(chat), {(name, n) for n in self._template.program(name).taken}
        except Broken as error:
            self._crashes.append((chat, error, {(name, n) for n in self._template.branches_taken[1]}))
            return error, set()  # What it wrote before the crash is not seen.
        except RenderError as error:
            return error, {(name, n) for n in self._template.program(name).taken}
