"""Spread the files of one data set over the machines of a pytest-xdist run.

Before the tests, one worker on each machine audits its share. The controller gathers the counts, and hands them to all.
A file that nobody counted is audited by the worker that runs the checks, so a lost share costs only time.
"""

import threading
from collections.abc import Generator
from contextlib import suppress
from typing import Any

import pytest

from pytest_tokcheck.engine.needs import Need
from pytest_tokcheck.engine.registry import all_checks
from pytest_tokcheck.engine.runner import Runner
from pytest_tokcheck.training.audit import audit_share

AUDITED = pytest.StashKey[dict[str, str]]()
_ORDER = "tokcheck_audit"


class AuditOnMachines:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._auditors: list[str] = []  # the ids of their gateways
        self._awaited: set[str] = set()
        self._audited: dict[str, str] = {}
        self._changed = threading.Condition()

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, specs: list[Any]) -> None:
        self._auditors = list({spec.ssh or spec.socket or spec.via: spec.id for spec in specs}.values())
        self._awaited = set(self._auditors)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        if len(self._auditors) > 1:
            channel, name = node.gateway.newchannel(), node.gateway.id
            share = self._auditors.index(name) if name in self._auditors else None
            node.workerinput[_ORDER] = (channel, share, len(self._auditors))
            threading.Thread(target=self._exchange, args=(channel, name), daemon=True).start()

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._take(node.gateway.id, {})

    def _take(self, name: str, audited: dict[str, str]) -> None:
        with self._changed:
            self._audited |= audited
            self._awaited.discard(name)
            self._changed.notify_all()

    def _exchange(self, channel: Any, name: str) -> None:
        with suppress(EOFError, OSError):
            self._take(name, channel.receive())
            with self._changed:
                self._changed.wait_for(lambda: not self._awaited)
            channel.send(self._audited)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        if order := getattr(session.config, "workerinput", {}).get(_ORDER):
            channel, share, shares = order
            checks = filter(None, (all_checks().get(item.name) for item in session.items))
            audited = {}
            if share is not None and any(Need.DATA in check.needs for check in checks):
                # The checks meet the same error, and report it.
                with suppress(Exception):
                    audited = audit_share(self._runner.model(self._runner.options.model[0]), share, shares)
            channel.send(audited)
            session.config.stash[AUDITED] = channel.receive()
        return (yield)
