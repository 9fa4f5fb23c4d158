"""Which files a repair for clients writes, and whether the checks find anything new in them."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

from pytest_tokcheck.conversations.requests import read_request
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.core.front import Front
from pytest_tokcheck.core.json_text import set_value
from pytest_tokcheck.core.results import Finding
from pytest_tokcheck.core.scratch import scratch_folder
from pytest_tokcheck.engine.needs import Cost, Need, require
from pytest_tokcheck.files.folder import NAMED_TEMPLATES
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.prompts.routes import ROUTES
from pytest_tokcheck.repair.candidates import Candidate
from pytest_tokcheck.repair.for_clients import Repair, Search, Steps
from pytest_tokcheck.repair.plan import Plan, State, refuse_byte_order_mark, state_of, state_with
from pytest_tokcheck.repair.prelude import with_prelude
from pytest_tokcheck.template.jinja import Template, TemplateFile


class ClientPlan:
    def __init__(self, model: Model, path: Path) -> None:
        """Raises Skip if the model has no template of its own that could be repaired."""
        require({Need.TEMPLATE, Need.PLAIN_CHAT}, Cost.LIGHT, model)
        if task := model.chat.format.task:
            raise Skip(f"the template is not for chats: it {task}")
        self._model, files = model, model.files
        self.plan = Plan(path if path.is_dir() else path.parent)
        self.beside_gguf = f"{files.gguf.name.rpartition('.')[0]}.jinja" if files.gguf else None
        if self.beside_gguf and len(files.templates[0].sources) > 1:
            raise Skip("the GGUF has several named templates, and a server takes one file. Repair that one as a .jinja")
        if not files.gguf and not (self.plan.folder / files.templates[0].file).exists():
            raise Skip(f"the template is not this folder's own. Copy {files.templates[0].file} into it first")
        refuse_byte_order_mark(files.templates)
        self._options = replace(model.options, strict=False, require=(), code=None, generate="never", accept={})
        self._state = cache(self._state_with)

    def repairs(self, front: Front) -> Iterator[tuple[str, Repair]]:
        """One for each template, with the names of the files that hold it."""
        waiting = list(self._model.files.templates)
        while waiting:
            copies = [copy for copy in waiting if copy.sources == waiting[0].sources]
            waiting = [copy for copy in waiting if copy not in copies]
            front.progress(f"trying requests on {copies[0].file}")
            yield " and ".join(copy.file for copy in copies), self._repair(copies)
        if self.beside_gguf and self.plan.old_text(self.beside_gguf) == self.plan.texts.get(self.beside_gguf):
            self.plan.texts.clear()

    def _repair(self, copies: list[TemplateFile]) -> Repair:
        model, first = self._model, self._model.chat.template
        template = first if copies[0].sources == first.sources else Template(copies[0], first.tokens, first.arguments)
        runtimes = model.runtimes if model.options.runtime or not self.beside_gguf else frozenset(["llamacpp"])
        search = Search(model.chat.cases_of(template), model.options.client, runtimes)
        repair = search.repair(lambda steps: self._new_finding(self._texts(copies, steps), template, steps))
        self.plan.texts = self._texts(copies, repair.steps)
        return repair

    def _texts(self, copies: list[TemplateFile], steps: Steps) -> dict[str, str]:
        edits = (edit for copy in copies if steps for edit in self._edits(copy, steps))
        return self.plan.texts | dict(edits)

    def _edits(self, copy: TemplateFile, steps: Steps) -> Iterator[tuple[str, str]]:
        if self.beside_gguf:
            yield self.beside_gguf, with_prelude(copy.sources["default"], steps)
        elif copy.file.endswith(".json"):
            yield copy.file, self._in_json(copy, steps)
        else:
            for name in copy.sources:
                file = copy.file if name == "default" and copy.file != NAMED_TEMPLATES else None
                file = file or f"{NAMED_TEMPLATES}/{name}.jinja"
                yield file, _before(self.plan.old_text(file), steps)

    def _in_json(self, copy: TemplateFile, steps: Steps) -> str:
        text, held = self.plan.old_text(copy.file), self._model.files.folder.json(copy.file)["chat_template"]
        for number, (name, source) in enumerate(copy.sources.items()):
            inner: tuple[str | int, ...] = (number, "template") if isinstance(held, list) else (name,)
            path = ("chat_template", *(() if isinstance(held, str) else inner))
            text = set_value(text, path, with_prelude(source, steps))
        return text

    def _new_finding(self, texts: dict[str, str], old: Template, steps: Steps) -> str | None:
        before, after = self._state(()), self._state(tuple(texts.items()))
        known = {key: each.level for each in before.problems.values() for key in (each.key, *each.covers)}
        kinds = {(each.kind, each.level) for each in before.problems.values()}
        for (check, _), finding in after.problems.items():
            # A fault that several shapes show is named after one of them, and not always after the same.
            if (finding.kind, finding.level) in kinds and _is_untouched(finding, old, steps):
                continue
            levels = [known.get(key) for key in finding.covers or (finding.key,)]
            if check not in before.skipped and any(level not in ("fail", finding.level) for level in levels):
                return f"{finding.key}: {finding.summary}"
        return next((f"an error in {check}" for check in after.errors - before.errors), None)

    def _state_with(self, texts: tuple[tuple[str, str], ...]) -> State:
        source, files = self._model.source, self._model.files
        if not (files.gguf or files.is_bare_template):
            return state_with(source, files.folder, dict(texts), self._options)
        with scratch_folder() as scratch:
            text = texts[0][1] if texts else self._model.chat.template.sources["default"]
            (path := scratch / "chat_template.jinja").write_bytes(text.encode())
            return state_of(source, replace(self._options, template=path))


def _is_untouched(finding: Finding, old: Template, steps: Steps) -> bool:
    """Whether the request that shows it has the prompt that it had without the prelude."""
    if not finding.request:
        return False
    new, chat = Candidate(old, steps), read_request(finding.request, content_is_optional=True)
    given = [old.prepare(chat, route) for route in ROUTES]
    return all(new.attempt_as_is(each) == old.attempt_as_is(each) for each in given)


def _before(text: str, steps: Steps) -> str:
    """The file's own bytes stay, and the prelude gets its line ends."""
    prelude = with_prelude(text, steps).removesuffix(text)
    return (prelude.replace("\n", "\r\n") if re.match(r"[^\n]*\r\n", text) else prelude) + text
