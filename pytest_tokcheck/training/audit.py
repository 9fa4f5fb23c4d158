"""One pass over the rows: render and encode each as a trainer would, and count what goes wrong."""

import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from itertools import islice

from pytest_tokcheck.core.front import Front
from pytest_tokcheck.model.in_memory import source_of
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.training.columns import BadRow
from pytest_tokcheck.training.counts import Counts
from pytest_tokcheck.training.encoding import Encoded, prepare, tokenize
from pytest_tokcheck.training.forms import IGNORED, Ids, Reading, read_row
from pytest_tokcheck.training.judge import Judge
from pytest_tokcheck.training.norms import Norms
from pytest_tokcheck.training.readers import DataRows
from pytest_tokcheck.training.row import Row
from pytest_tokcheck.training.shards import file_keys, is_worth_sharing, of_each_file
from pytest_tokcheck.training.trainers import TrainerRows
from pytest_tokcheck.training.trl_config import trainer_of

_BATCH_ROWS, _BATCH_LENGTH = 512, 2**20


@dataclass
class Audit(Counts):
    norms: Norms
    name: str
    trainer: TrainerRows | None = None
    refusal: str = ""  # why the trainer could not be built
    has_more: bool = False  # than max-rows
    next_reminder: int = 50_000

    def count_tokens(self, encoded: Encoded) -> None:
        example, length = encoded.example, len(encoded.ids)
        kept = min(length, self.norms.limit or length)
        if encoded.labels:
            prompt = encoded.labels[:kept].count(IGNORED)
            self.tokens.update(trained=kept - prompt, prompt=prompt)
        else:
            self.tokens["unmasked"] += kept
        self.tokens["cut"] += length - kept
        if isinstance(example, Ids):
            self.tokens["padding"] += len(example.ids) - length


_Prepared = tuple[int, Row, Reading, list[Encoded]]


def audit_of(model: Model, front: Front) -> Audit:
    return model.once(_run, front)


@contextmanager
def opened_rows(model: Model) -> Iterator[tuple[Model, DataRows | TrainerRows]]:
    """With the model as the trainer has changed it. Raises BadRow if the trainer cannot be built."""
    objects, config, data = model.source.objects, model.options.trainer, model.options.data
    with ExitStack() as stack:
        if objects and objects.trainer:
            yield model, TrainerRows(objects.trainer, "train_dataset")
        elif config:
            trainer, given = stack.enter_context(trainer_of(config, model))
            if any(map(config.fields.get, ("chat_template_path", "eos_token", "pad_token"))):
                changed = stack.enter_context(source_of(trainer.processing_class, None))
                model = Model(changed, replace(model.options, template=None))
            yield model, TrainerRows(trainer, config.path.name, given)
        else:
            assert data
            yield model, DataRows(data)


def _run(model: Model, front: Front) -> Audit:
    if front.audited_elsewhere() or is_worth_sharing(model):
        return _file_by_file(model, front)
    try:
        with opened_rows(model) as opened:
            return _audit(*opened, front)
    except BadRow as refusal:
        assert model.options.trainer
        return Audit(Norms(model), model.options.trainer.path.name, refusal=str(refusal))


def _file_by_file(model: Model, front: Front) -> Audit:
    assert model.options.data
    audit = Audit(Norms(model), model.options.data.name)
    keys, known = file_keys(model), front.audited_elsewhere()
    fresh = of_each_file(model, _audit_file, [number for number, key in enumerate(keys) if key not in known])
    front.advance(label := f"auditing {audit.name}", 0)
    with closing(fresh):
        for done, key in enumerate(keys, start=1):
            audit.add(Counts.from_json(known.get(key) or next(fresh)))
            front.advance(label, done / len(keys))
    return audit


def audit_share(model: Model, share: int, shares: int) -> dict[str, str]:
    """What one of several machines counts, as `Front.audited_elsewhere` gives it."""
    keys = file_keys(model)
    numbers = range(share, len(keys), shares)
    return dict(zip((keys[number] for number in numbers), of_each_file(model, _audit_file, numbers), strict=True))


def _audit_file(model: Model, number: int) -> str:
    assert model.options.data
    return _audit(model, DataRows(model.options.data, only=number), Front()).to_json()


def _audit(model: Model, source: DataRows | TrainerRows, front: Front) -> Audit:
    trainer = source if isinstance(source, TrainerRows) else None
    audit = Audit(Norms(model, trainer.limit if trainer else None), source.name, trainer)
    judge, unread = Judge(model, audit.norms, trainer), iter(source)
    rows = enumerate(islice(unread, model.options.max_rows), start=1)
    # The tokenizer works on one batch, outside the interpreter's lock, while the next is read and rendered.
    with ThreadPoolExecutor(1) as pool:
        waiting: tuple[list[_Prepared], Future[None]] | None = None
        while (batch := _prepare(model, audit, rows)) or waiting:
            examples = [each for *_, encoded in batch for each in encoded]
            submitted = (batch, pool.submit(tokenize, model, examples)) if batch else None
            if waiting:
                waiting[1].result()
                for number, row, reading, encoded in waiting[0]:
                    for trouble in judge.row(reading, encoded):
                        audit.note(audit.troubles, trouble, number, row)
                    for each in encoded:
                        audit.count_tokens(each)
            waiting = submitted
            _show_progress(front, audit, source, model.options.max_rows, is_done=not waiting)
    audit.has_more = audit.rows == model.options.max_rows and next(unread, None) is not None
    return audit


def _show_progress(
    front: Front, audit: Audit, source: DataRows | TrainerRows, most: int | None, *, is_done: bool
) -> None:
    label = f"auditing {source.name}"
    if is_done or most or source.fraction:
        front.advance(label, 1 if is_done else max(source.fraction, audit.rows / most if most else 0))
    elif audit.rows >= audit.next_reminder:
        audit.next_reminder *= 4
        # A stream may have no end, so even a front that shows no progress says this.
        print(f"tokcheck: {label}, row {audit.rows:,}. If it has no end, set max-rows.", file=sys.stderr)


def _prepare(model: Model, audit: Audit, rows: Iterable[tuple[int, Row]]) -> list[_Prepared]:
    batch: list[_Prepared] = []
    length, has_template, only_prompts = 0, audit.norms.is_chat, bool(audit.trainer and audit.trainer.samples)
    for number, row in rows:
        audit.rows = number
        try:
            if row.problem:
                raise BadRow(row.problem)
            reading = read_row(row.value, has_template=has_template, only_prompts=only_prompts)
            encoded = [prepare(model, example) for example in reading.examples]
        except BadRow as bad:
            audit.note_broken(str(bad), number, row)
            continue
        reading.troubles += row.troubles
        audit.usable += 1
        audit.with_labels += encoded[0].labels is not None
        audit.pairs += reading.is_preference
        batch.append((number, row, reading, encoded))
        length += sum(len(each.text) + len(each.ids) for each in encoded)
        if len(batch) >= _BATCH_ROWS or length >= _BATCH_LENGTH:
            break
    return batch
