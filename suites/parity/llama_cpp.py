"""llama.cpp's Jinja against jinja2."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from pytest_tokcheck.backends import llama_server
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.display import common_length, contrast
from pytest_tokcheck.core.errors import Broken, Refused, Skip, Unasked
from pytest_tokcheck.engine.kit import Case, Fault, Kinds, Model, Need, Run, check
from pytest_tokcheck.renderers.llama_cpp import DATE

# Its chat route changes other shapes before the template sees them, and it rounds the numbers of any template.
_LEFT_AS_THEY_ARE = ("", "text", "schema", "calls", "arguments", "tools")
_CONVERTED = ("developer", "no-description", "number-arguments")
_DEFAULTS: tuple[dict[str, bool], ...] = (
    {},
    {"enable_thinking": True},
    {"enable_thinking": False},
)  # It always sets that.

ENGINE = Kinds("parity.llama-cpp")
_FIX = "in {template}, keep to the filters and methods that both engines know, or upgrade llama.cpp"
CRASHES = ENGINE.warn("crashes", "llama.cpp cannot render the template.", "It says: {error}", _FIX)
DIFFERS = ENGINE.warn(
    "differs",
    "llama.cpp renders the template differently.",
    "{template} relies on something that its Jinja does in another way than Python's.",
    _FIX,
)


@check("parity.llama-cpp", Need.TEMPLATE, Need.PLAIN_CHAT, Need.CONVERSATIONS)
def llama_cpp_engine(model: Model, run: Run) -> Iterator[Fault]:
    """llama.cpp's own Jinja renders the template as jinja2 does.

    It runs where llama.cpp is a runtime in use, and `llama-server` is on `PATH`. That server is started on loopback
    with a tiny model of ours. The laws of the template suite then run on its prompts too.

    Example: a template uses a filter that llama.cpp lacks, so the server refuses each chat with tools.

    Fix: keep to what both engines know.
    """
    if "llamacpp" not in model.runtimes:
        raise Unasked("llama.cpp's Jinja", "--tokcheck-runtime llamacpp")
    if not llama_server.is_installed():
        raise Skip(f"llama.cpp's Jinja needs {llama_server.PROGRAM} on PATH")
    template, cases = model.chat.template, model.chat.cases
    engine = next(renderer for renderer in model.chat.renderers if renderer.name == "llama.cpp")
    for case in run.each(filter(_is_comparable, cases.singles)):
        texts: dict[str, Any] = {"template": template, "file": template.file}
        try:
            theirs = engine.render(case.chat)
        except Refused:
            continue
        except Broken as error:
            source = template.quote_line(case.chat, error.line)
            yield CRASHES(error=error.message, chat=case.chat, source=source, **texts)
            return
        ours = [template.attempt(_with(case.chat, {**DATE, **default})) for default in _DEFAULTS]
        if theirs not in ours and ours[0]:
            expected, actual = contrast(max(filter(None, ours), key=partial(common_length, theirs)), theirs)
            labels = ("chat", template.name, engine.name)
            yield DIFFERS(chat=case.chat, expected=expected, actual=actual, labels=labels, **texts)
            return


def _with(chat: Chat, arguments: dict[str, object]) -> Chat:
    return replace(chat, arguments={**arguments, **chat.arguments})


def _is_comparable(case: Case) -> bool:
    is_plain = all(shape.dimension in _LEFT_AS_THEY_ARE and shape.name not in _CONVERTED for shape in case.shapes)
    is_sent = case.cases.level_of(case.shapes) != "note" and case.chat.add_generation_prompt
    return is_plain and is_sent and not case.error
