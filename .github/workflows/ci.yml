name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/cache@v4 # the simulator's compiled kernels, which it names by their content
        with:
          path: ~/.cache/mslsim
          key: mslsim-${{ hashFiles('ds4mlx/metal/**', 'tests/support/mslsim/**', 'tests/support/virtual_mac/**') }}
          restore-keys: mslsim-
      - run: .ci/run
