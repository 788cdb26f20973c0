#!/usr/bin/env bash
# Runs the contract suite on this machine's GPU, or reports a skip.
#   hardware_test.sh FOLDER_OF_PROGRAMS
set -euo pipefail
"$1/cuda_tests" --describe-gpu || exit 77
exec "$1/cuda_tests"
