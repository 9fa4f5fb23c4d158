# Checks everything each night, with the weights, new random inputs and the newest libraries.
name: tokcheck nightly

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

env:
  # Anything that pip can install. The repository variable wins.
  TOKCHECK_SOURCE: ${{ vars.TOKCHECK_SOURCE || '@SOURCE@' }}
  HF_TOKEN: ${{ secrets.HF_TOKEN }}
  # The settings are this repository's own, so they may name code and servers.
  TOKCHECK_TRUST_SETTINGS: "1"

jobs:
  check:
    # The label of your GPU runner.
    runs-on: ${{ vars.TOKCHECK_GPU_RUNNER || 'gpu' }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          lfs: true
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install the newest libraries
        run: |
          python -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install --upgrade torch peft "${TOKCHECK_SOURCE:?set this repository variable to where pip can get pytest-tokcheck}"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      - name: Install llama.cpp, if the snapshots hold its ids
        run: |
          if grep -rqx 'llama.cpp' snapshots 2> /dev/null && ! command -v llama-tokenize; then
            conda create --yes --quiet --prefix "$RUNNER_TEMP/llama" --override-channels --channel conda-forge 'llama.cpp=*=cpu*'
            ln -s "$RUNNER_TEMP/llama/bin/llama-tokenize" "$RUNNER_TEMP/venv/bin/"
          fi
      - name: Check
        run: |
          seed=$((RANDOM * 32768 + RANDOM))
          echo "To repeat this run, pass --tokcheck-profile=nightly --tokcheck-seed=$seed"
          pytest --noconftest --ignore-glob='*' --tokcheck-profile=nightly --tokcheck-seed="$seed" \
            --tokcheck-generate=always --tokcheck-require=generate --tokcheck-report="$RUNNER_TEMP/tokcheck.json"
      - name: Report
        if: ${{ !cancelled() }}
        run: |
          tokcheck report "$RUNNER_TEMP/tokcheck.json" >> "$GITHUB_STEP_SUMMARY"
          tokcheck report "$RUNNER_TEMP/tokcheck.json" --annotations --output "$RUNNER_TEMP/tokcheck.html"
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: tokcheck-nightly
          path: ${{ runner.temp }}/tokcheck.*
