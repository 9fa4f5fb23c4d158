"""Chat formats that fine-tunes are commonly trained with, for one question and its answer."""

from typing import NamedTuple


class Frame(NamedTuple):
    name: str
    before: str  # the question
    header: str  # between the question and the answer
    end: str  # of the answer


BOS, EOS = "{bos}", "{eos}"
# A vocabulary must have the end of these as one token.
WITH_TOKENS = (
    Frame("ChatML", "<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n", "<|im_end|>"),
    Frame(
        "Llama 3's format",
        BOS + "<|start_header_id|>user<|end_header_id|>\n\n",
        "<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
        "<|eot_id|>",
    ),
    Frame("Gemma's format", BOS + "<start_of_turn>user\n", "<end_of_turn>\n<start_of_turn>model\n", "<end_of_turn>"),
    Frame("Phi-3's format", BOS + "<|user|>\n", "<|end|>\n<|assistant|>\n", "<|end|>"),
)
IN_TEXT = (
    Frame("ChatML, as text", BOS + "<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n", "<|im_end|>"),
    Frame("Alpaca's format", BOS + "### Instruction:\n", "\n\n### Response:\n", EOS),
    Frame("Guanaco's format", BOS + "### Human: ", "\n### Assistant: ", EOS),
    Frame("Vicuna's format", BOS + "USER: ", " ASSISTANT: ", EOS),
    Frame("Llama 2's format", BOS + "[INST] ", " [/INST] ", EOS),
    Frame("Zephyr's format", BOS + "<|user|>\n", EOS + "\n<|assistant|>\n", EOS),
    Frame('"User:" and "Assistant:"', BOS + "User: ", "\nAssistant: ", EOS),
)
