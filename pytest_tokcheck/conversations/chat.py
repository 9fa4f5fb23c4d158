"""The one conversation type."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pytest_tokcheck.core.display import count, excerpt, listing, quote

Message = dict[str, Any]


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    add_generation_prompt: bool = True
    tools: Sequence[Mapping[str, Any]] | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    continues: bool = False  # continue_final_message

    def __hash__(self) -> int:
        return hash(repr(self))

    @classmethod
    def of(cls, messages: Sequence[Message]) -> "Chat":
        """It asks for a reply unless it ends in one."""
        return cls(messages, add_generation_prompt=messages[-1]["role"] != "assistant")

    def to_request(self) -> dict[str, Any]:
        """An OpenAI request body, with the two fields that vLLM adds."""
        body: dict[str, Any] = {"messages": list(self.messages)}
        body |= {} if self.tools is None else {"tools": list(self.tools)}
        body |= {"chat_template_kwargs": dict(self.arguments)} if self.arguments else {}
        body |= {"continue_final_message": True} if self.continues else {}
        return body | {"add_generation_prompt": self.add_generation_prompt}

    def __str__(self) -> str:
        turns = [f"{message['role']}: {_said(message)}" for message in self.messages]
        extras = [f"{name}={quote(value)[:60]}" for name, value in self.arguments.items()]
        extras += [] if self.tools is None else [count(len(self.tools), "tool")]
        extras += [] if self.add_generation_prompt else ["add_generation_prompt=False"]
        return listing(turns, 7) + (f"  ({', '.join(extras)})" if extras else "")


def _said(message: Message) -> str:
    content = message.get("content", ...)
    text = (
        "no content" if content is ... else excerpt(content, width=60) if isinstance(content, str) else quote(content)
    )
    calls = message.get("tool_calls")
    more = [count(len(calls), "tool call")] if isinstance(calls, list | tuple) else []
    more += [key for key in message if key not in ("role", "content", "tool_calls", "tool_call_id", "name")]
    return text[:160] + (f" with {' and '.join(more)}" if more else "")
