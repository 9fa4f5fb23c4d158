"""Whether the template takes what agent clients send."""

from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.clients import FOR_CLIENTS, REWRITABLE, Habit, Recording, obstacles
from pytest_tokcheck.conversations.requests import read_request_file
from pytest_tokcheck.conversations.values import in_plain_words, with_sentinels
from pytest_tokcheck.core.display import listing
from pytest_tokcheck.core.errors import Inapplicable, RenderError
from pytest_tokcheck.engine.kit import Fault, Model, Need, Run, check
from pytest_tokcheck.prompts.routes import ROUTE_NAMES, SERVERS, Route, as_received, with_parsed_arguments
from pytest_tokcheck.prompts.tags import PYTHON_PARTS

from ..clients import LOG_BROKEN, WITH_TOOLS, Obstacle, account, described, needed_values, shown


@check("template.clients", Need.CLIENTS, Need.GENERATIVE, Need.PLAIN_CHAT)
def clients(model: Model, run: Run) -> Iterator[Fault]:
    """Says for each known agent client whether the template takes its requests, and if not, what to change.

    A request works if it renders, under each runtime in use, with its instructions, questions, tools, calls and
    results. One that does not fails if `--tokcheck-client` names its client, or a log that holds it. With an endpoint,
    the server decides that, unless you name runtimes.

    Example: the template raises on the `developer` role, with which Codex opens each request.

    Fix: what the finding says.
    """
    options = run.options
    takes_tools = "tools" in model.chat.format.features and not model.chat.format.task
    if not takes_tools and not options.client:
        raise Inapplicable("the template takes no tools")
    routes = _routes(model)
    problem = cache(partial(_problem, model))

    def obstacles_of(recording: Recording) -> list[Obstacle]:
        found = obstacles(recording, lambda chat: next(filter(None, (problem(chat, r) for r in routes)), None))
        return [
            _obstacle(model, recording, habit, chat, said, [r for r in routes if not problem(chat, r)])
            for habit, chat, said in found
        ]

    may_fail = bool(options.runtime or not options.endpoint)
    yield from account(run, "the template", obstacles_of, may_fail=may_fail)
    for log in (each for each in options.client if isinstance(each, Path) and may_fail):
        yield from _of_a_log(model, run, log, routes)


def _routes(model: Model) -> list[Route]:
    """The other runtimes convert little, as apply_chat_template does."""
    plain: list[Route] = ["transformers"] * bool(model.runtimes - set(SERVERS))
    return [*plain, *(route for route in SERVERS if route in model.runtimes)]


def _problem(model: Model, chat: Chat, route: Route) -> str | None:
    renderer = model.chat.renderer
    try:
        prompt = renderer.render_as_is(renderer.prepare(as_received(with_parsed_arguments(chat), route), route))
    except RenderError as error:
        return f"refuses: {error.message}"
    if lost := next((what for mark, what in needed_values(chat).items() if mark not in prompt.lower()), None):
        return f"drops {lost}"
    return "garbles" if f"{PYTHON_PARTS}text'" in prompt else None


def _obstacle(
    model: Model, recording: Recording, habit: Habit | None, chat: Chat, said: str, mending: list[Route]
) -> Obstacle:
    problem, renderer = described(habit, said), model.chat.renderer
    fix = f"have the client {habit.instead}" if habit else WITH_TOOLS
    if servers := [ROUTE_NAMES[route] for route in mending if route in SERVERS]:
        fix = f"serve it with {listing(servers)}, which converts that; or {fix}"
    if rewritable := habit.phrase if habit and habit.name in REWRITABLE and model.chat.has_template else "":
        fix = f"{FOR_CLIENTS}; or {fix}"
    request = renderer.request(in_plain_words(chat))
    evidence = {**shown(chat), "request": request, "file": renderer.file}
    return Obstacle(recording, habit.name if habit else "loop", problem, fix, evidence, rewritable)


def _of_a_log(model: Model, run: Run, log: Path, routes: list[Route]) -> Iterator[Fault]:
    for number, (chat, body) in enumerate(run.each(read_request_file(log)), start=1):
        if said := next(filter(None, (_problem(model, with_sentinels(chat), route) for route in routes)), None):
            verb, _, error = said.partition(": ")
            yield LOG_BROKEN(
                log=log.name,
                what=verb,
                number=number,
                where="the template",
                problem=verb if verb.startswith("drops") else f"{verb} it",
                actual=error[:200],
                labels=("", "", "error"),
                cause=f"To see its prompt, run: tokcheck show MODEL --chat {log.name}",
                fix="make the template take it, or have the client send it in another form",
                request=body,
                file=model.chat.renderer.file,
            )
