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
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      # For the oldest and the newest Redis, which come from conda-forge.
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run
        # A login shell, which has micromamba on its PATH.
        shell: bash -el {0}
