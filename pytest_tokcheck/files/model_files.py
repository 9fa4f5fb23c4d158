"""Which files make up a model: its own folder, and what an adapter borrows from its base."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_tokcheck.backends.gguf_file import GgufFile
from pytest_tokcheck.backends.hub import HubRepo
from pytest_tokcheck.config.options import Options
from pytest_tokcheck.config.sources import Source, parse_source
from pytest_tokcheck.core.errors import NotFound, Skip, Unasked, Unusable
from pytest_tokcheck.core.json_text import line_of
from pytest_tokcheck.core.lazy import lazy
from pytest_tokcheck.files.config import TOKENIZER_CONFIG, Config, read_card
from pytest_tokcheck.files.embedder import Embedder, tokenizer_paths
from pytest_tokcheck.files.folder import GGUFS, NAMED_TEMPLATES, VOCABULARIES, Folder, open_folder, read_text
from pytest_tokcheck.files.gguf_folder import GgufFolder
from pytest_tokcheck.files.read_files import is_project_folder
from pytest_tokcheck.template.jinja import TemplateFile

TEMPLATE_HOLDERS = (TOKENIZER_CONFIG, "chat_template.json")


class Files:
    def __init__(self, source: Source, options: Options, repo: HubRepo | None = None) -> None:
        """`repo` pins a Hub model to the commit that another process has found."""
        self.source = source
        self.options = options
        self.is_bare_template = source.path is not None and source.path.suffix == ".jinja" and source.path.is_file()
        self.is_bare_template |= source.served is not None
        self._repo = repo

    @lazy
    def given(self) -> Folder:
        if self.source.served:
            return Folder(Path(), ())
        return open_folder(self.source, with_code=self.options.trust_remote_code, repo=self._repo)

    @lazy
    def folder(self) -> Folder:
        """The one that is given, unless that only holds a GGUF file, or an embedder in a subfolder."""
        part = self.source.part or next(iter(self.parts), "")
        if not part:
            return self.given
        return GgufFolder(self.given, part) if part.lower().endswith(".gguf") else self.given.subfolder(part)

    @lazy
    def parts(self) -> list[str]:
        """Each GGUF file that is a model of its own, or the subfolder of each tokenizer. "" is the folder itself."""
        given = self.given
        inner = [name for name in given.matching("*/*.gguf", "*/*.GGUF") if not is_project_folder(name.split("/")[0])]
        if given.matching(*VOCABULARIES, "adapter_config.json"):
            return ["", *given.models_among(inner)]
        ggufs = [*given.matching(*GGUFS), *inner]
        if len(ggufs) == 1:
            return ggufs
        return given.models_among(ggufs) or tokenizer_paths(given) or ggufs[:1]

    @property
    def gguf(self) -> GgufFile | None:
        """Where that is the model."""
        return self.folder.file if isinstance(self.folder, GgufFolder) else None

    @lazy
    def embedder(self) -> Embedder | None:
        return Embedder(self.given, self.folder) if "modules.json" in self.given else None

    @property
    def repo(self) -> HubRepo | None:
        """None for a local model, and for one that cannot be had."""
        with suppress(Unusable):
            return self.given.repo
        return None

    @property
    def is_adapter(self) -> bool:
        return "adapter_config.json" in self.folder and "config.json" not in self.folder

    @lazy
    def tokenizer_folder(self) -> Folder:
        """An adapter without a vocabulary borrows its base's."""
        if self.is_adapter and not self.folder.matching(*VOCABULARIES):
            try:
                return self.base.folder
            except Skip as skip:
                raise Skip(f"the adapter has no tokenizer of its own, and {skip}") from None
        return self.folder

    @lazy
    def config(self) -> Config:
        of_weights = self.folder
        if self.is_adapter:  # PEFT and the servers load the base's configs, and ignore those beside an adapter.
            of_weights = Folder(self.folder.root, ())
            with suppress(Skip):
                of_weights = self.base.folder
        return Config(self.folder, self.tokenizer_folder, of_weights)

    @lazy
    def card(self) -> dict[str, Any]:
        return read_card(self.folder)

    @lazy
    def templates(self) -> list[TemplateFile]:
        """Every copy of the chat template; the first is the one under test."""
        if file := self.options.template or (self.source.path if self.is_bare_template else None):
            return [TemplateFile(file.name, {"default": read_text(file, file.name)})]
        if served := self.source.served:
            return [TemplateFile("served.jinja", {"default": served.template})] * bool(served.template)
        if gguf := self.gguf:
            return [TemplateFile(gguf.name, gguf.templates)] if gguf.templates else []
        return templates_in(self.folder) or templates_in(self.tokenizer_folder)

    def line_in_json(self, file: str, path: Sequence[str | int]) -> tuple[int, str] | None:
        """The number and the text of the line that holds a value."""
        if not file.endswith(".json") or file not in self.folder:
            return None
        text = self.folder.text(file)
        number = line_of(text, path)
        return (number, text.split("\n", number)[number - 1].strip()) if number else None

    @lazy
    def base(self) -> "Files":
        source = self.base_source
        base = Files(source, replace(self.options, base="none", template=None, generate="never"))
        try:
            base.folder  # noqa: B018
        except NotFound:
            raise Skip(f"the base {source.label} cannot be reached: pass a copy as --tokcheck-base") from None
        return base

    @property
    def base_label(self) -> str:
        """As the model's own files name it. Raises Skip."""
        if self.options.base == "none":
            raise Skip("the base is turned off")
        adapter = self.folder.json("adapter_config.json")
        named = adapter.get("base_model_name_or_path") or self.card.get("base_model")
        label = named[0] if isinstance(named, list) and named else named
        if not isinstance(label, str) or not label or label == self.source.repo:
            raise Unasked("no base model is named", "--tokcheck-base M")
        return f"{label}@{adapter['revision']}" if adapter.get("revision") else label

    @property
    def base_source(self) -> Source:
        if isinstance(self.options.base, Source):
            return self.options.base
        label = self.base_label
        # A trainer records the path as it was typed, relative to where it ran.
        places = [self.options.home, *([self.folder.root, self.folder.root.parent] if self.source.path else [])]
        place = next((place for place in places if (place / Path(label)).is_dir()), places[0])
        return parse_source(label, place)


def with_all_parts(options: Options) -> Options:
    """Each further GGUF file or route of a model becomes a model of the run."""
    sources = []
    for source in options.model:
        sources.append(source)
        with suppress(Unusable):  # files.load reports it
            for part in Files(source, options).parts[1:]:
                name = f"{source.name}--{part.replace('/', '--').removesuffix('.gguf')}"
                sources.append(replace(source, label=f"{source.label.rstrip('/')}/{part}", name=name, part=part))
    return replace(options, model=tuple(sources))


def templates_in(folder: Folder) -> list[TemplateFile]:
    """The copy that a tokenizer uses comes first; chat_template.json is for a multimodal processor."""
    files = {name.split("/")[-1].removesuffix(".jinja"): name for name in folder.matching(f"{NAMED_TEMPLATES}/*.jinja")}
    if "chat_template.jinja" in folder:
        files["default"] = "chat_template.jinja"
    copies = []
    if files:
        sources = {name: read_text(folder.root / file, file) for name, file in files.items()}
        copies.append(TemplateFile(files.get("default", NAMED_TEMPLATES), sources))
    for file in TEMPLATE_HOLDERS:
        value = folder.json(file).get("chat_template")
        if isinstance(value, list) and all(isinstance(entry, dict) for entry in value):
            value = {entry.get("name"): entry.get("template") for entry in value}
        named = {"default": value} if isinstance(value, str) else value
        if not value:
            continue
        if not isinstance(named, dict) or not all(isinstance(text, str) for text in (*named, *named.values())):
            problem = "has a chat_template that is neither a string nor a list of named templates"
            raise Unusable(file, problem, "make it one string, or move it to chat_template.jinja")
        copies.append(TemplateFile(file, named))
    return copies
