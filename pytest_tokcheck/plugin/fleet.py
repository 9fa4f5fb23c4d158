"""Spread models over pytest-xdist's workers, so that each is loaded once and a crash costs only one."""

from typing import Any

from xdist.scheduler import LoadScopeScheduling

from pytest_tokcheck.plugin.node_ids import split_id


class ByModel(LoadScopeScheduling):  # type: ignore[misc]
    def _split_scope(self, nodeid: str) -> str:
        """A model's checks go to one worker. Other tests go one by one, as they would without this plugin."""
        ours = split_id(nodeid)
        return f"model {ours[0]}" if ours else nodeid

    def remove_node(self, node: Any) -> str | None:
        """xdist would give the crashing check to the next worker, and to the next, until it gave up the run."""
        units = self.assigned_work[node].values()
        crashed, unit = next(
            ((nodeid, unit) for unit in units for nodeid, done in unit.items() if not done), (None, {})
        )
        unit.update(dict.fromkeys(unit, True))
        spec = node.gateway.spec
        if crashed and spec.socket:
            # A socket server dies with its worker, and xdist crashes on connecting again. Replace it by a local one.
            spec.socket, spec.chdir, spec.popen = None, None, True
        super().remove_node(node)
        return crashed
