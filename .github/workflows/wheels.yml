# Builds and checks the sdist and a wheel for each Python and architecture. It publishes nothing.
name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v6
        with:
          name: sdist
          path: dist/*.tar.gz

  wheel:
    name: Python ${{ matrix.python }} on ${{ matrix.runner }}
    needs: sdist
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
        python: ["3.10", "3.11", "3.12", "3.13", "3.14"]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v7
        with:
          name: sdist
          path: dist
      - name: Build the wheel from the sdist
        env:
          PYTHON_VERSION: ${{ matrix.python }}
        run: >-
          pipx run 'cibuildwheel==4.4.*' --config-file ci/cibuildwheel.toml
          --only "cp${PYTHON_VERSION/./}-manylinux_$(uname -m)" dist/*.tar.gz
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Use it beside each torch
        env:
          PIP_NO_CACHE_DIR: "1" # three builds of torch would fill the runner's disk
        run: ci/check-wheel wheelhouse/*.whl
      - uses: actions/upload-artifact@v6
        with:
          name: wheel-${{ matrix.python }}-${{ matrix.runner }}
          path: wheelhouse/*.whl
