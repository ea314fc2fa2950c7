name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  make:
    name: make ${{ matrix.target }}, Python ${{ matrix.python }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { target: test-versions, python: "3.11" }
          - { target: test-slow, python: "3.11" }
          - { target: test-ecosystem, python: "3.11" }
          - { target: test, python: "3.12" }
          - { target: docs, python: "3.11" }
          - { target: test-install, python: "3.10" }
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # pip cannot install from a shallow clone
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make ${{ matrix.target }}
        env:
          PIP_NO_CACHE_DIR: "1" # torch is large, and the disk is small

  without-fork:
    name: ${{ matrix.os }}, ${{ matrix.numpy }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: windows-latest, numpy: numpy<2 } # whose default integer has 32 bits there
          - { os: windows-latest, numpy: numpy>=2 }
          - { os: macos-latest, numpy: numpy>=2 }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install --constraint constraints.txt . "${{ matrix.numpy }}" hypothesis pytest pytest-timeout scipy
      - run: python -m pytest -m "not slow" tests/order tests/platforms/test_without_fork.py tests/test_public_api.py
