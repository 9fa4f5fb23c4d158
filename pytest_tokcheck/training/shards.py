"""Audit the files of a data set in several processes."""

import multiprocessing
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from os import environ
from typing import TypeVar

from pytest_tokcheck.config.options import Options
from pytest_tokcheck.config.sources import Source
from pytest_tokcheck.core.process import apart_from_the_user, cores, end_with_the_parent
from pytest_tokcheck.model.model import Model

_T = TypeVar("_T")
WORTH_IT = 16 * 2**20  # bytes. Each process first loads the tokenizer.


def can_share(model: Model) -> bool:
    """Objects and the user's own classes exist only in this process."""
    options = model.options
    files = options.data.files if options.data and not options.trainer and not options.max_rows else ()
    is_alone = model.source.objects or options.trust_remote_code or multiprocessing.current_process().daemon
    size = sum(file.stat().st_size for file in files if file.is_file())
    return len(files) > 1 and size >= WORTH_IT and cores() > 1 and not is_alone


def of_each_file(model: Model, audit: Callable[[Model, int], _T]) -> Iterator[_T]:
    """In the order of the files."""
    assert model.options.data
    count = len(model.options.data.files)
    pool = ProcessPoolExecutor(
        min(cores(), count), multiprocessing.get_context("spawn"), _start, (model.source, model.options)
    )
    try:
        with apart_from_the_user():
            futures = [pool.submit(_work, audit, number) for number in range(count)]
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
