"""The five public bug reports that the product exists for, each beside its healthy twin."""

import pytest

from support.models import CHATML
from support.running import problems, run_check, run_checks, text_of
from support.scripted import ids_of, script_weights

REFERENCE = "from pytest_tokcheck.reference import encode_chat, stream_decode, truncate\n"


@pytest.fixture
def code(tmp_path):
    def write(source):
        (tmp_path / "serving.py").write_text(source)
        return tmp_path / "serving.py"

    return write


@pytest.mark.parametrize("family", [pytest.param("stock-mistral", marks=pytest.mark.slow), "stock-smollm"])
def test_the_reference_functions_pass(make, code, family):
    results = run_checks(make(family), "*.user-code", code=code(REFERENCE), profile="nightly")
    assert [result.outcome for result in results.values()] == ["pass", "skip", "pass", "pass", "skip"], problems(
        results
    )


@pytest.mark.slow
def test_1_the_vendor_folder_gets_a_note_with_both_id_lists(make):
    results = run_checks(make("stock-mistral"))
    assert not problems(results)
    (note,) = results["tokens.double-bos"].findings
    assert (note.level, note.expected) == ("note", "[1, 3, 2507, 1565, 1245, 14018, 4]")
    assert note.actual.startswith("[1, 1, 3, ")
    assert "add_special_tokens=False" in note.fix
    assert results["parity.chats"].cases > 0


def test_1_a_template_that_writes_bos_twice(make):
    model = make("stock-mistral").change_template("{{- bos_token }}", "{{- bos_token + bos_token }}")
    result = run_check(model, "tokens.double-bos")
    assert result.outcome == "fail"
    assert '1 "<s>" | 1 "<s>"' in text_of(result)


def test_1_render_then_encode_in_the_users_code(make, code):
    source = """def encode_chat(tokenizer, messages):
    return tokenizer.encode(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))"""
    result = run_check(make("stock-mistral"), "tokens.user-code", code=code(source))
    assert result.outcome == "fail"
    assert "a second BOS, <s> (1)" in text_of(result)


def test_2_the_vendor_folder_gets_a_note(make):
    (note,) = run_check(make("stock-mistral"), "stream.per-token").findings
    assert (note.level, note.actual) == ("note", '"DaenerysistheKhaleesi"')
    assert "reference.stream_decode" in note.fix


def test_2_per_token_decoding_in_the_users_code(make, code):
    source = "def stream_decode(tokenizer, prompt_ids, ids):\n    return (tokenizer.decode([i]) for i in ids)"
    (finding,) = run_check(make("stock-mistral"), "stream.user-code", code=code(source)).findings
    assert (finding.level, finding.summary) == ("fail", "stream_decode in serving.py loses spaces.")
    assert finding.input.count("|") <= 1  # shrunk to two tokens


@pytest.mark.parametrize("in_folder", [True, False])
def test_3_an_end_role_token_that_is_no_token(make, tmp_path, in_folder):
    model = make("mixtral")
    template = (model.path if in_folder else tmp_path) / "chat_template.jinja"
    template.write_text(CHATML)
    results = run_checks(model, "stop.*", **({} if in_folder else {"template": template}))
    assert [i for i, result in results.items() if result.failed] == ["stop.plain-text"]
    said = text_of(results["stop.plain-text"])
    assert "523 28766 321 28730 416 28766 28767" in said
    assert "28705 13 28789 28766 321 28730 416 28766 28767" in said
    assert "28705 13 13 28789 28766 321 28730 416 28766 28767" in said
    assert "stop_strings" in said
    assert "retrain" in said


def test_3_a_stop_string_makes_it_a_warning(make):
    model = make("mixtral").write("chat_template.jinja", CHATML)
    results = run_checks(model.edit("generation_config.json", stop_strings=["<|im_end|>"]))
    assert not problems(results)
    assert "leaves it in the text" in problems(results, ["warn"])


def test_3_a_real_token_mends_it(make):
    model = make("mixtral").write("chat_template.jinja", CHATML)
    stop_ids = [2, model.add_token("<|im_end|>", special=True)]
    model.edit("generation_config.json", eos_token_id=stop_ids).edit("config.json", eos_token_id=stop_ids)
    assert not problems(run_checks(model, "stop.*"), ["fail", "warn", "error"])


def test_3_a_truncate_that_leaks_a_part_of_the_role_token(make, code):
    source = """def truncate(chunks, stops):
    seen = ""
    for chunk in chunks:
        seen += chunk
        if any(stop in seen for stop in stops):
            return
        yield chunk"""
    result = run_check(make("mixtral").write("chat_template.jinja", CHATML), "stop.user-code", code=code(source))
    assert result.outcome == "fail"
    assert "leaks a part of the stop string" in text_of(result)


def test_4_stop_ids_that_lack_the_end_of_turn(make):
    model = make("stock-smollm")
    assert run_check(model, "stop.turn-end").outcome == "pass"
    (finding,) = run_check(model.edit("generation_config.json", eos_token_id=0), "stop.turn-end").findings
    assert (finding.level, finding.fix) == ("fail", 'in generation_config.json, set "eos_token_id": [0, 2]')


def test_5_a_tokenizer_that_spells_the_role_token_out(make):
    model = make("mixtral")
    assert run_check(model, "tokens.markers").outcome == "pass"
    prepend = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    model.edit("tokenizer.json", normalizer={"type": "Sequence", "normalizers": prepend}, pre_tokenizer=None)
    result = run_check(model.set_flags("</s>", normalized=True), "tokens.markers")
    assert result.outcome == "fail"
    assert '".</" | 28713 "s" | 28767 ">"' in text_of(result)
    assert '"normalized": false' in text_of(result)


@pytest.mark.slow
def test_5_weights_that_spell_the_role_token_out(make):
    model = make("mistral")
    healthy = run_checks(script_weights(model, ids_of(model, "Hello there"), then=2), "generate.*")
    assert not problems(healthy, ["fail", "warn", "error"])
    assert healthy["generate.stops"].outcome == "pass"

    script_weights(model, ids_of(model, "Hello there.</s> User", as_text=True))
    said = problems(run_checks(model, "generate.*"))
    assert "write </s> as text" in said
    assert "Hello there.</s> User" in said
    assert "</s> (2): rank" in said
