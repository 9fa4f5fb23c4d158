"""A model for agents: SmolLM2's tokenizer with reasoning and calls in the form that the servers' Qwen3 parsers read."""

import json

from support.scripted import script_weights

OF_ROUTES = ["endpoint.routes", "endpoint.route-replies", "endpoint.clients"]
TEMPLATE = """{%- if tools %}
    {{- '<|im_start|>system\\n# Tools\\n<tools>' }}
    {%- for tool in tools %}{{ '\\n' + tool | tojson }}{% endfor %}
    {{- '\\n</tools>\\nWrite each call as JSON in <tool_call></tool_call>.<|im_end|>\\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\\n' }}
    {%- if message.reasoning_content %}{{ '<think>\\n' + message.reasoning_content + '\\n</think>\\n\\n' }}{% endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {{- '\\n' if message.content or not loop.first else '' }}
        {{- '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' }}
        {{- call.function.arguments if call.function.arguments is string else call.function.arguments | tojson }}
        {{- '}\\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n' + ('<think>\\n' if opens else '') }}
{%- endif %}"""
IN_GO = """{{ if .Tools }}<|im_start|>system
# Tools
<tools>{{ range .Tools }}
{"type": "function", "function": {{ .Function }}}{{ end }}
</tools>
Write each call as JSON in <tool_call></tool_call>.<|im_end|>
{{ end }}{{ range .Messages }}<|im_start|>{{ .Role }}
{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}{{ .Content }}
{{- if .ToolCalls }}{{ range .ToolCalls }}<tool_call>
{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
</tool_call>{{ end }}{{ end }}<|im_end|>
{{ end }}<|im_start|>assistant
"""
CALL = '\n{"name": "tide_table", "arguments": {"harbour": "Tromsø", "days_ahead": 3}}\n'


_CALLING = f"<tool_call>{CALL}</tool_call><|im_end|>"
LINE = "alpha beta🦜 gamma END tail"
_REVEALED = """{%- if reveal %}
{{- [messages, tools or [], enable_thinking | default(none)] | tojson(ensure_ascii=true) }}
{%- else %}BODY{% endif %}"""


def recite(
    tmp_path, *, start="", call=f"<tool_call>{CALL}</tool_call><|im_end|>", middle="", end="<|im_end|>", both=""
):
    """What vLLM's scripted worker answers, by a word of the prompt."""
    replies = {"both at once": start + (both or call), "Call tide_table": start + call}
    replies |= {"2 + 2": f"{start}{middle}Four.{end}", "": start + middle + LINE + end}
    (tmp_path / "replies.json").write_text(json.dumps(replies))
    return tmp_path / "replies.json"


def as_agent(model, *, reveals=False):
    """`reveals`: with the argument `reveal`, the template writes what it is given, as JSON."""
    for tag in ("<think>", "</think>", "<tool_call>", "</tool_call>"):
        model.edit("config.json", vocab_size=model.add_token(tag) + 1)
    return model.write("chat_template.jinja", _REVEALED.replace("BODY", TEMPLATE) if reveals else TEMPLATE)


def script_a_call(model, pieces=1):
    """Weights that reason, answer and call. A scripted token cannot come twice, so the JSON is one token, or two."""
    text = CALL.replace("ø", "o")
    parts = [text] if pieces == 1 else [text[: text.index("so")], text[text.index("so") :]]
    for part in parts:
        model.edit("config.json", vocab_size=model.add_token(part) + 1)
    tokens = ("<think>", "Let", "Ġme", "Ġsee", "</think>", "alpha", "Ġbeta", "Ġgamma", "Ġtail", "<tool_call>")
    return script_weights(model, [*map(model.id_of, (*tokens, *parts, "</tool_call>"))], then=2)
