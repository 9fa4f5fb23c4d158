"""The zoo: faults to put into real tokenizers, each with the check that must catch it and the words it must say."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

BOTH = ("smollm", "mistral")  # byte-level BPE, and SentencePiece BPE


@dataclass(frozen=True)
class Fault:
    name: str
    check: str
    level: str
    says: tuple[str, ...]
    families: tuple[str, ...]
    # Changes a ModelFolder, and may return options for the run.
    put_in: Callable


_faults = []


def fault(check, level, *says, families=BOTH):
    def register(function):
        _faults.append(Fault(function.__name__, check, level, says, families, function))
        return function

    return register


def template_fault(name, check, level, old, new, *says):
    """A fault that is one replacement in the template."""
    _faults.append(Fault(name, check, level, says, BOTH, lambda model: model.change_template(old, new)))


def with_code(model, source):
    return {"code": model.write("serving.py", source).path / "serving.py"}


def all_faults():
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return _faults
