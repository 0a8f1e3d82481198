name: macOS

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  # Apple's compiler on every kernel variant at the released sizes. It needs no GPU.
  kernels:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: macos-15, std: metal3.2 }
          - { os: macos-26, std: metal4.0 }
          - { os: xcode-27, std: metal4.1 } # GitHub's image of macOS 27
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: pip install --quiet --editable '.[dev]'
      # From Xcode 26 on, the Metal toolchain is a separate download.
      - run: xcrun -sdk macosx metal --version || xcodebuild -downloadComponent MetalToolchain
      - run: python scripts/build_kernels.py --std ${{ matrix.std }}

  # The quick tests on real Metal. A hosted runner has 7 GB and a paravirtual GPU, so the slow ones run only on Linux.
  tests:
    runs-on: macos-15
    timeout-minutes: 60
    env:
      CI: "true"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: pip install --quiet --editable '.[dev]'
      - run: pytest
