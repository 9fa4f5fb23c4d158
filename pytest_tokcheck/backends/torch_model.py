"""Run a model with torch: load it on a device, generate in batches, and read next-token probabilities."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pytest_tokcheck.backends.loader import quiet
from pytest_tokcheck.errors import Skip, first_line

_HEADROOM = 0.8  # The rest of a device's free memory is for activations and the cache.


def choose_device(wanted: str) -> str:
    import torch

    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if wanted == "auto":
        return next(name for name, there in available.items() if there)
    kind, _, index = wanted.partition(":")
    if not available[kind] or (index and int(index) >= torch.cuda.device_count()):
        raise Skip(f"torch finds no device {wanted}: pass --tokcheck-device auto")
    return wanted


def room_on(device: str) -> int:
    """How many bytes of weights fit on a GPU."""
    import torch

    free = torch.mps.recommended_max_memory() if device == "mps" else torch.cuda.mem_get_info(device)[0]
    return int(free * _HEADROOM)


@contextmanager
def _working(device: str) -> Iterator[None]:
    import torch

    try:
        with quiet(), torch.no_grad():
            yield
    except (torch.OutOfMemoryError, MemoryError):
        raise Skip(f"{device} ran out of memory: free some, or choose another --tokcheck-device") from None


def load(folder: Path, adapter: Path | None, *, device: str, seq2seq: bool, trust_remote_code: bool) -> "TorchModel":
    import torch

    with _working(device):
        import transformers

        # Half precision is slow on most CPUs. On a GPU, the type that the weights were saved in is the safe one.
        options = {"dtype": torch.float32 if device == "cpu" else "auto", "trust_remote_code": trust_remote_code}
        names = ["AutoModelForSeq2SeqLM"] if seq2seq else ["AutoModelForCausalLM", "AutoModelForImageTextToText"]
        failures = []
        for name in names:
            try:
                model = getattr(transformers, name).from_pretrained(folder, **options)
                break
            except (torch.OutOfMemoryError, MemoryError):
                raise
            except Exception as error:
                failures.append(first_line(error))
        else:
            raise Skip(f"transformers cannot load the weights as a text generator: {failures[0][:160]}")
        if adapter:
            from peft import PeftModel

            model = PeftModel.from_pretrained(model, adapter)
        return TorchModel(model.to(device).eval(), device, seq2seq)


class TorchModel:
    def __init__(self, native: Any, device: str, seq2seq: bool) -> None:
        self.native = native
        self.device = device
        self.seq2seq = seq2seq

    def close(self) -> None:
        import torch

        self.native = None
        gc.collect()
        if self.device.startswith("cuda"):
            torch.cuda.empty_cache()

    def generate(
        self, prompts: Sequence[Sequence[int]], limit: int, stop_ids: Sequence[int], seed: int | None = None
    ) -> list[list[int]]:
        """Each prompt's new ids, up to and with its stop id. Greedy, unless there is a seed to sample with."""
        import torch

        sampling = {"temperature": 0.7, "top_p": 0.9} if seed is not None else {}
        with _working(self.device), torch.random.fork_rng():
            torch.manual_seed(seed or 0)
            batch = self._padded(prompts, left=not self.seq2seq)
            output = self.native.generate(
                **batch,
                max_new_tokens=limit,
                min_length=0,
                do_sample=seed is not None,
                num_beams=1,
                num_return_sequences=1,
                eos_token_id=list(stop_ids) or None,
                forced_eos_token_id=None,
                pad_token_id=stop_ids[0] if stop_ids else 0,
                stop_strings=None,
                return_dict_in_generate=False,
                **sampling,
            )
        replies = output[:, 1 if self.seq2seq else batch["input_ids"].shape[1] :].tolist()
        return [ids[: next((n + 1 for n, new in enumerate(ids) if new in stop_ids), len(ids))] for ids in replies]

    def next_token(self, prompts: Sequence[Sequence[int]], replies: Sequence[Sequence[int]]) -> Any:
        """The probability of every id after each prompt and reply, as a NumPy array with a row for each."""
        import torch

        with _working(self.device):
            if self.seq2seq:
                start = self.native.generation_config.decoder_start_token_id
                sequences = [[start, *reply] for reply in replies]
                batch = self._padded(prompts) | {"decoder_input_ids": self._padded(sequences)["input_ids"]}
            else:
                sequences = [[*prompt, *reply] for prompt, reply in zip(prompts, replies, strict=True)]
                batch = self._padded(sequences)
            ends = torch.tensor([len(sequence) - 1 for sequence in sequences], device=self.device)
            logits = self.native(**batch).logits[torch.arange(len(sequences), device=self.device), ends]
            return logits.float().softmax(-1).cpu().numpy()

    def _padded(self, sequences: Sequence[Sequence[int]], left: bool = False) -> dict[str, Any]:
        import torch

        width = max(map(len, sequences))

        def pad(row: Sequence[int]) -> list[int]:
            return [0] * (width - len(row)) + list(row) if left else list(row) + [0] * (width - len(row))

        return {
            "input_ids": torch.tensor([pad(row) for row in sequences], device=self.device),
            "attention_mask": torch.tensor([pad([1] * len(row)) for row in sequences], device=self.device),
        }
