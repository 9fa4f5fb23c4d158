"""A model's weights: whether to load them, and the loaded model."""

from collections.abc import Callable

from pytest_tokcheck.backends import torch_model
from pytest_tokcheck.backends.extras import need
from pytest_tokcheck.errors import Skip
from pytest_tokcheck.model.config import Kind
from pytest_tokcheck.model.folder import Folder
from pytest_tokcheck.options import Options

GIB = 2**30
MAX_UNASKED_DOWNLOAD = 2 * GIB
MAX_UNASKED_ON_CPU = 2 * GIB  # of files. More would take minutes.
_INSIST = "pass --tokcheck-generate always"


def weight_files(folder: Folder) -> list[str]:
    return folder.matching("model*.safetensors") or folder.matching("pytorch_model*.bin")


def adapter_files(folder: Folder) -> list[str]:
    return folder.matching("adapter_model.safetensors") or folder.matching("adapter_model.bin")


class Weights:
    def __init__(self, folder: Folder, base: Folder | None, kind: Kind, options: Options) -> None:
        """With `base`, `folder` is an adapter."""
        self.full = base or folder
        self.adapter = folder if base else None
        self._kind = kind
        self._options = options
        self._loaded: torch_model.TorchModel | Skip | None = None
        self.files = [(self.full, name) for name in weight_files(self.full)]
        if not self.files or "config.json" not in self.full:
            raise Skip("the base has no weights" if base else "the folder has no weights")
        if self.adapter:
            if not adapter_files(self.adapter):
                raise Skip("the adapter folder has no weights")
            self.files += [(self.adapter, name) for name in adapter_files(self.adapter)]

    def load(self, progress: Callable[[str], None]) -> torch_model.TorchModel:
        if self._loaded is None:
            try:
                self._loaded = self._load(progress)
            except Skip as skip:
                self._loaded = skip
        if isinstance(self._loaded, Skip):
            raise self._loaded.with_traceback(None)
        return self._loaded

    def close(self) -> None:
        loaded, self._loaded = self._loaded, None
        if isinstance(loaded, torch_model.TorchModel):
            loaded.close()

    def choose_device(self) -> str:
        """Raises Skip if the weights are not to be loaded."""
        options = self._options
        if options.generate == "never":
            raise Skip("generation is turned off: pass --tokcheck-generate auto")
        need("torch", "generate")
        if self.adapter:
            need("peft", "generate")
        device = torch_model.choose_device(options.device)
        if options.generate == "auto":
            self._refuse_if_large(device)
        return device

    def _load(self, progress: Callable[[str], None]) -> torch_model.TorchModel:
        device = self.choose_device()
        for folder, name in self.files:
            if folder.repo and not folder.repo.cached(name):
                progress(f"downloading {name}")
                folder.repo.download(name, progress=True)
        progress(f"loading the weights on {device}")
        return torch_model.load(
            self.full.root,
            self.adapter.root if self.adapter else None,
            device=device,
            seq2seq=self._kind == "seq2seq",
            trust_remote_code=self._options.trust_remote_code,
        )

    def _refuse_if_large(self, device: str) -> None:
        total = to_fetch = 0
        for folder, name in self.files:
            size = folder.repo.size(name) if folder.repo else (folder.root / name).stat().st_size
            if size is None:
                raise Skip(f"the size of the weights is unknown: to download them, {_INSIST}")
            total += size
            to_fetch += size if folder.repo and not folder.repo.cached(name) else 0
            if to_fetch > MAX_UNASKED_DOWNLOAD:
                raise Skip(f"the weights are a download of over {MAX_UNASKED_DOWNLOAD // GIB} GiB: {_INSIST}")
        room = MAX_UNASKED_ON_CPU if device == "cpu" else torch_model.room_on(device)
        if total > room:
            raise Skip(f"{total / GIB:.1f} GiB of weights are too large for {device} ({room / GIB:.1f} GiB): {_INSIST}")
