"""A model's weights: whether to load them, and the loaded model."""

from collections.abc import Callable
from contextlib import suppress

from pytest_tokcheck.backends import torch_model
from pytest_tokcheck.backends.extras import need
from pytest_tokcheck.errors import Skip
from pytest_tokcheck.model.config import Kind
from pytest_tokcheck.model.folder import Folder
from pytest_tokcheck.model.tensors import Tensors, require_real_file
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
    def __init__(
        self, folder: Folder, kind: Kind, options: Options, *, base: Folder | None = None, tokens: int = 0
    ) -> None:
        """With `base`, `folder` is an adapter, and `tokens` is the size of its vocabulary."""
        self._tokens = tokens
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
                self._loaded = Skip(str(skip))  # Its traceback would hold what was loaded so far.
        if isinstance(self._loaded, Skip):
            raise self._loaded.with_traceback(None)
        return self._loaded

    def close(self) -> None:
        loaded, self._loaded = self._loaded, None
        if isinstance(loaded, torch_model.TorchModel):
            loaded.native = None
            torch_model.free_memory()

    def choose_device(self) -> str:
        """Raises Skip if the weights are not to be loaded."""
        options = self._options
        if options.generate == "never":
            raise Skip("generation is turned off: pass --tokcheck-generate auto")
        need("torch", "generate")
        need("psutil", "generate")
        if self.adapter:
            need("peft", "generate")
        device = torch_model.choose_device(options.device)
        for folder, name in self.files:
            if not folder.repo:
                require_real_file(folder, name)
        self._test_fit(device)
        return device

    def _load(self, progress: Callable[[str], None]) -> torch_model.TorchModel:
        device = self.choose_device()
        for folder, name in self.files:
            if folder.repo and not folder.repo.cached(name):
                progress(f"downloading {name}")
                folder.repo.download(name, progress=True)
        progress(f"loading the weights on {device}")
        config = self.full.json("config.json")
        loaded = torch_model.load(
            self.full.root,
            device=device,
            saved_as=config.get("dtype") or config.get("torch_dtype"),
            seq2seq=self._kind == "seq2seq",
            trust_remote_code=self._options.trust_remote_code,
        )
        if self.adapter:
            rows = max(self._tokens, loaded.rows)
            with suppress(Skip):
                saved = Tensors(self.adapter, adapter=True)
                rows = table.shape[0] if (table := saved.embeddings or saved.head) else rows
            loaded.add_adapter(self.adapter.root, rows)
        return loaded

    def _test_fit(self, device: str) -> None:
        insists = self._options.generate == "always"
        total = to_fetch = 0
        for folder, name in self.files:
            size = folder.repo.size(name) if folder.repo else (folder.root / name).stat().st_size
            if size is None and not insists:
                raise Skip(f"the size of the weights is unknown: to download them, {_INSIST}")
            total += size or 0
            to_fetch += (size or 0) if folder.repo and not folder.repo.cached(name) else 0
            if to_fetch > MAX_UNASKED_DOWNLOAD and not insists:
                raise Skip(f"the weights are a download of over {MAX_UNASKED_DOWNLOAD // GIB} GiB: {_INSIST}")
        if self._loaded is None and total > (room := torch_model.room_on(device)):
            raise Skip(f"{total / GIB:.1f} GiB of weights do not fit on {device}, which has room for {room / GIB:.1f}")
        if device == "cpu" and total > MAX_UNASKED_ON_CPU and not insists:
            raise Skip(f"{total / GIB:.1f} GiB of weights would take minutes on a CPU: {_INSIST}")
