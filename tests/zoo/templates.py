from zoo import fault, template_fault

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
_loop("history_cut", "template.messages", "fail", "messages[-10:]", "drops", "in a chat of")
_loop("history_reversed", "template.messages", "fail", "messages | reverse", "moves")
_loop("last_message_twice", "template.messages", "fail", "messages + messages[-1:]", "repeats a user message")
_loop("developer_dropped", "template.messages", "warn", "messages if message.role != 'developer'", "developer")

_user_text("html_escaped", "fail", "content | e", "HTML-escapes")
_user_text("lower_case", "fail", "content | lower", "changes the case")
_user_text("cut", "fail", "content[:4000]", "cuts")
_user_text("newlines_lost", "fail", "content | replace('\\n', ' ')", "whitespace")
_user_text("whole_message", "fail", "message", "Python value")
template_fault(
    "parts_as_python", "template.content", "warn", "| map(attribute='text') | join", "| string", "list of parts"
)

template_fault("one_role", "template.roles", "fail", "'OPEN' + message.role + ", "'OPENuser' + ", "does not tell apart")
template_fault("no_header", "template.generation-prompt", "fail", HEADER, "", "does not end with the header")
template_fault("wrong_header", "template.generation-prompt", "fail", HEADER, "{{- 'OPENuser\\n' }}", "assistant")
template_fault("flag_inverted", "template.generation-prompt", "fail", "if add_gen", "if not add_gen", "header")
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

template_fault("first_tool_only", "template.tools", "fail", "tool in tools", "tool in tools[:1]", "ferry_times")
template_fault("names_only", "template.tools", "fail", "tool | tojson", "tool.function.name", "parameter")
template_fault(
    "tools_escaped", "template.tools", "warn", "tool | tojson", "tool | tojson(ensure_ascii=true)", "Non-ASCII"
)
_loop("result_dropped", "template.tool-calls", "fail", "messages if message.role != 'tool'", "result never reaches")
template_fault(
    "encoded_twice", "template.tool-calls", "fail", ARGUMENTS, "arguments | tojson | tojson", "encoded twice"
)
template_fault("arguments_lost", "template.tool-calls", "fail", ARGUMENTS, "''", "arguments never reach")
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
    "mask_lacks_the_terminator",
    "template.assistant-mask",
    "warn",
    "{{- 'CLOSE' }}\n        {%- endgeneration %}",
    "{%- endgeneration %}{{- 'CLOSE' }}",
    "leave out the terminator",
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


@fault("template.markers", "fail", "which is no token, though")
def misspelt_marker(model):
    wrong = {"smollm": "<|im_starts|>", "mistral": "[INSTT]"}[model.family]
    model.change_template("OPEN", wrong)


template_fault("random_text", "template.renders", "fail", LOOP, "{{ ['a', 'b'] | random }}" + LOOP, "from call to call")
template_fault(
    "header_in_the_loop",
    "template.generation-prompt",
    "fail",
    "{{- '\\n' }}",
    "{{- '\\nOPENassistant\\n' if add_generation_prompt }}",
    "inside its loop",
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
    "result_cut", "template.tool-calls", "fail", USER_TEXT, "{{- content[:500] + 'CLOSE' }}", "long tool result"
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


@fault("template.markers", "fail", "which is no token, though")
def marker_in_another_case(model):
    model.change_template("'OPEN' + message", f"'{model.opener.title()}' + message")
