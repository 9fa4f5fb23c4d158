"""Where weights go. The tests marked `cuda` need a GPU, and no network: `pytest -m cuda tests/test_devices.py`."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from pytest_tokcheck.backends import devices
from pytest_tokcheck.core.errors import Skip
from support.models import CHATML, ModelFolder
from support.running import problems, run_check, run_checks
from support.scripted import ids_of, script_weights
from zoo.weights import adapt

GIB = 2**30


@pytest.fixture
def gpus(monkeypatch):
    """A T4 and an H100, where torch asks the driver. Its own functions above that are the real ones."""
    cards = [SimpleNamespace(major=7, minor=5, free=10 * GIB), SimpleNamespace(major=9, minor=0, free=70 * GIB)]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index=None: cards[index or 0])
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index=None: (cards[index or 0].free, 0))


@pytest.mark.usefixtures("gpus")
def test_the_dtype_follows_the_chosen_device():
    chosen = [devices.choose_dtype(device, "bfloat16") for device in ("cpu", "cuda", "cuda:1")]
    assert chosen == ["float32", "float16", "auto"]


@pytest.mark.usefixtures("gpus")
@pytest.mark.parametrize(
    ("device", "method", "factor"),
    [
        ("cuda", None, 1),
        ("cpu", None, 2),
        ("cuda", "fp8", 2),
        ("cuda:1", "fp8", 1),
        ("cpu", "fp8", 4),
        ("cuda:1", "mxfp4", 4),
    ],
)
def test_weights_that_are_unpacked_count_as_unpacked(device, method, factor):
    assert devices.size_when_loaded(device, GIB, {"quantization_config": {"quant_method": method}}) == factor * GIB


@pytest.mark.usefixtures("gpus")
def test_a_large_model_is_spread_unless_one_gpu_is_named():
    assert devices.place("cuda", 7 * GIB) == devices.Placement("cuda")
    assert devices.place("cuda", 60 * GIB).room == {0: 8 * GIB, 1: 56 * GIB}
    for device, size, where in (("cuda:1", 60, "cuda:1"), ("cuda", 65, "2 GPUs")):
        with pytest.raises(Skip, match=f"do not fit on {where}"):
            devices.place(device, size * GIB)


@pytest.fixture
def model(tmp_path):
    """A byte-level tokenizer without merges, and weights that answer "ok"."""
    tokens = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(tokens[:3])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=tokens[2], chat_template=CHATML)
    tokenizer.save_pretrained(tmp_path / "model")
    folder, ids = ModelFolder(tmp_path / "model", "smollm"), {"bos_token_id": 1, "eos_token_id": 2}
    folder.edit("tokenizer_config.json", added_tokens_decoder={})
    folder.write("config.json", {"vocab_size": len(tokens), **ids}).write("generation_config.json", ids)
    return script_weights(folder, ids_of(folder, "ok"), then=2, ends_after=ids_of(folder, "."))


# On a CPU too, so that the tests themselves are known to be right where there is no GPU.
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


@on_each_device
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_weights_are_judged_and_leave_nothing_behind(model, device, dtype):
    states = torch.cuda.get_rng_state if device == "cuda" else torch.get_rng_state
    before = states()
    results = run_checks(model.edit("config.json", dtype=dtype), "generate.*", device=device, profile="nightly")
    assert (problems(results), results["generate.stops"].outcome) == ("", "pass")
    assert torch.equal(before, states())
    assert torch.cuda.memory_allocated() < 64 * 2**20
    assert run_check(script_weights(model, ids_of(model, "abc")), "generate.stops", device=device).outcome == "fail"


@on_each_device
def test_an_adapter_loads(model, device):
    assert run_check(adapt(model, ["embed_tokens", "lm_head"]), "generate.stops", device=device).outcome == "pass"


@pytest.mark.cuda
def test_weights_spread_over_gpus_give_the_same_verdict(model, monkeypatch):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    size = (model.path / "model.safetensors").stat().st_size
    monkeypatch.setattr(devices, "room_on", lambda _: int(size * 0.9))
    assert run_check(model, "generate.stops", device="cuda").outcome == "pass"


def test_an_overflow_in_float16_is_no_finding(model, monkeypatch):
    path = model.path / "model.safetensors"
    save_file({name: t * 1e6 if "lm_head" in name else t for name, t in load_file(path).items()}, path)
    assert run_check(model, "generate.stops").outcome == "pass"
    monkeypatch.setattr("pytest_tokcheck.backends.torch_model.choose_dtype", lambda *_: "float16")
    result = run_check(model, "generate.stops")
    assert (result.outcome, "overflow in float16" in result.reason) == ("skip", True)
