"""Read the settings file, lay the flags over it, and validate both."""

import os
import re
import tomllib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

import msgspec

from pytest_tokcheck.config.options import FLAGS, SETTINGS, Options, Setting
from pytest_tokcheck.config.sources import Served, Source, locate, name_of, name_sources, parse_source
from pytest_tokcheck.config.trust import comes_with_a_model, is_trusted, refuse_untrusted, what_it_risks
from pytest_tokcheck.config.values import Place, without_keys
from pytest_tokcheck.conversations.requests import BadRequest
from pytest_tokcheck.core.display import suggestion
from pytest_tokcheck.core.errors import UsageError
from pytest_tokcheck.core.storage import read_user_file

_REPORT_SETTING = re.compile(r"^\s*report\s*=\s*(\[.*?\]|[^\n]*)", re.MULTILINE | re.DOTALL)


def load_options(
    flags: Mapping[str, Any], start: Path, *, spelling: str = "--tokcheck-{}", unused: Collection[str] = ()
) -> Options:
    """`flags` maps the names of settings to their values, or to None. `start` is the folder that the user is in.

    `spelling` is how the user writes a flag. `unused` are the settings that this command has no use for.
    """
    file, settings = find_settings(start)
    if unknown := next((name for name in settings if name not in SETTINGS), None):
        raise UsageError(f'{file}: there is no setting "{unknown}".{suggestion(unknown.lower(), SETTINGS)}')
    if only_flag := next((name for name in settings if not SETTINGS[name].is_in_files), None):
        raise UsageError(f'{file}: "{only_flag}" cannot be a setting. Remove it, and pass --tokcheck-{only_flag}.')
    home = file.parent if file else start
    flagged = {name: value for name, value in flags.items() if name in SETTINGS and _is_given(value)}
    obeyed = {name: value for name, value in settings.items() if name not in (*flagged, *unused)}
    if "endpoint" not in obeyed | flagged:
        obeyed.pop("endpoint-headers", None)
    has_a_model = "model" in obeyed | flagged or not flagged.keys().isdisjoint(("trainer", "endpoint"))
    if file and has_a_model and not _may_act(file, flagged, start):
        refuse_untrusted(file, obeyed, spelling)
    given = {name: (value, Place(home, f'{file}: "{name}"')) for name, value in obeyed.items()}
    given |= {name: (value, Place(start, spelling.format(name))) for name, value in flagged.items()}
    if "model" not in given and flags.get("trainer"):
        config = _value(SETTINGS["trainer"], *given["trainer"])
        if not config.fields.get("model_name_or_path"):
            raise UsageError(f"{config.path} has no model_name_or_path, so name the model yourself.")
        label, revision = config.fields["model_name_or_path"], config.fields.get("model_revision")
        is_pinned = revision not in (None, "main") and isinstance(label, str) and parse_source(label, start).repo
        given["model"] = (
            f"{label}@{revision}" if is_pinned else label,
            Place(start, f"{config.path}: model_name_or_path"),
        )
    if "model" not in given and "endpoint" not in flagged:
        return Options(home)
    values = {name.replace("-", "_"): _value(SETTINGS[name], *entry) for name, entry in given.items()}
    names = values.get("names", {})
    if "model" not in values:
        values["model"] = [Source(without_keys(values["endpoint"][1]), "endpoint", served=Served())]
    values["model"] = name_sources(values["model"], names, home)
    if "endpoint" in values:
        if len(values["model"]) > 1:
            raise UsageError("an endpoint serves one model, and several are named. Check each in a run of its own.")
        values["endpoint_headers"] = {
            name: _expanded(text, file) for name, text in values.get("endpoint_headers", {}).items()
        }
    listed = (parse_source(label, home) for label in _items(settings.get("model", [])) if isinstance(label, str))
    named = (name for label, name in names.items() if (parse_source(label, home).path or home).exists())
    known = frozenset((*named, *(name_of(source, names, home) for source in listed)))
    return Options(home, bool(flags.get("snapshot-update")), known, **values)


def _may_act(file: Path, flags: Mapping[str, Any], start: Path) -> bool:
    return is_trusted(flags) or not comes_with_a_model(file.parent, map(str, _items(flags.get("model") or [])), start)


def report_files(flags: Mapping[str, Any], start: Path, *, has_a_model: bool = False) -> list[Path]:
    """Where a run would write its reports, as far as that can be told while something else is wrong."""
    if flags.get("report"):
        return [locate(str(label), start) for label in _items(flags["report"])]
    try:
        file, settings = find_settings(start)
    except UsageError:
        file, settings = _salvaged_settings(start)
    if file is None or not (has_a_model or flags.get("model") or flags.get("trainer") or "model" in settings):
        return []
    labels = list(map(str, _items(settings.get("report", []))))
    if not _may_act(file, flags, start):
        labels = [label for label in labels if not what_it_risks("report", label, file.parent)]
    return [locate(label, file.parent) for label in labels]


def _salvaged_settings(start: Path) -> tuple[Path | None, dict[str, Any]]:
    """The line that names the reports, of a file that does not parse as a whole."""
    for folder in (start, *start.parents):
        for file in (folder / "tokcheck.toml", folder / "pyproject.toml"):
            with suppress(ValueError):
                if line := _REPORT_SETTING.search(read_user_file(file, errors="replace")):
                    return file, {"model": [], **tomllib.loads(line[0].strip())}
        if (folder / ".git").exists():
            break
    return None, {}


def refuse_repeats(flags: Mapping[str, Any]) -> None:
    """`flags` are from `flags_in`. A parser would keep the last value, and drop a request without a word."""
    for name in ("data", "trainer", "code", "endpoint", "template", "base"):
        if len(set(flags.get(name, ()))) > 1:
            more = " For several files, give a folder or a glob." if name == "data" else ""
            raise UsageError(f"--tokcheck-{name} is given twice, and takes one value. Run each by itself.{more}")


def flags_in(arguments: Sequence[str], *prefixes: str) -> dict[str, Any]:
    """Our flags on a command line that may not parse. Each that takes a value gives a list."""
    found: dict[str, Any] = {}
    spellings = {prefix + name: name for prefix in prefixes for name in FLAGS}
    for argument, following in zip_longest(arguments, arguments[1:], fillvalue=""):
        flag, equals, value = argument.partition("=")
        if (name := spellings.get(flag)) and FLAGS[name].is_switch:
            found[name] = True
        elif name and (equals or not following.startswith("-")):
            found.setdefault(name, []).append(value if equals else following)
    return found


def find_settings(start: Path) -> tuple[Path | None, dict[str, Any]]:
    """The nearest settings, looking upwards as far as the root of the repository."""
    for folder in (start, *start.parents):
        found = [(file, table) for file in (folder / "tokcheck.toml", folder / "pyproject.toml")
                 if (table := _read_table(file)) is not None]  # fmt: skip
        if len(found) == 2:
            raise UsageError(f"{found[0][0]} and [tool.tokcheck] of {found[1][0]} both hold settings. Keep one.")
        for file, table in found:
            if not isinstance(table, dict):
                raise UsageError(f"{file}: tool.tokcheck must be a table.")
            return file, {key.replace("_", "-"): value for key, value in table.items()}
        if (folder / ".git").exists():
            break
    return None, {}


def _read_table(file: Path) -> Any:
    if not file.is_file():
        return None
    ours = file.name == "tokcheck.toml"
    if not ours and not re.search(r"tool\.tokcheck|\[tool\]", read_user_file(file, errors="replace")):
        return None  # Someone else's file, whose faults are not ours to report.
    text = read_user_file(file)
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file} cannot be read as TOML: {error}") from None
    tool = document.get("tool")
    nested = tool.get("tokcheck") if isinstance(tool, dict) else None
    if ours and nested is not None and len(document) == 1:
        return nested
    return document if ours else nested


def _is_given(value: Any) -> bool:
    return bool(value) if isinstance(value, list | tuple) else value is not None


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _value(setting: Setting, value: Any, place: Place) -> Any:
    if setting.repeatable:
        return tuple(_single(setting, item, place) for item in _items(value))
    return _single(setting, value, place)


def _single(setting: Setting, value: Any, place: Place) -> Any:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    value = value.item() if type(value).__module__ == "numpy" and not value.shape else value
    try:
        # Not strict, since a flag gives a number as text.
        return setting.resolve(msgspec.convert(value, setting.shape, strict=False), place)
    except UsageError:
        raise
    except BadRequest as error:
        raise UsageError(f"{place.name} must be {setting.wanted}. {error}.") from None
    except ValueError:
        shown = f", not {value!r}" if setting.is_flag and not setting.secret else ""
        raise UsageError(f"{place.name} must be {setting.wanted}{shown}.") from None


def _expanded(text: str, file: Path | None) -> str:
    for name in re.findall(r"\$\{(\w+)\}", text):
        if not os.environ.get(name):
            raise UsageError(f'{file}: "endpoint-headers" uses the environment variable {name}, which is not set.')
        text = text.replace(f"${{{name}}}", os.environ[name].strip())
    return text
