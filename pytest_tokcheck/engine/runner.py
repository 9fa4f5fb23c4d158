"""The engine as the plugin, the command and the Python API use it."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from pytest_tokcheck.backends.hub import HubRepo
from pytest_tokcheck.backends.private import keyword_expression
from pytest_tokcheck.config.options import Options
from pytest_tokcheck.config.sources import Source
from pytest_tokcheck.config.user_code import user_code_in
from pytest_tokcheck.core.display import suggestion
from pytest_tokcheck.core.errors import NotFound, UsageError
from pytest_tokcheck.core.front import Front
from pytest_tokcheck.core.results import Result
from pytest_tokcheck.engine.examiner import UNREADABLE, Examiner
from pytest_tokcheck.engine.registry import Check, all_checks, loading_check
from pytest_tokcheck.engine.requests import REQUIRED, nothing_ran
from pytest_tokcheck.engine.scheduler import Scheduler
from pytest_tokcheck.engine.sharing import SharedAnswers
from pytest_tokcheck.engine.verdicts import judge
from pytest_tokcheck.files.folder import open_folder
from pytest_tokcheck.model.model import Model


class Runner:
    def __init__(self, options: Options) -> None:
        self.options = options
        self._examiner = Examiner(options)
        self._shared = SharedAnswers()
        self._scheduler = Scheduler(self._examiner, self._shared)
        self._source: Source | None = None
        self._found: dict[str, Result] = {}  # of that model, as its checks gave them
        self._judged: dict[str, Result] = {}

    def validate(self) -> None:
        """Raise UsageError for what is wrong before any check runs."""
        options = self.options
        for check_id in (key.partition("/")[0] for key in options.accept):
            if check_id not in all_checks():
                raise UsageError(f'accept: there is no check "{check_id}".{suggestion(check_id, all_checks())}')
        user_code_in(options.code, reload=True)
        try:
            if len(options.model) == 1:  # Among several, a missing one is a failure of its own, and the others go on.
                self.model(options.model[0]).files.folder  # noqa: B018
            if isinstance(options.base, Source):
                open_folder(options.base, with_code=options.trust_remote_code)
        except NotFound as error:
            raise error.as_usage_error() from None

    def check_ids(self) -> list[str]:
        return [*all_checks(), *(suite + REQUIRED for suite in dict.fromkeys(self.options.require))]

    def select(self, expression: str | None) -> dict[Source, list[str]]:
        """As pytest's -k does. A required suite is asked about whenever any check runs."""
        try:
            evaluate = keyword_expression(expression) if expression and expression.strip() else lambda _: True
        except ValueError as error:
            raise UsageError(f"the selection {expression!r} is not an expression: {error}.") from None

        def matches(*names: str) -> bool:
            return evaluate(lambda word: any(word.lower() in name.lower() for name in ("tokcheck", *names)))

        selected = {
            source: [i for i in self.check_ids() if i in chosen or i.endswith(REQUIRED)]
            for source in self.options.model
            if (chosen := {i for i in self.check_ids() if matches(source.name, i)})
        }
        if not selected:
            raise UsageError(f"the selection {expression!r} matches no check. To list them, run: tokcheck explain")
        return selected

    def share(self, selected: Mapping[Source, Iterable[str]], *, front_loads: bool = False) -> None:
        """Let worker processes run ahead. `front_loads`: something else loads the models in this process."""
        checks = {source: [all_checks()[i] for i in ids if i in all_checks()] for source, ids in selected.items()}
        self._scheduler.plan(checks, front_loads=front_loads)

    def model(self, source: Source) -> Model:
        return self._examiner.model(source)

    def repo(self, source: Source) -> HubRepo | None:
        return self.model(source).files.repo if source.repo else None

    def run(self, source: Source, check_id: str, front: Front) -> Result:
        if source != self._source:
            self._source, self._found, self._judged = source, {}, {}
        if check_id.endswith(REQUIRED):
            return self._required(source, check_id, front)
        check = all_checks()[check_id]
        self._judged.pop(check_id, None)  # A plugin may run a failed test again.
        result, loading = self._examine(source, check, front), loading_check()
        if (result.reason or "").startswith(UNREADABLE) and loading.id not in self._found:
            # The selection leaves that check out, and a model that does not load must not pass.
            check, result = loading, replace(self._examine(source, loading, front), id=check_id)
        result = judge(check, result, self._judged.values(), self.options)
        self._judged[check_id] = result
        return result

    def close(self) -> None:
        self._scheduler.close()
        self._examiner.release()

    def _examine(self, source: Source, check: Check, front: Front) -> Result:
        model = self.model(source)
        answer = self._shared.recall(model, check)
        if answer is None:
            answer = self._scheduler.answer_to(source, check) or self._examiner.examine(source, check, front)
            self._shared.keep(model, check, answer)
        for path, text in answer.matched:
            front.confirm(path, text)
        self._found[check.id] = answer.result
        return answer.result

    def _required(self, source: Source, check_id: str, front: Front) -> Result:
        suite = check_id.removesuffix(REQUIRED)
        proving = [check for check in all_checks().values() if check.suite == suite and check.proves_suite]
        skipped = []
        for tried, check in enumerate(sorted(proving, key=lambda check: check.id not in self._found), start=1):
            result = self._found.get(check.id) or self._examine(source, check, front)
            if result.outcome != "skip":
                return Result(check_id, "pass", cases=tried)
            skipped.append(result)
        summary = f"The {suite} suite is required, and ran nothing."
        return nothing_ran(suite, summary, skipped, f"or stop requiring {suite}")
