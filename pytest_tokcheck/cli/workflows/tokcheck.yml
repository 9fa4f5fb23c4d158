# Checks the tokenizer and the chat template on every pull request, without the weights.
name: tokcheck

on:
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

env:
  # Anything that pip can install. The repository variable wins.
  TOKCHECK_SOURCE: ${{ vars.TOKCHECK_SOURCE || '@SOURCE@' }}
  HF_TOKEN: ${{ secrets.HF_TOKEN }}

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Fetch the tokenizer's large files
        run: |
          if git grep --quiet filter=lfs -- '*.gitattributes'; then
            git lfs pull --include '*.json,*.model,*.model.v*,*.txt,*.tiktoken'
          fi
      - name: Install
        run: |
          python -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install "${TOKCHECK_SOURCE:?set this repository variable to where pip can get pytest-tokcheck}"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      - name: Check
        # To run your own tests too, remove --noconftest and --ignore-glob.
        run: pytest --noconftest --ignore-glob='*' --tokcheck-generate=never --tokcheck-report="$RUNNER_TEMP/tokcheck.json"
      - name: Report
        if: ${{ !cancelled() }}
        run: |
          tokcheck report "$RUNNER_TEMP/tokcheck.json" >> "$GITHUB_STEP_SUMMARY"
          tokcheck report "$RUNNER_TEMP/tokcheck.json" --annotations --output "$RUNNER_TEMP/tokcheck.html"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: tokcheck
          path: ${{ runner.temp }}/tokcheck.*
