"""What builds a model's prompts besides its template. Each module has a `find(given)` that yields renderers."""

import importlib
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_tokcheck.config.options import Options
from pytest_tokcheck.prompts.renderer import Renderer
from pytest_tokcheck.template.jinja import Template


@dataclass(frozen=True)
class Given:
    options: Options
    files: Sequence[Path]  # beside the tokenizer
    tokens: Mapping[str, str]  # bos_token and the like
    template: Template | None


def other_renderers(given: Given) -> list[Renderer]:
    modules = (importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__))
    return [renderer for module in modules for renderer in module.find(given)]
