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
      windows_lines: ${{ steps.plan.outputs.windows_lines }}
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
      PLATFORM: ${{ matrix.platform }}
      FUSEDOPS_DEBIAN_MIRROR: ${{ vars.DEBIAN_MIRROR }} # For the nvcc of cu118.
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.11"
      - run: bash ci/free_disk.sh
      - if: matrix.platform != 'any'
        run: python ci/build_wheel.py "$LINE" --platform "$PLATFORM" --container
      - if: matrix.platform == 'any'
        run: python ci/build_wheel.py "$LINE"
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: built-${{ matrix.line }}-${{ matrix.platform }}
          path: wheelhouse/
          if-no-files-found: error

  test:
    name: Test ${{ matrix.line }} for ${{ matrix.platform }} on the ${{ matrix.environment }} Python and torch
    needs: [plan, build]
    # One failed build must not skip the tests of the others. `collect` decides what a release may lack.
    if: ${{ !cancelled() && needs.plan.result == 'success' }}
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
      - run: bash ci/free_disk.sh
      - env:
          ENVIRONMENT: ${{ matrix.environment }}
        run: |
          python ci/run_tests.py --wheel wheelhouse --on "$ENVIRONMENT"
          python ci/release.py passed wheelhouse "$ENVIRONMENT" marks
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: passed-${{ matrix.line }}-${{ matrix.platform }}-${{ matrix.environment }}
          path: marks/

  wine:
    name: Test ${{ matrix.line }} under Wine
    needs: [plan, build]
    if: ${{ !cancelled() && needs.plan.result == 'success' }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        line: ${{ fromJSON(needs.plan.outputs.windows_lines) }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: built-${{ matrix.line }}-windows-x64
          path: wheelhouse
      - run: bash ci/free_disk.sh
      - run: sudo apt-get update && sudo apt-get install -y --no-install-recommends wine wine64
      - run: python ci/run_windows_tests.py --wheel wheelhouse
      - run: python ci/release.py passed wheelhouse wine marks
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: passed-${{ matrix.line }}-wine
          path: marks/

  gpu:
    name: Test ${{ matrix.line }} on a GPU
    # GPU_RUNNER is the label of a self-hosted Linux runner.
    if: ${{ !cancelled() && needs.plan.result == 'success' && vars.GPU_RUNNER != '' }}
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
    needs: [plan, test, wine, gpu]
    if: ${{ !cancelled() && needs.plan.result == 'success' && contains(fromJSON('["success", "skipped"]'), needs.gpu.result) }}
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
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: passed-*
          path: marks
      - run: python ci/release.py collect built release --marks marks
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
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: release
          path: release
      - env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: python ci/release.py announce release
