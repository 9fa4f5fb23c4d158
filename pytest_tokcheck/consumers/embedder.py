"""sentence-transformers, on a folder whose transformer has no weights."""

from pathlib import Path
from typing import Any

from pytest_tokcheck.backends.extras import need
from pytest_tokcheck.backends.loader import quiet
from pytest_tokcheck.consumers.batches import PAIR, TEXTS
from pytest_tokcheck.consumers.controls import Configs, values_in
from pytest_tokcheck.consumers.model_class import EMBEDDER_SETTINGS, model_class_of, running, write_configs
from pytest_tokcheck.core.errors import Inapplicable, Skip
from pytest_tokcheck.files.folder import Folder
from pytest_tokcheck.model.model import Model

_CLASSES = ("SentenceTransformer", "CrossEncoder", "SparseEncoder")
LONGEST = 2100  # tokens
_MOST_BYTES = 2**27  # of a further module's weights, to be downloaded unasked


class SentenceModel:
    def __init__(self, model: Model) -> None:
        self._folder = folder = model.files.given
        embedder, settings = model.files.embedder, folder.json(EMBEDDER_SETTINGS)
        is_reranker = model.files.card.get("pipeline_tag") == "text-ranking" and model.kind == "encoder"
        if not (embedder or settings or is_reranker):
            raise Inapplicable("the model is no embedder or reranker of sentence-transformers")
        need("sentence_transformers", "embed")
        if model.files.is_adapter or model.files.folder is not folder:
            raise Skip("a dry run takes only an embedder with one whole transformer, at the top of its folder")
        self.model_class = model_class_of(model)
        self.model_class.native  # noqa: B018
        self.kind = settings.get("model_type") or ("SentenceTransformer" if embedder else "CrossEncoder")
        self._parts = {path: _part(folder, path) for path in (embedder.later_paths if embedder else ())}
        own = {name: folder.json(name) for name in folder.matching(EMBEDDER_SETTINGS, "sentence_*_config.json")}
        own |= {f"{path}/config.json": part.json("config.json") for path, part in self._parts.items() if part.names}
        self.files = list(own)
        self.configs: Configs = {**self.model_class.configs, **own}
        classes = [value for content in own.values() for path, value in values_in(content) if "activation" in path[-1]]
        is_foreign = any(isinstance(name, str) and not name.startswith("torch.nn.") for name in classes)
        if is_foreign or self.kind not in _CLASSES or (embedder and embedder.has_own_code):
            raise Skip("the embedder has modules in its own code, which a dry run does not run")

    def load(self, configs: Configs, *, bare: bool = False) -> Any:
        """`bare`: as a plain transformer, without the files of sentence-transformers."""
        import sentence_transformers
        import torch

        from pytest_tokcheck.backends import hollow

        with self._folder.scratch_copy() as scratch:
            for index in scratch.glob("*.index.json"):
                index.unlink()
            write_configs(configs, scratch)
            self._link_weights(scratch)
            for name in ("modules.json", *self.files) if bare else ():
                (scratch / name).unlink(missing_ok=True)
            torch.save({"none": torch.zeros(1)}, scratch / "pytorch_model.bin")
            of_model = {"dtype": torch.float32, "use_kernels": False}
            options = {"device": "cpu", "local_files_only": True, "model_kwargs": of_model}
            with quiet(), hollow.building():
                return hollow.empty_out(getattr(sentence_transformers, self.kind)(str(scratch), **options))

    def _link_weights(self, scratch: Path) -> None:
        for path, part in self._parts.items():
            for name in part.matching("model.safetensors", "pytorch_model.bin")[:1]:
                if part.repo and not part.repo.cached(name):
                    if (part.repo.size(name) or _MOST_BYTES) >= _MOST_BYTES:
                        raise Skip(f"{path}/{name} is too large to download unasked")
                    part.repo.download(name)
                (scratch / path).mkdir(parents=True, exist_ok=True)
                (scratch / path / name).symlink_to((part.root / name).absolute())

    @staticmethod
    def stated_width(loaded: Any) -> int | None:
        width: int | None = getattr(loaded, "get_embedding_dimension", loaded.get_sentence_embedding_dimension)()
        return width

    def take_long_text(self, loaded: Any) -> None:
        """Longer than the model's limit, if that is within reach."""
        if self.kind == "SentenceTransformer" and (loaded.max_seq_length or 0) <= LONGEST:
            with running(loaded):
                loaded.encode(["word " * LONGEST], show_progress_bar=False)

    def vectors(self, loaded: Any) -> tuple[Any, Any]:
        """Of the first text alone, and of all in one batch."""
        import torch

        is_reranker = self.kind == "CrossEncoder"
        texts = [PAIR, TEXTS] if is_reranker else list(TEXTS)
        with running(loaded):
            run = loaded.predict if is_reranker else loaded.encode
            alone, batch = (run(each, show_progress_bar=False, convert_to_tensor=True) for each in (texts[:1], texts))
        return torch.as_tensor(alone).to_dense()[0].float(), torch.as_tensor(batch).to_dense().float()


def _part(folder: Folder, path: str) -> Folder:
    """A module without settings leaves an empty folder, which git does not keep."""
    exists = any(name.startswith(f"{path}/") for name in folder.names) if folder.repo else (folder.root / path).is_dir()
    return folder.subfolder(path) if exists else Folder(folder.root / path, ())
