"""A model's tokenizer, as AutoTokenizer loads it and as the raw file has it."""

import json
import re
from copy import deepcopy
from typing import Any

from pytest_tokcheck.backends.loader import is_mistral_common
from pytest_tokcheck.backends.private import turn_word_cache_off
from pytest_tokcheck.core.errors import Skip, Unasked, Unusable, backtracking_in, first_line, is_a_failure
from pytest_tokcheck.core.lazy import lazy
from pytest_tokcheck.core.secrets import is_secret_name
from pytest_tokcheck.files.folder import VOCABULARIES
from pytest_tokcheck.files.gguf_folder import GgufFolder
from pytest_tokcheck.files.model_files import Files
from pytest_tokcheck.tokenizing.gguf_view import GgufView
from pytest_tokcheck.tokenizing.loading import no_vocabulary, open_loaded, open_raw
from pytest_tokcheck.tokenizing.token_table import open_table
from pytest_tokcheck.tokenizing.views import RAW, LoadedView, View

BARE_TEMPLATE = "a bare template has no tokenizer: pass a model, and the file as --tokcheck-template"
ONLY_GGUF = "this needs the folder that the GGUF was made from: check that, with the GGUF as --tokcheck-against"
_PROBE = "Hello world, HELLO WORLD"  # Some vocabularies have only one case.
_RARE_CHARACTER = "\U00013000"
_SWITCH = re.compile("(add|use|enable|skip|with|no)_")
_STAND_IN_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}


class Tokenizer:
    def __init__(self, files: Files) -> None:
        self._files = files

    def load(self) -> Any:
        """A transformers tokenizer that no check has touched."""
        files = self._files
        if files.is_bare_template:
            raise Unasked("the model's files", "--tokcheck-model M") if files.source.served else Skip(BARE_TEMPLATE)
        if isinstance(files.folder, GgufFolder):
            raise Skip(ONLY_GGUF)
        if files.source.objects and not is_mistral_common(files.source.objects.tokenizer):
            tokenizer = deepcopy(files.source.objects.tokenizer)
        else:
            tokenizer = open_loaded(files.tokenizer_folder, trust_remote_code=files.options.trust_remote_code)
        if files.options.template or (files.templates and not tokenizer.chat_template):
            sources = dict(files.templates[0].sources)
            tokenizer.chat_template = sources["default"] if list(sources) == ["default"] else sources
        return tokenizer

    @lazy
    def raw(self) -> View | None:
        return None if self._files.is_bare_template else open_raw(self._files.tokenizer_folder)

    @lazy
    def loaded(self) -> LoadedView:
        return LoadedView(self.load())

    @lazy
    def views(self) -> list[View]:
        """What AutoTokenizer loads, then the raw file. A rule holds only if it holds in each."""
        raw = [self.raw] if self.raw else []
        try:
            return [self.loaded, *raw]
        except Skip:
            files = self._files
            if raw:
                return raw
            if table := GgufView(files.gguf) if files.gguf else open_table(files.tokenizer_folder):
                return [table]
            raise

    @lazy
    def distinct_views(self) -> list[View]:
        """For a sweep of the vocabulary or of Unicode: only the raw file, if AutoTokenizer has built the same."""
        if len(self.views) == 2 and self.views[0].is_built_like(self.views[1]):
            self.views[0].twin = self.views[1]
            return self.views[1:]
        return self.views

    @property
    def is_table(self) -> bool:
        """Whether only its tokens are known, and not the code that encodes and decodes text."""
        return not self.raw and not isinstance(self.view, LoadedView)

    def require_code(self) -> None:
        if self.is_table:
            self.loaded  # noqa: B018 (skips, with the reason)

    @property
    def encoders(self) -> list[View]:
        """The views whose ids for any text are worth showing and recording."""
        if isinstance(self.view, GgufView):
            return [self.view.encoder]
        self.require_code()
        return self.views

    @property
    def view(self) -> View:
        return self.views[0]

    @lazy
    def algorithm_spec(self) -> dict[str, Any]:
        """The "model" part of tokenizer.json, or of what AutoTokenizer builds without that file."""
        if gguf := self._files.gguf:
            scores = [] if gguf.value("merges") else gguf.value("scores") or []
            return {"merges": gguf.value("merges"), "vocab": list(zip(gguf.tokens, scores, strict=False)) or None}
        if self.raw:
            return dict(self._files.tokenizer_folder.json(RAW).get("model", {}))
        self.view.require_sane_ids()
        return dict(json.loads(self.view.backend.to_str())["model"]) if self.view.backend else {}

    @lazy
    def merges(self) -> list[str]:
        """Each as its two parts with a space between, as merges.txt and older tokenizer.json files have it."""
        merges = self.algorithm_spec.get("merges") or []
        return merges if not merges or isinstance(merges[0], str) else list(map(" ".join, merges))

    @lazy
    def special_tokens(self) -> dict[str, str]:
        """By the names that a template knows them by: bos_token and the like."""
        if self._files.is_bare_template:
            source = "".join(text for file in self._files.templates[:1] for text in file.sources.values())
            served = dict(self._files.source.served.tokens) if self._files.source.served else {}
            # transformers gives a template each token that the tokenizer has a name for.
            used = set(re.findall(r"(?<![\w.'\"<|])([a-z_]+)_token\b(?!\s*=[^=])", source))
            return (
                {f"{name}_token": f"<{name}>" for name in sorted(used) if not _SWITCH.match(name)}
                | _STAND_IN_TOKENS
                | served
            )
        try:
            named = self.loaded.tokenizer.special_tokens_map
        except Skip:
            named = self._files.config.declared_special_tokens
        # transformers takes any setting whose name ends in _token for one, such as use_auth_token.
        return {name: text for name, text in named.items() if isinstance(text, str) and not is_secret_name(name)}

    def special_id(self, name: str) -> int | None:
        return self.view.id_of(self.special_tokens[name]) if name in self.special_tokens else None

    def require_vocabulary(self) -> None:
        """Raise Unusable unless each view encodes text."""
        for view in () if self.is_table else self.views:
            if len(self._files.options.model) > 1 and view.backend:
                turn_word_cache_off(view.backend)
            try:
                ids = view.encode(_PROBE)
                view.encode(_PROBE, special=True)
            except BaseException as error:
                if not is_a_failure(error) or backtracking_in(error):
                    raise
                raise Unusable(view.name, f"cannot encode plain text: {first_line(error)}", "restore it") from None
            if len(set(ids) - view.added.keys()) < 2:
                found = self._files.tokenizer_folder.matching(*VOCABULARIES)
                what = f"has no usable vocabulary in {found[0]}" if found else "has no vocabulary file"
                raise no_vocabulary(f'{what}: {view.name} encodes "{_PROBE}" as {ids}')
            try:
                view.encode(_RARE_CHARACTER)
            except Exception as error:
                problem = f"raises on a character that its vocabulary lacks: {first_line(error)}"
                raise Unusable(view.name, problem, "make unk_token name a token of the vocabulary") from None
