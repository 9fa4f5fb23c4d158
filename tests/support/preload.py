"""Import the heavy libraries, and spare the garbage collector from walking through them again in every run."""

import gc
from contextlib import suppress

gc.set_threshold(100_000)

import hypothesis  # noqa: E402, F401
import pytest  # noqa: E402, F401
import transformers.models.auto.tokenization_auto  # noqa: E402

import pytest_tokcheck.engine.runner  # noqa: E402, F401
from pytest_tokcheck.engine.registry import all_checks  # noqa: E402

all_checks()

with suppress(ImportError):  # without torch
    import transformers.models.llama.modeling_llama  # noqa: F401

gc.freeze()
