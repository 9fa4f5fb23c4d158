"""The audit on each form of row and each format of file, and against real trainers."""

import csv
import gzip
import io
import json
import re

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer, DataCollatorForLanguageModeling

from pytest_tokcheck.config.data import Data, data_at
from pytest_tokcheck.config.values import Place
from pytest_tokcheck.conversations import examples
from pytest_tokcheck.training import readers
from pytest_tokcheck.training.readers import DataRows, RowFile
from support.running import problems, run_check, run_checks, run_command, text_of
from support.scripted import ids_of
from zoo.data import CHAT, calling, labelled, rendered, replies_only, write_rows
from zoo.parsers import with_tagged_calls

ROWS = [{"instruction": f'Größe, "{n}"; a\nb', "output": "Yes.</s>" if n == 2 else "Yes."} for n in range(1, 4)]


def as_csv(delimiter=",", header=("instruction", "output")):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter).writerows([header, *(row.values() for row in ROWS)])
    return out.getvalue()


def as_parquet():
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), out)
    return out.getvalue()


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FILES = {
    "a.jsonl": LINES.encode(),
    "b.jsonl": LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "c.json": LINES.encode("utf-16"),
    "d.json": json.dumps(ROWS, indent=2).encode(),
    "e.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS).encode(),
    "joined.json": (json.dumps(ROWS[:1], indent=1) + json.dumps(ROWS[1:])).encode(),
    "f.jsonl.gz": gzip.compress(LINES.encode()),
    "g.csv": as_csv().encode(),
    "h.csv": ("sep=;\r\n" + as_csv(";", (" Instruction", "OUTPUT")) + ";\r\n\r\n").encode("utf-8-sig"),
    "i.tsv.gz": gzip.compress(as_csv("\t").encode()),
    "spare-comma.json": json.dumps(ROWS, indent=1).replace("}\n]", "},\n]").encode(),
    "one-line.json": json.dumps(ROWS).encode("utf-8-sig"),
    "j.parquet": as_parquet(),
    "k.parquet.gz": gzip.compress(as_parquet()),
}


@pytest.mark.parametrize("name", FILES)
def test_every_file_gives_the_same_rows(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert [(row.value, row.problem) for row in RowFile(tmp_path / name)] == [(row, None) for row in ROWS]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", as_csv().encode("cp1252"), "not UTF-8"),
        ("b.csv", b"question,answer\na,text\nb,c\n", "no header names a known column"),
        ("c.csv", b"instruction,output\na,b,c\na,b\n", "row 1 (line 2) cannot be used, because it has 3 cells"),
        ("d.json", json.dumps(ROWS, indent=2).encode()[:-9], "row 3 (line 10)"),
        ("e.jsonl.gz", FILES["f.jsonl.gz"][:-12], "cut short"),
        ("f.parquet", as_parquet()[:-20], "cut short"),
        ("g.jsonl", b"\n", "has no rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_names_its_cause(make, name, content, message):
    model = make("smollm").write(name, content)
    result = run_check(model, "data.rows", data=model.path / name)
    assert (result.outcome, message in text_of(result)) == ("fail", True), text_of(result)


def test_the_audit_goes_on_after_a_broken_item_of_an_array(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(ROWS, indent=1).replace('"Yes.</s>"', "oops"))
    assert [(row.line, bool(row.problem)) for row in RowFile(tmp_path / "a.json")] == [
        (2, False),
        (6, True),
        (10, False),
    ]


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(st.sampled_from(list(FILES)), st.integers(0, 400), st.integers(0, 20), st.binary(max_size=4))
def test_no_damage_makes_a_reader_raise(tmp_path_factory, name, at, length, noise):
    path = tmp_path_factory.getbasetemp() / name
    path.write_bytes(FILES[name][:at] + noise + FILES[name][at + length :])
    assert all(row.problem or isinstance(row.line, int | None) for row in RowFile(path))


@pytest.mark.parametrize("family", ["stock-smollm", "stock-mistral", "mistral"])
def test_sound_rows_of_every_form_do_not_fail(make, family):
    model = make(family)
    text = rendered(model)
    ids = ids_of(model, text)
    reply = ids_of(model, text[: text.index("Termites")].rstrip(" "))
    rows = [
        {"messages": CHAT},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello."}]},
        {"instruction": "Add.", "input": "1 and 2", "output": "3"},
        {"prompt": CHAT[:1], "completion": CHAT[1:2]},
        {"prompt": "The sky is", "completion": " blue."},
        {"text": text},
        {"input_ids": ids},
        {"input_ids": [*ids, 2, 2], "labels": [*[-100] * len(reply), *ids[len(reply) :], -100, -100]},
        {"input_ids": [2, *ids], "labels": [-100, *ids], "attention_mask": [0, *[1] * len(ids)]},
    ]
    results = run_checks(model, "data.*", **write_rows(model, rows))
    assert not problems(results)
    assert {result.cases for check, result in results.items() if check != "data.preference"} == {len(rows)}


def test_sound_rows_for_role_tokens_that_strip_and_results_as_json(make):
    model = make("mistral").set_flags("[INST]", rstrip=True).set_flags("</s>", rstrip=True)
    model.change_template("content + 'CLOSE'", "(content | tojson if message.role == 'tool' else content) + 'CLOSE'")
    tool_round = [*examples.CALLED, examples.result_of(examples.TIDE_CALL, '{"depth":\n3}'), CHAT[1]]
    rows = [labelled(ids_of(model, rendered(model))), {"messages": tool_round, "tools": examples.TOOLS}]
    assert not problems(run_checks(model, "data.*", **write_rows(model, rows)), ("fail", "warn", "error"))


@pytest.mark.slow
def test_one_bad_row_among_many_is_found(make):
    model = make("smollm")
    text = rendered(model)
    rows = [{"text": text}] * 20_000
    rows[17_776] = {"text": text.rpartition(model.end_of_turn)[0]}
    finding = run_check(model, "data.terminator", **write_rows(model, rows)).findings[0]
    assert (finding.summary[:17], finding.input) == ("1 of 20,000 rows ", "row 17777 (line 17777)")


def test_transformers_collator_masks_the_end_of_turn_when_it_is_the_pad(make):
    model = make("stock-smollm")
    (risk,) = run_check(model, "data.terminator", **write_rows(model, [{"messages": CHAT}])).findings
    assert (risk.level, "DataCollatorForLanguageModeling" in risk.cause) == ("warn", True)

    collate = DataCollatorForLanguageModeling(AutoTokenizer.from_pretrained(model.path), mlm=False)
    batch = {key: value[0].tolist() for key, value in collate([{"input_ids": ids_of(model, rendered(model))}]).items()}
    assert "mask the end-of-turn token" in text_of(run_check(model, "data.terminator", **write_rows(model, [batch])))


def rows_in(label, folder):
    return [(row.file, row.value, row.problem) for row in DataRows(data_at(label, Place(folder, "data")))]


def test_shards_globs_and_saved_data_sets(tmp_path):
    from datasets import Dataset, DatasetDict

    (tmp_path / "shards").mkdir()
    for name in ("a.jsonl", "j.parquet"):
        (tmp_path / "shards" / name).write_bytes(FILES[name])
    expected = [(name, row, None) for name in ("a.jsonl", "j.parquet") for row in ROWS]
    assert rows_in("shards", tmp_path) == rows_in("sh*/[aj].*", tmp_path) == expected
    DatasetDict(train=Dataset.from_list(ROWS)).save_to_disk(tmp_path / "saved")
    assert rows_in("saved", tmp_path) == [("", row, None) for row in ROWS]


def test_values_of_mixed_shapes_come_back_from_arrow(tmp_path):
    from datasets import load_dataset

    rows = [{"messages": CHAT, "tools": [{"name": "a", "parameters": {key: 1}}]} for key in "xy"]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    loaded = load_dataset("json", data_files=str(tmp_path / "a.jsonl"), split="train", cache_dir=str(tmp_path / "c"))
    loaded.save_to_disk(tmp_path / "saved")
    assert [value for _, value, _ in rows_in("saved", tmp_path)] == list(loaded)


def test_a_data_set_is_streamed_by_its_name(tmp_path):
    assert data_at("org/name:en:test", Place(tmp_path, "data")) == Data(
        "org/name:en:test", (), "org/name", "en", "test"
    )
    (tmp_path / "train.jsonl").write_bytes(FILES["a.jsonl"])
    assert [row.value for row in DataRows(Data("name", repo=str(tmp_path)))] == ROWS


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("bare.jsonl", '[{"content": "Hi", "role": "user"}, {"role": "assistant"}]\n' * 3, [None] * 3),
        ("first.json", '[\n{"id": 1, "text": "a\tb"},\n{"text":"c"},\n{"text":"d"}\n]', ["not valid JSON", None, None]),
        ("line.json", '[{"text": "a"}, {"text": oops}, {"text": "{b"}]', [None, "not valid JSON", None]),
        ("nan.json", '[{"text": "a", "score": NaN}, {"text": "\\ud83e"}]', [None, "half of a character"]),
        ("open.tsv", 'instruction\toutput\n"Open\tyes\nnext\trow\nlast"\trow\n', ["an open quote"]),
        ("long.jsonl", '{"text": "a"}\n{"text": "' + "a" * 300, [None, "beyond the limit"]),
    ],
)
def test_odd_files_give_each_row_its_true_cause(tmp_path, monkeypatch, name, content, expected):
    monkeypatch.setattr(readers, "MAX_ROW_LENGTH", 200)
    (tmp_path / name).write_text(content)
    causes = [row.problem for row in RowFile(tmp_path / name)]
    assert [cause and said and said in cause for cause, said in zip(causes, expected, strict=True)] == [
        said and True for said in expected
    ]


def test_a_row_is_shown_with_its_loss_mask(make):
    model = make("smollm")
    path = write_rows(model, [{"messages": CHAT}, replies_only(model, rendered(model))])["data"]
    shown = run_command(model.path, "show", ".", "--data", str(path), "--row", "2").output
    assert [line for line in shown.splitlines() if line in ("loss", "masked (-100)")][:4] == [
        "masked (-100)",
        "loss",
    ] * 2
    assert "has no row 3" in run_command(model.path, "show", ".", "--data", str(path), "--row", "3").output


@pytest.mark.parametrize(
    ("written", "advice"),
    [
        ("{{ m.reasoning_content }}{{ m.content.split('</think>')[-1] }}", 'in "reasoning_content"'),
        ("{{ m.content }}", "between <think> and </think>"),
        ("{{ m.content.split('</think>')[-1] }}", "give each row as text"),
    ],
)
def test_the_advice_on_dropped_reasoning_fits_the_template(make, written, advice):
    turns = f"{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}\n{written}<|im_end|>\n{{% endfor %}}"
    model = make("smollm").write("chat_template.jinja", turns)
    reply = examples.assistant("<think>Let me see.</think>Yes.", reasoning_content="I wonder why.")
    rows = write_rows(model, [{"messages": [CHAT[0], reply]}])
    assert advice in run_check(model, "data.content", **rows).findings[0].fix


@pytest.mark.parametrize("family", ["smollm", "mistral"])
def test_calls_and_reasoning_that_parse_back_pass(make, family):
    model = with_tagged_calls(make(family)).edit("tokenizer_config.json", pad_token=None)
    tokenizer = AutoTokenizer.from_pretrained(model.path)
    chats = [calling(), {"messages": [CHAT[0], CHAT[1] | {"reasoning_content": "It depends."}], "tools": None}]
    encoded = [tokenizer.apply_chat_template(row["messages"], row["tools"], return_dict=False) for row in chats]
    results = run_checks(model, "data.*", **write_rows(model, [*chats, *map(labelled, encoded)]))
    assert not problems(results, ("fail", "warn", "error"))
    assert "% trained" in text_of(results["data.rows"])


@pytest.mark.slow
def test_shards_in_several_processes_give_what_one_gives(make, tmp_path, monkeypatch):
    model, sound = make("smollm"), json.dumps({"messages": CHAT})
    leaking = json.dumps({"messages": [CHAT[0], CHAT[1] | {"content": "Yes.<|im_end|>"}]})
    (tmp_path / "rows").mkdir()
    for number, lines in enumerate([[sound] * 3, [sound, "{", leaking], [leaking, sound]]):
        (tmp_path / "rows" / f"train-{number}.jsonl").write_text("\n".join(lines))

    def said():
        return {check: each.findings for check, each in run_checks(model, "data.*", data=tmp_path / "rows").items()}

    alone = said()
    monkeypatch.setattr("pytest_tokcheck.training.shards.WORTH_IT", 0)
    monkeypatch.setattr("pytest_tokcheck.training.audit.opened_rows", None)
    assert said() == alone
    assert re.search(r"row 6 .*row 7 ", alone["data.content"][0].input)
