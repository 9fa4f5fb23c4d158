"""The files of one side of a comparison that a consumer reads, on disk or on the Hub."""

import filecmp
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from hashlib import file_digest
from pathlib import Path

from pytest_tokcheck.backends.hub import MAX_UNASKED_DOWNLOAD
from pytest_tokcheck.core.errors import Unusable
from pytest_tokcheck.core.storage import is_our_report
from pytest_tokcheck.files.folder import SHARD, Folder
from pytest_tokcheck.files.model_files import Files
from pytest_tokcheck.files.modelfile import instructions_in
from pytest_tokcheck.files.read_files import WEIGHTS, read_by_consumers

LFS_POINTER = re.compile(rb"version https://git-lfs\S+\r?\n(?:.*\n)*?oid sha256:([0-9a-f]{64})")
_BESIDE_A_GGUF = re.compile(r".*Modelfile.*|template|params|system|.*mmproj.*\.gguf", re.IGNORECASE)


@dataclass(frozen=True)
class StoredFile:
    folder: Folder
    name: str

    @property
    def path(self) -> Path:
        """Raises Unusable if it cannot be downloaded."""
        return self.folder.repo.download(self.name) if self.folder.repo else self.folder.root / self.name

    @property
    def is_remote(self) -> bool:
        """Whether it is weights that have not been downloaded."""
        repo = self.folder.repo
        return bool(repo and WEIGHTS.search(self.name) and not repo.cached(self.name))

    def stated_digest(self) -> str | None:
        """The SHA-256 that the Hub gives, or a Git LFS pointer."""
        if (repo := self.folder.repo) and self.is_remote:
            if len(digest := repo.checksum(self.name) or "") == 64:
                return digest
            if (repo.size(self.name) or MAX_UNASKED_DOWNLOAD) >= MAX_UNASKED_DOWNLOAD:
                raise Unusable(self.name, "has no checksum on the Hub", "download it")
        with self.path.open("rb") as file:
            pointer = LFS_POINTER.match(file.read(1024))
        return pointer[1].decode() if pointer else None

    def digest(self) -> str:
        with self.path.open("rb") as file:
            return file_digest(file, "sha256").hexdigest()


def have_equal_bytes(first: StoredFile, second: StoredFile) -> bool:
    """False where that cannot be shown."""
    if first.folder.repo and (first.folder.repo, first.name) == (second.folder.repo, second.name):
        return True
    try:
        stated = first.stated_digest(), second.stated_digest()
        if any(stated):
            return (stated[0] or first.digest()) == (stated[1] or second.digest())
        filecmp.clear_cache()
        return first.path.samefile(second.path) or filecmp.cmp(first.path, second.path, shallow=False)
    except (OSError, Unusable):
        paths = first.folder.root / first.name, second.folder.root / second.name
        # Links to nothing, as git-annex leaves them.
        return all(path.is_symlink() for path in paths) and paths[0].readlink() == paths[1].readlink()


def stored_files(files: Files, left_out: Collection[Path]) -> dict[str, StoredFile]:
    """By their names. A GGUF file that is named alone has a fixed one, so that two such files are compared."""
    given = files.given
    if files.is_bare_template:
        return {}
    names = set(given.repo.names | given.repo.uncached) if given.repo else set(_walk(given.root, left_out))
    alone = next(iter(given.names)) if files.source.names_a_file else None

    def read_text(name: str) -> str:
        with suppress(OSError, Unusable):
            return StoredFile(given, name).path.read_text(errors="replace")
        return ""

    kept = _with_a_gguf(alone, names, read_text) if alone else read_by_consumers(names, read_text)
    return {"the GGUF file" if name == alone else name: StoredFile(given, name) for name in kept}


def _with_a_gguf(gguf: str, names: Collection[str], read_text: Callable[[str], str]) -> list[str]:
    shards = [name for name in names if SHARD.sub("", name) == SHARD.sub("", gguf)]
    beside = [name for name in names if "/" not in name and _BESIDE_A_GGUF.fullmatch(name)]
    instructions = (each for name in beside if "Modelfile" in name for each in instructions_in(read_text(name)))
    adapters = {os.path.normpath(value) for name, value in instructions if name == "adapter"}
    adapted = [name for name in names if name in adapters or os.path.dirname(name) in adapters]  # noqa: PTH120
    return sorted({gguf, *shards, *beside, *adapted})


def _walk(root: Path, left_out: Collection[Path]) -> Iterator[str]:
    for parent, folders, names in os.walk(root, followlinks=True):
        here = Path(parent)
        above = {folder.resolve() for folder in (here, *here.parents)}
        inner = [here / name for name in folders if not name.startswith(".") and here / name not in left_out]
        folders[:] = [path.name for path in inner if path.resolve() not in above and not (path / "pyvenv.cfg").exists()]
        for path in (here / name for name in names):
            if path not in left_out and not (path.suffix == ".json" and is_our_report(path)):
                yield path.relative_to(root).as_posix()
