name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  make:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - {name: Lint and test, targets: lint test}
          - {name: SeaweedFS and Azurite, targets: test-stores}
          # The runner has Docker, so the end-to-end tests make their cluster with kind.
          - {name: End to end on kind, targets: e2e, kind: true}
          - {name: Wheel and chart, targets: dist}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      # The end-to-end tests fetch Helm, kubectl and MinIO with it.
      - if: matrix.kind
        uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - if: matrix.kind
        uses: helm/kind-action@v1
        with:
          install_only: true
      # The CUDA build and its libraries would not leave the runner's disk room for the images.
      - name: Install torch for the CPU
        run: |
          python -m venv .venv
          .venv/bin/pip install --index-url https://download.pytorch.org/whl/cpu \
            "$(sed -n 's/^TORCH ?= //p' Makefile)"
      - run: make ${{ matrix.targets }}
      - if: matrix.targets == 'dist'
        uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/
