name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  desktop:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v7
      - uses: astral-sh/setup-uv@v10.3.2
      - name: Install puna as the README does, and run its first command
        run: |
          uv tool install .
          "$(uv tool dir --bin)/puna" run hf.co/HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?" --temperature 0
      - name: Run the tests that need no other runtime as an oracle
        run: uv run --group desktop-tests python -X utf8 -m pytest -q @tests/desktop.txt
