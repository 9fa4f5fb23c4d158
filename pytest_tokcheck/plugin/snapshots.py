"""The bridge to syrupy, which counts and writes the snapshots, but is never allowed to delete one."""

import re
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import pytest
from syrupy.assertion import SnapshotAssertion
from syrupy.data import SnapshotCollections
from syrupy.extensions.amber.serializer import AmberDataSerializer
from syrupy.extensions.single_file import SingleFileSnapshotExtension, WriteMode
from syrupy.location import PyTestLocation

from pytest_tokcheck.backends.private import syrupy_session
from pytest_tokcheck.core.display import printable, quote
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.core.storage import write_atomically
from pytest_tokcheck.snapshots.document import header, line_diff

if TYPE_CHECKING:
    from pytest_tokcheck.model.model import Model


class _TextFile(SingleFileSnapshotExtension):
    _write_mode = WriteMode.TEXT
    file_extension = "snap"
    folder: Path

    @classmethod
    def dirname(cls, *, test_location: PyTestLocation) -> str:
        return str(cls.folder)

    @classmethod
    def matches_test_location(cls, *, test_location: PyTestLocation, snapshot_location: str) -> bool:
        return True

    def discover_snapshots(self, **_: Any) -> SnapshotCollections:
        """What syrupy discovers and no test used, it deletes: a README, or a skipped check's baseline."""
        return SnapshotCollections()

    @classmethod
    def write_snapshot_collection(cls, *, snapshot_collection: Any, **_: Any) -> None:
        write_atomically(Path(snapshot_collection.location), next(iter(snapshot_collection)).data)

    def diff_lines(self, serialized_data: Any, snapshot_data: Any) -> Any:
        """syrupy's own diff holds ANSI codes even when piped."""
        return iter(line_diff(str(snapshot_data).split("\n"), str(serialized_data).split("\n")))


class _StandIn(SimpleNamespace):
    """What syrupy reads of a test function."""

    __hash__ = object.__hash__  # type: ignore[assignment]


def assert_through_syrupy(item: pytest.Item, path: Path, text: str) -> None:
    """For a check's snapshot, which either matched or is to be recorded."""
    if syrupy_session(item.config) is None:
        return  # With syrupy turned off there is no --snapshot-update either.

    class CheckFile(_TextFile):
        folder = path.parent

        @classmethod
        def get_file_basename(cls, **_: Any) -> str:
            return path.stem

    # syrupy sweeps __snapshots__ beside a test's file, so the stand-in lies two levels down, where there is none.
    place = item.config.rootpath / "tokcheck" / path.parent.name / "checks"
    name = f"tokcheck_{path.stem.replace('-', '_')}"
    stand_in: Any = _StandIn(
        path=place, obj=assert_through_syrupy, name=name, nodeid=f"{place}::{name}", stash=item.stash
    )
    assertion = _assertion(item.config, stand_in, CheckFile)
    if assertion != text and (error := assertion.executions[0].exception):
        raise error


def user_assertion(item: pytest.Item, model: "Model") -> SnapshotAssertion:
    class UserFile(_TextFile):
        folder = model.options.snapshot_folder(model.source) / "tests" / item.path.stem

        @classmethod
        def get_file_basename(cls, *, test_location: PyTestLocation, index: Any) -> str:
            name = cls.get_snapshot_name(test_location=test_location, index=index)
            # The folder names the model already.
            return re.sub(rf"\[{re.escape(model.source.name)}\]", "", name, count=1)

        def serialize(self, data: Any, **options: Any) -> str:
            # The whole text is compared, so a cut shows without the last line of format 2.
            return f"{header(1)}\n{_legible(data, model, options)}\n"

    return _assertion(item.config, item, UserFile)


def _legible(data: Any, model: "Model", options: dict[str, Any]) -> str:
    if isinstance(data, list) and data and all(type(item) is int for item in data):
        try:
            return model.tokenizer.view.show(data, "\n")
        except Skip:
            pass
    if isinstance(data, str):
        return "\n".join(quote(line) for line in re.findall(r"[^\n]*\n|[^\n]+", data))
    return printable(AmberDataSerializer.serialize(data, **options))


def _assertion(config: pytest.Config, item: pytest.Item, extension: type[_TextFile]) -> SnapshotAssertion:
    return SnapshotAssertion(
        session=syrupy_session(config),
        extension_class=extension,
        test_location=PyTestLocation(item),
        update_snapshots=config.option.update_snapshots,
    )
