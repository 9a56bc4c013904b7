#!/usr/bin/env bash
# Regenerates the locks from setup.cfg. Versions already locked stay, unless --upgrade is passed.
set -euo pipefail
cd "$(dirname "$0")/.."

lock() {
  "${UV:-uv}" pip compile setup.cfg --quiet --no-header --no-annotate \
    --python-version 3.11 --python-platform x86_64-manylinux_2_36 "$@"
}

lock "$@" --all-extras --output-file requirements/dev.txt
