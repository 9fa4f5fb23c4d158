"""Whether a model with a chat template was ever trained to chat."""

import re
from contextlib import suppress

from pytest_tokcheck.config.sources import Source
from pytest_tokcheck.core.errors import Unusable
from pytest_tokcheck.files.config import GENERATION
from pytest_tokcheck.model.model import Model

_BASE_TAGS = {"base", "base-model", "base_model", "pretrained", "pre-trained", "pretraining"}
_CHAT_TAGS = {"chat", "conversational", "instruct", "sft", "dpo", "rlhf"}
_BASE = r"(base|pre-?trained|foundation)\b"
_SAYS_BASE = re.compile(
    rf"\bthis (\w+ )?(is|contains|holds|hosts) (the|a|an|our) ([\w.]+ ){{0,2}}{_BASE}(?![^.\n]*\b(fine-?tun|instruct))"
    r"|training stage\W+pre-?training\s*$"
    r"|\bnot (been )?(instruction|chat)[- ](fine-?)?tuned",
    re.IGNORECASE | re.MULTILINE,
)
_SAYS_TUNED = re.compile(
    r"\b(we|was|is|(?<!not )been)\s+(then\s+|further\s+)?(instruction[- ])?(fine-?tuned|trained on (chat|dialog))"
    r"|\bthis is (the|a|our) (chat|instruct)",
    re.IGNORECASE,
)
_BASE_SUFFIX = re.compile(r"[-_](base|pt|pretrain(ed)?)$", re.IGNORECASE)


def may_be_base(model: Model) -> bool:
    """Some base models ship their family's template. Only their publisher's word tells them from a faulty fine-tune."""
    return _is_called_base(model) and looks_like_a_base(model) and not _was_trained_further(model)


def looks_like_a_base(model: Model) -> bool:
    """No config names a token of the template, and nothing says that the model derives from another."""
    if model.options.template or isinstance(model.options.base, Source) or model.files.is_adapter:
        return False
    if "base_model" in model.files.card or _tags(model) & _CHAT_TAGS:
        return False
    return not _names_a_chat_token(model)


def _tags(model: Model) -> set[str]:
    tags = model.files.card.get("tags")
    return {str(tag).lower() for tag in (tags if isinstance(tags, list) else [tags])}


def _card_text(model: Model) -> str:
    with suppress(Unusable):
        return model.files.given.text("README.md").replace("*", "") if "README.md" in model.files.given else ""
    return ""


def _is_called_base(model: Model) -> bool:
    if _tags(model) & _BASE_TAGS or _BASE_SUFFIX.search(model.source.repo or ""):
        return True
    return bool(_SAYS_BASE.search(_card_text(model)))


def _was_trained_further(model: Model) -> bool:
    """A fine-tune often keeps its base's card."""
    has_trainer_files = model.files.folder.matching("trainer_state.json", "training_args.bin")
    return bool(has_trainer_files or _SAYS_TUNED.search(_card_text(model)))


def _names_a_chat_token(model: Model) -> bool:
    bos, eos = map(model.tokenizer.special_id, ("bos_token", "eos_token"))
    named = {bos, eos}
    for file in ("config.json", GENERATION):
        named |= {n for field in model.config.fields(file, "bos_token_id", "eos_token_id") for n in field.ids}
    return model.stops.ids != (eos,) or not named.isdisjoint(model.chat.control_ids)
