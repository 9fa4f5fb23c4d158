"""What the user asked for runs, or the run fails."""

from collections.abc import Collection, Iterator, Sequence

from pytest_tokcheck.config.options import Options
from pytest_tokcheck.config.sources import Source
from pytest_tokcheck.core.display import listing
from pytest_tokcheck.core.results import Finding, Result
from pytest_tokcheck.engine.needs import Need
from pytest_tokcheck.engine.registry import all_checks

REQUIRED = ".required"


def unmet_requests(
    options: Options, results: Sequence[Result], named: Collection[str], *, others_ran: bool
) -> Iterator[Result]:
    """`results` are those of all models. `others_ran`: tests that are no checks."""
    checks = all_checks()
    results = [result for result in results if not result.id.endswith(REQUIRED)]
    unmet = False
    for need, name, what in _requests(options):
        own = [result for result in results if result.id in checks and need in checks[result.id].needs]
        if _none_ran(own):
            unmet = True
            yield nothing_ran(name, f"You asked for a check of {what}, and none could run.", own, "or leave it out")
    if unmet:
        return
    if _none_ran(results) and not others_ran:
        yield nothing_ran("selection", "Nothing was checked.", results, "or select other checks")
        return
    of_each = ([result for result in results if result.id == check_id] for check_id in sorted(named))
    if skipped := [result for own in of_each if _none_ran(own) for result in own]:
        ids = listing(dict.fromkeys(result.id for result in skipped))
        yield nothing_ran("selection", f"You named {ids}, which could not run.", skipped, "or select other checks")


def _requests(options: Options) -> Iterator[tuple[Need, str, str]]:
    if options.data or options.trainer:
        yield Need.DATA, "data", "a trainer" if options.trainer else "a data set"
    if options.endpoint:
        yield Need.ENDPOINT, "endpoint", "an endpoint"
    if options.client:
        yield Need.CLIENTS, "client", "an agent client"
    if options.code:
        yield Need.USER_CODE, "code", options.code.name
    if options.against:
        yield Need.OTHER_FORMS, "parity", "another form of the model"
    if options.generate == "always" or (options.generate == "auto" and options.device != "auto"):
        yield Need.WEIGHTS, "generate", "the weights"
    if isinstance(options.base, Source):
        yield Need.BASE, "base", "a base model"


def _none_ran(results: Sequence[Result]) -> bool:
    """False for none at all: the selection has left those checks out."""
    return bool(results) and not any(result.ran for result in results)


def nothing_ran(name: str, summary: str, skipped: Sequence[Result], otherwise: str) -> Result:
    reasons = dict.fromkeys(result.reason for result in sorted(skipped, key=lambda result: not result.applies))
    finding = Finding(
        "fail",
        summary,
        key=f"{name}{REQUIRED}/nothing-ran",
        cause=f"Every check skipped: {'; '.join(map(str, list(reasons)[:3]))}",
        fix=f"give the checks what they need, {otherwise}",
    )
    return Result(name + REQUIRED, "fail", cases=len(skipped), findings=(finding,))
