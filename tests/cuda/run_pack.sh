#!/usr/bin/env bash
# The GPU check, as scripts/gpu-check packs it.
#
#   run [--simulated] [contract] [python] [benchmark]
#
# With no part named, it runs them all. $PYTHON chooses the interpreter.
set -uo pipefail
cd "$(dirname "$0")" || exit
if [[ ${1:-} == --simulated ]]; then
  export LD_LIBRARY_PATH=$PWD/simulated
  shift
fi
(($# > 0)) || set -- contract python benchmark
python=${PYTHON:-python3}
export PYTHONPATH=$PWD/python${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

# Most of a test's time goes to creating contexts, so a few run at once.
check_contract() {
  local shards=4 shard failed=0 pids=()
  for ((shard = 0; shard < shards; ++shard)); do
    GTEST_TOTAL_SHARDS=$shards GTEST_SHARD_INDEX=$shard bin/cuda_tests >"contract-$shard.log" 2>&1 &
    pids+=($!)
  done
  for shard in "${!pids[@]}"; do
    wait "${pids[shard]}" || { failed=1 && echo "Shard $shard failed."; }
    grep -vE '^\[( RUN|       OK|-------)|^Note:|^$' "contract-$shard.log"
  done
  return $failed
}

build_extension() {
  local headers extension
  headers=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))') || return
  extension=python/tensord/_native$("$python" -c 'import sysconfig; print(sysconfig.get_config_var("EXT_SUFFIX"))')
  [[ -f $extension ]] && return
  printf '%s\n' native/python/src/*.cc native/nanobind/nb_combined.cpp |
    xargs -P "$(nproc)" -I {} g++ -std=c++20 -O2 -DNDEBUG -fPIC -fvisibility=hidden -fno-strict-aliasing \
      -Inative -Inative/include -I"$headers" -c {} -o {}.o || return
  # shellcheck disable=SC2016  # The loader expands it.
  g++ -shared -Wl,--wrap=__gxx_personality_v0 native/python/src/*.o native/nanobind/*.o lib/libtensord.so.* -Wl,-rpath,'$ORIGIN/../../lib' -o "$extension"
}

check_python() {
  build_extension && PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 "$python" -m pytest -q -ra -c /dev/null -p no:cacheprovider --rootdir tests tests
}

check_benchmark() { build_extension && "$python" benchmarks/cuda_peers.py; }

bin/cuda_tests --describe-gpu || exit
verdicts=()
status=0
for part in "$@"; do
  echo "== $part"
  started=$SECONDS
  case $part in
    contract) check_contract ;;
    python) check_python ;;
    benchmark) check_benchmark ;;
    *) echo "There is no such part." && false ;;
  esac
  case $? in
    0) verdict=passed ;;
    77) verdict=skipped ;;
    *) verdict=FAILED status=1 ;;
  esac
  verdicts+=("$part: $verdict, in $((SECONDS - started)) s")
done
echo "== On $(bin/cuda_tests --describe-gpu)"
printf '%s\n' "${verdicts[@]}"
exit $status
