"""What we use of other libraries that they do not promise. A failure here says which of them has changed."""

import json
import sys

import jinja2
import pytest
from huggingface_hub import hf_hub_download
from syrupy.extensions.single_file import SingleFileSnapshotExtension
from syrupy.session import SnapshotSession
from tokenizers import Tokenizer, models, normalizers
from xdist.scheduler import LoadScopeScheduling

from pytest_tokcheck.backends import private


def test_tokenizers():
    backend = Tokenizer(models.BPE({"a": 0}, []))
    assert hasattr(backend.model, "_resize_cache")
    private.turn_word_cache_off(backend)
    assert private.normalizer_from(private.spec_of(normalizers.Lowercase())).normalize_str("A") == "a"
    saved = backend.to_str()
    backend.add_tokens(["b"])
    private.reset_backend(backend, saved)
    assert backend.get_vocab() == {"a": 0}


def test_pytest_remembers_the_folders_whose_conftest_it_has_sought(pytestconfig, tmp_path):
    (tmp_path / "conftest.py").write_text("raise SystemExit")
    private.pass_over_conftest(pytestconfig.pluginmanager, tmp_path)
    manager = pytestconfig.pluginmanager
    manager._loadconftestmodules(tmp_path, "prepend", tmp_path, consider_namespace_packages=False)
    assert manager._getconftestmodules(tmp_path) == []


def test_the_hubs_cache():
    path = hf_hub_download("openai-community/gpt2", "config.json")
    folder = private.hub_cache_folder("openai-community/gpt2")
    assert path == str(folder / "snapshots" / (folder / "refs/main").read_text() / "config.json")


def test_jinja():
    filters = jinja2.Environment().filters
    assert [private.jinja_arguments(filters[name]) for name in ("upper", "join")] == [0, 1]


def test_pytest_and_its_plugins(request):
    evaluate = private.keyword_expression("stop.turn-end or (a and not b)")
    assert [evaluate(words.__contains__) for words in (["stop.turn-end"], ["a"], ["a", "b"])] == [True, True, False]
    with pytest.raises(ValueError, match="expected"):
        private.keyword_expression("a and")
    assert isinstance(private.syrupy_session(request.config), SnapshotSession)
    # plugin/ overrides these two.
    assert hasattr(SingleFileSnapshotExtension, "_write_mode")
    assert hasattr(LoadScopeScheduling, "_split_scope")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_the_standard_library_honours_a_byte_order_mark(encoding):
    data = "# Größe".encode(encoding)
    assert data.decode(json.detect_encoding(data)) == "# Größe"


def test_transformers_source_is_where_it_is_looked_for():
    assert "class BlipForQuestionAnswering(" in private.modeling_source("blip")
    assert private.modeling_source("../nonesuch") is None


def test_transformers_reads_a_ggufs_tokenizer():
    fields = {"tokenizer_type": "gpt2", "tokens": ["a", "b", "ab"], "merges": ["a b"], "token_type": [1, 1, 1]}
    assert private.tokenizer_of_gguf("llama", fields)["model"]["vocab"]["ab"] == 2


def test_pytest_lists_the_packages_whose_asserts_it_rewrites():
    pytest.register_assert_rewrite("not_imported_yet")
    (hook,) = (finder for finder in sys.meta_path if hasattr(finder, "_must_rewrite"))
    assert "not_imported_yet" in hook._must_rewrite
    private.keep_from_rewriting("not_imported_yet")
    assert "not_imported_yet" not in hook._must_rewrite
