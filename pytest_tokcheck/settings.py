"""Read the settings file, lay the flags over it, and check both."""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pytest_tokcheck.errors import UsageError
from pytest_tokcheck.options import ENDPOINT_KINDS, FLAGS, Flag, Options
from pytest_tokcheck.sources import locate, name_sources, parse_source
from pytest_tokcheck.storage import read_user_file

REPORT_ENDINGS = (".json", ".md", ".html")
_NEED_TRUST = ("code", "trust-remote-code", "report", "against", "endpoint", "endpoint-headers")


def _list_of(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(test, value))


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value)


def _is_json(value: Any) -> bool:
    try:
        json.dumps(value)
    except TypeError:  # TOML has dates
        return False
    return True


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return _is_text(value.get("role")) and isinstance(value.get("content", ""), str | list | dict) and _is_json(value)


def _is_folder_name(value: Any) -> bool:
    return isinstance(value, str) and re.fullmatch(r"\w[\w.+-]*", value) is not None


# The settings that have no flag: a test of the value, and what to say when it fails.
_SETTINGS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "texts": (_list_of(lambda text: isinstance(text, str)), "a list of strings"),
    "chats": (
        _list_of(lambda chat: bool(chat) and _list_of(_is_message)(chat)),
        'a list of chats, each a list of messages such as { role = "user", content = "Hi" }',
    ),
    "endpoint-model": (_is_text, "the model's name on the server"),
    "endpoint-timeout": (lambda value: type(value) in (int, float) and value > 0, "a number of seconds"),
    "endpoint-headers": (
        lambda table: isinstance(table, dict) and all(map(_is_text, table.values())),
        'a table of strings, such as { x-api-key = "${MY_KEY}" }',
    ),
    "max-length": (lambda value: type(value) is int and value > 0, "a whole number of tokens"),
    "stop-strings": (_list_of(_is_text), "a list of strings, none empty"),
    "template-arguments": (
        lambda table: isinstance(table, dict) and _is_json(table) and "messages" not in table,
        "a table such as { enable_thinking = false }, with dates in quotes and without messages",
    ),
    "accept": (
        lambda table: isinstance(table, dict) and all(isinstance(r, str) and r.strip() for _, r in _flatten(table)),
        'a table that gives each check id a reason, such as { "tokens.pad" = "we never batch" }',
    ),
    "names": (
        lambda table: isinstance(table, dict) and all(map(_is_folder_name, table.values())),
        'a table of plain folder names, such as { "./out" = "my-model" }',
    ),
}


def load_options(flags: Mapping[str, Any], start: Path, *, wary: Callable[[str], None] | None = None) -> Options:
    """`flags` maps each flag's name to its value, or to None. `start` is the folder that the user is in.

    With `wary`, settings that come with the model may not run code, write files or send requests, and it is told of
    each one.
    """
    file, settings = find_settings(start)
    home = file.parent if file else start
    if wary and _come_with_the_model(home, flags.get("model"), start):
        for name in _NEED_TRUST:
            if settings.pop(name, None) and not flags.get(name):
                wary(
                    f'"{name}" in {file} is ignored, since that file comes with the model. Use a flag, '
                    f"or settings of your own."
                )
    given = {}  # name: (value, the folder that its paths start from, its name in messages)
    for flag in FLAGS:
        if flags.get(flag.name) not in (None, False, []) or type(flags.get(flag.name)) is int:
            given[flag.name] = (flags[flag.name], start, f"--tokcheck-{flag.name}")
        elif flag.name in settings:
            given[flag.name] = (settings[flag.name], home, f'{file}: "{flag.name}"')
    if "model" not in given:
        return Options(home)

    values = {flag.attribute: _value(flag, *given[flag.name]) for flag in FLAGS if flag.name in given}
    values["models"] = name_sources(values.pop("model"), given["model"][1], settings.get("names", {}))
    if values.get("base", "none") != "none":
        values["base"] = parse_source(values["base"], given["base"][1])
    if "endpoint" in values:
        if len(values["models"]) > 1:
            raise UsageError("an endpoint serves one model, and several are named. Check each in a run of its own.")
        values["endpoint_headers"] = {
            name: _expanded(text, file) for name, text in settings.get("endpoint-headers", {}).items()
        }
        values |= {
            key.replace("-", "_"): settings[key] for key in ("endpoint-model", "endpoint-timeout") if key in settings
        }
    return Options(
        home,
        **values,
        snapshot_update=bool(flags.get("snapshot-update")),
        max_length=settings.get("max-length"),
        texts=tuple(settings.get("texts", ())),
        chats=tuple(settings.get("chats", ())),
        stop_strings=tuple(settings.get("stop-strings", ())),
        template_arguments=settings.get("template-arguments", {}),
        accept=dict(_flatten(settings.get("accept", {}))),
    )


def _come_with_the_model(home: Path, labels: list[str] | None, start: Path) -> bool:
    folders = [path.resolve() for label in labels or () if (path := parse_source(label, start).path)]
    return not labels or any(f.is_relative_to(home.resolve()) or home.resolve().is_relative_to(f) for f in folders)


def find_settings(start: Path) -> tuple[Path | None, dict[str, Any]]:
    """The nearest settings, looking upwards as far as the root of the repository."""
    for folder in (start, *start.parents):
        found = [(file, table) for file in (folder / "tokcheck.toml", folder / "pyproject.toml")
                 if (table := _read_table(file)) is not None]  # fmt: skip
        if len(found) == 2:
            raise UsageError(f"{found[0][0]} and [tool.tokcheck] of {found[1][0]} both hold settings. Keep one.")
        if found:
            return found[0][0], _checked(*found[0])
        if (folder / ".git").exists():
            break
    return None, {}


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f' Did you mean "{close[0]}"?' if close else ""


def _read_table(file: Path) -> Any:
    if not file.is_file():
        return None
    ours = file.name == "tokcheck.toml"
    if not ours and not re.search(rb"tool\.tokcheck|\[tool\]", file.read_bytes().replace(b"\0", b"")):  # UTF-16 too
        return None  # Someone else's file, whose faults are not ours to report.
    try:
        document = tomllib.loads(read_user_file(file))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file} cannot be read as TOML: {error}") from None
    tool = document.get("tool")
    nested = tool.get("tokcheck") if isinstance(tool, dict) else None
    if ours and nested is not None and len(document) == 1:
        return nested
    return document if ours else nested


def _checked(file: Path, table: Any) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise UsageError(f"{file}: tool.tokcheck must be a table.")
    known = [*(flag.name for flag in FLAGS), *_SETTINGS]
    settings = {key.replace("_", "-"): value for key, value in table.items()}
    for key, value in settings.items():
        if key not in known:
            raise UsageError(f'{file}: there is no setting "{key}".{suggestion(key.lower(), known)}')
        if key in _SETTINGS and not _SETTINGS[key][0](value):
            raise UsageError(f'{file}: "{key}" must be {_SETTINGS[key][1]}.')
    return settings


def _flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads an unquoted check id as nested tables."""
    for key, value in table.items():
        if isinstance(value, dict) and value:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _value(flag: Flag, value: Any, folder: Path, where: str) -> Any:
    if flag.repeatable:
        return tuple(_single(flag, item, folder, where) for item in (value if isinstance(value, list) else [value]))
    return _single(flag, value, folder, where)


def _single(flag: Flag, value: Any, folder: Path, where: str) -> Any:
    def reject(wanted: str) -> UsageError:
        return UsageError(f"{where} must be {wanted}, not {value!r}.")

    if flag.kind == "switch":
        if not isinstance(value, bool):
            raise reject("true or false")
        return value
    if flag.kind == "integer":
        if not re.fullmatch(r"-?[0-9]+", str(value)):
            raise reject("a whole number")
        return int(value)
    if not _is_text(value):
        raise reject("a string that is not empty")
    if flag.choices and value not in flag.choices:
        raise reject(f"one of {', '.join(flag.choices)}")
    if flag.name == "device" and not re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]+)?", value):
        raise reject("auto, cpu, cuda, cuda:N or mps")
    if flag.name == "report" and (Path(value).suffix.lower() not in REPORT_ENDINGS or (folder / value).is_dir()):
        raise reject(f"a file that ends in {' or '.join(REPORT_ENDINGS)}")
    return _located(flag, value, folder, where)


def _located(flag: Flag, value: str, folder: Path, where: str) -> Any:
    """A value that names a file or a server, made independent of the current folder."""
    if flag.name == "against":
        return _against(value, folder, where)
    if flag.name == "endpoint":
        return _endpoint(value, where)
    if flag.kind != "file":
        return value
    path = folder / os.path.expanduser(value)  # noqa: PTH111 (Path's raises on "~x")
    if flag.name != "report" and not path.is_file():
        raise UsageError(f"{where}: there is no file {path}.")
    return path


def _against(value: str, folder: Path, where: str) -> Path | str:
    preset = value.removeprefix("keras:")
    path = locate(preset, folder)
    if preset != value:
        return str(path) if path.is_dir() else preset
    if not path.exists():
        raise UsageError(f"{where}: there is no file or folder {path}.")
    return path


def _endpoint(value: str, where: str) -> tuple[str, str]:
    """The value is not repeated in an error, since a URL can hold a key."""
    kind, _, target = value.partition("=")
    if kind not in ENDPOINT_KINDS or not target:
        raise UsageError(f"{where} must be KIND=TARGET, with one of these kinds: {', '.join(ENDPOINT_KINDS)}.")
    if kind.startswith("sagemaker-"):
        if not re.fullmatch(r"[A-Za-z0-9-]+(/[A-Za-z0-9-]+)?", target):
            raise UsageError(f"{where}: after {kind}= comes an endpoint's name, not a URL.")
    elif not re.fullmatch(r"https?://([^\s/]*@)?([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?([/?][!-~]*)?", target):
        raise UsageError(f"{where}: after {kind}= comes a URL, such as http://localhost:8000.")
    return kind, target


def _expanded(text: str, file: Path | None) -> str:
    for name in re.findall(r"\$\{(\w+)\}", text):
        if not os.environ.get(name):
            raise UsageError(f'{file}: "endpoint-headers" uses the environment variable {name}, which is not set.')
        text = text.replace(f"${{{name}}}", os.environ[name].strip())
    return text
