from support.models import CHATML
from support.running import run_checks
from support.standins import Engine, listen, serve
from zoo import fault
from zoo.tokens import bos_of, wrap_with


def _served(name, check, level, *says, **faults):
    """Each fault of the prompt twice: on a server that shows ids, and on one that shows only counts."""
    for vendor in ("vllm", "counts") if check == "endpoint.chat-prompt" else ("vllm",):

        def put_in(model, vendor=vendor):
            return serve(Engine(model, **{"vendor": vendor, **faults}), "vllm")

        put_in.__name__ = f"{name}_{vendor}"
        fault(check, level, *says)(put_in)


_served("second_bos", "endpoint.chat-prompt", "fail", "a second BOS", chat_ids=lambda ids: ids[:1] + ids)
_served("no_bos", "endpoint.chat-prompt", "fail", "leaves out the BOS", chat_ids=lambda ids: ids[1:])
_served("cut_short", "endpoint.chat-prompt", "fail", "cuts the prompt short", chat_ids=lambda ids: ids[-256:])
_served("system_lost", "endpoint.chat-prompt", "fail", "loses the system message", drops_role="system")
_served("markers_as_text", "endpoint.chat-prompt", "fail", "markers as text", markers_as_text=True)
_served(
    "other_template", "endpoint.chat-prompt", "fail", "another chat template", template=CHATML.replace("\n", ": \n\n")
)
_served("decodes_alone", "endpoint.stream", "fail", "decodes each token alone", decodes_alone=True)
_served("shows_special", "endpoint.stream", "fail", "leaks", shows_special=True)
_served("never_releases", "endpoint.limit", "warn", "partial stop string", never_releases=True)
_served("runs_on", "endpoint.ends", "fail", "does not end", reply=lambda _: "on and " * 99)


@fault("endpoint.stop-strings", "fail", "misses a stop string", "as ids")
def stops_by_ids(model):
    return serve(Engine(model, stops_by_ids=True), "vllm")


@fault("endpoint.ends", "fail", "invents a turn")
def wrong_stop_id(model):
    return serve(Engine(model, reply=lambda _: model.marked("Paris.CLOSE\nOPENuser\nAnd Spain?")), "vllm")


@fault("endpoint.raw-prompt", "warn", "a second BOS", '"add_special_tokens": false')
def raw_route_adds_bos(model):
    wrap_with(model, [bos_of(model)])
    return serve(Engine(model), "vllm")


@fault("endpoint.answers", "fail", "refuses requests without a key", "TOKCHECK_API_KEY")
def wants_a_key(model):
    return {"endpoint": "openai=" + listen(lambda handler, _: handler.reply(401, {}, b"{}"))}


@fault("snapshot.endpoint", "fail", "a system message")
def upgraded(model):
    run_checks(model, "snapshot.endpoint", snapshot_update=True, **serve(Engine(model), "vllm"))
    return serve(Engine(model, drops_role="system"), "vllm")
