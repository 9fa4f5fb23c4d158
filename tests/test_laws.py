"""Generated conversations, the routes that they take, and what the laws leave alone."""

import json
from itertools import combinations, product

import pytest
from hypothesis import Phase, find, given, settings

from pytest_tokcheck.conversations import specs
from pytest_tokcheck.conversations.grammar import build
from pytest_tokcheck.conversations.shapes import LONG_TEXT, VARIATIONS
from pytest_tokcheck.conversations.values import NAMES, values_of
from pytest_tokcheck.strategies import chats
from support.models import CHATML, FULL_TEMPLATE, ModelFolder
from support.running import problems, run_check, run_checks, run_command

FULL = ModelFolder(None, "smollm").marked(FULL_TEMPLATE)
CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": '{"city": "Tromsø"}'}}
DRAW_ONLY = settings(phases=[Phase.generate], max_examples=500, database=None)
ROUND = [
    {"role": "user", "content": [{"type": "text", "text": "One"}, {"type": "text", "text": "two"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call00001", "content": "Snow"},
]


@pytest.fixture
def bare(tmp_path):
    def write(source, name="t.jinja"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source, encoding="utf-8")
        return tmp_path / name

    return write


def keys(results, levels=("fail", "warn")):
    return {finding.key for result in results.values() for finding in result.findings if finding.level in levels}


def test_the_fixed_set_holds_each_pair_of_shapes():
    seen = {frozenset(pair) for recipe in specs.pairs([], lambda _: True) for pair in combinations(recipe.chosen, 2)}
    shapes = [shape for shape in VARIATIONS.values() if shape is not LONG_TEXT]
    pairs = (frozenset((a, b)) for a, b in product(shapes, shapes) if a.dimension != b.dimension)
    assert [sorted(shape.name for shape in pair) for pair in pairs if pair not in seen] == []


def test_each_leaf_has_a_sentinel_of_its_own():
    for recipe in (*specs.singles([], 12), *specs.pairs([], lambda _: True)):
        marks = [leaf.mark for leaf in values_of(build(recipe)) if leaf.kind not in NAMES]
        assert len(marks) == len(set(marks)), recipe


def test_a_standard_run_tries_a_thousand_conversations(bare):
    assert run_check(bare(FULL), "template.messages").cases >= 1000


def test_a_fault_is_shrunk_and_its_request_replays(bare, tmp_path):
    source = FULL.replace("message.tool_calls or []", "(message.tool_calls or [])[:2]")
    (finding,) = run_check(bare(source), "template.tool-calls").findings
    assert [len(message.get("tool_calls", ())) for message in finding.request["messages"]] == [0, 3]
    (tmp_path / "request.json").write_text(json.dumps(finding.request))
    shown = run_command(tmp_path, "show", "t.jinja", "--chat", "request.json").output
    assert "The template drops an argument of message 2" in shown


def test_a_fault_of_length_is_one_finding_under_any_seed(bare):
    path = bare(FULL.replace("message in messages", "message in messages[-10:]"))
    assert [keys(run_checks(path, "template.messages", seed=seed)) for seed in ("1", "2")] == 2 * [
        {"template.messages/user-dropped-long-chat"}
    ]


def test_your_own_chats_meet_the_laws(bare, tmp_path):
    path = bare(FULL.replace("{{- content + ", "{{- ('' if 'Ottoline' in content else content) + "))
    assert not keys(run_checks(path, "template.messages"))
    (tmp_path / "tokcheck.toml").write_text('chats = [[{ role = "user", content = "Ask Ottoline." }]]')
    assert keys(run_checks(path, "template.messages")) == {"template.messages/user-dropped-your-chat"}


@pytest.mark.parametrize(
    "source",
    [
        "Answer None if you do not know.\n" + CHATML,
        CHATML.replace("<|im_end|>", "{{ sep_token + '' }}"),
        "{% for m in messages %}{% for part in m.content if part.type == 'audio' %}<|audio|>{% endfor %}{% endfor %}",
        "Translate into French: {{ (messages | selectattr('role', 'eq', 'user') | list | last).content }}\n"
        "{{ messages[-1].content if messages[-1].role == 'assistant' }}",
        "{% for m in messages %}{{ m.content if m.role == 'assistant' }}{% if m.role == 'user' %}"
        "{% for p in m.content if p.type == 'image' %}<image>{% endfor %}Turn this page into Markdown.{% endif %}"
        "{% endfor %}",
        "Query: {{ messages[-1].content | lower }}",
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
        "Say whether the last of these messages is safe, and name each rule that it breaks.",
    ],
    ids=["the word None", "sep_token", "transcriber", "translator", "OCR", "embedder", "guard"],
)
def test_no_false_alarm(bare, source):
    assert not problems(run_checks(bare(source), "template.*"), ("fail", "warn", "error"))


def test_a_chat_template_that_loses_its_replies_is_not_taken_for_a_task(bare):
    source = CHATML.replace("{{ message.content }}", "{{ message.content if loop.first }}")
    assert "template.messages/reply-dropped" in keys(run_checks(bare(source), "template.*"), ["fail"])


def test_a_question_that_needs_a_system_message_to_show_is_lost(bare):
    source = CHATML.replace("message in messages", "message in messages[1:]")
    assert "template.messages/user-dropped" in keys(run_checks(bare(source), "template.*"), ["fail"])


def test_a_refusal_of_what_was_just_written_is_a_fault_and_any_other_is_not(bare):
    refusing = CHATML.replace(
        "{{ message.content }}", "{{ raise_exception('No') if message.role == 'system' }}{{ message.content }}"
    )
    merged = "{% if messages[0].role == 'system' %}{{ messages[0].content + ' ' + messages[1].content }}{% endif %}"
    assert not keys(run_checks(bare(refusing), "template.renders"))
    assert keys(run_checks(bare(merged + refusing), "template.renders")) == {
        "template.renders/written-and-refused-system"
    }


def test_a_generation_prompt_that_is_written_with_each_question_is_named(bare):
    source = (
        "{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content }}<|im_end|>{% else %}"
        "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>"
        "{{ '<|im_start|>assistant\n' if m.role == 'user' }}{% endif %}{% endfor %}"
    )
    key = "template.generation-prompt/unasked"
    assert key in keys(run_checks(bare(source), "template.generation-prompt"), ["note"])
    for other in (CHATML, CHATML.replace("if add_generation_prompt", "if true")):
        assert key not in keys(run_checks(bare(other), "template.generation-prompt"), ["note"])


def test_a_feature_that_the_template_lacks_is_a_row_of_the_table(bare, tmp_path):
    results = run_checks(bare(CHATML.replace("in messages", "in messages if message.role[0] != 'd'")), "template.*")
    assert not keys(results)
    assert "template.messages/developer-dropped" in keys(results, ["note"])
    assert (
        "- The chat template drops tools: describe the tools" in run_command(tmp_path, "check", "t.jinja", "-v").output
    )
    table = run_command(tmp_path, "formats", "t.jinja").output.splitlines()
    assert "works    a system message" in table
    assert "drops    a developer message: send it as a system message" in table
    assert "garbles  a user message given as a list of parts: send a string (vLLM and SGLang convert it)" in table


def test_two_bare_templates_of_one_name(bare, tmp_path):
    bare(CHATML, "a/t.jinja"), bare(CHATML.replace("}}<|im_end", "| e }}<|im_end"), "b/t.jinja")
    run = run_command(tmp_path, "check", "a/t.jinja", "b/t.jinja", "-k", "content", "--report", "report.json")
    assert [run.outcomes(n)["template.content"] for n in (0, 1)] == ["pass", "fail"]


@pytest.mark.parametrize(
    ("route", "question", "arguments"),
    [
        ((), r'"One\n"' + '\n  "two', "Tromsø"),
        (("--route", "sglang"), "One·two", "Tromsø"),
        (("--route", "transformers"), "'type':·'text'", r"\\\"city"),
    ],
)
def test_show_converts_a_request_as_each_route_does(bare, tmp_path, route, question, arguments):
    calls = "{% for c in message.tool_calls or [] %}{{ c.function.arguments | tojson }}{% endfor %}<|im_end|>"
    bare(CHATML.replace("<|im_end|>", calls))
    (tmp_path / "r.json").write_text(json.dumps({"model": "m", "temperature": 0, "messages": ROUND}))
    shown = run_command(tmp_path, "show", "t.jinja", "--chat", "r.json", *route).output
    assert question in shown
    assert arguments in shown
    assert (r"\\\"city" in shown) == ("transformers" in route)


@pytest.mark.parametrize(
    ("route", "written"), [("vllm", "name,description,parameters"), ("sglang", "parameters,name,description")]
)
def test_each_server_has_its_way_with_a_tools_fields(bare, tmp_path, route, written):
    bare("{{ tools[0].function | join(',') }}\n" + CHATML)
    body = {"messages": ROUND[:1], "tools": [{"type": "function", "function": {"parameters": {}, "name": "f"}}]}
    (tmp_path / "r.json").write_text(json.dumps(body))
    assert f'"{written}\\n"' in run_command(tmp_path, "show", "t.jinja", "--chat", "r.json", "--route", route).output


@pytest.mark.parametrize(
    ("message", "status", "said"),
    [
        ({"content": [{"type": "image_url", "image_url": {"url": "a"}}]}, 0, "no placeholder for the image_url"),
        ({"tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}, 0, "are no JSON object"),
        ({"content": [{"type": "text", "text": None}]}, 4, 'r.json: in message 1, a text part has no "text"'),
        ({"tool_calls": {"name": "f"}}, 4, 'in message 1, "tool_calls" must be a list'),
    ],
)
def test_show_loses_nothing_in_silence(bare, tmp_path, message, status, said):
    bare(CHATML)
    (tmp_path / "r.json").write_text(json.dumps([{"role": "assistant", **message}]))
    run = run_command(tmp_path, "show", "t.jinja", "--chat", "r.json")
    assert (run.status, said in run.output) == (status, True), run.output


def test_show_says_where_each_request_of_a_log_leaves_the_last(make):
    chat = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Ho"},
        {"role": "user", "content": "So"},
    ]
    log = [chat[:1], chat, [{"role": "system", "content": "Be brief."}, *chat]]
    model = make("smollm").write("log.jsonl", "\n".join(json.dumps({"body": {"messages": each}}) for each in log))
    lines = run_command(model.path, "show", ".", "--chat", "log.jsonl").output.splitlines()
    assert lines[1].endswith("It begins with all of request 1.")
    assert "It leaves request 2 at token 2 of" in lines[2]


def test_the_strategy_draws_each_option():
    options = {
        "tools": lambda m: len(m.get("tool_calls", ())) > 1,
        "reasoning": lambda m: "reasoning_content" in m,
        "parts": lambda m: isinstance(m["content"], list) and len(m["content"]) > 1,
        "media": lambda m: isinstance(m["content"], list) and {"type": "image"} in m["content"],
    }
    for option, has_it in options.items():
        assert find(chats(**{option: True}), lambda chat, has_it=has_it: any(map(has_it, chat)), settings=DRAW_ONLY)


@settings(max_examples=50, deadline=None)
@given(chats(tools=True, reasoning=True, parts=True, media=True))
def test_a_drawn_chat_answers_each_call_and_waits_for_a_reply(chat):
    calls = [call["id"] for message in chat for call in message.get("tool_calls", ())]
    assert calls == [message["tool_call_id"] for message in chat if message["role"] == "tool"]
    assert len(set(calls)) == len(calls)
    assert chat[-1]["role"] in ("user", "tool")


NAMED_BY = {
    "vllm-mistral-parallel-tool-prompt": "tools/instructions-without-tools",
    "vllm-gemma4-unnamed-result": "tool-calls/crashes-bare-result",
    "vllm-baichuan-newlines": "whitespace/indentation",
    "axolotl-qwen35-reply-parts": "messages/reply-dropped-reply-part",
    "axolotl-llava-string": "content/string-dropped",
    "axolotl-llama3-extra-eos": "every-turn/eos-after-the-end",
    "axolotl-alpaca-header": "generation-prompt/missing",
    "llamacpp-apriel-python-args": "tool-calls/python-value-call",
    "ollama-gemma4-parameter-names": "tools/schema-dropped-keyword-name",
    "patches-gemma4-consecutive-replies": "every-turn/turn-unopened-two-replies",
    "patches-qwen36-developer": "renders/refuses-developer",
    "trl-qwen3-lone-close": "thinking/unbalanced-reply-lone-closing-tag",
    "trl-qwen3-prefix": "history/result-rewrites",
    "ovms-lfm2-calls": "tool-calls/call-dropped",
    "chujie-alpaca-header": "generation-prompt/missing",
    "chujie-chatqa-content": "messages/user-dropped",
    "chujie-saiga-syntax": "renders/has-a-syntax-error",
    "chujie-gemma-system": "messages/system-dropped",
}


@pytest.mark.slow
def test_each_fixed_bug_of_the_corpus_is_named_before_and_not_after(corpus, tmp_path):
    def named(name, side):
        results = run_checks(
            corpus / "fixes" / f"{name}.{side}.jinja", "[ts][et][mo]p*", home=tmp_path, profile="quick"
        )
        return {key for result in results.values() for each in result.findings for key in (each.key, *each.covers)}

    index = json.loads((corpus / "fixes" / "index.json").read_text())
    assert NAMED_BY.keys() == {entry["name"] for entry in index if "needs" not in entry}
    gone = {name: named(name, "before") - named(name, "after") for name in NAMED_BY}
    assert {name: gone[name] for name, part in NAMED_BY.items() if not any(part in key for key in gone[name])} == {}
