"""Keys and passwords that people leave in configs. No message quotes one."""

import re

HIDDEN = "(hidden)"
_SECRET_NAME = re.compile(
    r"(^|[_.-])((hub|hf|auth|access|api|bearer|secret|wandb)[_-]?(token|key)|secret|passw(or)?d|credentials?)$|^token$",
    re.IGNORECASE,
)
_SECRET = re.compile(
    r"\b(hf_[A-Za-z0-9]{20,}|(sk|ghp|gho|github_pat|glpat|xox[bp])[-_][\w-]{20,}|AKIA[A-Z0-9]{16})"
    r"|(?<=://)[^/\s@:]*:[^/\s@]+(?=@)"
)
_QUERY = re.compile(r"(https?://[^\s?\"']+\?)[^\s\"']*(token|key|sig|secret)[^\s\"']*", re.IGNORECASE)


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def without_secrets(text: str) -> str:
    return _QUERY.sub(rf"\1{HIDDEN}", _SECRET.sub(HIDDEN, text))
