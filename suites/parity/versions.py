"""The configs, as another version of transformers resolves them."""

from collections.abc import Iterator
from typing import Any

from pytest_tokcheck.backends import other_python
from pytest_tokcheck.backends.loader import quiet, transformers_version
from pytest_tokcheck.core.display import listing, quote
from pytest_tokcheck.core.errors import Unasked
from pytest_tokcheck.engine.kit import Fault, Kinds, Model, Need, Run, check
from pytest_tokcheck.peers import peers_of
from pytest_tokcheck.peers.interpreter import Interpreter

CONFIGS = Kinds("parity.configs")
UNREADABLE = CONFIGS.fail("{peer}-{name}-unreadable", "{peer} cannot load {name}.")
DIFFERS = CONFIGS.fail(
    "{peer}-{name}",
    "{peer} reads {keys} from {name} differently.",
    "The two versions know the setting by different names, or have different defaults for it.",
    "in {name}, state the value under the name that each version reads",
    same_as=("files.setting-names/rope-parameters", "files.setting-names/rope-twice"),
)


@check("parity.configs", Need.OTHER_FORMS)
def configs(model: Model, run: Run) -> Iterator[Fault]:
    """Another Python's transformers gives config.json and generation_config.json the same values.

    It needs `--tokcheck-against python:PATH`. A setting that only one of the versions has is not compared.

    Example: transformers 4 does not read `rope_parameters`, and takes 10,000 for the rotary base.

    Fix: state the value under both names.
    """
    peers = [peer for peer in peers_of(model).opened if isinstance(peer, Interpreter)]
    if not peers:
        raise Unasked("another version of transformers", "--tokcheck-against python:PATH")
    folder = str((model.files.base if model.files.is_adapter else model.files).folder.root.absolute())
    with quiet():
        ours = other_python.settings(folder)
    for peer in peers:
        for name, theirs in run.each(peer.ask("settings", folder).items()):
            if isinstance(ours[name], str):
                continue  # dryrun.class reports it.
            if isinstance(theirs, str):
                fix = "correct what the message names, or keep to one version of transformers"
                yield UNREADABLE(peer=peer.name, name=name, cause=f"It raises {theirs[:300]}", fix=fix, file=name)
            elif keys := [key for key, value in ours[name].items() if _differs(value, theirs.get(key))]:
                expected, actual = (
                    listing(f"{key} {quote(side[key])}" for key in keys) for side in (ours[name], theirs)
                )
                labels = ("", f"transformers {transformers_version()}", peer.name)
                yield DIFFERS(
                    peer=peer.name,
                    name=name,
                    keys=listing(keys, 3),
                    expected=expected,
                    actual=actual,
                    labels=labels,
                    file=name,
                )


def _differs(ours: Any, theirs: Any) -> bool:
    """None leaves a value to the code that uses it."""
    return ours is not None and theirs is not None and ours != theirs
