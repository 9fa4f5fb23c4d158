"""Whether an edit changes more than its finding is about."""

from contextlib import suppress
from dataclasses import dataclass, field

from pytest_tokcheck.backends.loader import config_errors
from pytest_tokcheck.core.display import contrast, excerpt
from pytest_tokcheck.core.errors import Skip, Unusable
from pytest_tokcheck.files.config import GENERATION
from pytest_tokcheck.inputs import texts
from pytest_tokcheck.inputs.words import SENTENCES
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.model.turns import role_tokens_in
from pytest_tokcheck.template.exploration import FIXED
from pytest_tokcheck.tokenizing.round_trip import classify
from pytest_tokcheck.tokenizing.views import RAW, View, contrast_ids


@dataclass(frozen=True)
class _Encoding:
    ids: list[int]
    decoded: str
    is_lost: bool = field(compare=False)
    splits_a_role_token: bool = field(compare=False)


def _encoding(view: View, text: str) -> _Encoding:
    ids = view.encode(text)
    decoded, role_tokens = view.decode(ids), [n for _, n in role_tokens_in(view, text) if view.added[n].special]
    is_lost = not role_tokens and classify(view, text, decoded) == "lost"
    return _Encoding(ids, decoded, is_lost, any(ids.count(n) < role_tokens.count(n) for n in role_tokens))


class Behaviour:
    """What a model does with ordinary texts and chats. It outlives the model's files."""

    def __init__(self, model: Model) -> None:
        inputs: dict[str, str] = {}
        self.views: list[View] = []
        with suppress(Skip, Unusable):
            inputs = {f"a chat with {title}": model.chat.renderer.attempt(chat) or "" for title, chat in FIXED.items()}
        with suppress(Skip, Unusable):
            self.views = model.tokenizer.views
        inputs |= {excerpt(text, width=40): text for text in (*texts.ALL, *SENTENCES, *model.options.texts)}
        self.encodings = [{name: _encoding(view, text) for name, text in inputs.items()} for view in self.views]
        self.errors = config_errors(model.files.folder.root)
        self.start_ids: set[str] = set()
        with suppress(Skip, Unusable):
            keys = ("bos_token_id", "decoder_start_token_id")
            self.start_ids = {str(f) for file in ("config.json", GENERATION) for f in model.config.fields(file, *keys)}


def harm_of(before: Behaviour, after: Behaviour, *, mends_a_failure: bool) -> str | None:
    """For a sentence that starts with "the edit". Only a failure's fix may change the ids that AutoTokenizer gives."""
    if errors := sorted(after.errors - before.errors):
        return f"keeps transformers from loading a config ({errors[0]})"
    if unset := sorted(before.start_ids - after.start_ids):
        return f"unsets {unset[0]}, which starts generation"
    if [view.name for view in before.views] != [view.name for view in after.views]:
        return "changes whether the tokenizer loads"
    for old_view, new_view, olds, news in zip(
        before.views, after.views, before.encodings, after.encodings, strict=True
    ):
        # A model can be trained on an EOS after its prompt only by mistake.
        drops_eos = mends_a_failure and new_view.wrapping == (old_view.wrapping[0], [])
        if old_view.wrapping != new_view.wrapping and not drops_eos:
            shown = (view.show(view.encode("Hello", special=True)) for view in (old_view, new_view))
            return _changes(f"what {old_view.name} adds to a text", *shown)
        for name, old in olds.items():
            new = news.get(name) or _encoding(new_view, "")
            as_another_view = new in [each[name] for each in before.encodings] and not new.is_lost
            is_mended = (old.is_lost or old.splits_a_role_token) and not (new.is_lost or new.splits_a_role_token)
            if new == old or (
                (as_another_view or is_mended) and (mends_a_failure or old_view.name == RAW != before.views[0].name)
            ):
                continue
            if new.ids == old.ids:
                return _changes(f"how {old_view.name} decodes {name}", *contrast(old.decoded, new.decoded))
            return _changes(
                f"the ids that {old_view.name} gives {name}", *contrast_ids(old_view, old.ids, new_view, new.ids)
            )
    return None


def _changes(what: str, old: str, new: str) -> str:
    return f"changes {what}:\n  - {old}\n  + {new}"
