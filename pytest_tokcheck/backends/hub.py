"""Fetch single files of a Hub model. `snapshot_download` is not used: it fails behind some mirrors."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from textwrap import shorten
from urllib.parse import quote

import msgspec

from pytest_tokcheck.backends.private import hub_cache_folder
from pytest_tokcheck.core.errors import NotFound, Skip, first_line
from pytest_tokcheck.core.storage import write_atomically

MAX_UNASKED_DOWNLOAD = 2 * 2**30
OFFLINE = "HF_HUB_OFFLINE is set"
_OURS = "tokcheck"  # a folder in the cache of each repo
_TIMEOUT = 20  # seconds to wait for the list of files


@dataclass(frozen=True)
class HubRepo:
    id: str
    commit: str
    names: frozenset[str]
    fallback: str | None = None  # why the cache stands in for the Hub
    prefix: str = ""  # of a subfolder, with its slash. The names are without it.
    uncached: frozenset[str] = frozenset()  # the commit's other files, where the cache stands in

    def subfolder(self, path: str) -> "HubRepo":
        start = f"{path}/"

        def inside(names: frozenset[str]) -> frozenset[str]:
            return frozenset(name.removeprefix(start) for name in names if name.startswith(start))

        return replace(self, names=inside(self.names), uncached=inside(self.uncached), prefix=self.prefix + start)

    @property
    def root(self) -> Path:
        """Where its files are, once they are downloaded."""
        return hub_cache_folder(self.id) / "snapshots" / self.commit / self.prefix

    @property
    def own_cache(self) -> Path:
        """For the parts of its files that were read by range."""
        return hub_cache_folder(self.id) / _OURS / "parts" / self.commit / self.prefix

    @property
    def online(self) -> bool:
        return self.fallback is None

    def download(self, name: str, *, progress: bool = False) -> Path:
        from huggingface_hub import hf_hub_download

        try:
            with _quiet(progress):
                return Path(
                    hf_hub_download(self.id, self.prefix + name, revision=self.commit, local_files_only=not self.online)
                )
        except Exception as error:
            raise _explain(self.id, error) from None

    def cached(self, name: str) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(self.id, self.prefix + name, revision=self.commit)
        return Path(found) if isinstance(found, str) else None

    def read_range(self, name: str, start: int, length: int) -> bytes:
        """Skips if the server would send the whole file."""
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers

        if not self.online:
            raise Skip(f"{name} is not in the cache")
        url, session = hf_hub_url(self.id, self.prefix + name, revision=self.commit), get_session()
        options = {
            "headers": build_hf_headers() | {"Range": f"bytes={start}-{start + length - 1}"},
            "timeout": _TIMEOUT,
        }
        try:
            # The library's client is requests before version 1, and httpx after.
            opened = (
                session.stream("GET", url, **options)
                if callable(session.stream)
                else session.get(url, stream=True, **options)
            )
            with opened as response:
                if response.status_code != 206:
                    raise Skip(f"the Hub does not hand out a part of {name} (status {response.status_code})")
                return bytes(response.read() if hasattr(response, "read") else response.content)
        except Skip:
            raise
        except Exception as error:
            raise Skip(f"{name} cannot be fetched: {first_line(error)[:120]}") from None

    def size(self, name: str) -> int | None:
        if path := self.cached(name):
            return path.stat().st_size
        return getattr(self._metadata(name), "size", None)

    def checksum(self, name: str) -> str | None:
        """The SHA-256 of a file in large-file storage, and else its git blob id."""
        return getattr(self._metadata(name), "etag", None)

    def _metadata(self, name: str) -> object:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        try:
            return get_hf_file_metadata(hf_hub_url(self.id, self.prefix + name, revision=self.commit))
        except Exception:
            return None


class _Seen(msgspec.Struct):
    """What the Hub last said of a revision."""

    commit: str
    names: frozenset[str]


def find_repo(repo_id: str, revision: str | None) -> HubRepo:
    """Pin a revision to its commit. Without a connection, use what the cache has."""
    from huggingface_hub import HfApi

    label = f"{repo_id}@{revision}" if revision else repo_id
    try:
        with _quiet():
            info = HfApi().model_info(repo_id, revision=revision, timeout=_TIMEOUT)
    except Exception as error:
        if _status(error) not in (401, 403, 404) and (cached := _from_cache(repo_id, revision, _why_unreached(error))):
            return cached
        raise _explain(label, error) from None
    names = frozenset(file.rfilename for file in info.siblings or ())
    repo = HubRepo(repo_id, info.sha or revision or "main", names)
    _remember(repo, revision)
    return repo


def _reference(repo_id: str, revision: str | None) -> Path:
    return hub_cache_folder(repo_id) / "refs" / (revision or "main")


def _record(repo_id: str, revision: str | None) -> Path:
    return hub_cache_folder(repo_id) / _OURS / "refs" / quote(revision or "main", safe="")


def _remember(repo: HubRepo, revision: str | None) -> None:
    """In a record of our own: moving the cache's reference to a commit without weights would break offline loads."""
    with suppress(OSError):  # a read-only cache
        write_atomically(_record(repo.id, revision), msgspec.json.encode(_Seen(repo.commit, repo.names)))


def _last_seen(repo_id: str, revision: str | None) -> _Seen:
    """By us or by another program, whichever looked later."""
    reference, record = _reference(repo_id, revision), _record(repo_id, revision)
    theirs = _Seen(reference.read_text().strip() if reference.is_file() else revision or "main", frozenset())
    try:
        ours = msgspec.json.decode(record.read_bytes(), type=_Seen)
    except (OSError, msgspec.DecodeError):
        return theirs
    moved_since = reference.is_file() and reference.stat().st_mtime_ns > record.stat().st_mtime_ns
    return theirs if moved_since and theirs.commit != ours.commit else ours


def _why_unreached(error: Exception) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.OfflineModeIsEnabled):
        return OFFLINE
    return f"the Hub answered {status}" if (status := _status(error)) else "the Hub could not be reached"


def _from_cache(repo_id: str, revision: str | None, why: str) -> HubRepo | None:
    seen = _last_seen(repo_id, revision)
    repo = HubRepo(repo_id, seen.commit, frozenset(), why)
    names = frozenset(
        path.relative_to(folder).as_posix()
        for folder in (repo.root, repo.own_cache)
        for path in folder.rglob("*")
        if path.is_file() and (folder == repo.root or path.suffix.lower() == ".gguf")
    )
    return replace(repo, names=names, uncached=seen.names - names) if names else None


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _explain(label: str, error: Exception) -> NotFound:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        page = f"https://huggingface.co/{label.partition('@')[0]}"
        return NotFound(label, "is gated", f"accept its terms at {page}, then set HF_TOKEN or run: hf auth login")
    if isinstance(error, errors.RevisionNotFoundError):
        return NotFound(label, "names no revision of that model", "check the branch, tag or commit after the @")
    if isinstance(error, errors.HFValidationError) or _status(error) in (401, 403, 404):
        return NotFound(
            label,
            "is not a folder, and the Hub has no such model for you",
            "check the spelling; for a private or gated model, set HF_TOKEN or run: hf auth login",
        )
    return NotFound(
        label,
        f"is not a folder, is not in the cache, and cannot be fetched ({shorten(first_line(error), 120)})",
        "check the connection and HF_HUB_OFFLINE, or give a folder",
    )


@contextmanager
def _quiet(progress: bool = False) -> Iterator[None]:
    from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    logger = logging.getLogger("huggingface_hub")
    level, hide = logger.level, not progress and not are_progress_bars_disabled()
    logger.setLevel(logging.CRITICAL)
    if hide:
        disable_progress_bars()
    try:
        yield
    finally:
        logger.setLevel(level)
        if hide:
            enable_progress_bars()
