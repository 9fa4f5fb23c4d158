"""A GGUF file as a folder: the configs that its metadata amounts to."""

from typing import Any

from pytest_tokcheck.backends.gguf_file import GgufFile
from pytest_tokcheck.core.lazy import lazy
from pytest_tokcheck.files.config import GENERATION, TOKENIZER_CONFIG
from pytest_tokcheck.files.folder import Folder

_ROLES = {"bos": "bos", "eos": "eos", "pad": "padding", "unk": "unknown"}
_IMPLIED = ("config.json", GENERATION, TOKENIZER_CONFIG)


class GgufFolder(Folder):
    def __init__(self, folder: Folder, name: str) -> None:
        self.name = self.gguf_name = name
        super().__init__(folder.root, [name], folder.repo)

    @lazy
    def file(self) -> GgufFile:
        return self.gguf(self.name)

    def __contains__(self, name: str) -> bool:
        return name in _IMPLIED or name == self.name

    def json(self, name: str) -> dict[str, Any]:
        return self._configs[name] if name in _IMPLIED else {}

    @lazy
    def _configs(self) -> dict[str, dict[str, Any]]:
        file = self.file
        ids = {role: n for role, key in _ROLES.items() if (n := file.id_of(key)) is not None}
        return {
            "config.json": {
                "architectures": ["Model" if file.is_encoder else "ForCausalLM"],
                "is_encoder_decoder": file.architecture == "t5",
                "vocab_size": file.rows,
            },
            GENERATION: {} if file.is_encoder else {"eos_token_id": file.stop_ids},
            TOKENIZER_CONFIG: {f"{role}_token": file.tokens[n] for role, n in ids.items()},
        }
