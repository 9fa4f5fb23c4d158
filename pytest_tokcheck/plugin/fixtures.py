"""Fixtures for the user's own tests. A test that takes one runs once for each model."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import pytest

from pytest_tokcheck.core.errors import Skip, Unusable
from pytest_tokcheck.plugin.tokenizer_state import TokenizerState

if TYPE_CHECKING:
    from pytest_tokcheck.model.model import Model

MODEL_FIXTURE = "_tokcheck_model_under_test"
TOKENIZER_STATE = pytest.StashKey[TokenizerState]()
_T = TypeVar("_T")


@pytest.fixture(scope="session")
def _tokcheck_model_under_test(request: pytest.FixtureRequest) -> "Model":
    session = request.config.pluginmanager.get_plugin("tokcheck-session")
    if session is None:
        pytest.skip("no model: pass --tokcheck-model M")
    model: Model = session.runner.model(getattr(request, "param", session.options.model[0]))
    return model


@pytest.fixture(scope="session")
def tokcheck_tokenizer(_tokcheck_model_under_test: "Model", request: pytest.FixtureRequest) -> Iterator[Any]:
    """The model's tokenizer, as AutoTokenizer loads it. What a test changes in it is undone after that test."""
    tokenizer = _or_skip(_tokcheck_model_under_test, _tokcheck_model_under_test.tokenizer.load)
    request.config.stash[TOKENIZER_STATE] = TokenizerState(tokenizer)
    yield tokenizer
    del request.config.stash[TOKENIZER_STATE]


@pytest.fixture(scope="session")
def tokcheck_model(_tokcheck_model_under_test: "Model") -> Any:
    """The transformers model, on the device that --tokcheck-device chose."""
    model = _tokcheck_model_under_test
    return _or_skip(model, lambda: model.weights.load(lambda _: None).native)


@pytest.fixture
def tokcheck_snapshot(_tokcheck_model_under_test: "Model", request: pytest.FixtureRequest) -> Any:
    """A syrupy assertion that records under snapshots/<name>/tests/. A list of ids is stored beside its pieces."""
    from pytest_tokcheck.plugin.snapshots import user_assertion

    return user_assertion(request.node, _tokcheck_model_under_test)


def _or_skip(model: "Model", get: Callable[[], _T]) -> _T:
    try:
        model.require_intact()
        return get()
    except (Skip, Unusable) as error:
        reason = str(error)
    pytest.skip(reason)
