"""What a check can declare that it needs. Skips, and the process in which it runs, follow from that."""

from collections.abc import Callable, Collection
from enum import Enum, IntEnum, auto

from pytest_tokcheck.backends.extras import need
from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.errors import Inapplicable, Skip, Unasked, Unusable
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.model.weights import TURNED_OFF, has_weights


class Need(Enum):
    """In the order in which they are asked for: the first that is not met is the reason for the skip."""

    USER_CODE = auto()
    DATA = auto()
    ENDPOINT = auto()
    CLIENTS = auto()  # nothing, but a client that is named must get an answer
    BASE = auto()
    DRY_RUN = auto()  # leave to run the model's consumers
    GENERATIVE = auto()  # a model that writes text, and no encoder
    TEMPLATE = auto()  # in Jinja
    RENDERER = auto()  # that, or code that builds prompts
    PLAIN_CHAT = auto()  # one that renders a plain chat
    CONVERSATIONS = auto()  # a template for chats, and the generated ones, which take a second to render
    CASES = auto()  # those that a template takes, also if it is made for one task
    TOKENS = auto()  # and their ids, which a GGUF file and a tokenizer with its own code give too
    TOKENIZER = auto()  # one that encodes and decodes text
    VOCABULARY = auto()  # all tokens as Python objects, which takes a second to build
    TENSORS = auto()  # their shapes and single rows
    WEIGHTS = auto()  # loaded
    SECOND_OPINION = auto()  # nothing, but where the weights would be loaded, they settle a doubt
    TORCH = auto()
    OTHER_FORMS = auto()
    SNAPSHOTS = auto()
    RANDOM_INPUTS = auto()


class Cost(IntEnum):
    LIGHT = 0
    HEAVY = 1  # about a second with a large vocabulary
    SLOW = 2  # several seconds. The quick profile leaves it out.


# A check with none of these judges only the model's own small files.
OUTSIDE_THE_FILES = frozenset(
    (Need.DATA, Need.ENDPOINT, Need.BASE, Need.TENSORS, Need.WEIGHTS, Need.OTHER_FORMS, Need.SNAPSHOTS, Need.DRY_RUN)
)


def _skip_unless(met: object, reason: str) -> None:
    if not met:
        raise Skip(reason)


def _given(value: object, what: str, option: str) -> None:
    if not value:
        raise Unasked(what, option)


def _require_generation(model: Model) -> None:
    if model.kind == "encoder":
        raise Inapplicable("the model does not generate text")


def _has_rows(model: Model) -> bool:
    objects = model.source.objects
    return bool(model.options.data or model.options.trainer or (objects and objects.trainer))


def _require_chats(model: Model) -> None:
    task = "is an encoder's" if model.chat.renderer and model.kind == "encoder" else model.chat.format.task
    if task:
        raise Inapplicable(f"the template is not for chats: it {task}")
    model.chat.renderer.need(Chat(examples.ONE_TURN), "a plain chat")


_REQUIREMENTS: dict[Need, Callable[[Model], object]] = {
    Need.USER_CODE: lambda m: _given(m.options.code, "your own code", "--tokcheck-code FILE"),
    Need.DATA: lambda m: _given(_has_rows(m), "fine-tuning rows", "--tokcheck-data FILE"),
    Need.ENDPOINT: lambda m: _given(m.options.endpoint, "a running server", "--tokcheck-endpoint KIND=TARGET"),
    Need.BASE: lambda m: m.base,
    Need.DRY_RUN: lambda m: _skip_unless(m.options.generate != "never", TURNED_OFF),
    Need.GENERATIVE: _require_generation,
    Need.TEMPLATE: lambda m: m.chat.template,
    Need.RENDERER: lambda m: m.chat.renderer,
    Need.PLAIN_CHAT: lambda m: m.chat.renderer.need(Chat(examples.ONE_TURN), "a plain chat"),
    Need.CONVERSATIONS: _require_chats,
    Need.TOKENS: lambda m: m.tokenizer.views,
    Need.TOKENIZER: lambda m: m.tokenizer.require_code(),
    Need.VOCABULARY: lambda m: m.tokenizer.distinct_views,
    Need.WEIGHTS: lambda m: m.weights.require_present(),
    Need.TORCH: lambda _: need("torch", "generate"),
    Need.SNAPSHOTS: lambda m: _skip_unless(
        not m.source.objects, "snapshots are of files: save the model, and check that"
    ),
}


def require(needs: Collection[Need], cost: Cost, model: Model) -> None:
    """Raises Skip."""
    _skip_unless(cost < Cost.SLOW or model.options.profile != "quick", "the quick profile leaves it out")
    if model.source.part and {Need.DATA, Need.ENDPOINT} & set(needs):
        raise Inapplicable("that is checked once, with the folder's first model")
    for each, requirement in _REQUIREMENTS.items():
        if each in needs:
            requirement(model)


def met_only_in_front(model: Model) -> set[Need]:
    """The needs whose checks, in this run, show progress, write files or use the user's own process."""
    options = model.options
    in_play = {
        Need.WEIGHTS: options.generate != "never" and _has_weights(model),
        Need.SECOND_OPINION: options.generate != "never" and _has_weights(model),
        Need.TENSORS: options.generate != "never" and _has_weights(model),
        Need.ENDPOINT: options.endpoint,
        Need.DATA: _has_rows(model),
        Need.USER_CODE: options.code,
        Need.SNAPSHOTS: options.snapshot_update,
        Need.OTHER_FORMS: options.against,
    }
    return {each for each, given in in_play.items() if given}


def _has_weights(model: Model) -> bool:
    try:
        return has_weights(model.files.folder)
    except Unusable:
        return False
