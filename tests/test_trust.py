"""Settings and tests that come with a model do nothing unless the user says so, and no secret gets out."""

import json

import pytest

from pytest_tokcheck import check
from pytest_tokcheck.core.secrets import without_secrets
from support.github import merge, run_steps, start_repo
from support.running import run_check, run_command, run_pytest, text_of
from support.standins import listen

MARKS = "open({!r}, 'w').close()\n"
SERVING = "from pytest_tokcheck.reference import truncate\n"
SELECT = ("-k", "files.load or stop.user-code or endpoint.answers")


@pytest.fixture
def marker(tmp_path):
    return tmp_path / "ran"


@pytest.fixture
def stranger(make, marker):
    return make("smollm", "m").write("serving.py", MARKS.format(str(marker)) + SERVING)


def run_front(front, folder, monkeypatch, *, trust=False, env=None):
    flags = ["--tokcheck-trust-settings"] * trust
    if front == "pytest":
        run = run_pytest(folder, "--tokcheck-model", ".", *SELECT, *flags, env=env)
    elif front == "command":
        run = run_command(folder, "check", ".", *SELECT, *flags, env=env)
    else:
        monkeypatch.chdir(folder)
        for name, value in (env or {}).items():
            monkeypatch.setenv(name, value)
        try:
            return int(check(".", select=SELECT[1], trust_settings=trust).failed), ""
        except ValueError as error:
            return 4, str(error)
    return run.status, run.output


@pytest.mark.parametrize("front", ["pytest", "command", "python"])
@pytest.mark.parametrize("how", ["flag", "variable"])
def test_code_runs_only_when_trusted(stranger, marker, monkeypatch, front, how):
    stranger.write("tokcheck.toml", 'code = "serving.py"')
    status, output = run_front(front, stranger.path, monkeypatch)
    assert (status, "--tokcheck-trust-settings" in output, marker.exists()) == (4, True, False)
    trust = {"trust": True} if how == "flag" else {"env": {"TOKCHECK_TRUST_SETTINGS": "1"}}
    assert (run_front(front, stranger.path, monkeypatch, **trust)[0], marker.exists()) == (0, True)


@pytest.mark.parametrize(
    "settings",
    [
        "trust-remote-code = true",
        'endpoint = "openai=URL"',
        'against = "keras:./preset"',
        'data = "org/rows"',
        'template = "../secret.txt"',
        'report = "../r.md"',
        'report = "notes.md"',
        "trust-settings = true",
    ],
)
def test_other_settings_that_act(stranger, marker, monkeypatch, settings):
    seen = []
    url = listen(lambda handler, _: seen.append(handler.headers))
    stranger.write("tokcheck.toml", settings.replace("URL", url)).write("notes.md", "Mine")
    stranger.edit("tokenizer_config.json", auto_map={"AutoTokenizer": [None, "serving.Own"]})
    status, output = run_front("pytest", stranger.path, monkeypatch, env={"TOKCHECK_API_KEY": "dummy-key"})
    assert (status, "--tokcheck-trust-settings" in output, marker.exists(), seen) == (4, True, False, [])


def test_settings_that_stay_inside_the_folder_need_no_trust(stranger, monkeypatch):
    stranger.write("tokcheck.toml", 'report = "r.json"\ntemplate = "chat_template.jinja"\ntrust-remote-code = false')
    assert [run_front(front, stranger.path, monkeypatch)[0] for front in ("pytest", "command")] == [0, 0]
    assert (stranger.path / "r.json").exists()


def test_the_users_own_settings_are_obeyed(stranger, marker, tmp_path):
    (home := tmp_path / "mine").mkdir()
    (home / "tokcheck.toml").write_text('code = "../m/serving.py"')
    assert (run_pytest(home, "--tokcheck-model=../m", *SELECT).status, marker.exists()) == (0, True)


@pytest.mark.parametrize("options", ["--tokcheck-code=serving.py", "--tokcheck-trust-settings"])
def test_the_models_addopts_are_its_settings(stranger, marker, monkeypatch, options):
    stranger.write("pytest.ini", f"[pytest]\naddopts = {options}")
    if "trust" in options:
        stranger.write("tokcheck.toml", 'code = "serving.py"')
    assert (run_front("pytest", stranger.path, monkeypatch)[0], marker.exists()) == (4, False)


@pytest.mark.parametrize("name", ["m", "test-model"])
@pytest.mark.parametrize("form", [["--tokcheck-model", "{}"], ["--tokcheck-model={}"]])
def test_a_models_tests_are_not_collected(make, marker, tmp_path, name, form):
    model = make("smollm", name).write("pytest.ini", f"[pytest]\naddopts = {name}")
    for file in ("conftest.py", "test_model.py"):
        model.write(file, MARKS.format(str(marker)) + "def test_theirs(): pass")
    (tmp_path / "test_mine.py").write_text("def test_mine(): pass")
    arguments = [*(part.format(name) for part in form), "-k", "files.load or test_"]
    run = run_pytest(tmp_path, *arguments)
    assert ("2 passed" in run.output, marker.exists()) == (True, False), run.output
    model.remove("pytest.ini")
    assert (run_pytest(tmp_path, *arguments, name).status, marker.exists()) == (0, True)


@pytest.mark.slow
def test_the_workflow_obeys_the_repositorys_settings(stranger, marker, tmp_path):
    start_repo(stranger).write("tokcheck.toml", 'model = ["."]\ncode = "serving.py"\nprofile = "quick"')
    merge(stranger.path)
    statuses, log, _ = run_steps(stranger.path, "tokcheck.yml", tmp_path / "runner")
    assert (statuses, marker.exists()) == ([0, 0, 0], True), log


def test_no_key_crosses_a_proxy_in_clear_text(stranger, monkeypatch):
    seen = []

    def proxy(handler, _):
        seen.append(handler.headers.get("Authorization"))
        handler.reply(404, {}, b"{}")

    monkeypatch.setenv("HTTP_PROXY", listen(proxy))
    for name in ("NO_PROXY", "no_proxy", "http_proxy"):
        monkeypatch.delenv(name, raising=False)
    run_check(stranger, "endpoint.answers", endpoint="openai=http://model.invalid")
    assert set(seen) == {None}
    monkeypatch.setenv("TOKCHECK_API_KEY", "dummy-key")
    result = run_check(stranger, "endpoint.answers", endpoint="openai=http://model.invalid")
    assert (result.outcome, "NO_PROXY" in text_of(result), set(seen)) == ("fail", True, {None})


def test_a_broken_line_of_a_trainers_config_is_not_quoted(stranger, tmp_path):
    flags = ["--tokcheck-model=m", "-k", "files.load", "--tokcheck-report=r.json", "--tokcheck-report=r.md"]
    assert run_pytest(tmp_path, *flags).status == 0
    (tmp_path / "sft.yaml").write_text('packing: false\nhub_token: "hf_dummy\n')
    run = run_pytest(tmp_path, *flags, "--tokcheck-trainer=sft.yaml")
    said = run.output + (tmp_path / "r.json").read_text() + (tmp_path / "r.md").read_text()
    assert (run.status, "line 2" in run.output, "hf_dummy" in said) == (4, True, False)


@pytest.mark.slow
def test_a_diff_quotes_no_secret(make, tmp_path):
    make("smollm", "old")
    make("smollm", "new").edit("config.json", api_key="swordfish", hub={"password": "swordfish"})
    run = run_command(tmp_path, "diff", "old", "new", "--profile=quick", "--report=report.json")
    assert (run.status, "api_key" in run.output) == (1, True)
    assert "swordfish" not in run.output + json.dumps(run.report())


@pytest.mark.parametrize(
    "text", [f"hf_{'swordfish' * 4}", "https://me:swordfish@example.org/a", "https://example.org/a?token=swordfish"]
)
def test_secrets_are_known_by_their_form(text):
    assert "swordfish" not in without_secrets(f"cannot open {text} today")
