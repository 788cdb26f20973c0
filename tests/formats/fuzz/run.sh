#!/usr/bin/env bash
# Builds the fuzzers of our own parsers with clang, ASan and UBSan, and runs each with a fixed seed.
#   run.sh BUILD_FOLDER [RUNS]
set -euo pipefail
out=$(realpath -m "$1")
runs=${2:-150000}
cd "$(dirname "$0")/../../.."
rm -rf "$out"
mkdir -p "$out"/{safetensors,shard_index,npy}

flags=(-std=c++20 -O1 -I. -Iinclude "-fsanitize=fuzzer,address,undefined" -fno-sanitize-recover=all)
shared=(core/{cast,dtypes,fail,layout,text}.cc formats/{json_events,numpy/npy_header,safetensors_header}.cc)
objects=()
for source in "${shared[@]}"; do
  objects+=("$out/$(basename "$source").o")
  ccache clang++ "${flags[@]}" -c "$source" -o "${objects[-1]}"
done

cat >"$out/safetensors/seed" <<'END'
{"a":{"dtype":"F32","shape":[2,3],"data_offsets":[0,24]},"b":{"dtype":"I64","shape":[],"data_offsets":[24,32]},"c":{"dtype":"F4","shape":[0,2],"data_offsets":[32,32]},"__metadata__":{"k":"{\"b\":\"a\"}"}}
END
echo '{"metadata":{"total_size":1},"weight_map":{"a":"x/./1.safetensors"}}' >"$out/shard_index/seed"
printf '\x93NUMPY\x01\x00\x46\x00%-70s' "{'descr': '>f4', 'fortran_order': True, 'shape': (2, 3), }" >"$out/npy/seed"

for parser in safetensors shard_index npy; do
  clang++ "${flags[@]}" "tests/formats/fuzz/${parser}_fuzzer.cc" "${objects[@]}" -o "$out/${parser}_fuzzer"
  "$out/${parser}_fuzzer" -seed=1 -runs="$runs" -max_len=512 -artifact_prefix="$out/" "$out/$parser" \
    2>"$out/$parser.log" || { tail -n 40 "$out/$parser.log"; exit 1; }
  echo "$parser: $(tail -n 2 "$out/$parser.log" | head -n 1)"
done
