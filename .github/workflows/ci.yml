name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          # tests/upgrade builds the earlier releases from the history.
          fetch-depth: 0
      # Kvrocks, and the oldest and the newest Redis, come from conda-forge.
      - uses: mamba-org/setup-micromamba@v2
      # Two tests of the program need a PID namespace of their own.
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run
        # Only a login shell has micromamba on its PATH.
        shell: bash -el {0}
