"""Trust comes from the user. Settings that come with a model may not act outside it, unless the user says so."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pytest_tokcheck.config.sources import locate, parse_source
from pytest_tokcheck.core.errors import UsageError
from pytest_tokcheck.core.storage import is_our_report

TRUST = "trust-settings"
TRUST_VARIABLE = "TOKCHECK_TRUST_SETTINGS"
_ALWAYS = {
    "code": "runs code",
    "trust-remote-code": "runs code",
    "trainer": "runs a trainer",
    "endpoint": "sends requests",
    "endpoint-headers": "reads the environment",
}
_PATHS = ("template", "against", "data", "report", "client")
_OF_A_MODEL = ("config.json", "adapter_config.json", "tokenizer*", "modules.json", "chat_template.*", "*.gguf")


def is_trusted(flags: Mapping[str, Any]) -> bool:
    return flags.get(TRUST) is True or os.environ.get(TRUST_VARIABLE, "").lower() in ("1", "true", "yes")


def holds_a_model(folder: Path) -> bool:
    return any(file.suffix != ".py" for pattern in _OF_A_MODEL for file in folder.glob(pattern) if file.is_file())


def comes_with_a_model(home: Path, labels: Iterable[str], start: Path) -> bool:
    """`home` holds the settings. `labels` are the models that the user has named."""
    sources = [parse_source(label, start) for label in labels]
    if not sources or holds_a_model(home):
        return True
    # A link may lead into the folder or out of it.
    homes = {home, home.resolve()}
    folders = {path for source in sources if source.path for path in (source.path, source.path.resolve())}
    return any(folder.is_relative_to(each) or each.is_relative_to(folder) for folder in folders for each in homes)


def what_it_risks(name: str, value: Any, home: Path) -> str | None:
    """For a sentence: "it <runs code>". None for a setting that stays inside its folder."""
    if not value:
        return None
    if name in _ALWAYS:
        return _ALWAYS[name]
    labels = map(str, value if isinstance(value, list | tuple) else [value]) if name in _PATHS else ()
    return next(filter(None, (_risk_of_path(name, label, home) for label in labels)), None)


def _risk_of_path(name: str, label: str, home: Path) -> str | None:
    path = Path(os.path.realpath(locate(label, home)))
    if name == "against" and label.startswith(("keras:", "python:")):
        return "runs code"
    if not path.is_relative_to(home.resolve()):
        return f"{'writes' if name == 'report' else 'reads'} a file outside its folder"
    if name == "report" and os.path.isfile(path) and not is_our_report(path):  # noqa: PTH113 (Path's raises on a long name)
        return "overwrites a file"
    if name == "data" and not os.path.exists(path) and re.fullmatch(r"[\w.-]+/[\w-]+(:.*)?", label):  # noqa: PTH110
        return "sends requests"
    return None


def refuse_untrusted(file: Path, settings: Mapping[str, Any], spelling: str) -> None:
    """Raises UsageError if one of the settings needs trust. `spelling` is how the user writes a flag."""
    risks = [
        f'"{name}" {risk}' for name, value in settings.items() if (risk := what_it_risks(name, value, file.parent))
    ]
    if risks:
        flag = f"--tokcheck-{TRUST}" + (" (in Python: trust_settings=True)" if spelling == "{}" else "")
        raise UsageError(
            f"{file} comes with the model, and its {' and '.join(risks)}. If you trust that file, pass {flag} or set "
            f"{TRUST_VARIABLE}=1. If not, remove it, or run this from a folder outside it."
        )
