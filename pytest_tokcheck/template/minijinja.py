"""minijinja, set up as in TGI's router/src/infer/chat_template.rs."""

import json
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from pytest_tokcheck.template.sandbox import FROZEN_TIME, Broken

_FUEL = 50_000_000  # instructions. It only gets chats that jinja2 has rendered within its own limits.


def render(source: str, context: Mapping[str, Any]) -> str:
    """TGI has Python's string methods, and unlike transformers sets neither trim_blocks nor lstrip_blocks."""
    import minijinja

    def refuse(message: object) -> NoReturn:
        raise Broken(f"it raises {message}")

    def tojson(value: Any, **options: Any) -> str:
        """Both engines' filters differ in spacing for every template, which would hide what is this one's own."""
        return json.dumps(value, **{"ensure_ascii": False, **options})

    source = re.sub(r"\{%(-?)\s*generation\s*(-?)%\}", r"{%\1 if true \2%}", source.replace("[::-1]", "|reverse"))
    source = re.sub(r"\{%(-?)\s*endgeneration\s*(-?)%\}", r"{%\1 endif \2%}", source)
    functions = {"raise_exception": refuse, "strftime_now": FROZEN_TIME.strftime}
    environment = minijinja.Environment(
        filters={"tojson": tojson}, globals=functions, fuel=_FUEL, pycompat=True, debug=False
    )
    try:
        return environment.render_str(source, **context)
    except Broken:
        raise
    except Exception as error:
        raise Broken(getattr(error, "message", str(error)), getattr(error, "line", None)) from None
