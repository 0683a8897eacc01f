name: Test
on: [push, pull_request]
permissions:
  contents: read
env:
  # The default build of PyTorch, with CUDA, nearly fills a runner's disk.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
  UV_TORCH_BACKEND: cpu
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: make test
  lowest:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: make test-lowest
