"""Run a model with torch: load it on a device, generate in batches, and read next-token probabilities."""

import gc
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from pytest_tokcheck.backends.devices import Placement, choose_dtype, is_out_of_memory
from pytest_tokcheck.backends.loader import quiet
from pytest_tokcheck.core.errors import Skip, first_line
from pytest_tokcheck.core.process import is_only_thread

_CANNOT_LOAD = "transformers cannot load the weights as a text generator: "
_MOST_LOGITS = 2**27
Batch = Sequence[Sequence[int]]


class Scored(NamedTuple):
    """For each id of a text but the first."""

    logs: list[float]  # its log-probability
    likeliest: list[int]  # the id that the model expects there


class Adapter(NamedTuple):
    folder: Path
    rows: int | None  # of the embedding table that it saves
    tokens: int  # of its tokenizer


@contextmanager
def _working(device: str) -> Iterator[None]:
    import torch

    try:
        with quiet(), torch.no_grad():
            yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise Skip(f"{device} ran out of memory: free some, or choose another --tokcheck-device") from None


def own_random_state(device: str) -> Any:
    """Loading draws random numbers. Without a list of devices, torch would start every GPU to save its state."""
    import torch

    if not is_only_thread():  # Another would get the same numbers twice.
        return nullcontext()
    where = torch.device(device)
    if where.type == "cpu":
        return torch.random.fork_rng([])
    current = torch.cuda.current_device() if where.type == "cuda" else 0
    return torch.random.fork_rng([current if where.index is None else where.index], device_type=where.type)


class _Sampler:
    """A logits processor with a generator of its own, where generate() would draw from the process's."""

    def __init__(self, seed: int) -> None:
        import torch
        from transformers import TemperatureLogitsWarper, TopPLogitsWarper

        self._generator = torch.Generator().manual_seed(seed % 2**63)
        self._warpers = TemperatureLogitsWarper(0.7), TopPLogitsWarper(0.9)

    def __call__(self, ids: Any, scores: Any) -> Any:
        import torch

        for warp in self._warpers:
            scores = warp(ids, scores)
        chances = scores.float().softmax(-1).nan_to_num(1.0).cpu()
        picked = torch.multinomial(chances, 1, generator=self._generator).to(scores.device)
        return torch.full_like(scores, -torch.inf).scatter(-1, picked, 0)


def _refuse_overflow(_module: Any, _inputs: Any, output: Any) -> None:
    """A forward hook, for weights that were trained in a type with a wider range than they run in."""
    if not output.logits.isfinite().all():
        raise Skip(
            "the weights overflow in float16, which stands in for bfloat16 on this GPU: "
            "use a newer GPU, or pass --tokcheck-device cpu"
        )


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    """A model in memory may be in the middle of training, with some of its modules frozen."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def load(
    folder: Path,
    placement: Placement,
    *,
    saved_as: str | None,
    seq2seq: bool,
    trust_remote_code: bool,
    adapter: Adapter | None,
) -> "TorchModel":
    """A model that takes images loads whole: its text-only class has other module names than an adapter may use."""
    device = placement.device
    with _working(device), own_random_state(device):
        import transformers

        options: dict[str, Any] = {"dtype": choose_dtype(device, saved_as), "trust_remote_code": trust_remote_code}
        if placement.room:
            options |= {"device_map": "auto", "max_memory": dict(placement.room)}
        elif device != "cpu":
            options["device_map"] = device  # without a copy in main memory first
        failures = []
        for name in ["AutoModelForSeq2SeqLM"] if seq2seq else ["AutoModelForImageTextToText", "AutoModelForCausalLM"]:
            try:
                model = getattr(transformers, name).from_pretrained(folder, **options)
                if options["dtype"] == "float16":
                    model.register_forward_hook(_refuse_overflow)
                return TorchModel((_adapted(model, adapter) if adapter else model).eval(), seq2seq)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                failures.append(str(error) if isinstance(error, Skip) else _CANNOT_LOAD + first_line(error)[:160])
            model = None
            free_memory()
        raise Skip(min(failures, key=lambda failure: "Unrecognized configuration class" in failure))


def _adapted(model: Any, adapter: Adapter) -> Any:
    from peft import PeftModel

    rows = model.get_input_embeddings().weight.shape[0]
    if (wanted := adapter.rows or max(adapter.tokens, rows)) != rows:
        model.resize_token_embeddings(wanted, mean_resizing=False)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*missing adapter keys")  # The base alone would be checked.
            # Without a device, PEFT reads the file onto the first GPU.
            return PeftModel.from_pretrained(model, adapter.folder, torch_device="cpu")
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise Skip(f"peft cannot load the adapter on its base: {first_line(error)[:160]}") from None


def free_memory() -> None:
    import torch

    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
    elif torch.backends.mps.is_available():
        torch.mps.empty_cache()


class TorchModel:
    def __init__(self, native: Any, seq2seq: bool) -> None:
        self.native = native
        self.device = str(native.get_input_embeddings().weight.device)
        self.seq2seq = seq2seq

    @property
    def rows(self) -> int:
        return int(self.native.get_input_embeddings().weight.shape[0])

    def generate(
        self, prompts: Batch, limit: int, stop_ids: Sequence[int], seed: int | None = None, *, pad_left: bool = True
    ) -> list[list[int]]:
        """Each prompt's new ids, up to and with its stop id. Greedy, unless there is a seed to sample with."""
        return self._generate(self._padded(prompts, pad_left and not self.seq2seq), limit, stop_ids, seed)[0]

    def score(self, texts: Batch) -> list[Scored]:
        """Texts of like length go together, in batches whose logits take at most half a gigabyte."""
        if max(map(max, texts)) >= self.rows:
            raise Skip("the prompts hold ids beyond the embeddings: see files.embeddings")
        waiting, found = sorted(range(len(texts)), key=lambda n: -len(texts[n])), {}
        while waiting:
            longest = len(texts[waiting[0]])
            alike = [n for n in waiting if len(texts[n]) * 4 >= longest * 3][
                : max(1, _MOST_LOGITS // (longest * self.rows))
            ]
            waiting, batch = waiting[len(alike) :], self._padded([texts[n] for n in alike])
            with _working(self.device), _evaluating(self.native):
                logits = self.native(**batch, use_cache=False).logits
                for n, ids, own in zip(alike, batch["input_ids"], logits, strict=True):
                    own = own[: len(texts[n]) - 1].float()
                    logs = own.gather(-1, ids[1 : len(texts[n]), None].to(own.device))[:, 0] - own.logsumexp(-1)
                    found[n] = Scored(logs.tolist(), own.argmax(-1).tolist())
        return [found[n] for n in range(len(texts))]

    def continue_after(
        self, prompts: Batch, texts: Batch, limit: int, stop_ids: Sequence[int]
    ) -> tuple[list[list[int]], list[Any]]:
        """The greedy continuation of each text, and the probability of every id at its first step.

        A causal model's texts hold their prompts.
        """
        if not self.seq2seq:
            return self._generate(self._padded(texts, left=True), limit, stop_ids, None, with_chances=True)
        start = self.native.generation_config.decoder_start_token_id
        singles = [
            self._generate(
                self._padded([prompt]) | {"decoder_input_ids": self._padded([[start, *text]])["input_ids"]},
                limit,
                stop_ids,
                None,
                with_chances=True,
            )
            for prompt, text in zip(prompts, texts, strict=True)
        ]
        return [ids[0] for ids, _ in singles], [chances[0] for _, chances in singles]

    def _generate(
        self, batch: dict[str, Any], limit: int, stop_ids: Sequence[int], seed: int | None, with_chances: bool = False
    ) -> tuple[list[list[int]], list[Any]]:

        with _working(self.device), _evaluating(self.native):
            output = self.native.generate(
                **batch,
                do_sample=False,
                logits_processor=[] if seed is None else [_Sampler(seed)],
                max_new_tokens=limit,
                eos_token_id=list(stop_ids) or None,
                pad_token_id=0,
                # The model's own settings for these would hide what the weights do.
                min_length=0,
                min_new_tokens=None,
                num_beams=1,
                num_return_sequences=1,
                forced_eos_token_id=None,
                suppress_tokens=None,
                stop_strings=None,
                use_cache=True,  # Trainers turn it off.
                return_dict_in_generate=True,
                output_logits=with_chances,
            )
            chances = list(output.logits[0].float().softmax(-1).cpu().numpy()) if with_chances else []
        given = batch.get("decoder_input_ids", [[0]]) if self.seq2seq else batch["input_ids"]
        replies = output.sequences[:, len(given[0]) :].tolist()
        return [
            ids[: next((n + 1 for n, new in enumerate(ids) if new in stop_ids), len(ids))] for ids in replies
        ], chances

    def _padded(self, sequences: Batch, left: bool = False) -> dict[str, Any]:
        import torch

        width = max(map(len, sequences))

        def pad(row: Sequence[int]) -> list[int]:
            return [0] * (width - len(row)) + list(row) if left else list(row) + [0] * (width - len(row))

        return {
            "input_ids": torch.tensor([pad(row) for row in sequences], device=self.device),
            "attention_mask": torch.tensor([pad([1] * len(row)) for row in sequences], device=self.device),
        }
