"""What sentence-transformers' files say about an embedding model."""

from fnmatch import fnmatch

import msgspec

from pytest_tokcheck.core.errors import Unusable
from pytest_tokcheck.files.config import Field
from pytest_tokcheck.files.folder import POOLING, VOCABULARIES, Folder

_MODES = {"pooling_mode_cls_token": "cls", "pooling_mode_lasttoken": "lasttoken", "pooling_mode_mean_tokens": "mean"}


class _Module(msgspec.Struct):
    type: str
    path: str = ""


class _Router(msgspec.Struct):
    types: dict[str, str]
    structure: dict[str, list[str]]


def _modules(folder: Folder) -> list[_Module]:
    try:
        return msgspec.json.decode(folder.text("modules.json"), type=list[_Module])
    except msgspec.MsgspecError as error:
        raise Unusable("modules.json", f"is no list of modules ({error})", "restore it") from None


def _is_plain(path: str) -> bool:
    """It stays inside the folder."""
    return all(part.replace("_", "").replace("-", "").isalnum() for part in path.split("/"))


def _routes(folder: Folder) -> list[list[_Module]]:
    """The modules that a text passes through. A Router has a way for each kind of text."""
    first, *rest = (_modules(folder) if "modules.json" in folder else None) or [_Module("")]
    if not first.type.endswith((".Router", ".Asym")):
        return [[first, *rest]]
    home, start = (folder.subfolder(first.path), f"{first.path}/") if _is_plain(first.path) else (folder, "")
    file = "router_config.json" if "router_config.json" in home else "config.json"
    try:
        router = msgspec.convert(home.json(file), _Router)
        routes = [[_Module(router.types[name], start + name) for name in names] for names in router.structure.values()]
    except (msgspec.ValidationError, KeyError) as error:
        raise Unusable(start + file, f"does not describe the routes of a Router ({error})", "restore it") from None
    return [[*route, *rest] for route in routes if route] or [[first, *rest]]


def tokenizer_paths(folder: Folder) -> list[str]:
    """The subfolders in which an embedder keeps its tokenizers. A route for images has none."""
    paths = dict.fromkeys(route[0].path for route in _routes(folder) if _is_plain(route[0].path))

    def takes_text(path: str) -> bool:
        inner = folder.subfolder(path)
        return bool(inner.matching(*VOCABULARIES)) or "preprocessor_config.json" not in inner

    return list(filter(takes_text, paths))


class Embedder:
    def __init__(self, given: Folder, model_folder: Folder) -> None:
        routes = _routes(given)
        modules = next((route for route in routes if given.root / route[0].path == model_folder.root), routes[0])
        self.pads = not modules[0].type.endswith(".StaticEmbedding")
        self.later_paths = [module.path for module in modules[1:] if _is_plain(module.path)]
        is_known = (each.type.startswith("sentence_transformers.") for each in _modules(given))
        self.has_own_code = not all(is_known) or not all(not each.path or _is_plain(each.path) for each in modules)
        paths = [f"{module.path}/config.json" for module in modules if module.type.endswith("Pooling")]
        self.pooling_file = next(iter(paths), "")
        self.lacks_pooling_file = self.pooling_file.count("/") == 1 and self.pooling_file not in given
        self.lacks_pooling_file &= fnmatch(self.pooling_file, POOLING)
        pooling = given.json(self.pooling_file)
        named = pooling.get("pooling_mode") or []
        self.modes = {mode for key, mode in _MODES.items() if pooling.get(key)}
        self.modes |= set(map(str, named if isinstance(named, list) else [named]))
        self.limit: Field | None = None
        for file in model_folder.matching("sentence_*_config.json")[:1]:
            if type(length := model_folder.json(file).get("max_seq_length")) is int:
                self.limit = Field(file, ("max_seq_length",), length)
