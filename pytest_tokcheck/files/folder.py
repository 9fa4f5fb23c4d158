"""A model's files, on disk or from the Hub, read with errors that name the file and the cause."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import msgspec

from pytest_tokcheck.backends.gguf_file import GgufFile
from pytest_tokcheck.backends.gguf_header import Header, read_header
from pytest_tokcheck.backends.gguf_remote import fetch_header
from pytest_tokcheck.backends.hub import HubRepo, find_repo
from pytest_tokcheck.config.sources import Source
from pytest_tokcheck.core.errors import NotFound, Unusable
from pytest_tokcheck.core.lazy import lazy
from pytest_tokcheck.core.scratch import scratch_folder

MAX_FILE_BYTES = 512 * 2**20
NAMED_TEMPLATES = "additional_chat_templates"
POOLING = "*Pooling/config.json"
VOCABULARIES = (
    "tokenizer.json",
    "*.model",
    "*.model.v*",
    "tekken*.json",
    "vocab*.json",
    "vocab*.txt",
    "*.tiktoken",
    "*.spm",
)
MISTRAL_FILES = ("tekken*.json", "*.model.v*")
CONFIGS = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
    "adapter_config.json",
)
SMALL_FILES = (
    *VOCABULARIES,
    *CONFIGS,
    "merges.txt",
    "bpe.codes",
    "normalizer.json",
    "preprocessor_config.json",
    "processor_config.json",
    "README.md",
    "Modelfile",
    "chat_template.jinja",
    f"{NAMED_TEMPLATES}/*.jinja",
    "*.index.json",
    "modules.json",
    "router_config.json",
    "genai_config.json",
    "sentence_*_config.json",
    "config_sentence_transformers.json",
    POOLING,
)
GGUFS = ("*.gguf", "*.GGUF")
SHARD = re.compile(r"-(\d{5})-of-(\d{5})")
RESTORE = "restore the file from version control, or download it again"


class Folder:
    gguf_name = ""  # of the file that is the model, if one is

    def __init__(self, root: Path, names: Iterable[str], repo: HubRepo | None = None) -> None:
        self.root = root
        self.names = frozenset(names)
        self.repo = repo
        self._parsed: dict[str, dict[str, Any]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def matching(self, *patterns: str) -> list[str]:
        return _matching(self.names, patterns)

    @property
    def location(self) -> tuple[str, str | None]:
        """The name and revision that `from_pretrained` takes."""
        return (self.repo.id, self.repo.commit) if self.repo and not self.repo.prefix else (str(self.root), None)

    @lazy
    def ggufs(self) -> list[str]:
        """Those that hold a model, and those that cannot be read, which may."""
        return self.models_among(self.matching(*GGUFS))

    def models_among(self, ggufs: Iterable[str]) -> list[str]:
        models = []
        for name in ggufs:
            if (shard := SHARD.search(name)) and name.replace(shard[0], f"-00001-of-{shard[2]}") in models:
                continue
            try:
                is_of_a_model = self.gguf_header(name)[1].is_of_a_model
            except Unusable:  # Only its name can tell then.
                is_of_a_model = not Path(name).name.lower().startswith(("mmproj", "imatrix"))
            if is_of_a_model:
                models.append(name)
        return models

    def gguf(self, name: str) -> GgufFile:
        """Raises Unusable, also if a later shard is missing."""
        file = GgufFile(*self.gguf_header(name))
        if (shard := SHARD.search(name)) and int(shard[1]) == 1:
            for number in range(2, int(shard[2]) + 1):
                later = name.replace(shard[0], f"-{number:05}-of-{shard[2]}")
                if not self.repo:
                    read_header(self.root / later)
                elif later not in self.repo.names | self.repo.uncached:
                    raise Unusable(later, "is missing", "upload it")
        return file

    def gguf_header(self, name: str) -> tuple[Path, Header]:
        if self.repo:
            return fetch_header(self.repo, name)
        inspect_file(self.root / name, name)
        return self.root / name, read_header(self.root / name)

    def subfolder(self, path: str) -> "Folder":
        if self.repo:
            return _fetch(self.repo.subfolder(path), with_code=False)
        if not (self.root / path).is_dir():
            raise Unusable(f"The folder {path}", "is named in the configs, and is missing", "restore it")
        return _listed(self.root / path, path)

    def text(self, name: str) -> str:
        return read_text(self.root / name, name)

    def json(self, name: str) -> dict[str, Any]:
        """The file's object; an empty one if there is no such file."""
        if name == "tokenizer.json" and name in self and name not in self._parsed:
            with suppress(OSError, msgspec.MsgspecError, ValueError, RecursionError):  # The slow way names the damage.
                self._parsed[name] = msgspec.json.decode((self.root / name).read_bytes(), type=dict)
        if name not in self._parsed:
            self._parsed[name] = _parse_object(self.text(name), name) if name in self else {}
        return self._parsed[name]

    @contextmanager
    def scratch_copy(self) -> Iterator[Path]:
        """A copy of the small files, to try a change on."""
        with scratch_folder() as scratch:
            for name in self.matching(*SMALL_FILES, "*.py"):
                (scratch / name).parent.mkdir(exist_ok=True)
                if os.access(self.root / name, os.R_OK):
                    shutil.copyfile(self.root / name, scratch / name)
                elif not self.repo:  # The copy is damaged in the same way.
                    (scratch / name).symlink_to(self.root.absolute() / name)
            yield scratch


def open_folder(source: Source, *, with_code: bool = False, repo: HubRepo | None = None) -> Folder:
    """For a GGUF file, a folder that lists it alone."""
    if source.repo:
        repo = repo or _inside(find_repo(source.repo, source.revision), source)
        return _fetch_gguf(repo, Path(source.inside).name) if _is_gguf(source.inside) else _fetch(repo, with_code)
    path = source.path
    assert path
    if not os.path.exists(path):  # noqa: PTH110 (Path's raises on a long name)
        raise NotFound(source.label, f"does not exist ({path})", "give a folder, a .gguf or .jinja file, or a Hub id")
    if path.is_file() and (path.suffix == ".jinja" or _is_gguf(path.name)):
        return Folder(path.parent, [path.name] * _is_gguf(path.name))
    if path.is_file():
        raise NotFound(source.label, "is a file, and no .jinja template or .gguf model", "give the model's folder")
    return _listed(path, source.label)


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def _listed(path: Path, label: str) -> Folder:
    try:
        files = [*path.iterdir(), *path.glob(f"{NAMED_TEMPLATES}/*"), *path.glob(POOLING)]
        files += [file for pattern in GGUFS for file in path.glob(f"*/{pattern}")]
    except OSError as error:
        raise NotFound(label, f"cannot be listed: {error.strerror}", "check its permissions") from None
    return Folder(path, (file.relative_to(path).as_posix() for file in files if not file.is_dir()))


def _inside(repo: HubRepo, source: Source) -> HubRepo:
    if not source.inside:
        return repo
    if not any(f"{name}/".startswith(f"{source.inside}/") for name in repo.names):
        raise NotFound(source.label, f"is not a folder, and {repo.id} has no {source.inside}", "check the spelling")
    folder = source.inside.rpartition("/")[0] if _is_gguf(source.inside) else source.inside
    return repo.subfolder(folder) if folder else repo


def _fetch(repo: HubRepo, with_code: bool) -> Folder:
    label = f"{repo.id}/{repo.prefix}".rstrip("/")
    wanted = _matching(repo.names, (*SMALL_FILES, *(["*.py"] if with_code else [])))
    has_ggufs = _matching(repo.names, (*GGUFS, *(f"*/{pattern}" for pattern in GGUFS)))
    if missing := _matching(repo.uncached, SMALL_FILES):
        problem = f"is cached without its {missing[0]} at commit {repo.commit[:12]}, and {repo.fallback}"
        raise NotFound(label, problem, "run again when the Hub answers")
    inner = [name.rpartition("/")[0] for name in sorted(repo.names) if name.endswith("/tokenizer_config.json")]
    if inner and not _matching(wanted, (*VOCABULARIES, "adapter_config.json", "modules.json")):
        raise NotFound(label, "holds no tokenizer at its top", f"name a part of it, such as {label}/{inner[0]}")
    if not wanted and not has_ggufs:
        raise NotFound(label, "holds no tokenizer or config file", "give the model that it was made from")
    for name in wanted:
        repo.download(name)
    return Folder(repo.root, repo.names, repo)


def _fetch_gguf(repo: HubRepo, name: str) -> Folder:
    if "Modelfile" in repo.names:
        repo.download("Modelfile")
    return Folder(repo.root, [name], repo)


def _matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    """In the order of the patterns. A star does not cross into a subfolder."""
    ordered = sorted(name for name in names if not name.startswith("."))
    found = (name for p in patterns for name in ordered if fnmatch(name, p) and name.count("/") == p.count("/"))
    return list(dict.fromkeys(found))


def inspect_file(path: Path, name: str) -> None:
    """Raise Unusable for a file that is a stand-in for the real one."""
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            start = file.read(256)
    except OSError as error:
        problem = (
            "is a link to nothing" if path.is_symlink() and not path.exists() else f"cannot be read: {error.strerror}"
        )
        raise Unusable(name, problem, RESTORE) from None
    if start.startswith(b"version https://git-lfs"):
        raise Unusable(name, "is a Git LFS pointer, not the file itself", "run: git lfs install && git lfs pull")
    if size <= len(start) and not start.strip():
        raise Unusable(name, "is empty", RESTORE)
    if re.match(rb"\s*<(!doctype html|html)", start, re.IGNORECASE):
        raise Unusable(name, "is a web page, not the file itself", "download it again, from its raw link")


def read_text(path: Path, name: str) -> str:
    """Read as transformers does: strict UTF-8, with every line ending made a newline."""
    inspect_file(path, name)
    if path.stat().st_size > MAX_FILE_BYTES:
        raise Unusable(name, f"is larger than the limit of {MAX_FILE_BYTES >> 20} MiB", RESTORE)
    try:
        data = path.read_bytes()  # Text mode takes three times as long.
        return (data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data).decode()
    except UnicodeDecodeError as error:
        if error.reason == "unexpected end of data":
            raise Unusable(name, "is cut short, inside a character", RESTORE) from None
        line = error.object.count(b"\n", 0, error.start) + 1
        kind = (
            "UTF-16, not UTF-8" if json.detect_encoding(error.object) == "utf-16" else f"not UTF-8 (byte {error.start})"
        )
        raise Unusable(name, f"is {kind}", "save it as UTF-8", line) from None


def _parse_object(text: str, name: str) -> dict[str, Any]:
    if text.startswith("\ufeff"):
        raise Unusable(name, "starts with a byte-order mark, which the loaders reject", "save it as UTF-8 without one")
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        if re.search(r"^<{7} ", text, re.MULTILINE):
            raise Unusable(name, "holds merge-conflict markers", "finish the merge", error.lineno) from None
        if error.msg != "Extra data" and (error.pos >= len(text.rstrip()) or not text.rstrip().endswith(("}", "]"))):
            raise Unusable(
                name, f"is cut short: its JSON breaks off at line {error.lineno}", RESTORE, error.lineno
            ) from None
        problem = f"is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}"
        raise Unusable(name, problem, f"correct line {error.lineno}, or restore the file", error.lineno) from None
    except (RecursionError, ValueError):
        raise Unusable(name, "is nested too deeply, or holds too long a number, for a JSON parser", RESTORE) from None
    if not isinstance(value, dict):
        raise Unusable(name, f"holds a JSON {type(value).__name__}, not an object", RESTORE)
    return value
