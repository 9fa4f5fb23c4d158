"""Faults of reply parsers. Each wraps the reference, and spoils one thing."""

from zoo import fault, with_code

# The healthy template's calls, in XML's way.
IN_XML = """{{- '<call=' + call.function.name + '>' }}
{%- for key, value in call.function.arguments.items() %}
    {{- '<' ~ 'arg=' ~ key ~ '>' ~ (value if value is string else value | tojson) ~ '</arg>' }}
{%- endfor %}{{ '</call>' }}"""
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "assistant\n",
    "fields": {
        "reasoning_content": {"open": "<think>", "close": "</think>", "content": "text"},
        "tool_calls": {
            "open": "<call>",
            "close": "</call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"close_pattern": r"<\|im_end\|>|</s>", "content": "text"},
    },
}
_CALL = "{{- '\\n' + call.function.name + ' ' + (arguments if arguments is string else arguments | tojson) }}"
_IN_JSON = """{{- '<call>{"name": "' + call.function.name + '", "arguments": ' }}
{{- (arguments if arguments is string else arguments | tojson) + '}</call>' }}"""


def with_tagged_calls(model, written=_IN_JSON):
    return model.change_template(_CALL, written)


def _spoilt(name, check, level, body, *says, written=_IN_JSON):
    function = "parse_stream" if check.endswith("stream") else "parse_reply"
    source = f"""import json
from pytest_tokcheck import reference
def {function}(tokenizer, prompt_ids, ids, tools):
    got = reference.{function}(tokenizer, prompt_ids, ids, tools)
    {body}"""

    def put_in(model):
        return with_code(with_tagged_calls(model, written), source)

    put_in.__name__ = name
    fault(check, level, *says)(put_in)


_spoilt(
    "ignores_the_schema",
    "parse.user-code",
    "fail",
    "return reference.parse_reply(tokenizer, prompt_ids, ids, [{'function': {'name': 'tide_table'}}])",
    "changes the type of an argument",
    "6160",
    written=IN_XML,
)
_spoilt(
    "first_call_only",
    "parse.user-code",
    "fail",
    "return got | {'tool_calls': got.get('tool_calls', [])[:1]}",
    "loses a tool call",
)
_spoilt(
    "one_id",
    "parse.user-code",
    "fail",
    "return got | {'tool_calls': [call | {'id': 'x'} for call in got.get('tool_calls', ())]}",
    "gives two calls one id",
)
_spoilt(
    "reasoning_as_content",
    "parse.user-stream",
    "fail",
    "return [{'content': delta['reasoning_content']} if 'reasoning_content' in delta else delta for delta in got]",
    "leaves reasoning in the content",
)
_spoilt(
    "sends_half_a_tag",
    "parse.user-stream",
    "fail",
    "return [{'content': '<'}, *got] if tokenizer.decode(ids[1:3]).strip() == 'th' else got",
    "in smaller tokens",
)


@fault("parse.response-template", "fail", "response_template", "a tool call")
def describes_the_bases_calls(model):
    with_tagged_calls(model, IN_XML).edit("tokenizer_config.json", response_template=RESPONSE_TEMPLATE)
