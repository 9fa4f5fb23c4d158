"""Every option and setting, declared once for the plugin, the command and the settings file."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

SUITES = ("files", "tokens", "template", "stream", "stop", "generate", "snapshot", "base", "parity", "endpoint", "data")
ENDPOINT_KINDS = (
    "openai",
    "llamacpp",
    "ollama",
    "tgi",
    "djl",
    "triton",
    "sagemaker-tgi",
    "sagemaker-djl",
    "sagemaker-openai",
)

_T = TypeVar("_T")


@dataclass(frozen=True)
class Flag:
    name: str
    help: str
    metavar: str = ""
    kind: Literal["text", "file", "integer", "switch"] = "text"
    repeatable: bool = False
    choices: tuple[str, ...] = ()

    @property
    def attribute(self) -> str:
        return self.name.replace("-", "_")


FLAGS = (
    Flag("model", "Hub id, id@revision, folder, adapter folder or .jinja file. Repeatable.", "M", repeatable=True),
    Flag("template", "Test this chat template in place of the model's.", "FILE", "file"),
    Flag("base", "The model that this one derives from, or 'none'. Default: the one that its files name.", "M"),
    Flag(
        "against",
        "Another form of the model: .gguf, SentencePiece file, tekken.json, keras:PRESET or a folder. Repeatable.",
        "PATH",
        repeatable=True,
    ),
    Flag("code", "Python file with your own encode_chat, stream_decode or truncate.", "FILE", "file"),
    Flag("endpoint", f"A running server. Kinds: {', '.join(ENDPOINT_KINDS)}.", "KIND=TARGET"),
    Flag("data", "Fine-tuning rows to audit: JSON Lines, JSON, CSV or Parquet.", "FILE", "file"),
    Flag("generate", "Load weights: auto (default: if small), always or never.", choices=("auto", "always", "never")),
    Flag("device", "auto (default), cpu, cuda, cuda:N or mps.", "D"),
    Flag("profile", "How many cases: quick, standard (default) or nightly.", choices=("quick", "standard", "nightly")),
    Flag("seed", "Seed of the random inputs. The default is fixed.", "N", "integer"),
    Flag("report", "Write a report: .json, .md or .html. Repeatable.", "FILE", "file", repeatable=True),
    Flag("strict", "A warning, or a missing snapshot, fails.", kind="switch"),
    Flag("require", "Fail if this suite ran nothing. Repeatable.", "SUITE", repeatable=True, choices=SUITES),
    Flag("trust-remote-code", "Allow the model's own Python code to run.", kind="switch"),
)


@dataclass(frozen=True)
class Source:
    """Where a model is."""

    label: str  # as the user typed it
    name: str  # of its snapshot folder and its test ids
    path: Path | None = None
    repo: str | None = None
    revision: str | None = None


@dataclass(frozen=True)
class Options:
    home: Path  # holds snapshots/
    models: tuple[Source, ...] = ()
    template: Path | None = None
    base: Source | Literal["default", "none"] = "default"
    against: tuple[Path | str, ...] = ()  # a string is a KerasHub preset
    code: Path | None = None
    endpoint: tuple[str, str] | None = field(default=None, repr=False)  # its kind and its target
    endpoint_model: str | None = None
    endpoint_headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    endpoint_timeout: float = 30
    data: Path | None = None
    max_length: int | None = None
    generate: str = "auto"
    device: str = "auto"
    profile: str = "standard"
    seed: int = 0
    report: tuple[Path, ...] = ()
    strict: bool = False
    require: tuple[str, ...] = ()
    trust_remote_code: bool = False
    snapshot_update: bool = False
    texts: tuple[str, ...] = ()
    chats: tuple[list[dict[str, Any]], ...] = ()
    stop_strings: tuple[str, ...] = ()
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    accept: Mapping[str, str] = field(default_factory=dict)

    @property
    def endpoint_label(self) -> str:
        """Without the password or the query, which can hold a key."""
        return re.sub(r"(?<=//)[^/]*@|[?#].*", "", "=".join(self.endpoint or ()))

    def by_profile(self, quick: _T, standard: _T, nightly: _T) -> _T:
        return {"quick": quick, "standard": standard, "nightly": nightly}[self.profile]
