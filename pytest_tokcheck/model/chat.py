"""How a model is chatted with: what builds its prompts, their format, and the tokens that they hold."""

from contextlib import suppress
from pathlib import Path

from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.errors import Skip, Unasked
from pytest_tokcheck.core.lazy import lazy
from pytest_tokcheck.files.media import media_taken
from pytest_tokcheck.files.model_files import Files
from pytest_tokcheck.model.turns import Ending, Turns, control_ids
from pytest_tokcheck.prompts.cases import Cases, Sizes
from pytest_tokcheck.prompts.chat_format import ChatFormat
from pytest_tokcheck.prompts.probe import probe
from pytest_tokcheck.prompts.renderer import Renderer
from pytest_tokcheck.prompts.tags import AddedTokens
from pytest_tokcheck.renderers import Given, other_renderers
from pytest_tokcheck.replies.form import ReplyForm
from pytest_tokcheck.replies.parser import derive
from pytest_tokcheck.replies.writer import Writer
from pytest_tokcheck.template.coverage import Coverage
from pytest_tokcheck.template.jinja import Template
from pytest_tokcheck.tokenizing.tokenizer import Tokenizer


class ModelChat:
    def __init__(self, files: Files, tokenizer: Tokenizer) -> None:
        self._files = files
        self._tokenizer = tokenizer
        self._cases: dict[Renderer, Cases] = {}

    @property
    def has_template(self) -> bool:
        return bool(self._files.templates)

    @property
    def exists(self) -> bool:
        """A library's files come with base models too, so they make no chat model."""
        return self.has_template or any(not renderer.runtimes for renderer in self.renderers)

    @lazy
    def template(self) -> Template:
        if not self.has_template and self._files.source.served:
            raise Unasked("the server does not give its template", "--tokcheck-model M")
        if not self.has_template:
            raise Skip("the model has no chat template: to try one, pass --tokcheck-template FILE")
        files = self._files
        return Template(files.templates[0], self._tokenizer.special_tokens, files.options.template_arguments)

    @lazy
    def renderers(self) -> list[Renderer]:
        """First the one that builds the model's prompts: its template, or else the user's code."""
        files, template = self._files, self.template if self.has_template else None
        paths: list[Path] = []
        tokens: dict[str, str] = {}
        with suppress(Skip):
            tokens = self._tokenizer.special_tokens
            paths = [files.tokenizer_folder.root / name for name in sorted(files.tokenizer_folder.names)]
            paths = [path for path in paths if path.is_file()]
        others = other_renderers(Given(files.options, paths, tokens, template))
        return [*filter(None, [template]), *sorted(others, key=lambda renderer: bool(renderer.runtimes))]

    @property
    def renderer(self) -> Renderer:
        return self.renderers[0] if self.exists and not self.has_template else self.template

    @lazy
    def explored(self) -> tuple[dict[str, Chat], Coverage]:
        """The chats that show the template's behaviour, by title, and the branches that they take."""
        coverage = Coverage(self.template)
        return coverage.explore(), coverage

    @lazy
    def _added_tokens(self) -> AddedTokens:
        with suppress(Skip):
            added = self._tokenizer.view.added
            return AddedTokens({n: token.text for n, token in added.items()}, {n for n in added if added[n].special})
        return AddedTokens({})

    @lazy
    def format(self) -> ChatFormat:
        return probe(self.renderer, self._added_tokens)

    @lazy
    def writer(self) -> Writer:
        return Writer(self.format)

    @lazy
    def reply_form(self) -> ReplyForm:
        return derive(self.writer)

    @lazy
    def media(self) -> frozenset[str]:
        """What the model takes besides text."""
        return media_taken(self._files.config)

    @property
    def cases(self) -> Cases:
        return self.cases_of(self.renderer)

    def cases_of(self, renderer: Renderer) -> Cases:
        if renderer not in self._cases:
            options, is_first = self._files.options, renderer is self.renderer
            form = self.format if is_first else probe(renderer, self._added_tokens)
            sizes = options.by_profile(Sizes(0, 12), Sizes(1000, 60), Sizes(6000, 300))
            if renderer.runtimes:
                sizes = Sizes(0, 12, pairs=options.profile == "nightly")
            media = self._media_for(form) if is_first and self._processors_template is None else ()
            self._cases[renderer] = Cases(form, options.chats, sizes, options.seed, media)
        return self._cases[renderer]

    @property
    def own_formats(self) -> list[ChatFormat]:
        """Of the template, and of the user's code."""
        return [self.cases_of(renderer).format for renderer in self.renderers if not renderer.runtimes]

    @lazy
    def media_cases(self) -> Cases:
        """Of the processor's template."""
        if self._processors_template is None:
            return self.cases
        form = probe(self._processors_template, self._added_tokens)
        return Cases(form, (), Sizes(0, 2), 0, self._media_for(form))

    @lazy
    def _processors_template(self) -> Template | None:
        """Where it is not the tokenizer's."""
        if not self.has_template:
            return None
        first, *others = self._files.templates
        own = next(
            (file for file in others if file.file == "chat_template.json" and file.sources != first.sources), None
        )
        return Template(own, self.template.tokens, self.template.arguments) if own else None

    def _media_for(self, form: ChatFormat) -> frozenset[str]:
        """With a template for strings alone, the caller writes the placeholders."""
        return self.media if "parts" in form.features else frozenset()

    @lazy
    def turns(self) -> Turns:
        return Turns(self.format, self._tokenizer.view)

    @lazy
    def ending(self) -> Ending:
        return self.turns.reply()

    @lazy
    def sample_text(self) -> str:
        """The template's output for each kind of turn, all in one; empty if there is no template."""
        if not self.exists:
            return ""
        thought = (*examples.ONE_TURN, examples.reasoned(examples.ANSWER, examples.THOUGHT))
        cases = (
            Chat(examples.TWO_TURNS),
            Chat((examples.system(examples.INSTRUCTION), *examples.ONE_TURN)),
            Chat.of(examples.ANSWERED),
            Chat.of(thought),
            Chat(examples.TOOL_ROUND, tools=examples.TOOLS),
        )
        return "\n".join(self.renderer.attempt(chat) or "" for chat in cases)

    @lazy
    def control_ids(self) -> list[int]:
        """The ids of the special and role tokens that the template writes."""
        return list(dict.fromkeys(control_ids(self._tokenizer.view, self.sample_text)))

    def prompt_ids(self, question: str) -> list[int]:
        """A prompt as the model takes it: a chat if it has a template, else plain text."""
        view = self._tokenizer.view
        if not self.exists:
            return view.encode(question, special=True)
        return view.encode(self.renderer.need(Chat([examples.user(question)]), "a plain chat"))
