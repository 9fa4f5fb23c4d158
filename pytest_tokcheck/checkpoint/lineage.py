"""Whether a model with a chat template was ever trained to chat."""

import re

from pytest_tokcheck.checkpoint.config import GENERATION
from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.config.sources import Source


def may_be_base(model: Model) -> bool:
    """Some base models ship their family's template. Then no config names any token that the template writes."""
    card = model.files.card
    if model.options.template or isinstance(model.options.base, Source) or model.files.is_adapter:
        return False
    if "base_model" in card or re.search(r"\b(chat|conversational|instruct|sft)\b", str(card.get("tags"))):
        return False
    bos, eos = map(model.tokenizer.special_id, ("bos_token", "eos_token"))
    named = {bos, eos}
    for file in ("config.json", GENERATION):
        named |= {n for field in model.config.fields(file, "bos_token_id", "eos_token_id") for n in field.ids}
    return model.stops.ids == (eos,) and not named & set(model.chat.control_ids)
