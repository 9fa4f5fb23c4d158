"""Does a running server see the right prompt, stream the right text, and stop? The checks know no protocol."""

import functools
import re
from collections.abc import Callable, Iterator

from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.core.results import Finding
from pytest_tokcheck.endpoints.protocol import ServerError
from pytest_tokcheck.endpoints.session import Server, mark_reported, server_of
from pytest_tokcheck.engine.needs import Need
from pytest_tokcheck.engine.registry import CheckFunction, check
from pytest_tokcheck.engine.run import Run


def on_server(function: Callable[[Model, Run, Server], Iterator[Finding]]) -> CheckFunction:
    """Give a check its server. A breakdown is a finding of the check that meets it, and the later ones skip."""

    @functools.wraps(function)
    def checked(model: Model, run: Run) -> Iterator[Finding]:
        try:
            yield from function(model, run, server_of(model))
        except ServerError as error:
            mark_reported(model)
            yield Finding(
                "fail",
                f"The server {error}.",
                key=re.sub(r"\d+(\.\d+)? seconds|[(:].*", "", str(error)),
                input=model.options.endpoint_label,
                actual=error.detail,
                labels=("endpoint", "", "error"),
                cause="No comparison with the model's files could be made.",
                fix=error.fix,
            )

    return checked


@check("endpoint.answers", Need.ENDPOINT, Need.GENERATIVE)
@on_server
def answers(model: Model, run: Run, server: Server) -> Iterator[Finding]:
    """The server gives a whole reply and a stream, in the protocol that was named.

    When it is down, refuses the key, stalls or cuts a stream, this is the one finding, and the other checks skip.

    Example: a proxy closes every stream after its first event.

    Fix: what the finding says. A key goes in `TOKCHECK_API_KEY`.
    """
    run.batch(server.greetings)
    return iter(())
