"""Hold our account of a server's conversions to the real server, whose template writes what it is given."""

import json

import httpx

from pytest_tokcheck.config.settings import load_options
from pytest_tokcheck.conversations.requests import read_request
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.prompts.dialect import with_string_arguments
from pytest_tokcheck.prompts.routes import as_received

_HELLO = {"role": "user", "content": "Hi"}
_OTHERS = (
    {"messages": [{"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}]},
    {"messages": [_HELLO, {"role": "assistant", "content": "Yo"}], "add_generation_prompt": True},
    {"messages": [_HELLO | {"mood": "fine"}]},
    {"messages": [_HELLO], "reasoning_effort": "high"},
    {"messages": [_HELLO], "reasoning_effort": "none"},
)


def _without_blanks(value):
    """Whether reasoning is copied to `thinking` depends on the server's version of transformers."""
    if isinstance(value, dict):
        return {
            key: _without_blanks(each) for key, each in value.items() if each not in (None, []) and key != "thinking"
        }
    return list(map(_without_blanks, value)) if isinstance(value, list) else value


def differences_from(folder, url, route):
    options = load_options({"model": [str(folder)], "profile": "quick"}, folder.path.parent)
    model, found = Model(options.model[0], options), []
    cases = model.chat.cases
    chats = [
        case.chat
        for case in cases.singles
        if case.route == "transformers" and case.chat.add_generation_prompt and len(case.text) < 2000
        if cases.level_of(case.shapes) != "note" and not case.chat.arguments
    ]
    bodies = [chat.to_request() | {"messages": list(map(with_string_arguments, chat.messages))} for chat in chats]
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
        name = client.get("/v1/models").json()["data"][0]["id"]
        shown = {"return_token_ids" if route == "vllm" else "return_prompt_token_ids": True}
        for body in (body | {"chat_template_kwargs": {"reveal": True}} for body in (*bodies, *_OTHERS)):
            answer = client.post("/v1/chat/completions", json=body | shown | {"model": name, "max_tokens": 1})
            if not answer.is_success:
                continue
            ids = answer.json().get("prompt_token_ids") or answer.json()["choices"][0]["prompt_token_ids"]
            template = model.chat.template
            ours = template.render_as_is(template.prepare(as_received(read_request(body), route), route, adapt=False))
            sides = [_without_blanks(json.loads(text)) for text in (ours, model.tokenizer.view.decode(ids))]
            found += [sides] * (sides[0] != sides[1])
    return found
