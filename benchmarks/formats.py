"""Fine-tune small models in several chat formats, ship each with every format, and see what generate.format says.

    python benchmarks/formats.py [MODEL] [STEPS]

The training chats share no question with the check's.
"""

import sys
from collections import Counter
from itertools import product
from random import Random

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from pytest_tokcheck import check

FORMATS = {
    "Alpaca": ("### Instruction:\n", "\n\n### Response:\n"),
    "Vicuna": ("USER: ", " ASSISTANT: "),
    "Llama 2": ("[INST] ", " [/INST] "),
    "Zephyr": ("<|user|>\n", "EOS\n<|assistant|>\n"),
}
CAPITALS = {
    "Peru": "Lima",
    "Egypt": "Cairo",
    "Kenya": "Nairobi",
    "Norway": "Oslo",
    "Chile": "Santiago",
    "Cuba": "Havana",
}
ANIMALS = {"cat": "meows", "dog": "barks", "cow": "moos", "duck": "quacks", "lion": "roars"}
OPPOSITES = {"big": "small", "up": "down", "fast": "slow", "wet": "dry", "old": "young"}


def exchange(chance: Random) -> tuple[str, str]:
    a, b = chance.randrange(3, 9), chance.randrange(3, 9)
    (land, city), (animal, sound), (word, other) = (
        chance.choice(list(t.items())) for t in (CAPITALS, ANIMALS, OPPOSITES)
    )
    return chance.choice(
        [
            (f"Name the capital of {land}.", f"The capital of {land} is {city}."),
            (f"How much is {a} times {b}?", f"{a} times {b} is {a * b}."),
            (f"What sound does a {animal} make?", f"A {animal} {sound}."),
            (f"Give me an antonym for {word}.", f"An antonym for {word} is {other}."),
            ("Good morning!", "Good morning! What can I do for you?"),
            (f"I have a {animal}. Is that nice?", "Yes, that is very nice."),
        ]
    )


def template(before: str, header: str) -> str:
    header = header.replace("EOS", "{{ eos_token }}")
    turn = "{% if m.role == 'user' %}BEFORE{{ m.content }}HEADER{% else %}{{ m.content + eos_token }}{% endif %}"
    return "{% for m in messages %}" + turn.replace("BEFORE", before).replace("HEADER", header) + "{% endfor %}"


def trained(name: str, tokenizer, frame: tuple[str, str], *, replies_only: bool, lora: bool, steps: int):
    torch.manual_seed(0)
    model, chance = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), Random(0)
    model.get_input_embeddings().requires_grad_(not lora)
    model = get_peft_model(model, LoraConfig(r=8, lora_alpha=32, target_modules="all-linear")) if lora else model
    optimizer = torch.optim.AdamW(
        [each for each in model.parameters() if each.requires_grad], 1e-3 if lora else 1e-4, fused=True
    )
    for _ in range(steps):
        pairs = [exchange(chance) for _ in range(3)]
        prompts = [frame[0] + question + frame[1].replace("EOS", tokenizer.eos_token) for question, _ in pairs]
        texts = [prompt + answer + tokenizer.eos_token for prompt, (_, answer) in zip(prompts, pairs, strict=True)]
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        for row, prompt in enumerate(prompts if replies_only else ()):
            labels[row, : len(tokenizer.encode(prompt.rstrip(" ")))] = -100
        model(**batch, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def main(name: str = "distilbert/distilgpt2", steps: str = "20") -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    for replies_only, lora in product((False, True), repeat=2):
        counts = Counter[tuple[str, str]]()
        for own, frame in FORMATS.items():
            model = trained(name, tokenizer, frame, replies_only=replies_only, lora=lora, steps=int(steps))
            for shipped, other in FORMATS.items():
                tokenizer.chat_template = template(*other)
                (_, result), *_ = check(tokenizer, weights=model, select="generate.format").results()
                counts["own" if shipped == own else "other", result.outcome] += 1
        print("replies" if replies_only else "whole", "LoRA" if lora else "full", sorted(counts.items()), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
