"""The Hypothesis runner is a guest in the user's process."""

import subprocess
import sys

from hypothesis import settings

from pytest_tokcheck import strategies
from pytest_tokcheck.inputs.search import smallest

DRAW = """
import sys
sys.path.insert(0, ".")
if sys.argv[2:]:
    import constants
from pytest_tokcheck import strategies
from pytest_tokcheck.inputs.search import smallest
either = strategies.texts() | strategies.chats()
smallest(either, lambda value: print(ascii(value)), examples=100, seed=int(sys.argv[1]))
"""


def test_a_failing_input_is_shrunk_and_the_profile_is_left_alone():
    before = settings.default
    assert smallest(strategies.texts(), lambda text: "\n" in text, examples=100, seed=0) == "\n"
    assert settings.default is before


def test_the_seed_alone_fixes_the_inputs(tmp_path):
    (tmp_path / "constants.py").write_text(f"NUMBERS = {list(range(100, 400, 3))}\nWORD = 'planted'")

    def draw(*arguments):
        return subprocess.check_output([sys.executable, "-B", "-c", DRAW, *arguments], cwd=tmp_path)

    assert draw("1") == draw("1", "with other modules") != draw("2")
    assert [path.name for path in tmp_path.iterdir()] == ["constants.py"]
