"""Every setting, described once. The flags, the keywords of `check`, validation and the reference follow from it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from msgspec import Meta

from pytest_tokcheck.config import values
from pytest_tokcheck.config.data import Data, TrainerConfig, data_at, trainer_config
from pytest_tokcheck.config.sources import Source
from pytest_tokcheck.config.values import ENDPOINT_KINDS, Place
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.clients import CLIENTS

Suite = Literal[
    "files",
    "tokens",
    "template",
    "stream",
    "stop",
    "parse",
    "generate",
    "dryrun",
    "snapshot",
    "base",
    "parity",
    "endpoint",
    "data",
]
Runtime = Literal["transformers", "transformers-4", "vllm", "sglang", "llamacpp", "ollama", "tgi"]
RUNTIMES: tuple[str, ...] = get_args(Runtime)
SUITES: tuple[str, ...] = get_args(Suite)

_T = TypeVar("_T")
_Text = Annotated[str, Meta(min_length=1)]
_A_TEXT = "a string that is not empty"


@dataclass(frozen=True)
class Setting:
    shape: Any  # the type of what the user writes; for a repeatable one, of one item
    help: str
    wanted: str = _A_TEXT  # the shape, for an error: "it must be <wanted>"
    metavar: str = ""
    # From what the user writes to what the checks use. Raises ValueError if the value is not as wanted.
    resolve: Callable[[Any, Place], Any] = lambda value, _: value
    repeatable: bool = False
    is_in_files: bool = True  # whether a settings file may hold it
    secret: bool = False  # Its value is never printed.

    @property
    def is_switch(self) -> bool:
        return self.shape is bool

    @property
    def is_flag(self) -> bool:
        return get_origin(self.shape) not in (list, dict)


def _setting(default: Any, shape: Any, help: str, **more: Any) -> Any:
    if get_origin(shape) is Literal:
        more = {"wanted": f"one of {', '.join(get_args(shape))}", "metavar": "|".join(get_args(shape))} | more
    elif shape is bool:
        more["wanted"] = "true or false"
    setting = Setting(shape, help, **more)
    return field(default_factory=lambda: default, repr=not setting.secret, metadata={"setting": setting})


def _file(help: str, **more: Any) -> Any:
    return _setting(None, _Text, help, metavar="FILE", resolve=values.existing_file, **more)


@dataclass(frozen=True)
class Options:
    home: Path  # holds the settings file and snapshots/
    snapshot_update: bool = False
    # The names under snapshots/ that the settings give to models, of this run or not.
    known_names: frozenset[str] = frozenset()

    model: tuple[Source, ...] = _setting(
        (),
        _Text,
        "A folder, an adapter, a .gguf or .jinja file, or a Hub id: org/name[/subfolder][@revision].",
        metavar="M",
        resolve=values.source,
        repeatable=True,
    )
    template: Path | None = _file("Test this chat template in place of the model's.")
    base: Source | Literal["default", "none"] = _setting(
        "default",
        _Text,
        "The model that this one derives from, or 'none'. Default: the one that its adapter config or card names.",
        metavar="M",
        resolve=values.base,
    )
    against: tuple[Path | values.Python | str, ...] = _setting(  # a string is a KerasHub preset
        (),
        _Text,
        "Another form of the model: a .gguf, a SentencePiece file, tekken.json, keras:PRESET or a folder. "
        "python:PATH is the same folder, as the libraries of that interpreter load it.",
        metavar="PATH",
        resolve=values.other_form,
        repeatable=True,
    )
    runtime: tuple[str, ...] = _setting(
        (),
        Runtime,
        "Where the model will run. What only another runtime gets wrong is a note. Default: transformers, vllm, and "
        "what the folder or the endpoint shows.",
        metavar="NAME",
        repeatable=True,
    )
    client: tuple[Path | str, ...] = _setting(
        (),
        _Text,
        f"An agent client that must work: a log of its requests, or one of {', '.join(CLIENTS)}.",
        metavar="NAME|FILE",
        resolve=values.client,
        repeatable=True,
    )
    code: Path | None = _file("A Python file with your own render_chat, encode_chat, stream_decode or the like.")
    endpoint: tuple[str, str] | None = _setting(  # its kind and its target
        None,
        _Text,
        f"A running server. Without a kind, the server is asked. Kinds: {', '.join(ENDPOINT_KINDS)}.",
        metavar="[KIND=]TARGET",
        resolve=values.endpoint,
        secret=True,
    )
    endpoint_model: str | None = _setting(
        None, _Text, "The model's name on the server.", metavar="NAME", wanted="the model's name on the server"
    )
    endpoint_timeout: float = _setting(
        30,
        Annotated[float, Meta(gt=0)],
        "How long to wait for the server. Default: 30.",
        metavar="SECONDS",
        wanted="a number of seconds",
    )
    endpoint_headers: Mapping[str, str] = _setting(
        {},
        dict[str, _Text],
        "Headers for each request to the server. ${NAME} is an environment variable.",
        wanted='a table of strings, such as { x-api-key = "${MY_KEY}" }',
        secret=True,
    )
    data: Data | None = _setting(
        None,
        _Text,
        "Fine-tuning rows to audit: a JSON Lines, JSON, CSV, Parquet or Arrow file, a folder or glob of those, or a "
        "Hub data set: org/name[:config[:split]].",
        metavar="FILE",
        resolve=data_at,
    )
    trainer: TrainerConfig | None = _setting(
        None,
        _Text,
        "A TRL YAML config. The batches of its trainer are audited, and no weights are loaded for that.",
        metavar="FILE",
        resolve=trainer_config,
    )
    max_length: int | None = _setting(
        None,
        Annotated[int, Meta(gt=0)],
        "The length at which your trainer truncates a dataset row.",
        metavar="N",
        wanted="a whole number of tokens",
    )
    max_rows: int | None = _setting(
        None,
        Annotated[int, Meta(gt=0)],
        "Audit only so many dataset rows, as a stream without an end needs. Default: all.",
        metavar="N",
        wanted="a whole number of rows",
    )
    generate: str = _setting(
        "auto",
        Literal["auto", "always", "never"],
        "Whether to load the weights: always, if they fit in memory. Default: auto, if they are small too. With never, "
        "there is no dry run either.",
    )
    device: str = _setting(
        "auto",
        Annotated[str, Meta(pattern=r"\A(auto|cpu|mps|cuda(:[0-9]+)?)\Z")],
        "cpu, cuda, cuda:N or mps. Default: auto, which takes CUDA, else MPS, else the CPU. Weights that need it are "
        "spread over all GPUs, unless you name one.",
        metavar="D",
        wanted="auto, cpu, cuda, cuda:N or mps",
    )
    profile: str = _setting("standard", Literal["quick", "standard", "nightly"], "How many cases. Default: standard.")
    seed: int = _setting(
        0,
        int | str,  # A date such as 0105 is a seed, and no JSON number.
        "The seed of the random inputs. Default: 0, so two runs agree.",
        metavar="N",
        wanted="a whole number",
        resolve=lambda value, _: int(value),
    )
    report: tuple[Path, ...] = _setting(
        (),
        _Text,
        "Write a report: .json, .md or .html.",
        metavar="FILE",
        wanted="a file that ends in .json or .md or .html",
        resolve=values.report_file,
        repeatable=True,
    )
    strict: bool = _setting(False, bool, "A warning, or a missing snapshot, fails.")
    require: tuple[str, ...] = _setting(
        (), Suite, "Fail if no check of this suite can run.", metavar="SUITE", repeatable=True
    )
    trust_remote_code: bool = _setting(False, bool, "Allow the model's own Python code to run.")
    trust_settings: bool = _setting(
        False,
        bool,
        "Obey settings that run code, send requests or read the environment, though their file comes with the model. "
        "Also: TOKCHECK_TRUST_SETTINGS=1.",
        is_in_files=False,
    )
    texts: tuple[str, ...] = _setting(
        (),
        list[str],
        "Texts of your own, which are checked and recorded.",
        wanted="a list of strings",
        resolve=values.as_tuple,
    )
    chats: tuple[Chat, ...] = _setting(
        (),
        list[Any],
        "Chats of your own, which are checked and recorded: lists of messages, or request bodies with tools.",
        wanted='a list of chats, each a list of messages such as { role = "user", content = "Hi" }',
        resolve=values.chats,
    )
    stop_strings: tuple[str, ...] = _setting(
        (),
        list[_Text],
        "Stop strings of your own, which are checked and recorded.",
        wanted="a list of strings, none empty",
        resolve=values.as_tuple,
    )
    template_arguments: Mapping[str, Any] = _setting(
        {},
        dict[str, Any],
        "Given to the chat template in every rendering.",
        wanted="a table such as { enable_thinking = false }, with dates in quotes and without messages",
        resolve=values.template_arguments,
    )
    accept: Mapping[str, str] = _setting(
        {},
        dict[str, Any],
        "Findings that may fail or warn, by their keys, each with its reason.",
        wanted='a table that gives each key or check id a reason, as in { "tokens.pad/in-template" = "We never pad" }',
        resolve=values.reasons,
    )
    names: Mapping[str, str] = _setting(
        {},
        dict[str, Annotated[str, Meta(pattern=r"\A\w[\w.+-]*\Z")]],
        "The folder under snapshots/ for each model.",
        wanted='a table of plain folder names, such as { "./out" = "my-model" }',
    )

    @property
    def endpoint_label(self) -> str:
        """Without the password or the query, which can hold a key."""
        return values.without_keys("=".join(self.endpoint or ()).removeprefix(f"{values.ANY_KIND}="))

    def snapshot_folder(self, source: Source) -> Path:
        return self.home / "snapshots" / source.name

    def unused_baselines(self) -> list[str]:
        used = {name.casefold() for name in (*self.known_names, *(source.name for source in self.model))}
        recorded = {file.parent.name for file in self.home.glob("snapshots/*/*.snap")}
        return sorted(name for name in recorded if name.casefold() not in used)

    def by_profile(self, quick: _T, standard: _T, nightly: _T) -> _T:
        return {"quick": quick, "standard": standard, "nightly": nightly}[self.profile]


SETTINGS: dict[str, Setting] = {f.name.replace("_", "-"): f.metadata["setting"] for f in fields(Options) if f.metadata}
FLAGS = {name: setting for name, setting in SETTINGS.items() if setting.is_flag}


def flag_help(setting: Setting) -> str:
    return setting.help + " Repeatable." * setting.repeatable
