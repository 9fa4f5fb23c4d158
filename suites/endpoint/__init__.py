"""Does a running server see the right prompt, stream the right text, and stop? The checks know no protocol."""

import functools
from collections.abc import Callable, Iterator

from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.display import excerpt
from pytest_tokcheck.core.results import Level as Level
from pytest_tokcheck.core.results import slug
from pytest_tokcheck.endpoints.protocol import MAX_REQUESTS, Breakdown, Completion, Request, ServerError
from pytest_tokcheck.endpoints.session import Server, mark_reported, server_of
from pytest_tokcheck.endpoints.stops import FORCED, LIMIT, QUESTION
from pytest_tokcheck.engine.kit import Cost as Cost
from pytest_tokcheck.engine.kit import Fault, Kinds, Model, Need, Run, check
from pytest_tokcheck.engine.kit import Kind as Kind
from pytest_tokcheck.engine.registry import CheckFunction
from pytest_tokcheck.files.folder import MISTRAL_FILES
from pytest_tokcheck.replies.message import Parsed
from pytest_tokcheck.replies.parser import parse

SHORT_QUESTIONS = ("What is the capital of France? Answer in one word.", "Hello!", "What is 2 + 2?", "Thanks, goodbye!")
GENEROUS = 128  # tokens


BREAKDOWNS = {each: Kinds("endpoint.*").fail(slug(each.name), "The server {problem}.") for each in Breakdown}


def on_server(function: Callable[[Model, Run, Server], Iterator[Fault]]) -> CheckFunction:
    """Give a check its server. A breakdown is a finding of the check that meets it, and the later ones skip."""

    @functools.wraps(function)
    def checked(model: Model, run: Run) -> Iterator[Fault]:
        transport = model.once(Server).endpoint.transport
        transport.on_request = lambda sent: run.front.tick(f"{run.check_id}: request {sent} of at most {MAX_REQUESTS}")
        try:
            yield from function(model, run, server_of(model))
        except ServerError as error:
            mark_reported(model)
            yield BREAKDOWNS[error.breakdown](
                problem=error,
                input=model.options.endpoint_label,
                actual=error.detail,
                labels=("endpoint", "", "error"),
                cause="No comparison with the model's files could be made.",
                fix=error.fix,
            )
        finally:
            run.front.tick("")

    return checked


ANSWERS = Kinds("endpoint.answers")
EMPTY = ANSWERS.fail("empty", "The server gives only empty replies.")
CANNED = ANSWERS.fail("canned", "The server gives the same reply to every question, whatever the token limit.")
CONSTANT = ANSWERS.warn("constant", "The server gives the same reply to every question.")


@check("endpoint.answers", Need.ENDPOINT, Need.GENERATIVE)
@on_server
def answers(model: Model, run: Run, server: Server) -> Iterator[Fault]:
    """The server gives a whole reply and a stream, in the protocol that was named.

    When it is down, refuses the key, stalls or cuts a stream, this is the one finding, and the other checks skip. It
    also fails if all replies are empty, and warns if different questions get one and the same reply.

    Example: a proxy closes every stream after its first event.

    Fix: what the finding says. A key goes in `TOKCHECK_API_KEY`.
    """
    run.batch(server.greetings)
    if not server.endpoint.generates:
        return
    requests = [Request(server.prompts(question)[0], GENEROUS) for question in SHORT_QUESTIONS[::2]]
    requests += [Request(prompt, LIMIT, force=FORCED) for prompt in server.prompts(QUESTION)]
    replies = [server.ask(request) for request in run.each(requests)]
    said = {str(reply.parsed) for reply in replies}
    if all(reply.parsed == Parsed() and not reply.at_limit for reply in replies):
        cause = "It stops at once, or loses the text on its way out."
        fix = "check that the weights are loaded, and that no stop string or parser takes the whole reply"
        yield EMPTY(cause=cause, fix=fix)
    elif len(said) == 1 and (text := replies[0].text).strip():
        obeys_limit = server.greetings[0].text != text or len(text.split()) <= 4
        yield (CONSTANT if obeys_limit else CANNED)(
            actual=excerpt(text),
            labels=("", "", "reply"),
            cause="The prompt does not reach the model, or a mock or a cache answers in its place.",
            fix="check what stands behind the URL, and its template",
        )


def parsed_here(model: Model, server: Server, request: Request, reply: Completion) -> Parsed | None:
    """The reference parser's reading of the ids that the server returned for a chat."""
    if not reply.ids or not isinstance(request.prompt, Chat) or not model.chat.exists:
        return None
    view, form = model.tokenizer.views[-1], model.chat.reply_form
    special = {n: token.text for n, token in view.added.items() if token.special}
    text = view.decode([n for n in reply.ids if n not in special or special[n] in form.markup])
    shown = [each for each in special.values() if each in form.markup]
    prompt = view.decode(reply.prompt_ids) if reply.prompt_ids else server.render(request.prompt) or ""
    return Parsed.of_deltas(parse(form, prompt, [text], request.prompt.tools, special=shown))


def own_renderer(model: Model, server: Server) -> str | None:
    """The library with which vLLM builds this model's prompts, in place of the template that imitates it."""
    if server.endpoint.vendor != "vllm":
        return None
    if model.config.read("config.json").get("model_type") == "gpt_oss":
        return "Harmony's library"
    return "mistral-common" if model.files.tokenizer_folder.matching(*MISTRAL_FILES) else None
