"""What from_pretrained() would make of the stored tensors, asked with their names and shapes alone."""

import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from pytest_tokcheck.backends.loader import quiet
from pytest_tokcheck.consumers.controls import Change, Configs, values_in
from pytest_tokcheck.consumers.model_class import CONFIG, ModelClass, resolved
from pytest_tokcheck.core.display import common_end_length
from pytest_tokcheck.core.errors import Skip, first_line
from pytest_tokcheck.files.folder import Folder
from pytest_tokcheck.files.tensors import DamagedWeights, StoredTensors, require_real_file

Shape = tuple[int, ...]
_ANY_SHAPE = (12, 12)
_PACKED = re.compile(r"qweight|weight_packed|weight_scale|scale_inv|absmax|\.SCB$|_blocks$|[._]scales$|W_q$|\.trellis$")
_PLAIN_TYPES = ("F64", "F32", "F16", "BF16", "float")


@dataclass(frozen=True)
class Stored:
    shapes: Mapping[str, Shape | None]  # None where only an index is there
    is_quantized: bool
    is_for_mlx: bool = False


@dataclass(frozen=True)
class Misfit:
    missing: list[str]
    ignored: list[str]
    mismatched: dict[str, tuple[Shape, Shape]]  # stored, and wanted

    def __bool__(self) -> bool:
        return bool(self.missing or self.ignored or self.mismatched)

    @property
    def renaming(self) -> tuple[str, str] | None:
        """An ignored tensor, and the missing one that it most looks like, if they differ in a wrapper's name."""
        for wanted in (*self.missing[:3], *self.missing[-1:]) if self.ignored else ():
            stored = max(self.ignored, key=lambda name: _likeness(name.split("."), wanted.split(".")))
            lacking = set(wanted.split(".")) - set(stored.split("."))
            if len(lacking) <= wanted.count(".") // 4:
                return stored, wanted
        return None


def _likeness(first: list[str], second: list[str]) -> tuple[int, int]:
    return len(set(first) & set(second)), common_end_length(first, second)


def stored_in(folder: Folder, *, adapter: bool = False) -> Stored:
    try:
        tensors = StoredTensors(folder, adapter=adapter)
        with ThreadPoolExecutor(8) as pool:  # Each shard on the Hub takes two requests.
            list(pool.map(tensors.get, tensors.one_of_each_file))
        found = [tensor for name in tensors.names if (tensor := tensors.get(name))]
        types = {tensor.dtype for tensor in found if len(tensor.shape) > 1 and "weight" in tensor.name}
        shapes = {tensor.name: tensor.shape for tensor in found}
        return Stored(shapes, _is_packed(shapes) or not types <= set(_PLAIN_TYPES), tensors.format == "mlx")
    except DamagedWeights as damage:
        raise Skip(f"{damage}: see generate.shapes") from None
    except Skip:
        pickles = folder.matching("adapter_model.bin" if adapter else "pytorch_model*.bin")
        if pickles and not folder.repo:
            return _in_pickles(folder, pickles)
        indexes = () if adapter else folder.matching("model.safetensors.index.json", "pytorch_model.bin.index.json")
        if not indexes or not isinstance(names := folder.json(indexes[0]).get("weight_map"), dict):
            raise
        return Stored(dict.fromkeys(names), _is_packed(names))


def _is_packed(names: Mapping[str, Any]) -> bool:
    return any(map(_PACKED.search, names))


def _in_pickles(folder: Folder, files: list[str]) -> Stored:
    import torch

    shapes: dict[str, Shape] = {}
    for file in files:
        require_real_file(folder, file)
        try:
            tensors = torch.load(folder.root / file, map_location="meta", weights_only=True)
            shapes |= {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        except Exception as error:
            raise Skip(f"{file} cannot be read as plain tensors ({first_line(error)[:100]})") from None
    return Stored(shapes, _is_packed(shapes))


def misfit(model_class: ModelClass, configs: Configs, stored: Stored) -> Misfit:
    """Quantized tensors have names and shapes of their own, so of those only the modules are compared."""
    import torch

    config = resolved({CONFIG: {key: value for key, value in configs[CONFIG].items() if key != "quantization_config"}})
    shapes = _unpacked(stored.shapes) if stored.is_quantized else stored.shapes
    state = {name: torch.empty(_ANY_SHAPE if shape is None else shape, device="meta") for name, shape in shapes.items()}
    with quiet():
        native, report = model_class.pick(config).from_pretrained(
            None,
            config=config,
            state_dict=state,
            device_map="meta",
            use_kernels=False,  # They come from the Hub.
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    mismatched = {name: (tuple(ours), tuple(theirs)) for name, ours, theirs in sorted(report["mismatched_keys"])}
    missing = set(report["missing_keys"]) - mismatched.keys()
    if native.base_model is native:  # Few that use a bare encoder use its pooler.
        missing = {name for name in missing if not name.startswith("pooler.")}
    ignored = [] if stored.is_quantized else report["unexpected_keys"]
    return Misfit(sorted(missing), sorted(ignored), {} if None in shapes.values() else mismatched)


def _unpacked(shapes: Mapping[str, Shape | None]) -> dict[str, Shape | None]:
    names = (re.sub(r"\.(qweight|weight_packed|W_q|trellis)$", ".weight", name) for name in shapes)
    return dict.fromkeys(name for each in names if not _PACKED.search(name := each.removesuffix("_blocks")))


def likely_changes(model_class: ModelClass, found: Misfit) -> Iterator[Change]:
    """Values of the config under which the class might have the stored tensors."""
    values = dict(values_in(model_class.native.config.to_dict()))
    values = {path: value for path, value in values.items() if "label" not in str(path[:-1])}
    numbers = {path: value for path, value in values.items() if type(value) is int and value > 0}
    pairs = (pair for ours, theirs in found.mismatched.values() for pair in zip(ours, theirs, strict=False))
    sizes = list(dict.fromkeys((ours, theirs) for ours, theirs in pairs if ours != theirs and ours and theirs))[:3]
    scaled = [
        (number != theirs, path, number * ours // theirs)
        for ours, theirs in sizes
        for path, number in numbers.items()
        if theirs % number == 0 and number * ours % theirs == 0 and not path[-1].endswith("_id")
    ]
    for ours, theirs in sizes:
        if theirs == getattr(model_class.native.config, "num_labels", None):
            yield Change(CONFIG, ("id2label",), {str(n): f"LABEL_{n}" for n in range(ours)})
    yield from (Change(CONFIG, path, number) for _, path, number in sorted(scaled)[:12])
    for names, step in ((found.missing, 0), (found.ignored, 1)):
        if indexes := [int(match[1]) for name in names if (match := re.search(r"\.(\d+)\.", name))]:
            depth = max(indexes) + 1 if step else min(indexes)
            depths = [path for path in numbers if re.search("layers?$|depth$", path[-1]) and depth]
            yield from (Change(CONFIG, path, depth) for path in depths if numbers[path] != depth)
    if not found.mismatched:
        words = set(re.findall("[a-z]+", " ".join((*found.missing, *found.ignored)))) | {"tie"}
        switches = {path: value for path, value in values.items() if type(value) is bool}
        yield from (Change(CONFIG, path, not on) for path, on in switches.items() if words & set(path[-1].split("_")))
