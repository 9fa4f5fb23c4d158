"""llama.cpp's prompts for any template, from a `llama-server` on loopback whose model has only byte tokens."""

import os
import shutil
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pytest_tokcheck.core.errors import Skip, first_line
from pytest_tokcheck.core.scratch import scratch_folder

PROGRAM = "llama-server"
_WIDTH = 32
_START_SECONDS = 30
_FLAGS = "--host 127.0.0.1 --jinja --no-prefill-assistant --no-warmup --no-webui --offline -ngl 0 -c 256 -np 1 -t 1"
# Its input closes when our process ends in any way, and the server ends with it.
_KEEPER = """import os, subprocess, sys, threading
server = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
threading.Thread(target=lambda: (os.read(0, 1), server.kill()), daemon=True).start()
os._exit(server.wait() != 0)"""


class Rejected(Exception):
    """The server does not take the template, or a request."""


def is_installed() -> bool:
    return shutil.which(PROGRAM) is not None


class PromptServer:
    def __init__(self, template: str, tokens: Mapping[str, str]) -> None:
        """Raises Skip or Rejected."""
        import httpx

        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self._client = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=20)
        stack = ExitStack()
        weakref.finalize(self, stack.close)
        with scratch_folder() as scratch, (scratch / "log").open("w+", errors="replace") as log:
            _write_model(scratch / "model.gguf", tokens)
            (scratch / "template.jinja").write_bytes(template.encode(errors="replace"))
            command = [PROGRAM, *_FLAGS.split(), "--port", str(port), "--no-mmap"]
            command += ["--model", str(scratch / "model.gguf"), "--chat-template-file", str(scratch / "template.jinja")]
            plain = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
            keeper = [sys.executable, "-I", "-S", "-c", _KEEPER, *command]
            process = stack.enter_context(
                subprocess.Popen(keeper, stdin=subprocess.PIPE, stdout=log, stderr=log, env=plain)
            )
            stack.callback(self._client.close)
            if not self._starts(process):
                log.seek(0)
                said = [line.strip() for line in log if "template" in line and "error" in line.lower()]
                if said:
                    raise Rejected(
                        said[0][said[0].lower().index("chat template") if "chat template" in said[0] else 0 :]
                    )
                raise Skip(f"{PROGRAM} does not start: upgrade llama.cpp")

    def _starts(self, process: "subprocess.Popen[bytes]") -> bool:
        import httpx

        deadline = time.monotonic() + _START_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            try:
                if self._client.get("/health").is_success:
                    return True
            except httpx.TransportError:
                pass
            time.sleep(0.02)
        return False

    def prompt(self, body: Mapping[str, Any]) -> str:
        """Raises Rejected or Skip."""
        import httpx

        try:
            answer = self._client.post("/apply-template", json=body).json()
        except (httpx.HTTPError, ValueError) as error:
            raise Skip(f"{PROGRAM} does not answer ({first_line(error)})") from None
        if "prompt" not in answer:
            raise Rejected(answer.get("error", {}).get("message", "no prompt"))
        return str(answer["prompt"])


def _write_model(path: Path, tokens: Mapping[str, str]) -> None:
    import gguf
    import numpy

    bos, eos = tokens.get("bos_token"), tokens.get("eos_token")
    named = list(dict.fromkeys(filter(None, ("<tokcheck>", bos, eos))))
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(256)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*named, *(f"<0x{byte:02X}>" for byte in range(256))])
    writer.add_token_types([gguf.TokenType.CONTROL] * len(named) + [gguf.TokenType.BYTE] * 256)
    writer.add_unk_token_id(0)
    writer.add_bos_token_id(named.index(bos) if bos else 0)
    writer.add_eos_token_id(named.index(eos) if eos else 0)
    writer.add_add_bos_token(False)  # Otherwise it takes BOS off the prompt.
    writer.add_tensor("token_embd.weight", numpy.zeros((len(named) + 256, _WIDTH), "f4"))
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", numpy.ones(_WIDTH, "f4"))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.0.{name}.weight", numpy.zeros((_WIDTH, _WIDTH), "f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
