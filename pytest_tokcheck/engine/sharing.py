"""Run a check once for equal inputs: the checkpoints of one training run differ only in their weights."""

from dataclasses import replace
from hashlib import sha256

from pytest_tokcheck.engine.examiner import UNREADABLE, Answer
from pytest_tokcheck.engine.needs import Need, met_only_in_front
from pytest_tokcheck.engine.registry import Check
from pytest_tokcheck.model.fingerprint import fingerprint
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.model.weights import has_weights


class SharedAnswers:
    """Nothing is kept after the run."""

    def __init__(self) -> None:
        self._answers: dict[tuple[str, str, str], Answer] = {}

    def recall(self, model: Model, check: Check) -> Answer | None:
        answer = self._answers.get(key) if (key := _key(model, check)) else None
        if answer is None:
            return None
        folder = model.options.snapshot_folder(model.source)
        return Answer(
            replace(answer.result, seconds=0.0), [(folder / path.name, text) for path, text in answer.matched]
        )

    def keep(self, model: Model, check: Check, answer: Answer) -> None:
        """Not what names a place that is the model's own: its snapshot folder, or its path in an error."""
        result = answer.result
        has_own_place = Need.SNAPSHOTS in check.needs and result.findings
        is_unreadable = (result.reason or "").startswith(UNREADABLE) or (check.loads and result.failed)
        if not has_own_place and not is_unreadable and (key := _key(model, check)):
            self._answers[key] = answer


def _key(model: Model, check: Check) -> tuple[str, str, str] | None:
    if len(model.options.model) < 2 or not (files := model.once(fingerprint)) or check.needs & model.once(_own_inputs):
        return None
    return check.id, files, model.once(_baseline) if Need.SNAPSHOTS in check.needs else ""


def _own_inputs(model: Model) -> set[Need]:
    own = met_only_in_front(model) - {Need.OTHER_FORMS, Need.USER_CODE}
    return own | ({Need.TENSORS, Need.WEIGHTS} if has_weights(model.files.folder) or model.files.is_adapter else set())


def _baseline(model: Model) -> str:
    files = sorted(model.options.snapshot_folder(model.source).glob("*.snap"))
    try:
        return sha256(repr([(file.name, file.read_bytes()) for file in files]).encode()).hexdigest()
    except OSError:
        return model.source.name
