"""The names of a classifier's labels."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from pytest_tokcheck.core.display import listing, quote
from pytest_tokcheck.core.errors import Inapplicable
from pytest_tokcheck.core.results import Edit
from pytest_tokcheck.engine.kit import Fault, Kinds, Model, Run, check

CONFIG = "config.json"
LABELS = Kinds("files.labels")
UNNAMED = LABELS.warn(
    "placeholders",
    "The classifier's {number} labels have no names.",
    "A pipeline answers LABEL_0, LABEL_1 and so on, and nothing says what they mean.",
    f"in {CONFIG}, write the names of the training labels into id2label and label2id",
)
GAP = LABELS.fail(
    "ids",
    "id2label has no name for the id {id}.",
    "The head has one output for each entry, counted from 0, so a pipeline raises KeyError on it.",
    f"in {CONFIG}, number id2label from 0, in the order of the head's outputs",
)
DISAGREE = LABELS.warn(
    "maps-disagree",
    "id2label and label2id disagree.",
    "Pipelines name an output by id2label. Zero-shot classification and trainers go by label2id.",
)


@check("files.labels")
def labels(model: Model, run: Run) -> Iterator[Fault]:
    """Each output of a classifier has a name, and `label2id` is the reverse of `id2label`.

    A head with one or two outputs may go without names.

    Example: a token classifier is saved without its tags, and its pipeline answers `LABEL_6`.

    Fix: write the training labels into both maps.
    """
    config = model.config.read(CONFIG)
    names, ids = config.get("id2label"), config.get("label2id")
    if (
        "Classification" not in str(config.get("architectures"))
        or not isinstance(names, dict)
        or model.files.is_adapter
    ):
        raise Inapplicable("the model is not a classifier with labels")
    names = {key: str(name) for key, name in run.batch(names).items()}
    if lacking := [number for number in range(len(names)) if str(number) not in names]:
        yield GAP(id=lacking[0], actual=listing(names), labels=("", "", "ids"), file=CONFIG)
    elif all(map(_is_a_placeholder, names.values())):
        yield from [UNNAMED(number=len(names), file=CONFIG)] * (len(names) > 2)
    elif isinstance(ids, dict) and not all(map(_is_a_placeholder, ids)):
        uses = Counter(names.values())
        wrong = [key for key, name in names.items() if uses[name] == 1 and str(ids.get(name, key)) != key]
        if wrong:
            name, reverse = names[wrong[0]], {name: int(key) for key, name in names.items()}
            fix = f"if id2label is right, {Edit(CONFIG, ('label2id',), reverse)}"
            evidence: dict[str, Any] = {"input": quote(name), "expected": wrong[0], "actual": str(ids[name])}
            yield DISAGREE(fix=fix[:300], labels=("label", "id2label", "label2id"), file=CONFIG, **evidence)


def _is_a_placeholder(name: str) -> bool:
    return bool(re.fullmatch(r"LABEL_\d+", name))
