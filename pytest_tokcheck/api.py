"""`check`: the checks as a function. The command runs them in the same way."""

import os
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_tokcheck.config.options import SETTINGS, Options
from pytest_tokcheck.config.settings import load_options, report_files
from pytest_tokcheck.config.sources import Source
from pytest_tokcheck.core.display import suggestion
from pytest_tokcheck.core.errors import UsageError
from pytest_tokcheck.core.front import Front
from pytest_tokcheck.core.results import Result
from pytest_tokcheck.reports.report import Report

__all__ = ["Report", "check", "check_trainer"]


def check(model: Any, *, weights: Any = None, select: str | None = None, **settings: Any) -> Report:
    """Check a model's tokenizer, chat template, streaming and stopping.

    `model` is a folder, a Hub id, a .jinja file, or a transformers tokenizer in memory. `weights` is the transformers
    or PEFT model that goes with such a tokenizer. Neither is changed. `select` picks checks as pytest's -k does. Each
    setting is a keyword, such as `profile="quick"` or `template_arguments={"enable_thinking": False}`.

    A fault of the model is a finding of the report. A bad argument raises ValueError.
    """
    return _check(model, weights, None, select, settings)


def check_trainer(trainer: Any, *, select: str | None = None, **settings: Any) -> Report:
    """Audit the batches that a trainer will feed its model: transformers' Trainer, or TRL's SFTTrainer or DPOTrainer.

    It runs no training step, and leaves the trainer as it was. By default it runs the checks of the rows. `select` can
    pick others, for the trainer's tokenizer and model. The settings are those of `check`.
    """
    from pytest_tokcheck.engine.needs import Need
    from pytest_tokcheck.engine.registry import all_checks

    if select is None:
        select = " or ".join(entry.id for entry in all_checks().values() if Need.DATA in entry.needs)
    if not all(hasattr(trainer, name) for name in ("data_collator", "train_dataset", "args", "model")):
        raise UsageError(f"check_trainer takes a transformers or TRL trainer, not a {type(trainer).__name__}.")
    if trainer.train_dataset is None:
        raise UsageError("the trainer has no train_dataset.")
    if given := next((name for name in ("data", "trainer") if name in settings), None):
        raise UsageError(f'the trainer has its own rows, so leave out "{given}".')
    processor = getattr(trainer, "processing_class", None) or getattr(trainer.data_collator, "tokenizer", None)
    if processor is None:
        raise UsageError("the trainer has no tokenizer. Give it one, as processing_class.")
    weights = trainer.model if hasattr(trainer.model, "get_input_embeddings") else None
    return _check(getattr(processor, "tokenizer", processor), weights, trainer, select, settings)


def _check(model: Any, weights: Any, trainer: Any, select: str | None, settings: dict[str, Any]) -> Report:
    keywords = [name.replace("-", "_") for name in (*SETTINGS, "snapshot-update")]
    if unknown := next((name for name in settings if name not in keywords), None):
        raise UsageError(f'there is no setting "{unknown}".{suggestion(unknown, keywords)}')
    in_memory = not isinstance(model, str | os.PathLike)
    if weights is not None and not in_memory:
        raise UsageError("weights go with a tokenizer in memory. A folder or a Hub id has its own.")
    # Objects may have been loaded from the current folder, so its settings count as theirs.
    flags = {name.replace("_", "-"): value for name, value in settings.items()}
    flags["model"] = ["." if in_memory else os.fspath(model)]
    try:
        if not isinstance(select, str | None):
            raise UsageError('select must be a string, such as "template or stop".')
        options = load_options(flags, Path.cwd(), wary=lambda said: warnings.warn(said, stacklevel=6), spelling="{}")
    except UsageError as error:
        from pytest_tokcheck.reports.files import retire_reports

        retire_reports(report_files(flags, Path.cwd(), wary=True), f"the run did not start: {error}")
        raise
    with _process_as_it_was(), ExitStack() as stack:
        if in_memory:
            from pytest_tokcheck.checkpoint.in_memory import source_of

            options = replace(options, model=(stack.enter_context(source_of(model, weights, trainer)),))
        return run_checks(options, select, Front())


def run_checks(
    options: Options, select: str | None, front: Front, on_result: Callable[[Source, Result], None] = lambda *_: None
) -> Report:
    """Writes the reports that the options name, also when it is interrupted."""
    from pytest_tokcheck.engine.runner import Runner
    from pytest_tokcheck.reports.files import retire_reports
    from pytest_tokcheck.reports.tally import Tally, origin_of

    retire_reports(options.report, "the run did not finish.")
    tally, stopped = Tally(options), None
    with closing(Runner(options)) as runner:
        runner.validate()
        tally.planned = runner.select(select)
        try:
            runner.share(tally.planned)
            for source, check_ids in tally.planned.items():
                for check_id in check_ids:
                    result = runner.run(source, check_id, front)
                    tally.add(source, result, origin_of(runner.repo(source)))
                    on_result(source, result)
        except KeyboardInterrupt:
            stopped = "the run was interrupted"
            raise
        finally:
            report = tally.report(stopped)
            for path in options.report:
                report.write(path)
    return report


@contextmanager
def _process_as_it_was() -> Iterator[None]:
    """A template and the user's code can draw random numbers, and importing a library can change any of these."""
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    torch_state = torch and torch.get_rng_state()
    python_state, numpy_state = random.getstate(), numpy and numpy.random.get_state()
    path, environment = list(sys.path), dict(os.environ)
    try:
        with warnings.catch_warnings():
            yield
    finally:
        random.setstate(python_state)
        if numpy:
            numpy.random.set_state(numpy_state)
        if torch:
            torch.set_rng_state(torch_state)
        sys.path[:] = path
        os.environ.update(environment)
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
