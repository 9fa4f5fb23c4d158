from support.models import CHATML
from support.running import run_checks
from support.standins import Engine, listen, serve
from zoo import fault
from zoo.parsers import with_tagged_calls
from zoo.tokens import bos_of, wrap_with


def _served(name, check, level, *says, **faults):
    """Each fault of the prompt twice: on a server that shows ids, and on one that shows only counts."""
    for protocol in ("tgi", "openai") if check.endswith("-prompt") else ("openai",):

        def put_in(model, protocol=protocol):
            return serve(Engine(with_tagged_calls(model), **faults), protocol)

        put_in.__name__ = f"{name}_{protocol}"
        fault(check, level, *says)(put_in)


_served("second_bos", "endpoint.chat-prompt", "fail", "a second BOS", chat_ids=lambda ids: ids[:1] + ids)
_served("no_bos", "endpoint.chat-prompt", "fail", "leaves out the BOS", chat_ids=lambda ids: ids[1:])
_served("cut_short", "endpoint.chat-prompt", "fail", "cuts the prompt short", chat_ids=lambda ids: ids[-256:])
_served("system_lost", "endpoint.chat-prompt", "fail", "loses the system message", drops_role="system")
_served("role_tokens_as_text", "endpoint.chat-prompt", "fail", "special tokens as text", role_tokens_as_text=True)
_served(
    "other_template",
    "endpoint.chat-prompt",
    "fail",
    "a different chat template",
    template=CHATML.replace("\n", ": \n\n"),
)
_served("decodes_alone", "endpoint.stream", "fail", "decodes each token alone", decodes_alone=True)
_served("shows_special", "endpoint.stream", "fail", "leaks", shows_special=True)
_served("never_releases", "endpoint.limit", "warn", "partial stop string", never_releases=True)
_served("runs_on", "endpoint.ends", "fail", "does not end", reply=lambda _: "on and " * 99)


@fault("endpoint.stop-strings", "fail", "misses a stop string", "as ids")
def stops_by_ids(model):
    return serve(Engine(model, stops_by_ids=True), "openai")


@fault("endpoint.ends", "fail", "invents a turn")
def wrong_stop_id(model):
    return serve(Engine(model, reply=lambda _: model.marked("Paris.CLOSE\nOPENuser\nAnd Spain?")), "openai")


@fault("endpoint.raw-prompt", "warn", "a second BOS", "a list of ids")
def raw_route_adds_bos(model):
    wrap_with(model, [bos_of(model)])
    return serve(Engine(model), "openai")


@fault("endpoint.answers", "fail", "refuses requests without a key", "TOKCHECK_API_KEY")
def wants_a_key(model):
    return {"endpoint": "openai=" + listen(lambda handler, _: handler.reply(401, {}, b"{}"))}


@fault("snapshot.endpoint", "fail", "a system message")
def upgraded(model):
    run_checks(model, "snapshot.endpoint", snapshot_update=True, **serve(Engine(model), "openai"))
    return serve(Engine(model, drops_role="system"), "openai")


_served("tools_lost", "endpoint.agent-prompt", "fail", "loses the tools", drops_tools=True)
_served("results_lost", "endpoint.agent-prompt", "fail", "loses a tool result", drops_role="tool")
_served("cut_late", "endpoint.long-prompt", "fail", "cuts a prompt to 2,048 tokens", chat_ids=lambda ids: ids[-2048:])
_served("empty", "endpoint.answers", "fail", "only empty replies", reply=lambda _: "")
_served("constant", "endpoint.answers", "warn", "the same reply to every question", reply=lambda _: "All is well here.")

AGENT = {
    "call": '<call>{"name": "tide_table", "arguments": {"harbour": "Tromsø"}}</call>',
    "sum": "<think>Two and two.</think>Four.",
}
_served("call_unparsed", "endpoint.tool-calls", "fail", "leaves a tool call in the content", **AGENT)
_served("reasoning_unparsed", "endpoint.reasoning", "warn", "leaves reasoning in the content", **AGENT)
_served(
    "arguments_streamed_twice",
    "endpoint.tool-calls",
    "fail",
    "not a JSON object, when streaming",
    **AGENT,
    parses=True,
    changes_deltas=lambda deltas: deltas * 2,
)
_served(
    "answer_lost_in_the_stream",
    "endpoint.reasoning",
    "fail",
    "loses content, when streaming",
    **AGENT,
    parses=True,
    changes_deltas=lambda deltas: [delta for delta in deltas if "content" not in delta],
)


@fault("endpoint.chat-prompt", "fail", "it differs at token 2")
def another_token_of_the_same_count(model):
    return serve(Engine(model, chat_ids=lambda ids: [ids[0], 999, *ids[2:]]), "tgi")


@fault("endpoint.chat-prompt", "fail", "template not found", "TGI reads no chat_template.jinja")
def tgi_without_the_template(model):
    return serve(Engine(model, lacks_template=True), "tgi")


@fault("endpoint.chat-prompt", "fail", "ignores template-arguments")
def arguments_not_passed_on(model):
    model.change_template("{%- if tools %}", "{{- greeting }}{%- if tools %}")
    return serve(Engine(model), "openai") | {"template_arguments": {"greeting": "Ahoy there"}}


@fault("template.clients", "fail", "codex does not work", "refuses a developer message")
def developer_role_refused(model):
    refusal = "{%- if message.role == 'developer' %}{{ raise_exception('Unknown role') }}{% endif %}"
    model.change_template("{%- for message in messages %}", "{%- for message in messages %}" + refusal)
    return {"client": ["codex"]}


@fault("endpoint.routes", "fail", "loses a tool result")
def route_drops_results(model):
    return serve(Engine(model, drops_role="tool"), "openai")


@fault("endpoint.clients", "fail", "does not work", "drops a tool's result")
def results_never_reach_the_model(model):
    return route_drops_results(model) | {"client": ["litellm"]}


@fault("endpoint.route-replies", "fail", "streams other text")
def stream_breaks_characters(model):
    return serve(Engine(model, decodes_alone=True, sum="Four 🦜."), "openai")
