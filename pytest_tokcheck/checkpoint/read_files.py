"""Which of a folder's files its consumers read. Any file counts, unless it is of a kind that none does."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from pytest_tokcheck.checkpoint.folder import GGUFS, NAMED_TEMPLATES, SMALL_FILES

WEIGHTS = re.compile(
    r"\.(safetensors|bin|pt|pth|ckpt|gguf|onnx|onnx[._]data(_\d+)?|h5|msgpack|ot|npz|tflite|keras|nemo|engine|pte)$",
    re.I,
)
_PROSE_AND_MEDIA = re.compile(
    r"\.(md|mdx|rst|pdf|html?|bib|cff|ipynb|png|jpe?g|gif|svg|webp|ico|mp[34]|wav|flac|ogg|webm|log)$"
    r"|^(licen[cs]e|notice|copying|authors|citation|changelog|readme|codeowners|use_policy)"
    r"|^(?!.*(vocab|merge|dict|token|label|class|bpe|lexicon|special|stop|prompt|template|system)).*\.txt$",
    re.IGNORECASE,
)
_OF_A_PROJECT = re.compile(
    r"\.(sh|bat|ps1|lock|pyc|snap|orig\d*|bak|swp|patch|diff|jsonl|csv|tsv|parquet|arrow)$|~$"
    r"|^(tokcheck\.toml|pyproject\.toml|pytest\.ini|tox\.ini|setup\.(cfg|py)|Makefile|conftest\.py|test_.*\.py)$"
)
_OF_A_TRAINER = re.compile(
    r"(trainer_state|(all|train|eval|test|predict)_results)\.json|training_args\.bin|events\.out\..*"
    r"|(optimizer|scheduler|scaler|rng_state|random_states)(_\d+)?\.(pt|pth|bin|pkl)"
)
# By these names, transformers, Inference Endpoints and model cards import a model's own code.
_MODEL_CODE = re.compile(
    r"(model|config|tokeni[sz]|process|image_process|feature_extr|encod|generat|handler|pipeline).*"
)
_PROJECT_FOLDERS = re.compile(r"\..*|snapshots|__pycache__|venv|node_modules|tests?|docs?|checkpoint-\d+|runs|wandb")


def is_project_folder(name: str) -> bool:
    """One that no consumer of the model above it looks into."""
    return bool(_PROJECT_FOLDERS.fullmatch(name))


def read_by_consumers(names: Collection[str], *, has_own_code: bool) -> list[str]:
    """`names` are paths inside a model's folder. A subfolder counts if it holds any file of a model."""
    paths = [PurePosixPath(name) for name in names]
    paths = [path for path in paths if not any(map(is_project_folder, path.parts[:-1]))]
    homes = {PurePosixPath(), PurePosixPath(NAMED_TEMPLATES)} | {path.parent for path in paths if _is_of_a_model(path)}

    def is_read(path: PurePosixPath) -> bool:
        if _is_inert(path.name):
            return False
        if path.suffix == ".py":
            return has_own_code or (path.parent in homes and bool(_MODEL_CODE.fullmatch(path.stem)))
        return path.parent in homes

    return sorted(str(path) for path in paths if is_read(path))


def _is_inert(name: str) -> bool:
    if name.startswith(".") or _OF_A_TRAINER.fullmatch(name):
        return True
    return bool(_PROSE_AND_MEDIA.search(name) or _OF_A_PROJECT.search(name))


def _is_of_a_model(path: PurePosixPath) -> bool:
    if _is_inert(path.name):
        return False
    if WEIGHTS.search(path.name) or (path.suffix == ".py" and path.stem.startswith("encoding")):
        return True
    return any(map(path.match, (*SMALL_FILES, *GGUFS, "*config.json")))
