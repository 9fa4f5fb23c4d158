"""What sentence-transformers' files say about an embedding model."""

from fnmatch import fnmatch

import msgspec

from pytest_tokcheck.checkpoint.config import Field
from pytest_tokcheck.checkpoint.folder import POOLING, Folder
from pytest_tokcheck.core.errors import Unusable

_MODES = {"pooling_mode_cls_token": "cls", "pooling_mode_lasttoken": "lasttoken", "pooling_mode_mean_tokens": "mean"}


class _Module(msgspec.Struct):
    type: str
    path: str = ""


def _modules(folder: Folder) -> list[_Module]:
    try:
        return msgspec.json.decode(folder.text("modules.json"), type=list[_Module])
    except msgspec.MsgspecError as error:
        raise Unusable("modules.json", f"is no list of modules ({error})", "restore it") from None


def transformer_path(folder: Folder) -> str:
    """Older versions save the model and its tokenizer in a subfolder."""
    paths = [module.path for module in _modules(folder)] if "modules.json" in folder else []
    return paths[0] if paths and paths[0].replace("_", "").isalnum() else ""


class Embedder:
    def __init__(self, given: Folder, model_folder: Folder) -> None:
        paths = [f"{module.path}/config.json" for module in _modules(given) if module.type.endswith("Pooling")]
        self.pooling_file = next(iter(paths), "")
        self.lacks_pooling_file = fnmatch(self.pooling_file, POOLING) and self.pooling_file not in given
        pooling = given.json(self.pooling_file)
        named = pooling.get("pooling_mode") or []
        self.modes = {mode for key, mode in _MODES.items() if pooling.get(key)}
        self.modes |= set(map(str, named if isinstance(named, list) else [named]))
        self.limit: Field | None = None
        for file in model_folder.matching("sentence_*_config.json")[:1]:
            if type(length := model_folder.json(file).get("max_seq_length")) is int:
                self.limit = Field(file, ("max_seq_length",), length)
