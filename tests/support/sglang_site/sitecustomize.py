"""Lets SGLang start without a GPU: modules that its text path imports and never calls are made up."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# torchvision's registers operators that the CPU build of torch lacks.
_MADE_UP = ("sgl_kernel.", "torchvision._meta_registrations.")


def _anything(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _Class(name, (), {"__init__": lambda *_, **__: None})


class _Class(type):
    def __getattr__(cls, name):
        return _anything(name)


class _Importer:
    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if f"{name}.".startswith(_MADE_UP) else None

    def create_module(self, spec):
        return ModuleType(spec.name)

    def exec_module(self, module):
        module.__getattr__ = _anything


sys.meta_path.insert(0, _Importer())
