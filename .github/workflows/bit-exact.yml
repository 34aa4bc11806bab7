# Rebuilds smollm2 from scratch in four configurations, and compares each with the published manifest.
# Nothing is cached between runs, since the claim is a rebuild from scratch.
name: Bit-exact

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  without-nix:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-26.04, ubuntu-26.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./
        with:
          recipe: smollm2

  with-nix:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-26.04, ubuntu-26.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Free disk space for torch's CUDA libraries, and allow user namespaces
        run: |
          sudo rm -rf /usr/local/lib/android /usr/share/dotnet
          sudo sysctl --ignore --write kernel.apparmor_restrict_unprivileged_userns=0
      - uses: cachix/install-nix-action@f0447bf06aa65bf41cbcb8dc59be1676534b620c # v32.1.1
      - name: Rebuild
        run: nix develop -c nox -s reproduce -- --markdown report.md
      - name: Verify with the standalone app
        run: nix run . -- verify pinned/releases/smollm2/manifest.json --files out/smollm2
      - name: Evaluate every output, and build this system's checks
        run: |
          nix flake check --all-systems --no-build
          nix flake check
      - if: ${{ !cancelled() && hashFiles('report.md') != '' }}
        run: cat report.md >>"$GITHUB_STEP_SUMMARY"
