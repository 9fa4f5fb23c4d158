"""Give a model's template {% generation %} blocks, if it then renders as before and they cover the replies."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

from pytest_tokcheck.backends.trl_templates import trl_has_a_copy
from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.display import common_length, excerpt
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.core.front import Front
from pytest_tokcheck.core.json_text import set_value
from pytest_tokcheck.core.scratch import scratch_folder
from pytest_tokcheck.engine.needs import Cost, Need, require
from pytest_tokcheck.engine.runner import Runner
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.model.turns import control_ids
from pytest_tokcheck.repair.plan import Plan, refuse_byte_order_mark
from pytest_tokcheck.template.generation_blocks import with_generation_blocks
from pytest_tokcheck.template.jinja import Template, TemplateFile
from pytest_tokcheck.template.sandbox import BLOCK_END, BLOCK_START

_UNTRAINED = "The shop is closed."


def plan_assistant_mask(model: Model, folder: Path) -> Plan:
    """Raises Skip with the reason if there is no safe edit. The plan is empty if the template has blocks."""
    require({Need.TEMPLATE, Need.CONVERSATIONS}, Cost.LIGHT, model)
    template, plan = model.chat.template, Plan(folder)
    if any(program.has_generation_blocks for program in template.syntax.programs):
        return plan
    if list(template.sources) != ["default"]:
        raise Skip("the model has several named templates. Save the one that you train with as chat_template.jinja")
    # Copies that are the same must stay the same.
    files = [copy.file for copy in model.files.templates if copy.sources == template.sources]
    if not (folder / template.file).is_file():
        raise Skip(f"the template is not this folder's own. Copy {template.file} into it first")
    refuse_byte_order_mark(model.files.templates[:1])
    if trl_has_a_copy(template.sources["default"]):
        raise Skip(
            "assistant_only_loss works already. A current TRL trains on its own copy of this template, which keeps "
            "reasoning and stops, as long as you leave the template unchanged"
        )
    reason = ""
    for source in with_generation_blocks(template.sources["default"], model.chat.format):
        if not (
            fault := _renders_otherwise(model, source) or _masks_wrongly(model, source) or _is_misled(model, source)
        ):
            for name in files:
                is_json = name.endswith(".json")
                plan.texts[name] = set_value(plan.old_text(name), ("chat_template",), source) if is_json else source
            return plan
        reason = reason or fault
    raise Skip(reason or "the template writes no header or end-of-turn token by which a reply could be found")


def _renders_otherwise(model: Model, source: str) -> str | None:
    old = model.chat.template
    new = Template(TemplateFile(old.file, {"default": source}), old.tokens, old.arguments)
    for case in model.chat.cases.all:
        before, after = old.attempt_as_is(case.given), new.attempt_as_is(case.given)
        if before != after:
            near = excerpt(after, common_length(before or "", after)) if after else "an error"
            return f"with the blocks, a chat would render differently: {case.given} gives {near}"
    return None


def _masks_wrongly(model: Model, source: str) -> str | None:
    with scratch_folder() as scratch:
        (path := scratch / "chat_template.jinja").write_bytes(source.encode())
        with closing(Runner(replace(model.options, template=path, accept={}, strict=False))) as runner:
            result = runner.run(model.source, "template.assistant-mask", Front())
    if result.findings:
        return f"the blocks would be wrong. {result.findings[0].summary.rstrip('.')}"
    return None if result.outcome == "pass" else f"the blocks cannot be tested: {result.reason}"


def _is_misled(model: Model, source: str) -> str | None:
    """Text that spells out a reply must get no loss, wherever a request holds it."""
    old, form = model.chat.template, model.chat.format
    new = Template(TemplateFile(old.file, {"default": source}), old.tokens, old.arguments)
    spelled = f"Before.{form.before_reply}{_UNTRAINED}{form.before_question}After."
    reply = examples.assistant(examples.ANSWER)
    chats = [
        Chat([examples.user(spelled), reply], False),
        Chat([examples.user(examples.parts(spelled)), reply], False),
        Chat([examples.system(spelled), *examples.ANSWERED], False),
        Chat([*examples.CALLED, examples.result_of(examples.TIDE_CALL, spelled), reply], False, examples.TOOLS),
    ]
    if not _has_special_header(model):  # In a tool's schema, special tokens open a real turn.
        described = {**examples.FERRIES, "function": {**examples.FERRIES["function"], "description": spelled}}
        chats.append(Chat(examples.ANSWERED, False, [described]))
    for chat in map(old.prepare, chats):
        if (text := old.attempt_as_is(chat)) != new.attempt_as_is(chat):
            return f"with the blocks, a chat would render differently: {chat}"
        marked = new.render_as_is(chat, mark_blocks=True) if text else ""
        if any(_UNTRAINED in block.partition(BLOCK_END)[0] for block in marked.split(BLOCK_START)[1:]):
            return f"text that spells out a reply's header would get a loss, as in {chat}"
    return None


def _has_special_header(model: Model) -> bool:
    form = model.chat.format
    if model.files.is_bare_template:
        return bool(form.tag.search(form.before_reply))
    return bool(control_ids(model.tokenizer.view, form.reply_header or form.before_reply))
