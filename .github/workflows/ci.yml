name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    strategy:
      fail-fast: false
      matrix:
        # The kernels run on real Metal on macOS (arm64), and on the simulator on Linux.
        include:
          - { os: macos-15, python: "3.13" }
          - { os: ubuntu-24.04, python: "3.11" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: .ci/run
