"""Real tokenizers as folders that a test may change. Their vocabularies come from the Hub and from mistral-common."""

import json
import os
import shutil
from importlib.resources import files
from pathlib import Path

from filelock import FileLock

from pytest_tokcheck.config.sources import parse_source
from pytest_tokcheck.files.folder import open_folder

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MISTRAL_DATA = Path(str(files("mistral_common") / "data"))
MISTRAL_V3 = MISTRAL_DATA / "mistral_instruct_tokenizer_240323.model.v3"

# One healthy template with every feature, for faults to be put into. OPEN and CLOSE stand for a family's special
# tokens.
FULL_TEMPLATE = """START
{%- if tools %}
    {{- 'OPENtools\\n' }}
    {%- for tool in tools %}
        {{- tool | tojson + '\\n' }}
    {%- endfor %}
    {{- 'CLOSE\\n' }}
{%- endif %}
{%- for message in messages %}
    {%- if message.content is string %}
        {%- set content = message.content %}
    {%- else %}
        {%- set content = (message.content or []) | map(attribute='text') | join %}
    {%- endif %}
    {{- 'OPEN' + message.role + '\\n' }}
    {%- if message.role == 'assistant' %}
        {%- generation %}
        {%- if message.reasoning_content %}
            {{- '<think>' + message.reasoning_content + '</think>' }}
        {%- endif %}
        {{- content }}
        {%- for call in message.tool_calls or [] %}
            {%- set arguments = call.function.arguments %}
            {{- '\\n' + call.function.name + ' ' + (arguments if arguments is string else arguments | tojson) }}
        {%- endfor %}
        {{- 'CLOSE' }}
        {%- endgeneration %}
    {%- else %}
        {{- content + 'CLOSE' }}
    {%- endif %}
    {{- '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- 'OPENassistant\\n' }}
{%- endif %}"""

CHATML = """{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""

CHATML_IN_GO = """{{ range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}<|im_end|>
{{ end }}<|im_start|>assistant
"""

# The format of mistral-common's version 3, for plain chats.
INST_TEMPLATE = """{{- bos_token }}
{%- set system = messages[0].content + '\\n\\n' if messages[0].role == 'system' else '' %}
{%- set last = messages | selectattr('role', 'eq', 'user') | list | last %}
{%- for message in messages[1 if system else 0:] %}
    {%- if message.role == 'user' %}
        {{- '[INST] ' + (system if message is sameas last else '') + message.content + '[/INST]' }}
    {%- elif message.role == 'assistant' %}
        {{- ' ' + message.content + eos_token }}
    {%- else %}
        {{- raise_exception('Unknown role') }}
    {%- endif %}
{%- endfor %}"""

_HUB = {
    "smollm": SMOLLM,
    "gpt2": "openai-community/gpt2",
    "bert": "google-bert/bert-base-uncased",
    "t5": "google/flan-t5-small",
}
# start of the template, opener, end-of-turn token, and a special token that the template does not use
_ROLE_TOKENS = {
    "smollm": ("", "<|im_start|>", "<|im_end|>", "<|endoftext|>"),
    "mistral": ("{{- bos_token }}", "[INST]", "</s>", "[TOOL_CALLS]"),
}


class ModelFolder:
    def __init__(self, path, family):
        self.path = path
        self.family = family
        self.start, self.opener, self.end_of_turn, self.spare = _ROLE_TOKENS.get(family, (None,) * 4)

    def __str__(self):
        return str(self.path)

    def read(self, name):
        return json.loads((self.path / name).read_text(encoding="utf-8"))

    def write(self, name, content):
        content = content if isinstance(content, str | bytes) else json.dumps(content, ensure_ascii=False)
        (self.path / name).parent.mkdir(exist_ok=True)
        (self.path / name).unlink(missing_ok=True)
        (self.path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return self

    def edit(self, name, change=None, **values):
        data = self.read(name) if (self.path / name).exists() else {}
        if change:
            change(data)
        return self.write(name, data | values)

    def remove(self, *names):
        for name in names:
            (self.path / name).unlink(missing_ok=True)
        return self

    def id_of(self, token):
        data = self.read("tokenizer.json")
        return ({t["content"]: t["id"] for t in data["added_tokens"]} | data["model"]["vocab"])[token]

    def set_flags(self, token, **flags):
        def in_file(data):
            next(entry for entry in data["added_tokens"] if entry["content"] == token).update(flags)

        def in_config(data):
            data["added_tokens_decoder"][str(self.id_of(token))].update(flags)

        return self.edit("tokenizer.json", in_file).edit("tokenizer_config.json", in_config)

    def add_token(self, text, **flags):
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False) | flags
        data = self.read("tokenizer.json")
        new_id = max(len(data["model"]["vocab"]), data["added_tokens"][-1]["id"] + 1)
        data["added_tokens"].append({"id": new_id, "content": text, **flags})
        self.write("tokenizer.json", data)
        self.edit(
            "tokenizer_config.json", lambda c: c["added_tokens_decoder"].update({new_id: {"content": text, **flags}})
        )
        return new_id

    def marked(self, text):
        return text.replace("START", self.start).replace("OPEN", self.opener).replace("CLOSE", self.end_of_turn)

    def change_template(self, old, new):
        template = (self.path / "chat_template.jinja").read_text(encoding="utf-8")
        assert self.marked(old) in template
        return self.write("chat_template.jinja", template.replace(self.marked(old), self.marked(new)))

    def with_weights(self):
        from huggingface_hub import hf_hub_download

        (self.path / "model.safetensors").symlink_to(hf_hub_download(_HUB[self.family], "model.safetensors"))
        return self


class Shelf:
    """Builds each family once for all workers, and hands out copies."""

    def __init__(self, root):
        self.root = root

    def copy(self, family, path):
        """`stock-smollm` is as on the Hub. `smollm` and `mistral` are made to be free of every warning."""
        with FileLock(self.root / f"{family}.lock"):
            if not (self.root / family).exists():
                draft = self.root / f"{family}.{os.getpid()}"
                draft.mkdir()
                _build(family, ModelFolder(draft, family.removeprefix("stock-")))
                draft.rename(self.root / family)
        shutil.copytree(self.root / family, path, dirs_exist_ok=True)
        return ModelFolder(path, family.removeprefix("stock-"))


def _build(family, model):
    if model.family in _HUB:
        folder = open_folder(parse_source(_HUB[model.family], model.path))
        with folder.scratch_copy() as copy:
            shutil.copytree(copy, model.path, dirs_exist_ok=True)
        model.remove("README.md")
    elif family == "tekken":
        shutil.copyfile(MISTRAL_DATA / "tekken_240911.json", model.path / "tekken.json")
        _llama_configs(model, 131072)
    else:
        _convert_sentencepiece(model, MISTRAL_V3 if model.family == "mistral" else MISTRAL_DATA / "tokenizer.model.v1")
    if family == "stock-mistral":
        model.write("chat_template.jinja", INST_TEMPLATE)
        shutil.copyfile(MISTRAL_V3, model.path / "tokenizer.model.v3")
    if family in _ROLE_TOKENS:
        model.remove("vocab.json", "merges.txt", "special_tokens_map.json", "tokenizer.model")
        model.edit("tokenizer_config.json", lambda config: config.pop("chat_template", None))
        model.edit("tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
        model.write("chat_template.jinja", model.marked(FULL_TEMPLATE))


def _convert_sentencepiece(model, vocabulary):
    from transformers import AutoTokenizer

    shutil.copyfile(vocabulary, model.path / "tokenizer.model")
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "add_bos_token": True}
    config |= {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    model.write("tokenizer_config.json", config)
    tokenizer = AutoTokenizer.from_pretrained(model.path)
    if model.family == "mistral":
        tokenizer.add_tokens(tokenizer.convert_ids_to_tokens(range(3, 10)), special_tokens=True)
    tokenizer.backend_tokenizer.save(str(model.path / "tokenizer.json"))
    added = {str(token.pop("id")): token for token in model.read("tokenizer.json")["added_tokens"]}
    model.write("tokenizer_config.json", config | {"added_tokens_decoder": added})
    _llama_configs(model, len(tokenizer))


def _llama_configs(model, size):
    ids = {"bos_token_id": 1, "eos_token_id": 2}
    shape = {"vocab_size": size, "max_position_embeddings": 32768, "tie_word_embeddings": False}
    model.write("config.json", {"model_type": "mistral", "architectures": ["MistralForCausalLM"], **shape, **ids})
    model.write("generation_config.json", ids)
