"""Do other implementations of the model tokenize alike? One comparison serves them all."""

from collections.abc import Callable, Iterator

from pytest_tokcheck.core.display import listing
from pytest_tokcheck.core.errors import Skip, Unasked
from pytest_tokcheck.core.results import Level as Level
from pytest_tokcheck.engine.kit import Cost as Cost
from pytest_tokcheck.engine.kit import Fault, Kinds, Model, Need, Run, check
from pytest_tokcheck.engine.kit import Kind as Kind
from pytest_tokcheck.peers import peers_of
from pytest_tokcheck.peers.peer import Peer

_NO_PEER = ("another implementation", "--tokcheck-against PATH")


def peers_that(model: Model, can: Callable[[Peer], object], what: str) -> list[Peer]:
    peers = peers_of(model)
    if not (peers.opened or peers.skipped or peers.damaged):
        raise Unasked(*_NO_PEER)
    if not peers.opened:
        raise Skip(listing(peers.skipped) or "the other form cannot be read: see parity.reads")
    if able := [peer for peer in peers.opened if can(peer)]:
        return able
    reasons = [peer.encodes for peer in peers.opened if peer.encodes and what == "ids"]
    raise Skip(listing(reasons) or f"there is no other form that shows {what}")


READS = Kinds("parity.reads")
UNREADABLE = READS.fail("{name}-unreadable", "{damage}.")
LEFT_OUT = READS.fail("{name}-left-out", "{name} was not checked.")
REFUSED = READS.warn("{name}-refused", "{refusal}.")


@check("parity.reads", Need.TOKENS, Need.OTHER_FORMS)
def reads(model: Model, run: Run) -> Iterator[Fault]:
    """Each other form of the model can be read by its own library.

    These are the SentencePiece, tekken and GGUF files in the model's folder, and what `--tokcheck-against` names.

    Example: a GGUF file is cut short by a failed upload.

    Fix: restore the file, or export it again.
    """
    peers = peers_of(model)
    for damage, is_required in run.each(peers.damaged):
        if is_required or not damage.file.endswith(".model"):  # files.agreement reports that one
            cause = "It was not checked, and whatever serves the model from it cannot load it."
            yield UNREADABLE(
                name=damage.file,
                damage=damage,
                level="fail" if is_required else "warn",
                cause=cause,
                fix=damage.fix,
                file=damage.file,
            )
    for name, reason in peers.left_out.items():
        yield LEFT_OUT(
            name=name,
            cause=f"It cannot be opened here, because {reason}.",
            fix="install or change what that names, or leave it out of --tokcheck-against",
        )
    for peer in run.each(peers.opened):
        if peer.refusal:
            cause = "The file is faulty, or this build of the runtime is too old for it."
            yield REFUSED(
                name=peer.name, refusal=peer.refusal, cause=cause, fix="export it again, or upgrade the runtime"
            )
    if peers.skipped:
        raise Skip(listing(peers.skipped))
    if not (peers.opened or peers.damaged):
        raise Unasked(*_NO_PEER)
