#!/usr/bin/env bash
# Explores every state of a model with Spin. If a BUG_ is defined, it passes only if Spin finds that.
#   check.sh MODEL NAME[=VALUE]...
set -euo pipefail
model=$(realpath "$(dirname "$0")/$1.pml")
shift
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

spin "${@/#/-D}" -a "$model"
gcc -O1 -w -DSAFETY -DCOLLAPSE -DMEMLIM=4096 -o pan pan.c
./pan -m1000000 -n -w26 >report || true
grep -E 'pan:|errors:|states, stored' report
if [[ $* == *BUG_* ]]; then
  grep -qE 'assertion violated|invalid end state \(' report
else
  grep -q 'errors: 0$' report
  if grep -E 'not completed|too small|MEMLIM' report; then exit 1; fi
fi
