"""Keys and passwords that people leave in configs. No message quotes one."""

import re

HIDDEN = "(hidden)"
_NAME = (
    r"(?:(?:hub|hf|auth|access|api|bearer|secret|private|wandb)[_-]?(?:token|key)s?"
    r"|secret|passw(?:or)?d|credentials?|authorization)"
)
_SECRET_NAME = re.compile(rf"{_NAME}$|^token$", re.IGNORECASE)
# In code, in a header, and in a pair such as {"name": "HF_TOKEN", "value": "..."}.
_ASSIGNED = re.compile(
    rf"""({_NAME}\\?["']?(?:\s*[:=]\s*|,\s*"value":\s*)\\?["']|\bBearer )[^"'\\\n]+""", re.IGNORECASE
)
_SECRET = re.compile(
    r"\b(hf_[A-Za-z0-9]{20,}|(sk|ghp|gho|github_pat|glpat|xox[bp])[-_][\w-]{20,}|AKIA[A-Z0-9]{16})"
    r"|(?<=://)[^/\s@:]*:[^/\s@]+(?=@)"
)
_QUERY = re.compile(r"(https?://[^\s?\"']+\?)[^\s\"']*(token|key|sig|secret)[^\s\"']*", re.IGNORECASE)


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def without_secrets(text: str) -> str:
    text = _ASSIGNED.sub(rf"\1{HIDDEN}", _SECRET.sub(HIDDEN, text))
    return _QUERY.sub(rf"\1{HIDDEN}", text)
