"""`tokcheck show --data`: one row's tokens, with its loss mask."""

from itertools import groupby, islice
from typing import TYPE_CHECKING

from pytest_tokcheck.cli.common import say
from pytest_tokcheck.core.display import count
from pytest_tokcheck.core.errors import UsageError

if TYPE_CHECKING:
    from pytest_tokcheck.model.model import Model
    from pytest_tokcheck.training.encoding import Encoded


def show_row(model: "Model", number: int) -> None:
    from pytest_tokcheck.training.audit import opened_rows
    from pytest_tokcheck.training.columns import BadRow
    from pytest_tokcheck.training.encoding import prepare, tokenize
    from pytest_tokcheck.training.forms import SIDES, read_row

    try:
        with opened_rows(model) as (model, rows):
            row = next(islice(rows, number - 1, None), None)
            if row is None:
                raise UsageError(f"{rows.name} has no row {number}.")
            if row.problem:
                raise BadRow(row.problem)
            reading = read_row(row.value, has_template=model.chat.exists)
            encoded = [prepare(model, example) for example in reading.examples]
            tokenize(model, encoded)
            for at, each in enumerate(encoded):
                part = f", {SIDES[at]}" if reading.is_preference else f", sequence {at + 1}" * (len(encoded) > 1)
                _show(model, f"Row {number}{part}", each)
    except BadRow as bad:
        raise UsageError(f"row {number} cannot be shown, because {bad}.") from None


def _show(model: "Model", title: str, encoded: "Encoded") -> None:
    from pytest_tokcheck.cli.tokens import show_tokens
    from pytest_tokcheck.core.display import common_length
    from pytest_tokcheck.training.forms import IGNORED, Ids

    ids, masked = encoded.ids, common_length(encoded.prompt_ids, encoded.ids)
    labels = encoded.labels or [IGNORED] * masked + ids[masked:]
    say(f"{title}: {count(len(ids), 'token')}, {len(ids) - labels.count(IGNORED)} with a label", "bold")
    for is_masked, pairs in groupby(zip(ids, labels, strict=True), lambda pair: pair[1] == IGNORED):
        say("masked (-100)" if is_masked else "loss", "dim" if is_masked else "bold green")
        show_tokens(model.tokenizer.view, [n for n, _ in pairs])
    if not isinstance(encoded.example, Ids):
        say("The row holds no labels, so this is TRL's default mask, without any BOS or EOS that it adds.")
        say("For the trainer's own, pass --trainer FILE.")
    say("")
