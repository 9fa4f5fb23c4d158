import json

from transformers import AutoTokenizer

from pytest_tokcheck.conversations import examples
from support.scripted import ids_of
from zoo import fault
from zoo.parsers import IN_XML, with_tagged_calls
from zoo.tokens import bos_of

CHAT = [*examples.TWO_TURNS, examples.assistant(examples.SECOND_ANSWER)]


def write_rows(model, rows):
    lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
    return {"data": model.write("rows.jsonl", "".join(f"{line}\n" for line in lines)).path / "rows.jsonl"}


def rendered(model):
    return AutoTokenizer.from_pretrained(model.path).apply_chat_template(CHAT, tokenize=False)


def labelled(ids, ignored=()):
    return {"input_ids": ids, "labels": [-100 if token in ignored else token for token in ids]}


def _third_row(name, check, level, make_row, *says, prepare=None):
    """Sound rows, with one faulty row among them."""

    def put_in(model):
        if prepare:
            prepare(model)
        text = rendered(model)
        sound = labelled(ids_of(model, text))
        return write_rows(model, [sound, sound, make_row(model, text), sound])

    put_in.__name__ = name
    fault(check, level, "1 of 4 rows", "row 3 (line 3)", *says)(put_in)


def _with_bos(model):
    """Every family then has a BOS that is no opener, which the template writes and encoding does not add."""
    model.write(
        "chat_template.jinja", "{{- bos_token }}" * (not model.start) + (model.path / "chat_template.jinja").read_text()
    )
    model.edit("tokenizer_config.json", bos_token="<s>" if model.start else model.spare).edit(
        "tokenizer.json", post_processor=None
    )


def _reply(content, **fields):
    return lambda model, _: {"messages": [*examples.ONE_TURN, examples.assistant(model.marked(content), **fields)]}


_third_row("cut_line", "data.rows", "fail", lambda *_: '{"messages": [{"role', "not valid JSON")
_third_row("other_columns", "data.rows", "fail", lambda *_: {"question": "a"}, "question")
_third_row("ids_of_another_vocabulary", "data.rows", "fail", lambda *_: {"input_ids": [1, 128009]}, "128009")
_third_row("half_a_character", "data.rows", "fail", lambda *_: {"text": "a\ud83e"}, "half of a character")

_third_row(
    "last_reply_open",
    "data.terminator",
    "fail",
    lambda m, text: {"text": text.rpartition(m.end_of_turn)[0]},
    "no end-of-turn token",
)
_third_row(
    "first_reply_open",
    "data.terminator",
    "fail",
    lambda m, text: {"text": text.replace(f"them.{m.end_of_turn}", "them.")},
    "Spinifex",
)
_third_row("masked", "data.terminator", "fail", lambda m, text: labelled(ids_of(m, text), [2]), "-100")
_third_row(
    "spelled_out",
    "data.terminator",
    "fail",
    lambda m, text: labelled(ids_of(m, text.rpartition(m.end_of_turn)[0]) + ids_of(m, m.end_of_turn, as_text=True)),
    "as text",
)
_third_row("role_token_of_another_model", "data.terminator", "fail", _reply("Yes.<|eot_id|>"), "as text")

_third_row(
    "other_format",
    "data.format",
    "fail",
    lambda m, _: {"text": f"### Human: Hi\n### Bot: Yes{m.end_of_turn}"},
    "chat format",
)
_third_row(
    "double_bos",
    "data.format",
    "fail",
    lambda m, text: labelled(ids_of(m, bos_of(m) + text)),
    "double BOS",
    prepare=_with_bos,
)
_third_row(
    "no_bos",
    "data.format",
    "fail",
    lambda m, text: {"text": text.removeprefix(bos_of(m))},
    "lack the BOS",
    prepare=_with_bos,
)
_third_row(
    "shifted_labels",
    "data.format",
    "fail",
    lambda m, text: {"input_ids": ids_of(m, text), "labels": [*ids_of(m, text)[1:], -100]},
    "shifts",
    "from position 0",
)
_third_row("prose", "data.format", "warn", lambda *_: {"text": "Tides rise twice a day."}, "continued pretraining")

_third_row("too_long", "data.length", "warn", _reply("On and on. " * 10_000), "are longer than")
_third_row("no_label", "data.length", "warn", lambda m, text: labelled(ids_of(m, text), ids_of(m, text)), "no label")

_third_row("control_text", "data.content", "warn", _reply("Yes.CLOSE"), "special token's text")
_third_row(
    "string_arguments",
    "data.content",
    "warn",
    _reply("", tool_calls=[examples.call("tide_table", '{"harbour": "Dover"}')]),
    "a second time",
    prepare=lambda m: m.change_template("arguments if arguments is string else ", ""),
)
_third_row(
    "dropped",
    "data.content",
    "warn",
    lambda *_: {"messages": [examples.system(examples.INSTRUCTION), *CHAT]},
    "Wexford",
    prepare=lambda m: m.change_template("message in messages", "message in messages if message.role != 'system'"),
)
_third_row(
    "unknown_role",
    "data.content",
    "warn",
    lambda *_: {"messages": [{"role": "User", "content": "Hi"}, CHAT[1]]},
    "User",
)
_third_row("empty_cell_of_pandas", "data.rows", "fail", lambda *_: '{"instruction": "a", "output": NaN}', "empty")
_third_row(
    "labels_on_the_prompt_only",
    "data.terminator",
    "fail",
    lambda m, text: {"input_ids": ids_of(m, text), "labels": ids_of(m, text)[:3] + [-100] * len(ids_of(m, text)[3:])},
    "-100",
    "on no reply",
)


def replies_only(model, text, *, late=0, early=0):
    """Labels on each reply through its end-of-turn token, but that they start late or early."""
    ids, labels = ids_of(model, text), [-100] * len(ids_of(model, text))
    for answer in (examples.ANSWER, examples.SECOND_ANSWER):
        start = len(ids_of(model, text[: text.index(answer)].rstrip(" ")))
        stop = ids.index(2, start) + 1
        labels[start + late - early : stop] = ids[start + late - early : stop]
    return {"input_ids": ids, "labels": labels}


def _without_a_label(row, at):
    row["labels"][at] = -100
    return row


def _second_header_lost(model, text):
    header = text[text.index(examples.QUESTION) + len(examples.QUESTION) : text.index(examples.ANSWER)]
    before, _, after = text.rpartition(header)
    return labelled(
        ids_of(model, before + header[: header.find(model.end_of_turn) + 1 and len(model.end_of_turn)] + after)
    )


def _twice(model, text, **more):
    ids = ids_of(model, text)
    return {"input_ids": ids * 2, "seq_lengths": [len(ids)] * 2, **{key: make(ids) for key, make in more.items()}}


def _pair(chosen, rejected, **more):
    return lambda *_: {"chosen": chosen, "rejected": rejected, **more}


def _hidden(model, text):
    ids = ids_of(model, text)
    return {"input_ids": ids, "attention_mask": [int(not 8 <= at < 12) for at in range(len(ids))]}


def _last_labels_lost(model, text):
    row = replies_only(model, text)
    end = len(row["labels"]) - row["labels"][::-1].index(2)
    row["labels"][end - 5 : end] = [-100] * 5
    return row


_third_row("labels_start_late", "data.labels", "warn", lambda m, text: replies_only(m, text, late=1), "first token")
_third_row("labels_start_early", "data.labels", "warn", lambda m, t: replies_only(m, t, early=8), "of the prompt")
_third_row("label_lost_by_id", "data.labels", "warn", lambda m, t: _without_a_label(replies_only(m, t), -5), "inside")
_third_row(
    "padding_has_labels",
    "data.labels",
    "warn",
    lambda m, t: labelled([*ids_of(m, t), 0, 0]) | {"attention_mask": [*[1] * len(ids_of(m, t)), 0, 0]},
    "padding",
)
_third_row("labels_stop_early", "data.terminator", "fail", _last_labels_lost, "stop before")
_third_row(
    "end_twice",
    "data.terminator",
    "warn",
    lambda m, t: labelled([*ids_of(m, t.rstrip()), 2]),
    "doubled end-of-turn token",
)
_third_row("header_lost", "data.format", "fail", _second_header_lost, "without its header")
_third_row("seam", "data.format", "warn", lambda *_: {"prompt": "The sky is ", "completion": "blue."}, "boundary")
_third_row("attention_hole", "data.format", "fail", _hidden, "attention_mask")
_third_row(
    "positions_run_on",
    "data.format",
    "fail",
    lambda m, text: _twice(m, text, position_ids=lambda ids: list(range(2 * len(ids)))),
    "do not restart",
)
_third_row(
    "sampled_ids_encoded_again",
    "data.format",
    "fail",
    lambda m, t: labelled(ids_of(m, t)) | {"completion_ids": ids_of(m, "Ter") + ids_of(m, "m") + ids_of(m, "i")},
    "sampled",
)
_third_row(
    "reasoning_dropped",
    "data.content",
    "warn",
    _reply("Yes.", reasoning_content="I wonder why."),
    "I wonder",
    prepare=lambda m: m.change_template("reasoning_content", "thought"),
)
_third_row("printed_parts", "data.content", "warn", _reply(str(examples.parts("Yes."))), "str()")
_third_row(
    "unread_column", "data.content", "warn", lambda *_: {"messages": CHAT, "rationale": "Since it is so."}, "rationale"
)
_third_row(
    "padded_arguments",
    "data.content",
    "warn",
    _reply("", tool_calls=[examples.call("tide_table", {"harbour": "Dover", "ticker": None})]),
    "null",
)
_third_row("same_sides", "data.preference", "warn", _pair(CHAT, CHAT), "itself")
_third_row("other_prompt", "data.preference", "fail", _pair(CHAT[:2], CHAT[2:]), "different prompts")
_third_row(
    "prompt_twice", "data.preference", "warn", _pair(CHAT[:2], [CHAT[0], CHAT[3]], prompt=CHAT[:1]), "repeat their"
)


def _thought(model, text):
    return text.replace(examples.ANSWER, f"<think>It depends.</think>{examples.ANSWER}")


def _end_of_reasoning_masked(model, text):
    text = _thought(model, text)
    row = labelled(ids_of(model, text))
    stop = len(ids_of(model, text[: text.index(examples.ANSWER)]))
    row["labels"][:stop] = [-100] * stop
    return row


def _result_mask_drifts(model, text):
    text = text.replace("them.", "them. <observation> 4 m </observation> So it is.")
    row = labelled(ids_of(model, text))
    start, stop = (len(ids_of(model, text[: text.index(tag)])) for tag in (" <observation>", "> So"))
    row["labels"][start + 2 : stop + 1] = [-100] * (stop - start - 1)
    return row


TOOL = {"name": "tide_table", "parameters": {"type": "object", "properties": {"harbour": {"type": "string"}}}}


def calling(harbour="Dover", offered=TOOL):
    reply = examples.assistant("", tool_calls=[examples.call("tide_table", {"harbour": harbour})])
    return {"messages": [CHAT[0], reply], "tools": [{"type": "function", "function": offered}]}


_third_row(
    "reasoning_never_opened",
    "data.format",
    "warn",
    lambda m, text: {"text": _thought(m, text).replace("<think>", "")},
    "nothing opens",
)
_third_row("end_of_reasoning_masked", "data.labels", "warn", _end_of_reasoning_masked, "ends their reasoning")
_third_row("result_mask_drifts", "data.labels", "warn", _result_mask_drifts, "inside a tag")
_third_row(
    "tool_not_offered", "data.content", "warn", lambda *_: calling(offered=TOOL | {"name": "moon"}), "does not offer"
)
_third_row(
    "call_in_python",
    "data.content",
    "warn",
    _reply("<call>tide_table(harbour='Dover')</call>"),
    "no parser can read",
    prepare=with_tagged_calls,
)
_third_row(
    "number_for_a_string",
    "data.content",
    "warn",
    lambda *_: calling(42),
    "reads as another",
    prepare=lambda m: with_tagged_calls(m, IN_XML),
)
