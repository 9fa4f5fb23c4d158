"""Which token rows a PEFT adapter brings along."""

import re
from dataclasses import dataclass

from pytest_tokcheck.files.folder import Folder
from pytest_tokcheck.files.tensors import StoredTensors, Tensor

_HEAD = re.compile(r"lm_head|embed_out|output_layer")
_EMBEDDINGS = re.compile(r"embed_tokens|wte|word_embeddings|tok_embeddings|embed_in|(^|\.)shared(\.|$)")


@dataclass(frozen=True)
class SavedRows:
    """Of the embeddings, or of the head."""

    table: Tensor | None  # the whole table, through modules_to_save or save_embedding_layers
    trainable: frozenset[int]  # single rows, through trainable_token_indices
    low_rank: bool  # LoRA on the table, which can move any row

    def covers(self, token_id: int) -> bool:
        return token_id in self.trainable or (self.table is not None and token_id < self.table.shape[0])

    def changes(self, token_id: int) -> bool:
        """Whether the row that the model uses is not the one in a table."""
        return self.low_rank or token_id in self.trainable


def saved_rows(folder: Folder) -> tuple[SavedRows, SavedRows]:
    """For the embeddings and for the head."""
    tensors = StoredTensors(folder, adapter=True)
    indices = (
        folder.json("adapter_config.json").get("trainable_token_indices")
        or folder.json("adapter_config.json").get("token_indices")
        or {}
    )
    by_module = indices if isinstance(indices, dict) else {"embed_tokens": indices}

    def of(pattern: re.Pattern[str], table: Tensor | None) -> SavedRows:
        names = [name for name in tensors.names if pattern.search(name)]
        saved = any("trainable_tokens" in name for name in names)
        trainable = frozenset(n for module, ids in by_module.items() if saved and pattern.search(module) for n in ids)
        return SavedRows(table, trainable, any("lora_" in name for name in names))

    return of(_EMBEDDINGS, tensors.embeddings), of(_HEAD, tensors.head)
