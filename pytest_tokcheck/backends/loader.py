"""Load a tokenizer as transformers' users do."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pytest_tokcheck.core.errors import first_line


def transformers_version() -> str:
    return version("transformers")


@contextmanager
def quiet() -> Iterator[None]:
    """Keep transformers' advice and progress bars out of the findings."""
    unset = "TRANSFORMERS_NO_ADVISORY_WARNINGS" not in os.environ
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It misses torch aloud while being imported.
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
        if unset:
            del os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"]


def has_tokenizer_class(name: str) -> bool:
    with quiet():
        import transformers

        return any(hasattr(transformers, spelling) for spelling in (name, name.removesuffix("Fast")))


def is_mistral_common(tokenizer: Any) -> bool:
    """That class reads neither special tokens in text nor the template. The parity suite tests mistral-common."""
    return type(tokenizer).__name__.startswith("MistralCommon")


def load_tokenizer(location: str, revision: str | None, *, trust_remote_code: bool, skip_config: bool = False) -> Any:
    """`location` is a folder, or a Hub id whose files are cached: the id itself can decide the class."""
    with quiet():
        from transformers import AutoTokenizer, PretrainedConfig

        options: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
        if skip_config:
            options["config"] = PretrainedConfig()
        tokenizer = AutoTokenizer.from_pretrained(location, local_files_only=not trust_remote_code, **options)
        if is_mistral_common(tokenizer):
            from transformers import PreTrainedTokenizerFast

            tokenizer = PreTrainedTokenizerFast.from_pretrained(location, revision=revision, local_files_only=True)
        return tokenizer


def config_errors(folder: Path) -> set[str]:
    """What transformers raises for a folder's config.json and generation_config.json. No code of the model runs."""
    errors = set()
    with quiet():
        from transformers import AutoConfig, GenerationConfig

        for file, loader in (("config.json", AutoConfig), ("generation_config.json", GenerationConfig)):
            try:
                if (folder / file).exists():
                    loader.from_pretrained(folder, trust_remote_code=False)
            except Exception as error:
                errors.add(f"{file}: {first_line(error).replace(str(folder), '.')}")
    return errors


def default_stop_ids(folder: Path) -> list[int] | None:
    """What the config's class gives a config.json that names none. None if transformers has no such class."""
    with quiet():
        from transformers import AutoConfig, GenerationConfig

        try:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            ids = GenerationConfig.from_model_config(config).eos_token_id
        except Exception:
            return None
    return [] if ids is None else list(ids) if isinstance(ids, list | tuple) else [ids]


def generation_settings() -> frozenset[str]:
    """The names that generation_config.json may hold."""
    with quiet():
        from transformers import GenerationConfig

        return frozenset(GenerationConfig().to_dict())
