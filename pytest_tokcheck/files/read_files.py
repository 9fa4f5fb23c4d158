"""Which of a folder's files its consumers read. Any file counts, unless it is of a kind that none does."""

import re
from collections.abc import Callable, Collection, Iterator
from pathlib import PurePosixPath

from pytest_tokcheck.files.folder import GGUFS, SMALL_FILES

WEIGHTS = re.compile(
    r"\.(safetensors|bin|pt|pth|ckpt|gguf|onnx|onnx[._]data(_\d+)?|h5|msgpack|ot|npz|tflite|keras|nemo|engine|pte"
    r"|mlmodel|joblib|pkl)$",
    re.IGNORECASE,
)
_PROSE_AND_MEDIA = re.compile(
    r"\.(md|mdx|rst|pdf|html?|bib|cff|ipynb|png|jpe?g|gif|svg|webp|ico|mp[34]|wav|flac|ogg|webm|log)$"
    r"|^(licen[cs]e|notice|copying|authors|citation|changelog|readme|codeowners|use_policy)[\w-]*$",
    re.IGNORECASE,
)
_OF_A_PROJECT = re.compile(
    r"\.(sh|bat|ps1|lock|pyc|snap|orig\d*|bak|swp|patch|diff|jsonl|parquet|arrow)$|~$|results?\.(json|ya?ml)$"
    r"|^(tokcheck\.toml|pyproject\.toml|pytest\.ini|tox\.ini|setup\.(cfg|py)|conftest\.py|test_.*\.py)$"
    r"|^(Makefile|Dockerfile|mkdocs\.ya?ml|(junit|report|out|coverage)[\w-]*\.xml)$"
)
# Most text files and tables are notes or data.
_TABLE = re.compile(r"\.(txt|csv|tsv)$")
_OF_A_MODEL = re.compile("vocab|merge|dict|token|label|class|bpe|lexicon|phone|special|stop|prompt|template|system")
_OF_A_TRAINER = re.compile(
    r"trainer_state\.json|training_args\.bin|events\.out\..*"
    r"|(optimizer|scheduler|scaler|rng_state|random_states)(_\d+)?\.(pt|pth|bin|pkl)"
)
# By these names, transformers, Inference Endpoints and model cards import a model's own code.
_MODEL_CODE = re.compile(
    r"(model|config|tokeni[sz]|process|image_process|feature_extr|encod|generat|handler|pipeline|infer).*"
)
_SERVING_CODE = ("handler", "inference")
_MAY_NAME_FILES = re.compile(r"config\.json$|^modules\.json$|\.py$|Modelfile")
_PROJECT_FOLDERS = re.compile(r"\..*|snapshots|__pycache__|venv|node_modules|tests?|docs?|checkpoint-\d+|runs|wandb")


def is_project_folder(name: str) -> bool:
    """One that no consumer of the model above it looks into."""
    return bool(_PROJECT_FOLDERS.fullmatch(name))


def is_of_a_trainer(name: str) -> bool:
    return bool(_OF_A_TRAINER.fullmatch(name))


def read_by_consumers(names: Collection[str], read_text: Callable[[str], str]) -> list[str]:
    """`names` are paths inside a model's folder. A subfolder counts if it holds any file of a model.

    So does each file that a config, a Modelfile or the model's own code names, whatever its kind.
    """
    paths = [PurePosixPath(name) for name in names]
    usual = [path for path in paths if not any(map(is_project_folder, path.parts[:-1])) and not _is_inert(path.name)]
    homes = {PurePosixPath()} | {path.parent for path in usual if _is_of_a_model(path)}
    read = {path for path in usual if path.parent in homes and _is_read_there(path)}
    read |= {path.with_name("requirements.txt") for path in read if path.stem in _SERVING_CODE} & set(paths)
    unsearched = read
    while unsearched:
        texts = (read_text(str(path)) for path in unsearched if _MAY_NAME_FILES.search(path.name))
        words = {word for text in texts for word in _names_in(text)}
        unsearched = {path for path in paths if path not in read and _is_named(path, words)}
        read |= unsearched
    return sorted(map(str, read))


def _names_in(text: str) -> Iterator[str]:
    """Each word that may be a path, a file or a module."""
    for word in re.findall(r"[\w./-]+", text):
        yield word.removeprefix("./")
        yield word.rpartition("/")[2]
    for pair in re.findall(r"""(?m)^\s*(?:from|import)\s+([\w.]+)(?:\s+import\s+(\w+))?|"([\w.]+\.\w+)\"""", text):
        yield from (f"{module}.py" for dotted in pair for module in dotted.split("."))


def _is_named(path: PurePosixPath, words: set[str]) -> bool:
    if path.name == "README.md" or path.name.startswith(".") or path.suffix == ".snap":
        return False
    is_in_named_folder = path.name == "config.json" and str(path.parent) in words
    return is_in_named_folder or str(path) in words or (bool(path.suffix) and path.name in words)


def _is_read_there(path: PurePosixPath) -> bool:
    return path.suffix != ".py" or bool(_MODEL_CODE.fullmatch(path.stem))


def _is_inert(name: str) -> bool:
    if name.startswith(".") or is_of_a_trainer(name):
        return True
    if _TABLE.search(name):
        return not _OF_A_MODEL.search(name.lower())
    return bool(_PROSE_AND_MEDIA.search(name) or _OF_A_PROJECT.search(name)) and "prompt" not in name.lower()


def _is_of_a_model(path: PurePosixPath) -> bool:
    if WEIGHTS.search(path.name) or (path.suffix == ".py" and path.stem.startswith(("encoding", *_SERVING_CODE))):
        return True
    return any(map(path.match, (*SMALL_FILES, *GGUFS, "*config.json", "*.jinja", "*.pbtxt")))
