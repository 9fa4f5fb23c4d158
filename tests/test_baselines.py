"""This project's own snapshots of real Hub models, with their weights."""

from pathlib import Path

import pytest

from support.models import SMOLLM
from support.running import problems, run_checks


@pytest.mark.slow
@pytest.mark.parametrize(("model", "files"), [(SMOLLM, 8), ("openai-community/gpt2", 6), ("google/flan-t5-small", 7)])
def test_the_model_passes_and_meets_its_baseline(model, files):
    results = run_checks(model, home=Path(__file__).parent.parent)
    assert not problems(results)
    assert sum(i.startswith("snapshot.") and result.outcome == "pass" for i, result in results.items()) == files
