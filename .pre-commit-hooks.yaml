- id: tokcheck
  name: tokcheck
  description: Check the tokenizer, the chat template and the stop ids, and compare the snapshots.
  entry: tokcheck check --profile=quick --generate=never
  language: python
  pass_filenames: false
  # Else pre-commit would run no hook for a commit that only deletes a file.
  always_run: true
  files: '\.(jinja|model(\.v\d+)?|spm|tiktoken|snap|gguf)$|(^|/)(\w*config|\w*token\w*|chat_template|tekken\w*|vocab\w*)\.json$|(^|/)(merges\.txt|vocab\w*\.txt|tokcheck\.toml|Modelfile)$'
