"""Faults of stopping and of streams."""

from support.models import CHATML
from zoo import fault, template_fault, with_code
from zoo.tokens import replacing


@fault("stop.turn-end", "fail", "does not stop generation", "in generation_config.json, set")
def end_of_turn_is_no_stop_id(model):
    model.edit("generation_config.json", eos_token_id=model.id_of(model.spare))


@fault("stop.turn-end", "fail", "in config.json, set")
def only_config_json_and_it_lacks_it(model):
    model.remove("generation_config.json").edit("config.json", eos_token_id=model.id_of(model.spare))


@fault("stop.turn-end", "warn", "no config")
def only_the_tokenizer_and_it_lacks_it(model):
    model.remove("generation_config.json", "config.json").edit("tokenizer_config.json", eos_token=model.spare)


@fault("stop.turn-end", "fail", "has no eos_token_id")
def empty_generation_config(model):
    model.write("generation_config.json", {})


@fault("stop.turn-end", "fail", "Tool calls end in")
def call_end_of_turn_is_no_stop_id(model):
    model.change_template("{{- 'CLOSE' }}", f"{{{{- '{model.spare}' if message.tool_calls else 'CLOSE' }}}}")


template_fault("reply_left_open", "stop.turn-end", "fail", "{{- 'CLOSE' }}", "", "writes no end-of-turn token")


@fault("stop.plain-text", "fail", "plain text", "stop_strings", families=("mistral", "gpt2"))
def template_of_another_family(model):
    model.write("chat_template.jinja", CHATML)


@fault("stop.sources", "warn", "config.json", "Trainers that append EOS")
def only_the_generation_config_has_it(model):
    model.edit("config.json", eos_token_id=model.id_of(model.spare)).edit(
        "tokenizer_config.json", eos_token=model.spare
    )


@fault("stop.sources", "fail", "does not stop generation", families=("mixtral", "t5"))
def base_model_stops_on_another_role(model):
    model.edit("generation_config.json", eos_token_id=0)


@fault("stop.too-wide", "fail", "</think>", "occurs inside replies")
def end_of_reasoning_as_stop_id(model):
    model.edit("generation_config.json", eos_token_id=[2, model.add_token("</think>")])


@fault("stop.too-wide", "fail", "stop_strings")
def blank_line_as_stop_string(model):
    model.edit("generation_config.json", stop_strings=["\n\n"])


def _then_decode(model, *steps):
    decoders = [model.read("tokenizer.json")["decoder"], {"type": "Fuse"}, *steps]
    model.edit("tokenizer.json", decoder={"type": "Sequence", "decoders": decoders})


@fault("stop.strings", "warn", "stop string")
def stop_string_that_the_decoder_makes(model):
    _then_decode(model, replacing("Done.", "Done!"))
    model.edit("generation_config.json", stop_strings=["e!"])


@fault("stop.user-code", "fail", "misses the stop string")
def truncate_sees_one_chunk(model):
    source = """def truncate(chunks, stops):
    for chunk in chunks:
        if chunk in stops:
            return
        yield chunk"""
    return with_code(model, source)


@fault("stop.user-code", "fail", "loses the end")
def truncate_keeps_what_it_held(model):
    source = """from pytest_tokcheck import reference
def truncate(chunks, stops):
    halves = [stop[: len(stop) // 2] + "$" for stop in stops]
    return reference.truncate([*chunks, "$"], [*stops, *halves, "$"])"""
    return with_code(model, source)


@fault("stream.per-token", "note", "Detokenizing each token alone", families=("smollm", "mistral", "t5"))
def as_shipped(model):
    pass


def _rewrites_sent_text(model):
    _then_decode(model, replacing(" n't", "n't"))


for _check in ("stream.decode-stream", "stream.prefix-offset", "stream.text-streamer"):
    fault(_check, "warn", "cannot detokenize correctly with this decoder")(_rewrites_sent_text)


@fault("stream.user-code", "fail", "breaks characters")
def stream_sends_half_a_character(model):
    source = """def stream_decode(tokenizer, prompt_ids, ids):
    sent = tokenizer.decode(prompt_ids, skip_special_tokens=True)
    for n in range(len(ids)):
        text = tokenizer.decode(prompt_ids + ids[: n + 1], skip_special_tokens=True)
        yield text[len(sent) :]
        sent = text"""
    return with_code(model, source)


@fault("stream.user-code", "fail", "leaks a special token")
def stream_shows_the_end_of_turn(model):
    source = "def stream_decode(t, prompt_ids, ids): return [t.decode(prompt_ids + ids)[len(t.decode(prompt_ids)) :]]"
    return with_code(model, source)


template_fault("no_turn_is_closed", "stop.turn-end", "fail", "CLOSE", "", "writes no end-of-turn token")
template_fault(
    "last_reply_open", "stop.every-turn", "warn", "{{- 'CLOSE' }}", "{{- 'CLOSE' if not loop.last }}", "the last reply"
)
template_fault(
    "history_open", "stop.every-turn", "warn", "{{- 'CLOSE' }}", "{{- 'CLOSE' if loop.last }}", "earlier replies"
)
template_fault(
    "user_open",
    "stop.every-turn",
    "warn",
    "content + 'CLOSE'",
    "content + ('' if message.role == 'user' else 'CLOSE')",
    "a user's turn",
)
template_fault("closed_twice", "stop.every-turn", "warn", "{{- 'CLOSE' }}", "{{- 'CLOSECLOSE' }}", "twice")


@fault("stop.suppressed", "fail", "may never write", "suppress_tokens")
def end_of_turn_suppressed(model):
    model.edit("generation_config.json", suppress_tokens=[2])


@fault("stop.suppressed", "fail", "before 512 tokens")
def least_length(model):
    model.edit("generation_config.json", min_new_tokens=512)


@fault("stop.user-code", "fail", "misses the stop string")
def truncate_takes_the_last_match(model):
    source = """def truncate(chunks, stops):
    text = "".join(chunks)
    return [text[: min((text.rfind(stop) for stop in stops if stop in text), default=None)]]"""
    return with_code(model, source)


@fault("stream.user-code", "fail", "sys.exit")
def stream_exits(model):
    return with_code(model, "def stream_decode(t, prompt_ids, ids):\n    yield ''\n    raise SystemExit(3)")


def with_own_code(model, source=None):
    model.edit("config.json", model_type="own", auto_map={"AutoModelForCausalLM": "modeling_own.Own"})
    return model.write("modeling_own.py", source) if source else model


@fault("stop.turn-end", "warn", "own code may pass", "find out")
def own_code_may_pass_the_stop_id(model):
    end_of_turn_is_no_stop_id(with_own_code(model, "class Own:\n    def chat(self): self.generate(eos_token_id=2)"))


@fault("stop.turn-end", "fail", "in generation_config.json, set")
def own_chat_that_passes_no_stop_id(model):
    end_of_turn_is_no_stop_id(with_own_code(model, "class Own:\n    def chat(self): self.generate()"))


@fault("stop.turn-end", "fail", "in generation_config.json, set")
def own_code_that_passes_no_stop_id(model):
    end_of_turn_is_no_stop_id(with_own_code(model, "class Own:\n    def forward(self): ..."))


@fault("stop.turn-end", "fail", "No config holds a stop id", "find out")
def own_code_and_no_stop_id_at_all(model):
    with_own_code(model).write("generation_config.json", {}).edit("config.json", eos_token_id=None)
    model.edit("tokenizer_config.json", eos_token=model.spare)


@fault("stop.sources", "fail", "does not stop generation", families=("gpt2",))
def new_eos_in_all_files_but_the_generation_config(model):
    model.edit("tokenizer_config.json", eos_token="<|EOS|>").edit("config.json", eos_token_id=50257)


def _changed_stream(name, change, *says):
    source = f"""import unicodedata
from pytest_tokcheck import reference
def stream_decode(tokenizer, prompt_ids, ids):
    text = "".join(reference.stream_decode(tokenizer, prompt_ids, ids))
    return [{change}]"""

    def put_in(model):
        return with_code(model, source)

    put_in.__name__ = name
    fault("stream.user-code", "fail", *says)(put_in)


_changed_stream("trims_the_first_space", "text.removeprefix(' ')", "loses the first space")
_changed_stream("composes_marks", "unicodedata.normalize('NFC', text)", "changes combining marks")
_changed_stream("stops_at_a_stray_byte", "text.partition('\\ufffdand')[0].partition('\\ufffd and')[0]", "stray byte")
