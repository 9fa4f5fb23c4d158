"""Give a model's template {% generation %} blocks, if it then renders as before and they cover the replies."""

from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.display import common_length, excerpt
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.core.front import Front
from pytest_tokcheck.core.json_text import set_value
from pytest_tokcheck.core.scratch import scratch_folder
from pytest_tokcheck.engine.needs import Cost, Need, require
from pytest_tokcheck.engine.runner import Runner
from pytest_tokcheck.review.repair import Plan
from pytest_tokcheck.template.generation_blocks import with_generation_blocks
from pytest_tokcheck.template.renderer import Template, TemplateFile
from pytest_tokcheck.template.sandbox import RenderError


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
    if model.chat.format.leaves_last_reply_open and _trl_has_a_copy(template.sources["default"]):
        raise Skip(
            "the template writes no end-of-turn token after the last reply, so the blocks would train no stop there. "
            "With assistant_only_loss, TRL trains on its own copy of this template, as long as you leave it unchanged"
        )
    reason = ""
    for source in with_generation_blocks(template.sources["default"], model.chat.format):
        if not (fault := _renders_otherwise(model, source) or _masks_wrongly(model, source)):
            for name in files:
                is_json = name.endswith(".json")
                plan.texts[name] = set_value(plan.old_text(name), ("chat_template",), source) if is_json else source
            return plan
        reason = reason or fault
    raise Skip(reason or "the template writes no header or end-of-turn token by which a reply could be found")


def _trl_has_a_copy(source: str) -> bool:
    """Its files are read, since importing TRL would load torch."""
    spec = find_spec("trl")
    copies = Path(spec.origin).parent.glob("chat_templates/*_training.jinja") if spec and spec.origin else ()
    stock = (path.with_name(path.name.replace("_training", "")) for path in copies)
    return any(path.is_file() and path.read_text(encoding="utf-8").strip() == source.strip() for path in stock)


def _outcome(template: Template, chat: Chat) -> str | None:
    try:
        return template.render_as_is(chat)
    except RenderError:
        return None


def _renders_otherwise(model: Model, source: str) -> str | None:
    old = model.chat.template
    new = Template(TemplateFile(old.file, {"default": source}), old.tokens, old.arguments)
    for trial in model.chat.survey.trials:
        before, after = _outcome(old, trial.given), _outcome(new, trial.given)
        if before != after:
            near = excerpt(after, common_length(before or "", after)) if after else "an error"
            return f"with the blocks, a chat would render differently: {trial.given} gives {near}"
    return None


def _masks_wrongly(model: Model, source: str) -> str | None:
    with scratch_folder() as scratch:
        (path := scratch / "chat_template.jinja").write_bytes(source.encode())
        with closing(Runner(replace(model.options, template=path, accept={}, strict=False))) as runner:
            result = runner.run(model.source, "template.assistant-mask", Front())
    if result.findings:
        return f"the blocks would be wrong. {result.findings[0].summary.rstrip('.')}"
    return None if result.outcome == "pass" else f"the blocks cannot be tested: {result.reason}"
