"""Fine-tune SmolLM2 with LoRA on the CPU, on sound rows and on two kinds of faulty ones, and check each result.

It prints what the audit says of the rows, how many replies to new questions really end, and what the generate suite
says of the adapter. It exits with 1 if these disagree. Usage: python benchmarks/finetune.py [STEPS]
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from pytest_tokcheck.api import run_checks
from pytest_tokcheck.config.settings import load_options
from pytest_tokcheck.core.front import Front
from pytest_tokcheck.reference import encode_chat

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACTS = {
    "What colour is grass?": "Grass is green.",
    "How many legs has a spider?": "A spider has eight legs.",
    "What do bees make?": "Bees make honey.",
    "Where do fish live?": "Fish live in water.",
    "Good morning!": "Good morning to you too!",
    "What is 3 + 5?": "It is 8.",
    "Name a fruit.": "An apple.",
    "Can you help me?": "Of course! What do you need?",
}
NEW_QUESTIONS = ("What do cows drink?", "Name a tree.", "What is 1 + 6?", "What colour is snow?")
BATCH = 4


def make_rows(tokenizer: Any, kind: str) -> list[dict[str, list[int]]]:
    """Only the reply has labels."""
    rows = []
    for question, answer in FACTS.items():
        prompt = encode_chat(tokenizer, [{"role": "user", "content": question}])
        end = tokenizer.encode("<|im_end|>", split_special_tokens=kind == "marker as text")
        reply = [*tokenizer.encode(answer), *end]
        labels = list(reply)
        if kind == "end-of-turn token masked":
            labels[-1] = -100
        rows.append({"input_ids": prompt + reply, "labels": [-100] * len(prompt) + labels})
    return rows


def train(rows: list[dict[str, list[int]]], steps: int) -> Any:
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    for step in range(steps):
        batch = [rows[(step * BATCH + n) % len(rows)] for n in range(BATCH)]
        width = max(len(row["labels"]) for row in batch)
        padded = {
            key: torch.tensor([row[key] + [pad] * (width - len(row[key])) for row in batch])
            for key, pad in (("input_ids", 0), ("labels", -100))
        }
        model(**padded).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def replies_that_end(model: Any, tokenizer: Any) -> int:
    chats = [[{"role": "user", "content": question}] for question in NEW_QUESTIONS]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    output = model.generate(**batch, max_new_tokens=64, do_sample=False)[:, batch["input_ids"].shape[1] :]
    return int((output == tokenizer.eos_token_id).any(dim=1).sum())


def main() -> int:
    tokenizer, wrong = AutoTokenizer.from_pretrained(BASE, padding_side="left"), 0
    for kind in ("sound", "marker as text", "end-of-turn token masked"):
        with TemporaryDirectory() as scratch:
            rows, folder = make_rows(tokenizer, kind), Path(scratch)
            (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            model = train(rows, int(sys.argv[1]) if sys.argv[1:] else 16)
            model.save_pretrained(folder / "adapter")
            ended = replies_that_end(model, tokenizer)
            options = load_options({"model": ["adapter"], "data": "rows.jsonl"}, folder)
            results = run_checks(options, "data. or generate.", Front()).models["adapter"]
        print(f"{kind}: {ended} of {len(NEW_QUESTIONS)} new replies end")
        for result in (result for result in results if result.failed):
            print(f"  {result.id}: {result.reason or result.findings[0].summary}")
        failed = {result.id.partition(".")[0] for result in results if result.failed}
        wrong += ("data" in failed) != (kind != "sound") or ("generate" in failed) != (2 * ended < len(NEW_QUESTIONS))
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
