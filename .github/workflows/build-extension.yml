# For the maintainers of other extensions. docs/builder.md shows how to call it.
name: build-extension

on:
  workflow_call:
    inputs:
      fusedops:
        description: Where pip gets fusedops, such as its git URL
        type: string
        required: true
      torch:
        description: A JSON list of torch versions
        type: string
        required: true
      python:
        description: A JSON list of Python versions
        type: string
        default: '["3.12"]'
      arch:
        description: A JSON list of architecture lists. An empty one is torch's own
        type: string
        default: '[""]'
      path:
        description: The folder to build
        type: string
        default: .

permissions:
  contents: read

jobs:
  build:
    name: torch ${{ matrix.torch }}, Python ${{ matrix.python }} ${{ matrix.arch }}
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        torch: ${{ fromJSON(inputs.torch) }}
        python: ${{ fromJSON(inputs.python) }}
        arch: ${{ fromJSON(inputs.arch) }}
    env:
      FUSEDOPS_PURE: "1"
      SOURCE: ${{ inputs.fusedops }}
      TORCH: ${{ matrix.torch }}
      TORCH_CUDA_ARCH_LIST: ${{ matrix.arch }}
      TARGET: ${{ inputs.path }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
          submodules: recursive
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install --no-cache-dir "torch==$TORCH" numpy "$SOURCE"
      - run: fusedops build "./$TARGET" --out "$RUNNER_TEMP/wheelhouse"
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: wheels-torch${{ matrix.torch }}-py${{ matrix.python }}-${{ strategy.job-index }}
          path: ${{ runner.temp }}/wheelhouse/*.whl
          if-no-files-found: error
