"""Lazy views of one model. A view that the model does not have raises Skip."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_tokcheck.errors import NotFound, Skip, Unusable, first_line
from pytest_tokcheck.inputs import chats
from pytest_tokcheck.model.config import GENERATION, Config, Kind, read_card
from pytest_tokcheck.model.coverage import Coverage
from pytest_tokcheck.model.folder import VOCABULARIES, Folder, open_folder, read_text
from pytest_tokcheck.model.lazy import lazy
from pytest_tokcheck.model.loading import inspect_folder, no_vocabulary, open_loaded, open_raw
from pytest_tokcheck.model.template import Template, TemplateCopy, find_copies
from pytest_tokcheck.model.tensors import Tensors
from pytest_tokcheck.model.turns import Ending, StopIds, Turns, control_ids, find_stop_ids
from pytest_tokcheck.model.views import RAW, LoadedView, View
from pytest_tokcheck.model.weights import Weights
from pytest_tokcheck.options import Options, Source
from pytest_tokcheck.sources import parse_source

_BARE_TEMPLATE = "a bare template has no tokenizer: pass a model, and the file as --tokcheck-template"
_PROBE = "Hello world, HELLO WORLD"  # Some vocabularies have only one case.
_STAND_IN_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}


class Model:
    def __init__(self, source: Source, options: Options) -> None:
        self.source = source
        self.options = options
        self.is_bare_template = source.path is not None and source.path.suffix == ".jinja" and source.path.is_file()

    def close(self) -> None:
        if "weights" in vars(self):
            self.weights.close()

    # Files

    @lazy
    def folder(self) -> Folder:
        return open_folder(self.source, with_code=self.options.trust_remote_code)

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
        fallback = None
        if self.is_adapter:
            with suppress(Skip):
                fallback = self.base.folder
        return Config(self.folder, self.tokenizer_folder, fallback)

    @lazy
    def card(self) -> dict[str, Any]:
        return read_card(self.folder)

    def require_intact(self) -> None:
        """Raise Unusable if a file is damaged or the tokenizer does not load."""
        self._intact  # noqa: B018

    @lazy
    def _intact(self) -> bool:
        inspect_folder(self.folder)
        with suppress(Skip):
            self.copies  # noqa: B018 (before the loader, whose error would not name the file)
            for view in self.views:
                if len(self.options.models) > 1:
                    view.stop_caching()
                try:
                    ids = view.encode(_PROBE)
                except Exception as error:
                    raise Unusable(view.name, f"cannot encode plain text: {first_line(error)}", "restore it") from None
                if len(set(ids) - view.added.keys()) < 2:
                    found = self.tokenizer_folder.matching(*VOCABULARIES)
                    what = f"has no usable vocabulary in {found[0]}" if found else "has no vocabulary file"
                    raise no_vocabulary(f'{what}: {view.name} encodes "{_PROBE}" as {ids}')
        with suppress(Skip):
            self.template  # noqa: B018
        return True

    # Tokenizer

    @lazy
    def raw(self) -> View | None:
        return None if self.is_bare_template else open_raw(self.tokenizer_folder)

    def load_tokenizer(self) -> Any:
        """A tokenizer that no check has touched."""
        if self.is_bare_template:
            raise Skip(_BARE_TEMPLATE)
        tokenizer = open_loaded(self.tokenizer_folder, trust_remote_code=self.options.trust_remote_code)
        if self.options.template or (self.copies and not tokenizer.chat_template):
            sources = dict(self.copies[0].sources)
            tokenizer.chat_template = sources["default"] if list(sources) == ["default"] else sources
        return tokenizer

    @lazy
    def loaded(self) -> LoadedView:
        return LoadedView(self.load_tokenizer())

    @lazy
    def views(self) -> list[View]:
        """What AutoTokenizer loads, then the raw file. A rule holds only if it holds in each."""
        raw = [self.raw] if self.raw else []
        try:
            return [self.loaded, *raw]
        except Skip:
            if not raw:
                raise
            return raw

    @property
    def view(self) -> View:
        return self.views[0]

    @lazy
    def algorithm_spec(self) -> dict[str, Any]:
        """The "model" part of tokenizer.json, or of what AutoTokenizer builds without that file."""
        backend = self.view.backend
        whole = self.tokenizer_folder.json(RAW) if self.raw else json.loads(backend.to_str()) if backend else {}
        return dict(whole.get("model", {}))

    @lazy
    def merges(self) -> list[str]:
        """Each as its two parts with a space between, as merges.txt and older tokenizer.json files have it."""
        merges = self.algorithm_spec.get("merges") or []
        return merges if not merges or isinstance(merges[0], str) else list(map(" ".join, merges))

    @lazy
    def roles(self) -> dict[str, str]:
        """The special tokens by role, as a template sees them: bos_token and the like."""
        if self.is_bare_template:
            return _STAND_IN_TOKENS
        try:
            named = self.loaded.tokenizer.special_tokens_map
        except Skip:
            return self.config.declared_roles
        return {role: text for role, text in named.items() if isinstance(text, str)}

    def role_id(self, role: str) -> int | None:
        return self.view.id_of(self.roles[role]) if role in self.roles else None

    @lazy
    def kind(self) -> Kind:
        declared = self.config.declared_kind
        if declared != "unknown":
            return declared
        if self.copies:
            return "causal"
        return "encoder" if self.view.algorithm == "WordPiece" or "cls_token" in self.roles else "unknown"

    def require_generative(self) -> None:
        if self.kind == "encoder":
            raise Skip("the model does not generate text")

    # Chats

    @lazy
    def copies(self) -> list[TemplateCopy]:
        """Every copy of the chat template; the first is the one under test."""
        file = self.options.template or (self.source.path if self.is_bare_template else None)
        if file:
            return [TemplateCopy(file.name, {"default": read_text(file, file.name)})]
        return find_copies(self.folder) or find_copies(self.tokenizer_folder)

    @lazy
    def template(self) -> Template:
        if not self.copies:
            raise Skip("the model has no chat template: to try one, pass --tokcheck-template FILE")
        return Template(self.copies[0], self.roles, self.options.template_arguments)

    @lazy
    def explored(self) -> tuple[dict[str, chats.Chat], Coverage]:
        """The chats that show the template's behaviour, by title, and the branches that they take."""
        coverage = Coverage(self.template)
        return coverage.explore(), coverage

    @lazy
    def turns(self) -> Turns:
        return Turns(self.template, self.view)

    @lazy
    def ending(self) -> Ending:
        return self.turns.reply()

    @lazy
    def format_text(self) -> str:
        """The template's output for each kind of turn, all in one; empty if there is no template."""
        if not self.copies:
            return ""
        thought = (*chats.ONE_TURN, chats.reasoned(chats.ANSWER, chats.THOUGHT))
        cases = (
            chats.Chat(chats.TWO_TURNS),
            chats.Chat((chats.system(chats.INSTRUCTION), *chats.ONE_TURN)),
            chats.Chat(chats.ANSWERED, prompt=False),
            chats.Chat(thought, prompt=False),
            chats.Chat(chats.TOOL_ROUND, tools=chats.TOOLS),
        )
        return "\n".join(self.template.attempt(chat) or "" for chat in cases)

    @lazy
    def markers(self) -> list[int]:
        """The ids of the control tokens that the template writes."""
        return list(dict.fromkeys(control_ids(self.view, self.format_text)))

    def prompt_ids(self, question: str) -> list[int]:
        """A prompt as the model takes it: a chat if it has a template, else plain text."""
        if not self.copies:
            return self.view.encode(question, special=True)
        return self.view.encode(self.template.need(chats.Chat([chats.user(question)]), "a plain chat"))

    @lazy
    def may_be_base(self) -> bool:
        """Some base models ship their family's template. Then no config names any token that the template writes."""
        tags = str(self.card.get("tags"))
        if self.options.template or isinstance(self.options.base, Source) or self.is_adapter:
            return False
        if "base_model" in self.card or re.search(r"\b(chat|conversational|instruct|sft)\b", tags):
            return False
        named = {self.role_id("bos_token"), self.role_id("eos_token")}
        for file in ("config.json", GENERATION):
            named |= {n for field in self.config.fields(file, "bos_token_id", "eos_token_id") for n in field.ids}
        return self.stop_ids.ids == (self.role_id("eos_token"),) and not named & set(self.markers)

    @lazy
    def stop_ids(self) -> StopIds:
        return find_stop_ids(self.config, self.role_id("eos_token"))

    @lazy
    def terminators(self) -> list[int]:
        """The ids that end a reply: the template's terminator, or EOS for a model without a template."""
        with suppress(Skip):
            # An opener that every turn has cannot be what ends one: that template has lost its terminator.
            if self.ending.terminator is not None and not (
                self.ending.kind == "next-role"
                and self.ending.terminator in self.turns.prompt_markers
                and self.ending.terminator not in self.stop_ids.ids
            ):
                return [self.ending.terminator]
        eos = self.role_id("eos_token")
        return [eos] if eos is not None and (not self.copies or eos in self.markers) else []

    # Beyond the tokenizer

    @lazy
    def tensors(self) -> Tensors:
        """An adapter's are those of its base."""
        return Tensors(self.base.folder if self.is_adapter else self.folder)

    @lazy
    def weights(self) -> Weights:
        if self.is_bare_template:
            raise Skip(_BARE_TEMPLATE)
        self.require_generative()
        if self.is_adapter:
            return Weights(self.folder, self.kind, self.options, base=self.base.folder, tokens=self.view.size)
        return Weights(self.folder, self.kind, self.options)

    @lazy
    def base(self) -> "Model":
        """The model that this one derives from."""
        source = self.options.base if isinstance(self.options.base, Source) else self._named_base()
        base = Model(source, replace(self.options, base="none", template=None))
        try:
            base.folder  # noqa: B018
        except NotFound:
            raise Skip(f"the base {source.label} cannot be reached: pass a copy as --tokcheck-base") from None
        return base

    def _named_base(self) -> Source:
        if self.options.base == "none":
            raise Skip("the base is turned off")
        adapter = self.folder.json("adapter_config.json")
        named = adapter.get("base_model_name_or_path") or self.card.get("base_model")
        label = named[0] if isinstance(named, list) and named else named
        if not isinstance(label, str) or not label or label == self.source.repo:
            raise Skip("no base model is named: pass --tokcheck-base M")
        label += f"@{adapter['revision']}" if adapter.get("revision") else ""
        # A trainer records the path as it was typed, relative to where it ran.
        places = [self.options.home, *([self.folder.root, self.folder.root.parent] if self.source.path else [])]
        place = next((place for place in places if (place / Path(label)).is_dir()), places[0])
        return parse_source(label, place)
