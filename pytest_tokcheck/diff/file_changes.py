"""Account for every changed byte: its value is equal as loaded, or it is a change."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any, NamedTuple

from pytest_tokcheck.core.display import common_length, contrast, excerpt, listing, quote
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.core.secrets import HIDDEN, is_secret_name, without_secrets
from pytest_tokcheck.diff.loaded_values import Code, holds_the_chat_template, loaded
from pytest_tokcheck.diff.stored_files import StoredFile, have_equal_bytes, stored_files
from pytest_tokcheck.files.model_files import TEMPLATE_HOLDERS, Files, templates_in
from pytest_tokcheck.files.read_files import WEIGHTS
from pytest_tokcheck.reports.comparison import Change, Example

TEMPLATE = "the chat template"  # among the names that another change explains
_MOST = 8  # keys, or edits of a text
_MOST_PIECES = 20_000  # Aligning more takes minutes.
_ABSENT = object()


class _Difference(NamedTuple):
    path: tuple[str, ...]
    old: Any
    new: Any


def file_changes(old: Files, new: Files, explained: Collection[str], left_out: Collection[Path]) -> Iterator[Change]:
    """`explained` are the keys and files for which a change of behaviour has been found already."""
    yield from _of_templates(old, new, explained)
    yield from _of_folders(old, new, explained, left_out)
    if not old.is_bare_template and not new.is_bare_template:
        yield from _of_the_card(old, new)
        if old.is_adapter and new.is_adapter:
            yield from _of_bases(old, new, explained, left_out)


def _of_bases(old: Files, new: Files, explained: Collection[str], left_out: Collection[Path]) -> Iterator[Change]:
    bases = []
    for files in (old, new):
        with suppress(Skip):
            bases.append(files.base)
    if len(bases) == 1:
        yield Change("Only one side's base model can be read")
    elif bases and bases[0].source != bases[1].source:
        for change in file_changes(bases[0], bases[1], explained, left_out):
            yield replace(change, title=f"In the base: {change.title}")


def _of_the_card(old: Files, new: Files) -> Iterator[Change]:
    """pipeline() and the Hub's servers take a model's task and library from it."""
    for key in ("pipeline_tag", "library_name"):
        if old.card.get(key) != new.card.get(key) and "README.md" in old.folder and "README.md" in new.folder:
            yield from _described(
                "README.md", [_Difference((key,), old.card.get(key, _ABSENT), new.card.get(key, _ABSENT))]
            )


def _template_readers(files: Files) -> dict[str, tuple[str, dict[str, Code]]]:
    """For each file that a consumer may prefer, the file and the templates that it then gets."""
    own = [] if files.is_bare_template or files.gguf else templates_in(files.folder)
    tested = files.templates[:1] if files.options.template or files.is_bare_template else []
    used = {"tested": [*tested, *own], "": own}
    used |= {holder: [*(copy for copy in own if copy.file == holder), *own] for holder in TEMPLATE_HOLDERS}
    return {
        reader: (copies[0].file, {name: Code.of_template(source) for name, source in copies[0].sources.items()})
        for reader, copies in used.items()
        if copies
    }


def _of_templates(old: Files, new: Files, explained: Collection[str]) -> Iterator[Change]:
    before, after, seen = _template_readers(old), _template_readers(new), set()
    for reader in before | after:
        (old_file, olds), (new_file, news) = (side.get(reader, ("", {})) for side in (before, after))
        for name in olds | news:
            first, second = olds.get(name), news.get(name)
            trees = first and first.tree, second and second.tree
            if trees[0] == trees[1] or trees in seen:
                continue
            seen.add(trees)
            what = f"The template {'' if name == 'default' else f'{quote(name)} '}in {new_file or old_file}"
            if first and second:
                is_in_use = reader == "tested" and name == "default"
                yield _of_code(f"{what} changed", first, second, is_in_use=is_in_use)
            elif TEMPLATE not in explained or name != "default":
                yield Change(f"{what} was {'removed' if first else 'added'}")


def _of_code(title: str, old: Code, new: Code, *, is_in_use: bool) -> Change:
    return Change(title, lines=_edits(old.source, new.source), explains=(TEMPLATE,) if is_in_use else ())


def _of_folders(old: Files, new: Files, explained: Collection[str], left_out: Collection[Path]) -> Iterator[Change]:
    before, after = stored_files(old, left_out), stored_files(new, left_out)
    wholes: dict[str, list[str]] = {"deleted": [], "added": [], "changed": []}
    for name in sorted(before | after):
        first, second = before.get(name), after.get(name)
        if holds_the_chat_template(name) or (first and second and have_equal_bytes(first, second)):
            continue
        values = _loaded_or_none(first), _loaded_or_none(second)
        if first and second and None not in values:
            found = [each for each in _differences((), *values) if {name, *each.path[:2]}.isdisjoint(explained)]
            yield from _described(second.name, found)
        elif not (name in TEMPLATE_HOLDERS and {} in values):
            wholes["changed" if first and second else "deleted" if first else "added"].append(name)
    for verb, names in wholes.items():
        weights = [name for name in names if WEIGHTS.search(name)]
        for kind, own in (("Files", [name for name in names if name not in weights]), ("Weights", weights)):
            if own:
                yield Change(f"{kind} {verb}: {listing(own, 12)}")


def _loaded_or_none(file: StoredFile | None) -> Any:
    try:
        return file and loaded(file)
    except Exception:  # What does not load has changed.
        return None


def _differences(path: tuple[str, ...], old: Any, new: Any) -> Iterator[_Difference]:
    """1, 1.0 and true differ, as they do for a config's validation."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _differences((*path, str(key)), old.get(key, _ABSENT), new.get(key, _ABSENT))
    elif _spelled(old) != _spelled(new):
        yield _Difference(path, old, new)


def _spelled(value: Any) -> str:
    if isinstance(value, list):
        with suppress(TypeError):
            return json.dumps(value, sort_keys=True)
    return value.tree if isinstance(value, Code) else repr(value)


def _described(file: str, differences: list[_Difference]) -> Iterator[Change]:
    values = []
    for path, old, new in differences:
        if isinstance(old, Code) and isinstance(new, Code):
            title = " ".join((file, "changed", *path))
            yield _of_code(title, old, new, is_in_use=path == ("tokenizer.chat_template",))
        else:
            values.append(_Difference(path, old, new))
    if values:
        olds = "\n".join(_shown(path, old, new) for path, old, new in values[:_MOST])
        news = "\n".join(_shown(path, new, old) for path, old, new in values[:_MOST])
        keys = dict.fromkeys(filter(None, (".".join(each.path[:2]) for each in values)))
        yield Change(f"{file} changed {listing(keys)}".strip(), [Example("", olds, news)])


def _shown(path: tuple[str, ...], value: Any, other: Any) -> str:
    key = ".".join(path) or "its content"
    if value is _ABSENT:
        return f"{key} not set"
    if any(map(is_secret_name, path)):
        return f"{key} = {HIDDEN}"
    text, others = (_as_json(each) for each in (value, None if other is _ABSENT else other))
    start = max(0, common_length(text, others) - 30) if len(text) > 120 else 0
    return f"{key} = {'... ' * bool(start)}{text[start : start + 120]}{' ...' * bool(text[start + 120 :])}"


def _as_json(value: Any) -> str:
    def plain(each: Any) -> Any:
        if isinstance(each, dict):
            return {str(k): HIDDEN if is_secret_name(str(k)) else plain(v) for k, v in each.items()}
        if isinstance(each, list):
            return list(map(plain, each))
        return (
            each.source if isinstance(each, Code) else each if isinstance(each, str | int | float | None) else str(each)
        )

    return without_secrets(quote(plain(value)))


def _edits(old: str, new: str) -> list[Example]:
    """Many templates are one line, so a text is also cut after each tag."""
    before, after = (re.findall(r".*?(?:%\}|\}\}|#\}|\n|\Z)", without_secrets(text)) for text in (old, new))
    if len(before) + len(after) > _MOST_PIECES:
        return [Example(f"line {new.count(chr(10), 0, common_length(old, new)) + 1}", *contrast(old, new))]
    edits = []
    for kind, a, b, c, d in SequenceMatcher(None, before, after, autojunk=False).get_opcodes():
        if kind != "equal":
            went, came = "".join(before[a:b]), "".join(after[c:d])
            shown = contrast(went, came) if went and came else (went and excerpt(went), came and excerpt(came))
            edits.append(Example(f"line {''.join(after[:c]).count(chr(10)) + 1}", *shown))
    return edits[:_MOST]
