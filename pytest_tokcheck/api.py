"""`check`: the checks as a function. The command runs them in the same way."""

import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_tokcheck.config.options import SETTINGS, Options
from pytest_tokcheck.config.settings import load_options, report_files
from pytest_tokcheck.config.sources import Source
from pytest_tokcheck.config.trust import TRUST
from pytest_tokcheck.core.display import suggestion
from pytest_tokcheck.core.errors import UsageError
from pytest_tokcheck.core.front import Front
from pytest_tokcheck.core.process import process_as_it_was
from pytest_tokcheck.core.results import Result
from pytest_tokcheck.reports.report import Report
from pytest_tokcheck.reports.retire import NOT_FINISHED, retire_reports

__all__ = ["Report", "check", "check_trainer"]


def check(model: Any, *, weights: Any = None, select: str | None = None, **settings: Any) -> Report:
    """Check a model's tokenizer, chat template, streaming and stopping.

    `model` is a folder, a Hub id, a .jinja file, or a transformers tokenizer in memory. `weights` is the transformers
    or PEFT model that goes with such a tokenizer. Neither is changed. `select` picks checks as pytest's -k does. Each
    setting is a keyword, such as `profile="quick"` or `template_arguments={"enable_thinking": False}`.

    A fault of the model is a finding of the report. A bad argument raises ValueError.
    """
    _retire_reports(model, settings)
    return _check(model, weights, None, select, settings)


def check_trainer(trainer: Any, *, select: str | None = None, **settings: Any) -> Report:
    """Audit the batches that a trainer will feed its model: transformers' Trainer, or TRL's SFTTrainer or DPOTrainer.

    It runs no training step, and leaves the trainer as it was. By default it runs the checks of the rows. `select` can
    pick others, for the trainer's tokenizer and model. The settings are those of `check`.
    """
    from pytest_tokcheck.engine.needs import Need
    from pytest_tokcheck.engine.registry import all_checks

    _retire_reports(trainer, settings)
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


def _retire_reports(model: Any, settings: dict[str, Any]) -> None:
    label = os.fspath(model) if isinstance(model, str | os.PathLike) else "."
    flags = {"model": [label], "report": settings.get("report"), TRUST: settings.get("trust_settings")}
    retire_reports(report_files(flags, Path.cwd()), NOT_FINISHED)


def _check(model: Any, weights: Any, trainer: Any, select: str | None, settings: dict[str, Any]) -> Report:
    flags = {name.replace("_", "-"): value for name, value in settings.items()}
    keywords = [name.replace("-", "_") for name in (*SETTINGS, "snapshot-update")]
    if unknown := next((name for name in settings if name not in keywords), None):
        raise UsageError(f'there is no setting "{unknown}".{suggestion(unknown, keywords)}')
    in_memory = not isinstance(model, str | os.PathLike)
    if weights is not None and not in_memory:
        raise UsageError("weights go with a tokenizer in memory. A folder or a Hub id has its own.")
    # Objects may have been loaded from the current folder, so its settings count as theirs.
    flags["model"] = ["." if in_memory else os.fspath(model)]
    if not isinstance(select, str | None):
        raise UsageError('select must be a string, such as "template or stop".')
    options = load_options(flags, Path.cwd(), spelling="{}", unused=("data", "trainer") if trainer else ())
    with process_as_it_was(), ExitStack() as stack:
        if in_memory:
            from pytest_tokcheck.model.in_memory import source_of

            options = replace(options, model=(stack.enter_context(source_of(model, weights, trainer)),))
        return run_checks(options, select, Front())


def run_checks(
    options: Options, select: str | None, front: Front, on_result: Callable[[Source, Result], None] = lambda *_: None
) -> Report:
    """Writes the reports that the options name, also when it is interrupted."""
    from pytest_tokcheck.endpoints.discovery import with_what_the_server_tells
    from pytest_tokcheck.engine.runner import Runner
    from pytest_tokcheck.files.model_files import with_all_parts
    from pytest_tokcheck.reports.tally import Tally, origin_of

    options = with_all_parts(with_what_the_server_tells(options))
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
            for source, result in tally.unmet_requests():
                tally.add(source, result)
                on_result(source, result)
        except KeyboardInterrupt:
            stopped = "the run was interrupted"
            raise
        finally:
            report = tally.report(stopped)
            for path in options.report:
                report.write(path)
    return report
