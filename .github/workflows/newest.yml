name: Newest dependencies
on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:
permissions:
  contents: read
env:
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - name: Lift the pins, but stay with Jupyter Book 1
        run: sed -i -E 's/"jupyter-book==[^"]+"/"jupyter-book<2"/; s/"([a-z-]+)==/"\1>=/g' pyproject.toml
      - run: make test
