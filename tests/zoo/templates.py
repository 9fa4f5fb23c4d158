from zoo import fault, template_fault, with_code

LOOP = "{%- for message in messages %}"
USER_TEXT = "{{- content + 'CLOSE' }}"
HEADER = "{{- 'OPENassistant\\n' }}"
ARGUMENTS = "(arguments if arguments is string else arguments | tojson)"


@fault("template.renders", "fail", "no chat template", families=("smollm", "stock-smollm"))
def template_lost(model):
    model.remove("chat_template.jinja").edit("tokenizer_config.json", chat_template=None)


def _user_text(name, level, expression, *says):
    template_fault(name, "template.content", level, USER_TEXT, f"{{{{- ({expression}) ~ 'CLOSE' }}}}", *says)


def _loop(name, check, level, over, *says):
    template_fault(name, check, level, LOOP, f"{{%- for message in {over} %}}", *says)


template_fault(
    "syntax_error", "template.renders", "fail", LOOP, "{%- for message messages %}", "syntax error", "line 9"
)
template_fault(
    "undefined_value", "template.renders", "fail", "message.role + ", "mesage.role + ", "'mesage' is undefined"
)
template_fault("refuses_all", "template.renders", "fail", LOOP, LOOP + "{{ raise_exception('No') }}", "refuses even")

_loop("system_dropped", "template.messages", "fail", "messages if message.role != 'system'", "drops a system message")
_loop("history_cut", "template.messages", "fail", "messages[-10:]", "drops", "many turns")
_loop("history_reversed", "template.messages", "fail", "messages | reverse", "moves")
_loop("last_message_twice", "template.messages", "fail", "messages + messages[-1:]", "repeats a user message")
_loop("developer_dropped", "template.messages", "warn", "messages if message.role != 'developer'", "developer")

_user_text("html_escaped", "fail", "content | e", "HTML-escapes")
_user_text("lower_case", "fail", "content | lower", "changes the case")
_user_text("cut", "fail", "content[:4000]", "cuts")
_user_text("newlines_lost", "fail", "content | replace('\\n', ' ')", "whitespace")
_user_text("whole_message", "fail", "message", "Python value")
template_fault(
    "parts_as_python", "template.content", "note", "| map(attribute='text') | join", "| string", "list of parts"
)

template_fault("one_role", "template.roles", "fail", "'OPEN' + message.role + ", "'OPENuser' + ", "does not tell apart")
template_fault("no_header", "template.generation-prompt", "fail", HEADER, "", "does not end with the generation prompt")
template_fault("wrong_header", "template.generation-prompt", "fail", HEADER, "{{- 'OPENuser\\n' }}", "assistant")
template_fault(
    "flag_inverted",
    "template.generation-prompt",
    "fail",
    "if add_gen",
    "if not add_gen",
    "end with the generation prompt",
)
template_fault("flag_ignored", "template.generation-prompt", "warn", "if add_generation_prompt", "if true", "ignores")
template_fault("longer_header", "template.prefix", "warn", HEADER, "{{- 'OPENassistant\\n\\n' }}", "not the beginning")
template_fault(
    "history_rewritten",
    "template.history",
    "note",
    "if message.reasoning_content",
    "if message.reasoning_content and loop.last",
    "removes the reasoning",
)
template_fault(
    "indentation", "template.whitespace", "warn", "{{- 'OPEN' + message", "{{ 'OPEN' + message", "indentation"
)
template_fault("carriage_returns", "template.whitespace", "warn", "{{- '\\n' }}", "{{- '\\r\\n' }}", "Carriage returns")
template_fault("think_unclosed", "template.thinking", "warn", " + '</think>'", "", "1 opening tag and 0 closing tags")
template_fault(
    "think_twice", "template.thinking", "warn", HEADER, "{{- 'OPENassistant\\n<think><think>' }}", "2 opening tags"
)

template_fault(
    "first_tool_only", "template.tools", "fail", "tool in tools", "tool in tools[:1]", "drops a tool", "several tools"
)
template_fault("names_only", "template.tools", "fail", "tool | tojson", "tool.function.name", "parameter")
template_fault(
    "tools_escaped", "template.tools", "warn", "tool | tojson", "tool | tojson(ensure_ascii=true)", "non-ASCII"
)
_loop("result_dropped", "template.tool-calls", "fail", "messages if message.role != 'tool'", "drops a tool result")
template_fault(
    "encoded_twice", "template.tool-calls", "fail", ARGUMENTS, "arguments | tojson | tojson", "encoded twice"
)
template_fault("arguments_lost", "template.tool-calls", "fail", ARGUMENTS, "''", "drops a tool call's arguments")
template_fault("arguments_as_python", "template.tool-calls", "warn", ARGUMENTS, "arguments | string", "Python value")
template_fault(
    "first_call_only",
    "template.tool-calls",
    "warn",
    "message.tool_calls or []",
    "(message.tool_calls or [])[:1]",
    "parallel",
)
template_fault("wants_an_object", "template.tool-calls", "note", ARGUMENTS, "arguments | tojson", "json.loads")
template_fault("none_written", "template.null-content", "warn", "{{- content }}", "{{- message.content }}", "None")

template_fault(
    "mask_lacks_the_end_of_turn",
    "template.assistant-mask",
    "warn",
    "{{- 'CLOSE' }}\n        {%- endgeneration %}",
    "{%- endgeneration %}{{- 'CLOSE' }}",
    "leave out the end-of-turn token",
)
template_fault(
    "last_reply_differs",
    "template.prefill",
    "warn",
    "{{- content }}",
    "{{- ('My final answer: ' if loop.last else '') + content }}",
    "My final",
)
template_fault("clock", "template.clock", "note", HEADER, "{{- strftime_now('%Y') + 'OPENassistant\\n' }}", "date")
template_fault(
    "misspelt_variable",
    "template.variables",
    "warn",
    "add_generation_prompt",
    "add_generation_promt",
    "write add_generation_prompt",
)
template_fault(
    "unreached_branch", "template.coverage", "note", LOOP, LOOP + "{% if loop.index > 900 %}x{% endif %}", "line 9"
)


@fault("template.markers", "fail", "which is not a token, though")
def misspelt_role_token(model):
    wrong = {"smollm": "<|im_starts|>", "mistral": "[INSTT]"}[model.family]
    model.change_template("OPEN", wrong)


template_fault("random_text", "template.renders", "fail", LOOP, "{{ ['a', 'b'] | random }}" + LOOP, "from call to call")
template_fault(
    "header_in_the_loop",
    "template.generation-prompt",
    "fail",
    "{{- '\\n' }}",
    "{{- '\\nOPENassistant\\n' if add_generation_prompt }}",
    "behind the loop",
)
template_fault(
    "space_after_the_header", "template.prefix", "warn", HEADER, "{{- 'OPENassistant\\n ' }}", "not the beginning"
)
template_fault("escaped_twice", "template.debris", "fail", "\\n", "\\\\n", "backslash")
template_fault(
    "byte_order_mark", "template.debris", "fail", "{%- if tools %}", "\ufeff{%- if tools %}", "byte-order mark"
)
template_fault("merge_conflict", "template.debris", "fail", LOOP, "<<<<<<< HEAD\n" + LOOP, "merge-conflict")
template_fault("stray_bracket", "template.debris", "fail", USER_TEXT, USER_TEXT + "}", "Jinja syntax")
template_fault(
    "result_cut", "template.tool-calls", "fail", USER_TEXT, "{{- content[:500] + 'CLOSE' }}", "cuts a tool result"
)
template_fault(
    "call_left_open",
    "template.tool-calls",
    "warn",
    "call.function.name",
    "'<tool_call>' + call.function.name",
    "never closes",
)
_loop("repeats_dropped", "template.messages", "fail", "messages | unique(attribute='content')", "drops")


@fault("template.renders", "fail", "none is named default")
def no_default_template(model):
    model.write("additional_chat_templates/tool_use.jinja", (model.path / "chat_template.jinja").read_text())
    model.remove("chat_template.jinja")


@fault("template.markers", "fail", "which is not a token, though")
def role_token_in_another_case(model):
    model.change_template("'OPEN' + message", f"'{model.opener.title()}' + message")


RESULT = "(content | e | string if message.role == 'tool' else content)"
PARTS = "(message.content or []) | map(attribute='text') | join"
IMAGES = """{%- set content %}{% for part in message.content or [] %}
    {{- part.text if part.type == 'text' else '<unk>' if part.type == 'image' }}
{%- endfor %}{% endset %}"""

template_fault(
    "no_prompt_after_a_result",
    "template.generation-prompt",
    "fail",
    "if add_generation_prompt",
    "if add_generation_prompt and messages[-1].role != 'tool'",
    "does not end with the generation prompt",
    "tool result",
)
template_fault(
    "result_escaped",
    "template.tool-calls",
    "fail",
    USER_TEXT,
    f"{{{{- {RESULT} ~ 'CLOSE' }}}}",
    "HTML-escapes a tool result",
)
template_fault(
    "result_twice",
    "template.tool-calls",
    "fail",
    USER_TEXT,
    "{{- content * (2 if message.role == 'tool' else 1) + 'CLOSE' }}",
    "repeats a tool result",
)
template_fault(
    "third_call_dropped",
    "template.tool-calls",
    "fail",
    "message.tool_calls or []",
    "(message.tool_calls or [])[:2]",
    "three parallel",
)
template_fault(
    "second_part_dropped",
    "template.messages",
    "warn",
    "(message.content or [])",
    "(message.content or [])[:1]",
    "several parts",
)
template_fault(
    "last_reasoning_dropped",
    "template.thinking",
    "warn",
    "if message.reasoning_content",
    "if message.reasoning_content and not loop.last",
    "drops the reasoning",
)
template_fault(
    "crash_in_the_second_round",
    "template.tool-calls",
    "fail",
    LOOP,
    LOOP
    + "{% if message.tool_calls and loop.previtem and loop.previtem.role == 'tool' %}{{ round.number }}{% endif %}",
    "second round",
    "line 9",
)


def take_images(model, written=IMAGES):
    """Its placeholder is the token with the id 0."""
    placeholder = {"smollm": "<|endoftext|>", "mistral": "<unk>"}[model.family]
    model.change_template(f"{{%- set content = {PARTS} %}}", written.replace("<unk>", placeholder))
    return model.edit("config.json", vision_config={}, image_token_id=0)


@fault("template.media", "fail", "drops the placeholder", "several images")
def only_the_first_image(model):
    take_images(model, IMAGES.replace("part.type == 'image'", "part.type == 'image' and loop.first"))


@fault("files.media-ids", "fail", "image_token_id", "an ordinary token")
def stale_image_id(model):
    take_images(model).edit("config.json", image_token_id=5000)


template_fault(
    "needs_tools", "template.renders", "fail", "{%- if tools %}", "{%- if tools | length %}", "without tools"
)
template_fault("tools_twice", "template.tools", "warn", "tool in tools", "tool in tools + tools", "repeats the tools")
CALL = f"call.function.name + ' ' + {ARGUMENTS}"
template_fault(
    "json_closed_early",
    "template.tool-calls",
    "fail",
    CALL,
    """'{"name": "' + call.function.name + '"}, "arguments": ' + arguments | tojson + '}'""",
    "closed too early",
)
template_fault(
    "python_call_unescaped",
    "template.tool-calls",
    "warn",
    CALL + " }}",
    """call.function.name }}({% for k, v in arguments | items %}"""
    """{{ k }}={{ "'" ~ v ~ "'" if v is string else v }},{% endfor %})""",
    "not valid Python",
)
template_fault(
    "stray_letter",
    "template.tool-calls",
    "fail",
    CALL + " }}",
    "call.function.name }}{% for k, v in arguments | items %} {{ k }}: "
    "{{ v if v is string else v | tojson }}r{% endfor %}",
    "appends text",
)
template_fault(
    "null_calls",
    "template.null-content",
    "warn",
    "message.tool_calls or []",
    "(message.tool_calls if 'tool_calls' in message else [])",
    '"tool_calls": null',
)
template_fault(
    "result_without_its_id",
    "template.tool-calls",
    "warn",
    USER_TEXT,
    """{% if message.role == 'tool' %}id="{{ message.id }}" {% endif %}""" + USER_TEXT,
    "is empty",
)


@fault("template.media", "warn", "Two images get one number")
def images_numbered_in_each_turn(model):
    take_images(model, IMAGES.replace("'<unk>'", "'<|image_' ~ loop.index ~ '|>'"))


template_fault(
    "example_from_a_format_string",
    "template.tools",
    "warn",
    "OPENtools",
    'OPENtools\\nCall one as {{"name": ..., "arguments": ...}}',
    "doubled braces",
)


@fault("template.debris", "fail", "quotes around a pasted template")
def pasted_with_its_quotes(model):
    model.write("chat_template.jinja", f"'{(model.path / 'chat_template.jinja').read_text()}'")


RENDER_CHAT = """import json

def render_chat(request):
    tools = [json.dumps(tool, ensure_ascii=False) for tool in request.get("tools") or []]
    prompt = "".join(f"OPENtools\\n{tool}CLOSE\\n" for tool in tools)
    for message in request["messages"]:
        text = message.get("content") or ""
        if isinstance(text, list):
            text = "".join(part.get("text", "") for part in text)
        for call in message.get("tool_calls") or []:
            text += "\\n" + call["function"]["name"] + " " + call["function"]["arguments"]
        prompt += f"OPEN{message['role']}\\n{text}CLOSE\\n"
    return prompt + ("OPENassistant\\n" if request.get("add_generation_prompt", True) else "")
"""


@fault("template.user-code", "fail", "render_chat builds a different prompt", "bot")
def another_header_in_code(model):
    return with_code(
        model, model.marked(RENDER_CHAT.replace("OPENassistant", "OPENbot").replace('= ""', '= "START" + ""'))
    )
