name: GPU matrix

on: workflow_dispatch

jobs:
  matrix:
    runs-on: [self-hosted, linux, gpu]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.10
            3.11
      - run: pip install --editable ".[dev]"
      # A runner has no ten-minute limit, and may have few cores.
      - run: python -m compat_matrix.gpu --seconds 3000
      - run: python -m compat_matrix --device cuda
        if: always()
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: results-to-commit
          path: |
            compat_matrix/results/cuda.json
            compat_matrix/results/gpu-run.json
            compat_matrix/README.md
            docs/hardware.md
            ioaf_adapters/adapters/tested.json
            build/gpu/log.txt
