name: Tests
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # one test installs from the git history
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: bash .ci/run
