"""A model's weights: whether to load them, and the loaded model."""

from collections.abc import Callable
from contextlib import suppress

from pytest_tokcheck.backends import devices, torch_model
from pytest_tokcheck.backends.extras import need
from pytest_tokcheck.backends.hub import MAX_UNASKED_DOWNLOAD
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.core.lazy import lazy
from pytest_tokcheck.files.folder import Folder
from pytest_tokcheck.files.model_files import Files
from pytest_tokcheck.files.tensors import StoredTensors, Tensors, require_real_file
from pytest_tokcheck.tokenizing.tokenizer import Tokenizer

GIB = 2**30
MAX_UNASKED_ON_CPU = 2 * GIB  # of files. More would take minutes.
TURNED_OFF = "generation is turned off: pass --tokcheck-generate auto"
_INSIST = "pass --tokcheck-generate always"


def has_weights(folder: Folder) -> bool:
    return bool(_weight_files(folder) or _adapter_files(folder))


def _weight_files(folder: Folder) -> list[str]:
    return folder.matching("model*.safetensors") or folder.matching("pytorch_model*.bin")


def _adapter_files(folder: Folder) -> list[str]:
    return folder.matching("adapter_model.safetensors") or folder.matching("adapter_model.bin")


class Weights:
    def __init__(self, files: Files, tokenizer: Tokenizer) -> None:
        self._files = files
        self._tokenizer = tokenizer
        self._options = files.options
        self._loaded: torch_model.TorchModel | Skip | None = None

    @lazy
    def tensors(self) -> Tensors:
        """An adapter's are those of its base."""
        return StoredTensors(self._full)

    @property
    def _full(self) -> Folder:
        return self._files.base.folder if self._files.is_adapter else self._files.folder

    def require_present(self) -> None:
        files = self._files
        if files.is_bare_template:
            self._tokenizer.load()  # says what is missing
        if not _weight_files(self._full) or "config.json" not in self._full:
            if files.gguf:
                raise Skip("a GGUF's weights are checked through a server: pass --tokcheck-endpoint llamacpp=URL")
            if files.source.served:
                raise Skip("the weights: name the model's folder too")
            if files.source.objects:
                raise Skip("the weights: pass weights=MODEL")
            raise Skip("the base has no weights" if files.is_adapter else "the folder has no weights")
        if files.is_adapter and not _adapter_files(files.folder):
            raise Skip("the adapter folder has no weights")

    @property
    def _parts(self) -> list[tuple[Folder, str]]:
        own = self._files.folder
        adapter = [(own, name) for name in _adapter_files(own)] if self._files.is_adapter else []
        return [*((self._full, name) for name in _weight_files(self._full)), *adapter]

    def load(self, progress: Callable[[str], None]) -> torch_model.TorchModel:
        if self._loaded is None:
            try:
                self._loaded = self._load(progress)
            except Skip as skip:
                self._loaded = Skip(str(skip))  # Its traceback would hold what was loaded so far.
        if isinstance(self._loaded, Skip):
            raise self._loaded.with_traceback(None)
        return self._loaded

    def close(self) -> None:
        loaded, self._loaded = self._loaded, None
        if isinstance(loaded, torch_model.TorchModel):
            loaded.native = None
            torch_model.free_memory()

    def place(self) -> devices.Placement:
        """Raises Skip if the weights are not to be loaded."""
        self.require_present()
        if self._options.generate == "never":
            raise Skip(TURNED_OFF)
        return self._place()

    def _place(self) -> devices.Placement:
        need("torch", "generate")
        need("psutil", "generate")
        need("accelerate", "generate")
        if self._files.is_adapter:
            need("peft", "generate")
        device = devices.choose_device(self._options.device)
        for folder, name in self._parts:
            if not folder.repo:
                require_real_file(folder, name)
        return self._fit(device)

    def _load(self, progress: Callable[[str], None]) -> torch_model.TorchModel:
        placement = self.place()
        for folder, name in self._parts:
            if folder.repo and not folder.repo.cached(name):
                progress(f"downloading {name}")
                folder.repo.download(name, progress=True)
        progress(f"loading the weights on {placement}")
        config = self._full.json("config.json")
        return torch_model.load(
            self._full.root,
            placement,
            saved_as=config.get("dtype") or config.get("torch_dtype"),
            seq2seq=self._files.config.declared_kind == "seq2seq",
            trust_remote_code=self._options.trust_remote_code,
            adapter=self._adapter() if self._files.is_adapter else None,
        )

    def _adapter(self) -> torch_model.Adapter:
        table = None
        with suppress(Skip):
            saved = StoredTensors(self._files.folder, adapter=True)
            table = saved.embeddings or saved.head
        return torch_model.Adapter(
            self._files.folder.root, table.shape[0] if table else None, self._tokenizer.view.size
        )

    def _fit(self, device: str) -> devices.Placement:
        insists = self._options.generate == "always"
        total = to_fetch = 0
        for folder, name in self._parts:
            size = folder.repo.size(name) if folder.repo else (folder.root / name).stat().st_size
            if size is None and not insists:
                raise Skip(f"the size of the weights is unknown: to download them, {_INSIST}")
            total += size or 0
            to_fetch += (size or 0) if folder.repo and not folder.repo.cached(name) else 0
            if to_fetch > MAX_UNASKED_DOWNLOAD and not insists:
                raise Skip(f"the weights are a download of over {MAX_UNASKED_DOWNLOAD // GIB} GiB: {_INSIST}")
        size = devices.size_when_loaded(device, total, self._full.json("config.json"))
        placement = devices.place(device, size) if self._loaded is None else devices.Placement(device)
        if device == "cpu" and total > MAX_UNASKED_ON_CPU and not insists:
            raise Skip(f"{total / GIB:.1f} GiB of weights would take minutes on a CPU: {_INSIST}")
        return placement
