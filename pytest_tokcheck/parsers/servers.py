"""The tool and reasoning parsers of vLLM and SGLang, called as their chat routes call them."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any, NamedTuple
from unittest.mock import patch

from pytest_tokcheck.conversations import examples
from pytest_tokcheck.core.scratch import scratch_folder
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.observing.generated import Generated
from pytest_tokcheck.replies.message import Parsed
from pytest_tokcheck.tokenizing.token_table import as_tiktoken


class Choice(NamedTuple):
    tool: str | None
    reasoning: str | None


class Parsers(ABC):
    name: str
    tool_flag = "--tool-call-parser"
    tool_parsers: list[str]
    reasoning_parsers: list[str]

    def __init__(self, model: Model) -> None:
        self._model = model
        self._tokenizer = model.tokenizer.load()

    @abstractmethod
    def parse(self, choice: Choice, reply: Generated, *, step: int) -> Parsed:
        """Raises whatever the parser does."""

    def _request(self, reply: Generated) -> dict[str, Any]:
        tools = {"tools": list(reply.written.tools), "tool_choice": "auto"} if reply.written.tools else {}
        arguments = {**self._model.options.template_arguments, **reply.written.arguments}
        return {"model": "m", "messages": list(examples.ONE_TURN), "chat_template_kwargs": arguments, **tools}

    def _chunks(self, reply: Generated, *, hide_special: bool) -> list[str]:
        """The text that each id adds. Both servers leave that of the stop id out."""
        view = self._model.tokenizer.views[-1]
        stops = bool(reply.written.end) or reply.ids[-1] in view.added
        context, chunks = reply.prompt_ids[-4:], []
        sent = view.decode(context, hide_special=hide_special)
        for length in range(1, len(reply.ids) + 1 - stops):
            text = view.decode(context + reply.ids[:length], hide_special=hide_special)
            text = sent if text.endswith("\ufffd") else text
            chunks.append(text[len(sent) :])
            sent = text
        return chunks + [""] * stops


class Vllm(Parsers):
    name = "vLLM"
    tool_flag = "--enable-auto-tool-choice --tool-call-parser"

    def __init__(self, model: Model) -> None:
        from vllm.reasoning import ReasoningParserManager
        from vllm.tokenizers.hf import get_cached_tokenizer
        from vllm.tool_parsers import ToolParserManager

        super().__init__(model)
        self._tokenizer = get_cached_tokenizer(self._tokenizer)
        self.tool_parsers = ToolParserManager.list_registered()
        self.reasoning_parsers = ReasoningParserManager.list_registered()
        self._is_harmony = model.config.read("config.json").get("model_type") == "gpt_oss"  # as the server decides
        if self._is_harmony:
            self._load_harmony()

    def _load_harmony(self) -> None:
        """Its library would download the vocabulary, which the model has."""
        from vllm.entrypoints.openai.parser.harmony_utils import get_encoding

        with scratch_folder() as scratch, patch.dict(os.environ, TIKTOKEN_ENCODINGS_BASE=str(scratch)):
            (scratch / "o200k_base.tiktoken").write_text(as_tiktoken(self._model.tokenizer.views[-1]))
            get_encoding()

    def parse(self, choice: Choice, reply: Generated, *, step: int) -> Parsed:
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
        from vllm.parser import ParserManager

        request = ChatCompletionRequest(**self._request(reply), stream=bool(step))
        kind = ParserManager.get_parser(*choice, enable_auto_tools=bool(choice.tool), is_harmony=self._is_harmony)
        parser = kind(self._tokenizer, request.tools, chat_template_kwargs=request.chat_template_kwargs)
        request = parser.adjust_request(request)
        chunks = self._chunks(reply, hide_special=request.skip_special_tokens is not False)
        if step:
            deltas = (
                parser.parse_delta(
                    "".join(chunks[at : at + step]),
                    reply.ids[at : at + step],
                    request,
                    reply.prompt_ids,
                    finished=at + step >= len(chunks),
                )
                for at in range(0, len(chunks), step)
            )
            return Parsed.of_deltas([delta.model_dump() for delta in deltas if delta])
        if tell := getattr(parser, "set_prompt_token_ids", None):
            tell(reply.prompt_ids)
        reasoning, content, calls = parser.parse("".join(chunks), request, bool(choice.tool), reply.ids)
        made = [{"function": {"name": call.name, "arguments": call.arguments}} for call in calls or ()]
        return Parsed.of({"reasoning": reasoning, "content": content, "tool_calls": made})


class Sglang(Parsers):
    name = "SGLang"

    def __init__(self, model: Model) -> None:
        from sglang.srt.function_call.function_call_parser import FunctionCallParser
        from sglang.srt.parser.reasoning_parser import ReasoningParser

        super().__init__(model)
        self.tool_parsers = sorted(FunctionCallParser.ToolCallParserEnum)
        self.reasoning_parsers = sorted(ReasoningParser.DetectorMap)

    def parse(self, choice: Choice, reply: Generated, *, step: int) -> Parsed:
        from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest
        from sglang.srt.function_call.function_call_parser import FunctionCallParser
        from sglang.srt.parser.reasoning_parser import ReasoningParser

        request = ChatCompletionRequest(**self._request(reply))
        chunks, stream = self._chunks(reply, hide_special=not request.tools), bool(step)
        chunks = ["".join(chunks[at : at + step]) for at in range(0, len(chunks), step)] if step else chunks
        deltas: list[dict[str, Any]] = []
        if choice.reasoning:
            opened = reply.written.prompt.rstrip().endswith(tuple(self._model.chat.reply_form.reasoning_openers))
            splitter = ReasoningParser(choice.reasoning, stream, opened or None, request, self._tokenizer)
            parts = _run(splitter, chunks, stream=stream)
            deltas, chunks = [{"reasoning": thought} for thought, _ in parts], [text or "" for _, text in parts]
        if not choice.tool:
            return Parsed.of_deltas([*deltas, {"content": "".join(chunks)}])
        for text, calls in _run(
            FunctionCallParser(request.tools or [], choice.tool, self._tokenizer), chunks, stream=stream
        ):
            # In a whole reply, the index is that of the tool, and not of the call.
            made = [
                {
                    "index": call.tool_index if stream else None,
                    "function": {"name": call.name, "arguments": call.parameters},
                }
                for call in calls
            ]
            deltas.append({"content": text, "tool_calls": made})
        return Parsed.of_deltas(deltas)


def _run(parser: Any, chunks: list[str], *, stream: bool) -> list[Any]:
    if not stream:
        return [parser.parse_non_stream("".join(chunks))]
    parts = [parser.parse_stream_chunk(chunk) for chunk in chunks if chunk]
    return [*parts, parser.parse_stream_end()] if hasattr(parser, "parse_stream_end") else parts


def installed() -> Iterator[type[Parsers]]:
    return (
        kind for module, kind in (("vllm", Vllm), ("sglang", Sglang)) if (spec := find_spec(module)) and spec.origin
    )
