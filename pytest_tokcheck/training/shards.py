"""Audit the files of a data set in several processes."""

import multiprocessing
import sys
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ProcessPoolExecutor
from os import environ
from pathlib import Path
from typing import TypeVar

from pytest_tokcheck.config.options import Options
from pytest_tokcheck.config.sources import Source
from pytest_tokcheck.core.process import apart_from_the_user, cores, end_with_the_parent
from pytest_tokcheck.model.model import Model

_T = TypeVar("_T")
WORTH_IT = 16 * 2**20  # bytes. Each process first loads the tokenizer.


def file_keys(model: Model) -> list[str]:
    """Of each file, if they can be audited apart. A machine with other files has other keys."""
    options = model.options
    files = options.data.files if options.data and not options.trainer and not options.max_rows else ()
    return [f"{number} {file.name} {_size(file)}" for number, file in enumerate(files)]


def is_worth_sharing(model: Model) -> bool:
    """Objects and the user's own classes exist only in this process."""
    data = model.options.data
    is_alone = model.source.objects or model.options.trust_remote_code or multiprocessing.current_process().daemon
    if not data or is_alone or cores() < 2 or len(file_keys(model)) < 2:
        return False
    return sum(map(_size, data.files)) >= WORTH_IT


def _size(file: Path) -> int:
    return file.stat().st_size if file.is_file() else 0


def of_each_file(model: Model, audit: Callable[[Model, int], _T], numbers: Sequence[int]) -> Generator[_T, None, None]:
    """In the order of `numbers`."""
    if len(numbers) < 2 or not is_worth_sharing(model):
        yield from (audit(model, number) for number in numbers)
        return
    pool = ProcessPoolExecutor(
        min(cores(), len(numbers)), multiprocessing.get_context("spawn"), _start, (model.source, model.options)
    )
    try:
        with apart_from_the_user():
            futures = [pool.submit(_work, audit, number) for number in numbers]
        yield from (future.result() for future in futures)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


_given: list[Model] = []


def _start(source: Source, options: Options) -> None:
    end_with_the_parent()
    environ["TOKENIZERS_PARALLELISM"] = "false"
    sys.modules["torch"] = None  # type: ignore[assignment]
    _given.append(Model(source, options))


def _work(audit: Callable[[Model, int], _T], number: int) -> _T:
    return audit(_given[0], number)
