"""Do other implementations of the model tokenize alike? One comparison serves them all."""

from collections.abc import Callable, Iterator

from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.core.display import listing
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.core.results import Finding
from pytest_tokcheck.engine.needs import Need
from pytest_tokcheck.engine.registry import check
from pytest_tokcheck.engine.run import Run
from pytest_tokcheck.peers import peers_of
from pytest_tokcheck.peers.peer import Peer

_NO_PEER = "another implementation: pass --tokcheck-against PATH"


def peers_that(model: Model, can: Callable[[Peer], object], what: str) -> list[Peer]:
    peers = peers_of(model)
    if not peers.opened:
        raise Skip(
            listing(peers.skipped) or ("the other form cannot be read: see parity.reads" if peers.damaged else _NO_PEER)
        )
    if able := [peer for peer in peers.opened if can(peer)]:
        return able
    reasons = [peer.encodes for peer in peers.opened if peer.encodes and what == "ids"]
    raise Skip(listing(reasons) or f"there is no other form that shows {what}")


@check("parity.reads", Need.TOKENS, Need.OTHER_FORMS)
def reads(model: Model, run: Run) -> Iterator[Finding]:
    """Each other form of the model can be read by its own library.

    These are the SentencePiece, tekken and GGUF files in the model's folder, and what `--tokcheck-against` names.

    Example: a GGUF file is cut short by a failed upload.

    Fix: restore the file, or export it again.
    """
    peers = peers_of(model)
    for damage, is_required in run.each(peers.damaged):
        if is_required or not damage.file.endswith(".model"):  # files.agreement reports that one
            cause = "It was not checked, and whatever serves the model from it cannot load it."
            yield Finding(
                "fail" if is_required else "warn",
                f"{damage}.",
                key=f"{damage.file} unreadable",
                cause=cause,
                fix=damage.fix,
                file=damage.file,
            )
    for name, reason in peers.left_out.items():
        yield Finding(
            "fail",
            f"{name} was not checked.",
            key=f"{name} left out",
            cause=f"It cannot be opened here, because {reason}.",
            fix="install or change what that names, or leave it out of --tokcheck-against",
        )
    for peer in run.each(peers.opened):
        if peer.refusal:
            cause = "The file is faulty, or this build of the runtime is too old for it."
            yield Finding(
                "warn",
                f"{peer.refusal}.",
                key=f"{peer.name} refused",
                cause=cause,
                fix="export it again, or upgrade the runtime",
            )
    if peers.skipped or not (peers.opened or peers.damaged):
        raise Skip(listing(peers.skipped) or _NO_PEER)
