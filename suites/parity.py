"""Do other implementations of the model tokenize alike?"""

from collections.abc import Iterator

from pytest_tokcheck.backends import mistral
from pytest_tokcheck.errors import Skip, Unusable
from pytest_tokcheck.inputs import chats
from pytest_tokcheck.inputs.chats import Chat
from pytest_tokcheck.model import Model
from pytest_tokcheck.model.views import contrast_ids
from pytest_tokcheck.registry import check
from pytest_tokcheck.results import Finding
from pytest_tokcheck.run import Run


@check("parity.mistral-common")
def mistral_common(model: Model, run: Run) -> Iterator[Finding]:
    """Chats get the same ids from the template as from mistral-common.

    Mistral's models are trained with mistral-common, and their Jinja templates only imitate it. It runs when the folder
    holds `tekken.json` or a versioned file such as `tokenizer.model.v3`.

    Example: a template writes a space before `[/INST]`, which gives one token more.

    Fix: change the template until it writes what mistral-common does.
    """
    names = model.tokenizer_folder.matching(*mistral.FILES)
    if not names:
        raise Skip("the folder has no tekken.json or tokenizer.model.vN")
    view, template = model.view, model.template
    try:
        other = mistral.MistralTokenizer(model.tokenizer_folder.root / names[0])
    except Unusable as damage:
        yield Finding("warn", f"{damage}.", cause="Runtimes that use mistral-common cannot load it.", fix=damage.fix)
        return
    system = chats.system(chats.INSTRUCTION)
    for chat in (Chat([chats.user("Beef from Brazil")]), Chat(chats.TWO_TURNS), Chat((system, *chats.TWO_TURNS))):
        text, theirs = template.attempt(chat), other.encode_chat(chat)
        if text is None or theirs is None:
            continue
        run.cases += 1
        if (ours := view.encode(text)) != theirs:
            expected, actual = contrast_ids(view, theirs, view, ours)
            yield Finding(
                "fail",
                f"A chat is {len(ours)} ids by the template, and {len(theirs)} by mistral-common.",
                input=str(chat),
                expected=expected,
                actual=actual,
                labels=("chat", "mistral-common", "template"),
                cause=f"{template} does not write what mistral-common writes with {names[0]}.",
                fix=f"change {template} to match",
                file=template.file,
            )
            return
