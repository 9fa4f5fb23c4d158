"""Three pull requests, through the generated workflow's own steps; and `tokcheck diff` as a reviewer runs it."""

import json
import re
import shlex
import shutil

import pytest
import yaml
from markdown_it import MarkdownIt
from transformers import AutoTokenizer

from support.github import ROOT, git, merge, run_steps, start_repo
from support.running import run_command


@pytest.fixture
def repo(make):
    return start_repo(make("stock-smollm"))


def summary_of(repo, tmp_path):
    """The text of its first 25 lines, after the author has recorded the snapshots."""
    assert run_command(repo.path, "check", "-k", "snapshot", "--snapshot-update").status == 0
    merge(repo.path)
    statuses, log, summary = run_steps(repo.path, "tokcheck.yml", tmp_path / "runner")
    assert statuses == [0, 0, 0], log
    assert "snapshots do not match" not in summary
    head = "\n".join(summary.splitlines()[:25])
    return head, re.sub("<[^>]*>", "", MarkdownIt().render(head)).replace("&quot;", '"')


def edit_template(repo, old, new):
    repo.edit("tokenizer_config.json", lambda c: c.update(chat_template=c["chat_template"].replace(old, new)))


@pytest.mark.slow
def test_a_template_edit(repo, tmp_path):
    edit_template(repo, "helpful", "cheerful")
    head, text = summary_of(repo, tmp_path)
    assert text.startswith("⚠️ tokcheck: safe only if these changes are meant")
    assert text.count('writes "cheerful" in place of "helpful"') == 1
    assert "<ins><b>`cheerful`</b></ins>" in head
    assert "1 change" in text
    assert "Both sides have 1 warning" in text
    added, removed, name = git(repo.path, "diff", "--numstat", "HEAD^1", "snapshots").split()
    assert (name, int(added) + int(removed) <= 12) == ("snapshots/model/chats.snap", True)


@pytest.mark.slow
def test_tokens_added_without_embedding_rows(repo, tmp_path):
    for token in ("<tool_call>", "</tool_call>"):
        repo.add_token(token)
    head, text = summary_of(repo, tmp_path)
    assert text.startswith("❌ tokcheck: not safe to merge")
    assert "2 tokens added without an embedding row" in text
    assert '49152 "<tool_call>"' in head
    assert '+49152 "<tool_call>"' in git(repo.path, "diff", "HEAD^1", "snapshots")


@pytest.mark.slow
def test_a_save_by_another_version_of_transformers(repo, tmp_path):
    """Version 4 saved these files."""
    AutoTokenizer.from_pretrained(repo.path).save_pretrained(repo.path)
    _, text = summary_of(repo, tmp_path)
    assert text.startswith("⚠️ tokcheck: safe only if these changes are meant")
    assert re.search(r"split pattern .* changed, so text gets different ids", text)
    assert re.search(r'Before: 256 "··".*\nAfter: 216 "·" \| 216 "·"', text)


@pytest.mark.slow
def test_new_and_fixed_findings_in_each_format(make, tmp_path):
    make("smollm", "old").edit("tokenizer_config.json", clean_up_tokenization_spaces=True)
    make("smollm", "new").change_template("message.reasoning_content + '</think>'", "'</think>'")
    chats = [[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo", **more}]
             for more in ({}, {"reasoning_content": "Hm."})]  # fmt: skip
    (tmp_path / "log.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    reports = [f"--report=report.{kind}" for kind in ("json", "md", "html")]
    options = ("--profile=quick", "--runtime=transformers-4")
    run = run_command(tmp_path, "diff", "old", "new", "--chat", "log.jsonl", *options, *reports)
    (compared,) = run.report()["comparisons"]
    assert (run.status, run.report()["verdict"]) == (1, "changed"), run.output
    assert ["drops text of the chat" in change["title"] for change in compared["changes"]] == [True, False]
    assert [finding["key"] for finding in compared["fixed_findings"]] == ["tokens.clean-up/removes-spaces"]
    assert compared["new_findings"][0]["level"] == "warn"
    for text in (run.output, *((tmp_path / f"report.{kind}").read_text() for kind in ("md", "html"))):
        assert "safe only if these changes are meant" in text
        assert "The prompt changes for 1 of your 2 requests: 2." in text
        assert text.index("drops text") < text.index("Fix:") < text.index("tokens.clean-up/removes-spaces")


@pytest.mark.slow
def test_each_model_of_the_settings_is_compared(make, tmp_path):
    models = [make("smollm", f"repo/{name}") for name in ("a", "b")]
    root = tmp_path / "repo"
    (root / "tokcheck.toml").write_text('model = ["a", "b"]\nprofile = "quick"')
    for command in (["init", "-qb", "main"], ["add", "."], ["commit", "-qm", "Start"]):
        git(root, *command)
    assert run_command(root, "diff", "main", ".").status == 0
    models[1].write("tokenizer.json", "{")
    run = run_command(root, "diff", "main", ".", "--report=report.json")
    assert (run.status, "b: tokenizer.json is cut short" in run.output) == (4, True), run.output
    assert [(each["old"], each["verdict"]) for each in run.report()["comparisons"]] == [
        ("a@main", "safe"),
        ("b@main", "unsafe"),
    ]
    git(root, "commit", "-qam", "Break")
    git(root, "checkout", "HEAD^", "--", "b")
    assert "FIXED files.load" in run_command(root, "diff", "main", ".").output


@pytest.mark.slow
def test_models_that_are_renamed_new_or_dropped(make, tmp_path):
    root, source = tmp_path / "repo", make("smollm").path / "chat_template.jinja"
    for name in "ab":
        (root / "models" / name).mkdir(parents=True)
        shutil.copy(source, root / "models" / name / f"{name}.jinja")

    def compared(*models):
        (root / "tokcheck.toml").write_text(f"model = {json.dumps(models)}\nprofile = 'quick'")
        run = run_command(root, "diff", "main", ".", "--report=report.json", "--report=report.md", "--report=r.html")
        assert run.status == 1, run.output
        return [(e["old"], e["new"], *(c["title"] for c in e["changes"])) for e in run.report()["comparisons"]]

    model = make("smollm", "repo/models/one")
    (root / "tokcheck.toml").write_text('model = ["models/one", "models/a/a.jinja"]')
    for command in (
        ["init", "-qb", "main"],
        ["add", "models/one", "models/a", "tokcheck.toml"],
        ["commit", "-qm", "Start"],
    ):
        git(root, *command)
    assert run_command(root, "diff", "main", "models/a/a.jinja", "--profile=quick").status == 0
    assert (
        "has no revision mian"
        in run_command(root, "diff", "mian", "models/a/a.jinja", env={"HF_HUB_OFFLINE": "1"}).output
    )
    assert compared("models/a/a.jinja")[1] == ("models/one", "", "The settings no longer list it, so it is not checked")
    assert compared("models/one", "models/a/a.jinja", "models/b/b.jinja")[2] == (
        "",
        "models/b/b.jinja",
        "The model is new",
    )
    model.edit("generation_config.json", top_k=3).path.rename(root / "models" / "two")
    assert compared("models/two", "models/a/a.jinja")[0] == (
        "models/one@main",
        "models/two",
        "generation_config.json changed top_k",
    )


@pytest.mark.slow
def test_the_pre_commit_hook(repo):
    (hook,) = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    watched = {file.name for file in repo.path.iterdir() if re.search(hook["files"], file.name)}
    assert watched == {file.name for file in repo.path.iterdir() if file.is_file()}
    edit_template(repo, "helpful", "cheerful")
    run = run_command(repo.path, *shlex.split(hook["entry"])[1:])
    assert (run.status, run.output.count("FAIL snapshot.chats")) == (1, 1), run.output
