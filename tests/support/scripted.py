"""Weights that say what a test chooses.

A one-layer Llama whose attention and MLP are zero is a table from the last token to the next.
"""

import torch
from transformers import LlamaConfig, LlamaForCausalLM


def script_weights(model, ids, *, then=None, ends_after=(), loops=False):
    """After any other token the model writes `ids`, which must all differ. After the last it writes `then`.

    It also writes `then` after each of `ends_after`; with `loops`, only there.
    """
    assert len(set(ids)) == len(ids)
    successors = dict(zip(ids, [*ids[1:], ids[0] if loops or not then else then], strict=True)) | dict.fromkeys(
        ends_after, then
    )
    config = model.read("config.json")
    width = 64
    shape = {"hidden_size": width, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    named = {key: config[key] for key in ("vocab_size", "bos_token_id", "eos_token_id")}
    llama = LlamaForCausalLM(LlamaConfig(**shape, **named, tie_word_embeddings=False, max_position_embeddings=8192))
    with torch.no_grad():
        for name, parameter in llama.named_parameters():
            parameter.fill_(1 if "norm" in name else 0)
        embeddings, head = llama.model.embed_tokens.weight, llama.lm_head.weight
        # The last columns lead nowhere. They only make every row different, as trained rows are.
        noise = torch.Generator().manual_seed(0)
        embeddings[:, 48:56] = torch.randn(len(embeddings), 8, generator=noise) / 10
        head[:, 56:] = torch.randn(len(head), 8, generator=noise)
        embeddings[:, 0] = 1
        head[ids[0], 0] = 5
        for column, (token, successor) in enumerate(successors.items(), start=1):
            embeddings[token, 0], embeddings[token, column] = 0, 1
            head[successor, column] = 5
    generation = model.read("generation_config.json")
    model.remove("model.safetensors")
    llama.save_pretrained(model.path)
    return model.write("generation_config.json", generation)


def ids_of(model, text, *, as_text=False):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(model.path / "tokenizer.json"))
    tokenizer.encode_special_tokens = as_text
    return tokenizer.encode(text, add_special_tokens=False).ids
