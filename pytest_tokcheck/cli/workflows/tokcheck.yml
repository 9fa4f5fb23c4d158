# Checks the tokenizer and the chat template on every pull request, without the weights, and says what it changes.
name: tokcheck

on:
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

env:
  # Anything that pip can install. A fork's pull request gets no variables or secrets, and uses the quoted value.
  TOKCHECK_SOURCE: ${{ vars.TOKCHECK_SOURCE || '@SOURCE@' }}
  HF_TOKEN: ${{ secrets.HF_TOKEN }}
  # The settings are this repository's own, so they may name code and servers.
  TOKCHECK_TRUST_SETTINGS: "1"

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
        with:
          # A pull request is checked out as a merge, whose first parent is the base branch.
          fetch-depth: 2
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Fetch the tokenizer's large files
        run: |
          if git grep --quiet filter=lfs -- '*.gitattributes'; then
            files='*.json,*.jinja,*.model,*.model.v*,*.spm,*.codes,*.txt,*.tiktoken,*.jsonl,*.csv,*.parquet,*.arrow'
            files+=',*.gguf,*.gz,*.zst,*.bz2,*.xz'
            git lfs pull --include "$files"
            git lfs fetch --include "$files" origin "$(git rev-parse --quiet --verify 'HEAD^1' || echo HEAD)"
          fi
      - name: Install
        run: |
          python -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install "${TOKCHECK_SOURCE:?in this workflow, put where pip can get pytest-tokcheck between the quotes of TOKCHECK_SOURCE}"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      - name: Install llama.cpp, if the snapshots hold its ids
        run: |
          if grep -rqx 'llama.cpp' snapshots 2> /dev/null && ! command -v llama-tokenize; then
            conda create --yes --quiet --prefix "$RUNNER_TEMP/llama" --override-channels --channel conda-forge 'llama.cpp=*=cpu*'
            ln -s "$RUNNER_TEMP/llama/bin/llama-tokenize" "$RUNNER_TEMP/venv/bin/"
          fi
      - name: Check
        # To run your own tests too, remove --noconftest and --ignore-glob.
        run: pytest --noconftest --ignore-glob='*' --tokcheck-generate=never --tokcheck-report="$RUNNER_TEMP/tokcheck.json"
      - name: Report
        if: ${{ !cancelled() }}
        run: |
          if git rev-parse --quiet --verify 'HEAD^1' > /dev/null && git update-ref refs/base-branch 'HEAD^1'; then
            # It exits with 1 for any difference. The step above decides whether the job fails.
            tokcheck diff base-branch . --report "$RUNNER_TEMP/tokcheck.diff.md" --report "$RUNNER_TEMP/tokcheck.diff.html" || true
          fi
          if [[ -f "$RUNNER_TEMP/tokcheck.diff.md" ]]; then
            cat "$RUNNER_TEMP/tokcheck.diff.md"
            printf '\n<details><summary>All findings, old and new</summary>\n\n'
            tokcheck report "$RUNNER_TEMP/tokcheck.json"
            printf '\n</details>\n'
          else
            tokcheck report "$RUNNER_TEMP/tokcheck.json"
          fi >> "$GITHUB_STEP_SUMMARY"
          tokcheck report "$RUNNER_TEMP/tokcheck.json" --annotations --output "$RUNNER_TEMP/tokcheck.html"
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: tokcheck
          path: ${{ runner.temp }}/tokcheck.*
