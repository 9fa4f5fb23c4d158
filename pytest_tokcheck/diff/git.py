"""A git revision's files, written out as they would be checked out. Nothing is read from the working tree."""

import os
import subprocess
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from pytest_tokcheck.core.errors import UsageError
from pytest_tokcheck.diff.stored_files import LFS_POINTER
from pytest_tokcheck.files.read_files import WEIGHTS, read_by_consumers

_LINK, _SUBMODULE = "120000", "160000"
_MOST_LINKS = 40


def git(folder: Path, *arguments: str) -> bytes | None:
    try:
        done = subprocess.run(["git", "-C", folder, *arguments], capture_output=True, check=False)
    except FileNotFoundError:
        return None
    return None if done.returncode else done.stdout


def commit_of(folder: Path, revision: str) -> str | None:
    found = git(folder, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
    return found.decode().strip() if found else None


def _names(output: bytes | None) -> list[str]:
    return [os.fsdecode(name) for name in (output or b"").split(b"\0") if name]


def root_of(folder: Path) -> Path | None:
    """By the same way as `folder` is named, where that passes through links."""
    top = git(folder, "rev-parse", "--show-toplevel")
    if top is None:
        return None
    real = Path(os.fsdecode(top.rstrip(b"\n")))
    return next((each for each in reversed((folder, *folder.parents)) if each.resolve() == real), real)


def ignored_in(root: Path) -> frozenset[Path]:
    listed = git(root, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    return frozenset(root / name for name in _names(listed))


class _Blob(NamedTuple):
    repository: Path
    mode: str
    id: str


class Revision:
    """Paths are those of the working tree. Each stands for what the revision has in that place."""

    def __init__(self, root: Path, commit: str, scratch: Path) -> None:
        self.root = root
        self.ignored = ignored_in(root)
        self._scratch = scratch
        self._blobs: dict[Path, _Blob] = {}
        self._children: dict[Path, set[Path]] = {}
        self._add_tree(root, commit)

    def _add_tree(self, repository: Path, commit: str) -> None:
        for entry in _names(git(repository, "ls-tree", "-r", "-z", "--full-tree", commit)):
            facts, _, name = entry.partition("\t")
            mode, _, blob_id = facts.split()
            path = repository / name
            if mode == _SUBMODULE:
                self._add_tree(path, blob_id)
                continue
            self._blobs[path] = _Blob(repository, mode, blob_id)
            while path != self.root and path not in self._children.setdefault(path.parent, set()):
                self._children[path.parent].add(path)
                path = path.parent

    def has(self, path: Path) -> bool:
        target = self._followed(path)
        return target in self._blobs or target in self._children or self._is_unversioned(target)

    def text(self, path: Path) -> bytes | None:
        blob = self._blobs.get(self._followed(path))
        return blob and git(blob.repository, "cat-file", "blob", blob.id)

    def copy_of(self, path: Path) -> Path:
        """Where `export` puts it."""
        return self._scratch / path.relative_to(self.root) if path.is_relative_to(self.root) else path

    def export(self, path: Path) -> Path:
        """A file with those beside it, or a folder. What git does not keep is the same for each revision."""
        target = self._followed(path)
        if self._is_unversioned(target):
            return target
        is_file = target in self._blobs
        folder = path.parent if is_file else path
        files = dict(self._files_in(self._followed(folder), PurePosixPath(), depth=2 if is_file else 8))
        wanted = read_by_consumers(files, lambda name: (self.text(files[name]) or b"").decode(errors="replace"))
        wanted += ["README.md", "trainer_state.json", "training_args.bin"]
        for name in dict.fromkeys((*wanted, path.name) if is_file else wanted):
            # Of the weights, only a GGUF file that may be a model is read.
            is_read = name == path.name if is_file else name.lower().endswith(".gguf")
            if name in files:
                self._write(files[name], self.copy_of(folder) / name, whole=is_read or not WEIGHTS.search(name))
        return self.copy_of(path)

    def _is_unversioned(self, target: Path) -> bool:
        if target in self._blobs or target in self._children:
            return False
        is_outside = not target.is_relative_to(self.root) or not self.ignored.isdisjoint((target, *target.parents))
        return is_outside and os.path.exists(target)  # noqa: PTH110 (Path's raises on a long name)

    def _followed(self, path: Path) -> Path:
        """Through the links that the revision has."""
        for _ in range(_MOST_LINKS):
            places = reversed((path, *path.parents))
            link = next((each for each in places if each in self._blobs and self._blobs[each].mode == _LINK), None)
            if link is None:
                break
            blob = self._blobs[link]
            target = os.fsdecode(git(blob.repository, "cat-file", "blob", blob.id) or b"")
            path = Path(os.path.normpath(link.parent / target / path.relative_to(link)))
        return path

    def _files_in(self, folder: Path, name: PurePosixPath, depth: int) -> Iterator[tuple[str, Path]]:
        for child in sorted(self._children.get(folder, ())):
            target = self._followed(child)
            if target not in self._children:
                yield str(name / child.name), target
            elif depth > 1 and not child.name.startswith(".") and not folder.is_relative_to(target):
                yield from self._files_in(target, name / child.name, depth - 1)

    def _write(self, target: Path, copy: Path, *, whole: bool) -> None:
        if os.path.lexists(copy):
            return
        copy.parent.mkdir(parents=True, exist_ok=True)
        if (blob := self._blobs.get(target)) is None:
            link = self._blobs.get(self.root / copy.relative_to(self._scratch))
            written = link and git(link.repository, "cat-file", "blob", link.id)
            copy.symlink_to(target if self._is_unversioned(target) or not written else os.fsdecode(written))
        elif not whole:
            copy.write_bytes(_pointer_to(blob))
        else:
            # With its filters, git gives the file behind an LFS pointer. Without the object, the pointer stands.
            filtered = ["--filters", f"--path={target.relative_to(blob.repository)}"]
            for how in (filtered, ["blob"]):
                with copy.open("wb") as file:
                    command = ["git", "-C", str(blob.repository), "cat-file", *how, blob.id]
                    if not subprocess.run(command, stdout=file, stderr=subprocess.DEVNULL, check=False).returncode:
                        return
            raise UsageError(f"git cannot read {target.name} of that revision. Fetch it first.")


def _pointer_to(blob: _Blob) -> bytes:
    """Weights are only compared, so a Git LFS pointer stands for them."""
    command = ["git", "-C", str(blob.repository), "cat-file", "blob", blob.id]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        start = process.stdout.read(1024)
        if LFS_POINTER.match(start):
            return start
        digest = sha256(start)
        while chunk := process.stdout.read(2**20):
            digest.update(chunk)
    return f"version https://git-lfs.github.com/spec/v1\noid sha256:{digest.hexdigest()}\n".encode()
