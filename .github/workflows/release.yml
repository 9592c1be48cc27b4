name: release

# A tag publishes. A manual run is a dry run, whatever it is started on: it does everything but publish.
on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: release-${{ github.ref }}

defaults:
  run:
    shell: bash

jobs:
  plan:
    runs-on: ubuntu-24.04
    outputs:
      builds: ${{ steps.plan.outputs.builds }}
      tests: ${{ steps.plan.outputs.tests }}
      gpu_lines: ${{ steps.plan.outputs.gpu_lines }}
      projects: ${{ steps.plan.outputs.projects }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.11"
      - id: plan
        run: python ci/release.py plan "$GITHUB_REF" >> "$GITHUB_OUTPUT"

  build:
    name: Build ${{ matrix.line }} for ${{ matrix.platform }}
    needs: plan
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.builds) }}
    env:
      LINE: ${{ matrix.line }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.11"
      - if: startsWith(matrix.platform, 'linux')
        run: python ci/build_wheel.py "$LINE" --container
      - if: matrix.platform == 'any'
        run: python ci/build_wheel.py "$LINE"
      - if: runner.os == 'Windows'
        uses: ilammy/msvc-dev-cmd@0b201ec74fa43914dc39ae48a89fd1d8cb592756 # v1.13.0
      - if: runner.os == 'Windows'
        uses: Jimver/cuda-toolkit@3d45d157f327c09c04b50ee6ccdea2d9d017ec76 # v0.2.35
        with:
          cuda: ${{ matrix.toolkit }}
          method: network
          sub-packages: ${{ matrix.packages }}
          use-github-cache: false
          use-local-cache: false
      - if: runner.os == 'Windows'
        shell: pwsh # Under Git Bash, the Unix link hides MSVC's.
        run: python ci/build_wheel.py $env:LINE
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: built-${{ matrix.line }}-${{ matrix.platform }}
          path: wheelhouse/
          if-no-files-found: error

  test:
    name: Test ${{ matrix.line }} for ${{ matrix.platform }} on the ${{ matrix.environment }} Python and torch
    needs: [plan, build]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.tests) }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: built-${{ matrix.line }}-${{ matrix.platform }}
          path: wheelhouse
      - env:
          ENVIRONMENT: ${{ matrix.environment }}
        run: python ci/run_tests.py --wheel wheelhouse --on "$ENVIRONMENT"

  gpu:
    name: Test ${{ matrix.line }} on a GPU
    if: vars.GPU_RUNNER != '' # The label of a self-hosted Linux runner.
    needs: [plan, build]
    runs-on: ${{ vars.GPU_RUNNER }}
    timeout-minutes: 60
    strategy:
      max-parallel: 1
      matrix:
        line: ${{ fromJSON(needs.plan.outputs.gpu_lines) }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: built-${{ matrix.line }}-linux-x86_64
          path: wheelhouse
      - run: python ci/run_tests.py --wheel wheelhouse --on current --require-gpu -m gpu

  collect:
    needs: [test, gpu]
    if: ${{ !cancelled() && needs.test.result == 'success' && contains(fromJSON('["success", "skipped"]'), needs.gpu.result) }}
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: built-*
          path: built
      - run: python ci/release.py collect built release
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: release
          path: release/

  publish:
    name: Publish ${{ matrix.project }}
    needs: [plan, collect]
    # Without a status function, a skipped GPU job would skip this one too.
    if: ${{ !cancelled() && needs.collect.result == 'success' && github.event_name == 'push' }}
    runs-on: ubuntu-24.04
    environment: pypi-${{ matrix.project }} # A pending trusted publisher needs an environment of its own.
    permissions:
      id-token: write # Trusted publishing and attestations.
    strategy:
      fail-fast: false
      matrix:
        project: ${{ fromJSON(needs.plan.outputs.projects) }}
    steps:
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: release
          path: release
      - uses: pypa/gh-action-pypi-publish@dc37677b2e1c63e2034f94d8a5b11f265b73ba33 # v1.14.2
        with:
          packages-dir: release/${{ matrix.project }}
          attestations: true

  github-release:
    needs: publish
    if: ${{ !cancelled() && needs.publish.result == 'success' && github.event_name == 'push' }}
    runs-on: ubuntu-24.04
    permissions:
      contents: write # Creates the release.
    steps:
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: release
          path: release
      - env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes release/*/* release/SHA256SUMS
