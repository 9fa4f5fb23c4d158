"""How a model is chatted with: its template, and the tokens that the template writes."""

from pytest_tokcheck.checkpoint.files import Files
from pytest_tokcheck.checkpoint.media import media_taken
from pytest_tokcheck.checkpoint.tokenizer import Tokenizer
from pytest_tokcheck.checkpoint.turns import Ending, Turns, control_ids
from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.core.lazy import lazy
from pytest_tokcheck.replies.form import ReplyForm
from pytest_tokcheck.replies.parser import derive
from pytest_tokcheck.replies.writer import Writer
from pytest_tokcheck.template.coverage import Coverage
from pytest_tokcheck.template.format import Format
from pytest_tokcheck.template.renderer import Template
from pytest_tokcheck.template.survey import Sizes, Survey


class ChatFormat:
    def __init__(self, files: Files, tokenizer: Tokenizer) -> None:
        self._files = files
        self._tokenizer = tokenizer

    @property
    def exists(self) -> bool:
        return bool(self._files.templates)

    @lazy
    def template(self) -> Template:
        if not self.exists:
            raise Skip("the model has no chat template: to try one, pass --tokcheck-template FILE")
        files = self._files
        return Template(files.templates[0], self._tokenizer.special_tokens, files.options.template_arguments)

    @lazy
    def explored(self) -> tuple[dict[str, Chat], Coverage]:
        """The chats that show the template's behaviour, by title, and the branches that they take."""
        coverage = Coverage(self.template)
        return coverage.explore(), coverage

    @lazy
    def format(self) -> Format:
        return Format(self.template)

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

    @lazy
    def survey(self) -> Survey:
        options = self._files.options
        sizes = options.by_profile(Sizes(0, 12), Sizes(1000, 60), Sizes(6000, 300))
        claims = self._claims(self.format) if self._processors_template is None else ()
        return Survey(self.format, options.chats, sizes, options.seed, claims)

    @lazy
    def media_survey(self) -> Survey:
        if self._processors_template is None:
            return self.survey
        form = Format(self._processors_template)
        return Survey(form, (), Sizes(0, 2), 0, self._claims(form))

    @lazy
    def _processors_template(self) -> Template | None:
        """Where it is not the tokenizer's."""
        first, *others = self._files.templates
        own = next(
            (file for file in others if file.file == "chat_template.json" and file.sources != first.sources), None
        )
        return Template(own, self.template.tokens, self.template.arguments) if own else None

    def _claims(self, form: Format) -> frozenset[str]:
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
        return "\n".join(self.template.attempt(chat) or "" for chat in cases)

    @lazy
    def control_ids(self) -> list[int]:
        """The ids of the special and role tokens that the template writes."""
        return list(dict.fromkeys(control_ids(self._tokenizer.view, self.sample_text)))

    def prompt_ids(self, question: str) -> list[int]:
        """A prompt as the model takes it: a chat if it has a template, else plain text."""
        view = self._tokenizer.view
        if not self.exists:
            return view.encode(question, special=True)
        return view.encode(self.template.need(Chat([examples.user(question)]), "a plain chat"))
