"""Stand-ins for the servers that cannot run here: TGI, DJL Serving, SageMaker, and a plain OpenAI server for faults.

Each speaks its server's wire format, on a real tokenizer and template, and gives a fixed reply.
"""

import json
import os
import struct
import threading
import zlib
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import accumulate, pairwise

from jinja2 import TemplateError
from transformers import AutoTokenizer

from pytest_tokcheck import reference

REPLY = "Daenerys is the Khaleesi 🦜 and this END tail goes further"
_running = []


def as_servers_convert(message):
    content = message.get("content") or ""
    return {**message, "content": "\n".join(part["text"] for part in content) if isinstance(content, list) else content}


class Engine:
    """What lies behind a protocol. Each keyword puts one fault in."""

    def __init__(self, model, **faults):
        self.tokenizer = AutoTokenizer.from_pretrained(model.path)
        self.faults = faults
        self.replies, self._asked = 0, ""

    def encode(self, prompt, tools=None):
        tokenizer, fault, self._asked = self.tokenizer, self.faults.get, str(prompt)
        if isinstance(prompt, str):
            return tokenizer.encode(prompt, add_special_tokens=fault("raw_adds_bos", True))
        messages = [as_servers_convert(each) for each in prompt if each["role"] != fault("drops_role")]
        text = tokenizer.apply_chat_template(
            messages,
            tools=None if fault("drops_tools") else tools,
            chat_template=fault("template"),
            tokenize=False,
            add_generation_prompt=True,
        )
        ids = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=fault("role_tokens_as_text", False))
        return fault("chat_ids", lambda same: same)(ids)

    def generate(self, limit):
        """The ids, and whether the limit ended them."""
        self.replies += 1
        usual = self.faults.get("call", REPLY) if "Call tide_table" in self._asked else REPLY
        text = self.faults.get("reply", lambda _: self.faults.get("sum", "Four.") if "2 + 2" in self._asked else usual)(
            self.replies
        )
        ids = [*self.tokenizer.encode(text, add_special_tokens=False), self.tokenizer.eos_token_id]
        return ids[:limit], len(ids) > limit

    def texts(self, ids, *, stream=True):
        """One text for each id."""
        decode = self.tokenizer.backend_tokenizer.decode
        hide = not self.faults.get("shows_special")
        if self.faults.get("decodes_alone") and stream:
            return [decode([n], hide) for n in ids]
        wholes = [decode(ids[:n], hide).rstrip("\ufffd") for n in range(len(ids) + 1)]
        for n in range(1, len(wholes)):
            wholes[n] = max(wholes[n - 1], wholes[n], key=len)
        return [after[len(before) :] for before, after in pairwise(wholes)]

    def until_stop(self, ids, stops):
        """As TGI stops: when the text so far ends with a stop string, which stays."""
        texts = self.texts(ids)
        return next((ids[:n] for n in range(1, len(ids) + 1) if "".join(texts[:n]).endswith(tuple(stops or ()))), ids)


@dataclass
class Answer:
    values: list
    framing: str = "json"  # or sse, lines
    status: int = 200
    headers: dict = field(default_factory=dict)

    def body(self):
        lines = [json.dumps(value, ensure_ascii=False) for value in self.values]
        form = {"json": "{}", "lines": "{}\n", "sse": ": keep-alive\n\ndata:{}\n\n"}[self.framing]
        return "".join(map(form.format, lines)).encode()


NOT_FOUND = Answer([{"error": "Not Found"}], status=404)


def openai_answer(engine, body, *, keeps_stops=False, framing="sse"):
    chat = "messages" in body
    if body.get("tool_choice") not in (None, "auto", "none"):
        return Answer([{"error": {"message": "This tool_choice is not supported"}}], status=400)
    prompt_ids = engine.encode(body["messages"] if chat else body["prompt"], body.get("tools"))
    ids, at_limit = engine.generate(body["max_tokens"])
    stops = body.get("stop", [])
    if engine.faults.get("stops_by_ids"):
        spellings = [engine.tokenizer.encode(stop, add_special_tokens=False) for stop in stops]
        ids = next((ids[: n - len(s)] for n in range(len(ids)) for s in spellings if ids[:n][-len(s) :] == s), ids)
        stops = []
    ids = engine.until_stop(ids, stops) if keeps_stops else ids
    texts = engine.texts(ids, stream=body["stream"])
    held = ["\0"] * bool(engine.faults.get("never_releases") and body["stream"])
    stops = [*stops, *(stop[:-2] + "\0" for stop in stops if held), *held]
    chunks = texts if keeps_stops else list(reference.truncate([*texts, *held], stops))

    def choice(text, reason=None):
        holder = {"delta" if body["stream"] else "message": {"content": text}} if chat else {"text": text}
        return {"choices": [{**holder, "finish_reason": reason}]}

    if chat and engine.faults.get("parses") and not stops and body.get("tool_choice") != "none":
        deltas = list(reference.parse_stream(engine.tokenizer, prompt_ids, ids, body.get("tools")))
        if any("content" not in delta for delta in deltas):
            message = reference.parse_reply(engine.tokenizer, prompt_ids, ids, body.get("tools"))
            deltas = engine.faults.get("changes_deltas", list)(deltas)
            choices = [{"delta": each} for each in deltas] if body["stream"] else [{"message": message}]
            choices[-1]["finish_reason"] = (
                "length" if at_limit else "tool_calls" if message.get("tool_calls") else "stop"
            )
            usage = {"prompt_tokens": len(prompt_ids)}
            return Answer(
                [{"choices": [each], "usage": usage} for each in choices], framing if body["stream"] else "json"
            )
    last = choice("" if body["stream"] else "".join(chunks), "length" if at_limit else "stop")
    if body["stream"]:
        return Answer([*map(choice, chunks), last], framing)
    return Answer([last | {"usage": {"prompt_tokens": len(prompt_ids)}}])


def openai(engine, path, body):
    if path == "/v1/models":
        return Answer([{"data": [{"id": "served", "owned_by": "someone"}]}])
    if path in ("/v1/completions", "/v1/chat/completions", "/invocations") and body.get("model", "served") == "served":
        try:
            return openai_answer(engine, body)
        except TemplateError as error:
            return Answer([{"error": {"message": str(error)}}], status=400)
    return NOT_FOUND


def _token_events(engine, body, special_key):
    parameters = body["parameters"]
    ids, at_limit = engine.generate(parameters["max_new_tokens"])
    kept = engine.until_stop(ids, parameters.get("stop"))
    end = engine.tokenizer.eos_token_id
    tokens = [
        {"id": n, "text": engine.tokenizer.eos_token if n == end else text, special_key: n == end}
        for n, text in zip(kept, engine.texts(kept), strict=True)
    ]
    reason = "stop_sequence" if kept != ids else "length" if at_limit else "eos_token"
    return tokens, "".join(token["text"] for token in tokens if not token[special_key]), {"finish_reason": reason}


def _streamed(tokens, text, details, framing):
    events = [{"token": token, "generated_text": None, "details": None} for token in tokens]
    return Answer([*events[:-1], events[-1] | {"generated_text": text, "details": details}], framing)


def tgi(engine, path, body):
    """With `old`, as version 1.1: no chat route, no tokenize route, and no count but in an error."""
    old = engine.faults.get("old")
    if "messages" in body and engine.faults.get("lacks_template"):
        return Answer([{"error": "Template error: template not found", "error_type": "template_error"}], status=422)
    if "messages" in body and path != "/chat_tokenize":
        return (
            Answer([{"error": "missing field `inputs`"}], status=422)
            if old
            else openai_answer(engine, body, keeps_stops=True)
        )
    prompt_ids = engine.encode(body.get("inputs") or body["messages"], body.get("tools"))
    if path in ("/tokenize", "/chat_tokenize"):
        tokens = [{"id": n} for n in prompt_ids]
        return NOT_FOUND if old else Answer([tokens if path == "/tokenize" else {"tokenize_response": tokens}])
    wanted = body["parameters"]["max_new_tokens"]
    if len(prompt_ids) + wanted > 4096 or body["parameters"].get("temperature") == 0:
        message = (
            f"`inputs` tokens + `max_new_tokens` must be <= 4096. Given: "
            f"{len(prompt_ids)} `inputs` tokens and {wanted} `max_new_tokens`"
        )
        return Answer([{"error": f"Input validation error: {message}", "error_type": "validation"}], status=422)
    tokens, text, details = _token_events(engine, body, "special")
    if path == "/generate_stream" or (path == "/invocations" and body.get("stream")):
        return _streamed(tokens, text, details | ({} if old else {"input_length": len(prompt_ids)}), "sse")
    whole = {"generated_text": text, "details": details | {"tokens": tokens, "prefill": []}}
    return Answer(
        [[whole] if path == "/invocations" else whole], headers={} if old else {"x-prompt-tokens": len(prompt_ids)}
    )


def djl_rolling(engine, path, body):
    if "messages" in body:
        return openai_answer(engine, body, keeps_stops=True, framing="lines")
    prompt_ids = engine.encode(body["inputs"])
    tokens, text, details = _token_events(engine, body, "special_token")
    if body["stream"]:
        return _streamed(tokens, text, details, "lines")
    prefill = [{"id": n} for n in prompt_ids] if body["parameters"].get("decoder_input_details") else []
    return Answer([{"generated_text": text, "details": details | {"tokens": tokens, "prefill": prefill}}])


def djl_async(engine, path, body):
    if "messages" in body:
        return openai_answer(engine, body, framing="lines")
    prompt_ids, parameters = engine.encode(body["inputs"]), body["parameters"]
    ids, at_limit = engine.generate(parameters["max_new_tokens"])
    chunks = list(reference.truncate(engine.texts(ids), parameters.get("stop", []))) or [""]
    if body["stream"]:  # A chunk can hold several tokens, and has only one id.
        details = {"finish_reason": "length" if at_limit else "stop", "input_length": len(prompt_ids)}
        return _streamed([{"id": ids[0], "text": chunk} for chunk in chunks], "".join(chunks), details, "lines")
    prefill = [{"id": n} for n in prompt_ids[1:]] if parameters.get("decoder_input_details") else []
    return Answer([{"generated_text": "".join(chunks), "details": {"finish_reason": None, "prefill": prefill}}])


def djl_legacy(engine, path, body):
    """Streaming is a setting of the server, so every reply is lines."""
    if "inputs" not in body:
        return Answer([{"code": 424, "message": "prediction failure", "error": "no inputs"}], status=424)
    engine.encode(body["inputs"])
    ids, _ = engine.generate(body["parameters"]["max_new_tokens"])
    return Answer([{"outputs": [text]} for text in (body["inputs"], *engine.texts(ids))], "lines")


def triton_llm_api(engine, path, body):
    """TensorRT-LLM's current model, whose stream repeats all the text so far."""
    if path == "/v2/models/tensorrt_llm":
        return Answer([{"inputs": [{"name": "text_input"}, {"name": "sampling_param_max_tokens"}]}])
    if not path.startswith("/v2/models/tensorrt_llm/generate"):
        return NOT_FOUND
    engine.encode(body["text_input"])
    ids, _ = engine.generate(body["sampling_param_max_tokens"])
    texts = list(accumulate(reference.truncate(engine.texts(ids), body.get("sampling_param_stop", ())))) or [""]
    return Answer(
        [{"text_output": text} for text in (texts if body["streaming"] else texts[-1:])],
        "sse" if body["streaming"] else "json",
    )


PROTOCOLS = {
    "triton-llm-api": triton_llm_api,
    "openai": openai,
    "tgi": tgi,
    "djl-rolling": djl_rolling,
    "djl-async": djl_async,
    "djl-legacy": djl_legacy,
}


def event_of(payload, names=None):
    """One message of application/vnd.amazon.eventstream."""
    names = names or {":message-type": "event", ":event-type": "PayloadPart"}
    headers = b"".join(
        bytes([len(k)]) + k.encode() + b"\7" + struct.pack(">H", len(v)) + v.encode() for k, v in names.items()
    )
    prelude = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + payload
    return message + struct.pack(">I", zlib.crc32(message))


def _through_sagemaker(answer, path):
    body = answer.body()
    if answer.status >= 400:
        error = {"OriginalStatusCode": answer.status, "OriginalMessage": body.decode(), "Message": "The model failed."}
        return 424, {"x-amzn-ErrorType": "ModelError"}, json.dumps(error).encode()
    if path.endswith("-response-stream"):  # in parts that end inside lines and characters
        return 200, {}, b"".join(event_of(body[start : start + 7]) for start in range(0, len(body), 7))
    return 200, {}, body


def listen(respond):
    """Serve `respond(handler, body)` on loopback until the test ends. Returns the URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            respond(self, json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}"))

        do_GET = do_POST

        def reply(self, status, headers, body):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.handle_error = lambda *_: None  # a client that has had enough
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    _running.append(server)
    return f"http://127.0.0.1:{server.server_port}"


def serve(engine, protocol, *, sagemaker=False):
    """Returns the option that points at it."""

    def respond(handler, body):
        answer = PROTOCOLS[protocol](engine, "/invocations" if sagemaker else handler.path, body)
        handler.reply(
            *(_through_sagemaker(answer, handler.path) if sagemaker else (answer.status, answer.headers, answer.body()))
        )

    url, kind = listen(respond), protocol.partition("-")[0]
    if sagemaker:
        os.environ["AWS_ENDPOINT_URL"] = url
    return {"endpoint": f"sagemaker-{kind}=my-endpoint" if sagemaker else f"{kind}={url}"}


def stop_all():
    while _running:
        server = _running.pop()
        server.shutdown()
        server.server_close()
