"""What a model generates for a reply: the template's text for it, less what the prompt has already."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat, Message
from pytest_tokcheck.core.errors import RenderError
from pytest_tokcheck.prompts.chat_format import ChatFormat
from pytest_tokcheck.prompts.dialect import with_string_arguments
from pytest_tokcheck.prompts.routes import Route
from pytest_tokcheck.prompts.tags import between
from pytest_tokcheck.replies.message import Parsed

Tools = Sequence[Mapping[str, Any]] | None


@dataclass(frozen=True)
class Written:
    reply: Parsed  # without what the template leaves out
    tools: Tools
    prompt: str
    body: str
    arguments: Mapping[str, Any]  # of the template
    end: str  # the end-of-turn token. Empty in a format that stops on the next role.

    @property
    def text(self) -> str:
        return self.body + self.end


class Writer:
    def __init__(self, form: ChatFormat) -> None:
        self.format = form

    def write(self, reply: Parsed, tools: Tools, arguments: Mapping[str, Any] | None = None) -> Written | None:
        """None if the template refuses the reply, or leaves out a call."""
        chat = Chat(examples.ONE_TURN, True, tools, arguments or {})
        prompt = self.format.renderer.attempt(chat)
        if prompt is None or (asked := between(prompt, examples.QUESTION)) is None:
            return None
        for message, followed in product(_spellings(reply), (False, True)):
            whole = self._followed(chat, message) if followed else self._finished(chat, message, asked)
            if whole is not None and _holds_calls(whole, reply):
                return self._generated(reply, chat, prompt, asked, whole)
        return None

    def _render(self, chat: Chat, *messages: Message) -> str | None:
        template = self.format.renderer
        route: Route = "transformers" if messages[0]["content"] is not None else "transformers-4"
        try:
            whole = replace(chat, messages=[*chat.messages, *messages], add_generation_prompt=False)
            return template.render_as_is(template.prepare(whole, route))
        except RenderError:
            return None

    def _finished(self, chat: Chat, message: Message, asked: str) -> str | None:
        whole = between(self._render(chat, message), examples.QUESTION)
        # Some templates open another reply whatever add_generation_prompt says.
        header = asked[len(self.format.user_end) :].lstrip()
        return whole.removesuffix(header) if whole and header else whole

    def _followed(self, chat: Chat, message: Message) -> str | None:
        """For a template that takes a last reply for a prefill."""
        text = self._render(chat, message, examples.user(examples.FOLLOW_UP))
        whole, header = between(text, examples.QUESTION, examples.FOLLOW_UP), self.format.user_header
        return whole.removesuffix(header) if whole and whole.endswith(header) else None

    def _generated(self, reply: Parsed, chat: Chat, prompt: str, asked: str, whole: str) -> Written:
        shared = asked if whole.startswith(asked) else self.format.shared_start(asked, whole)
        body, extra, tags = whole[len(shared) :], asked[len(shared) :], self.format.think_tags
        # The prompt may open or close reasoning in its own way.
        if tags and tags[1] in extra:
            body = body.rpartition(tags[1])[2].lstrip()
        elif tags and asked.rstrip().endswith(tags[0]) and (reply.reasoning not in body or tags[1] not in body):
            body = f"{reply.reasoning}\n{tags[1]}\n\n{body.rpartition(tags[1])[2].lstrip()}"
        body, end = self._without_end(body)
        kept = replace(
            reply,
            content=reply.content * (reply.content in body),
            reasoning=reply.reasoning * (reply.reasoning in body),
        )
        if kept.content and not kept.reasoning and self._is_written_as_reasoning(reply, chat, whole):
            kept = replace(kept, content="", reasoning=kept.content)
        return Written(kept, chat.tools, prompt, body, chat.arguments, end)

    def _is_written_as_reasoning(self, reply: Parsed, chat: Chat, whole: str) -> bool:
        """Harmony's template does that with the text beside a call."""
        swapped = replace(reply, content="", reasoning=reply.content).as_message()
        return bool(reply.calls) and self._finished(chat, swapped, "") == whole

    def _without_end(self, body: str) -> tuple[str, str]:
        form = self.format
        plain = form.after_last_reply or ""
        # An end-of-turn token may look like no tag, and the template may append EOS to it.
        ends = form.reply_ends or {plain.strip()} - {""}
        if places := [(body.rfind(end), end) for end in ends if end in body]:
            at, end = max(places)
            if not form.tag.sub("", body[at + len(end) :]).strip():
                return body[:at], end
        return body, ""


def _spellings(reply: Parsed) -> list[Message]:
    """A few templates write calls only beside null content, and want their arguments as text."""
    message = reply.as_message()
    bare = {**message, "content": None}
    return [message, bare, with_string_arguments(bare)] if reply.calls and not reply.content else [message]


def _holds_calls(text: str, reply: Parsed) -> bool:
    names = [call.name for call in reply.calls]
    return all(text.count(name) >= names.count(name) for name in names)
