#!/usr/bin/env bash
# Gathers a build's GPU check, with every library that it needs but the C and C++ runtimes, into a
# folder that runs from anywhere.
#   assemble_pack.sh BUILD FOLDER
set -euo pipefail
source=$(realpath "$(dirname "$0")/../..")
build=$(realpath "$1")
venv=$("$source/scripts/python-env")
packages=$(echo "$venv"/lib/python*/site-packages)
mkdir -p "$2"/{bin,lib,python,native/include}
cd "$2"

cp "$source/tests/cuda/run_pack.py" run
cp -r "$build/simulated" .
cp "$build"/bin/{tensord,tensorctl,cuda_tests} bin
cp "$build/lib/libtensord_hdf5.so" lib
ldd "$build"/bin/{tensord,tensorctl,cuda_tests} "$build/lib/libtensord_hdf5.so" |
  awk '$2 == "=>" && $1 !~ /^lib(c|m|resolv|gcc_s|stdc\+\+)\.so/ { print $3 }' | sort -u | xargs cp -L -t lib
for file in bin/* lib/*; do
  # shellcheck disable=SC2016  # The loader expands it.
  "$venv/bin/patchelf" --set-rpath '$ORIGIN/../lib' "$file"
done

cp -r "$source/python/tensord" "$packages"/{pytest,_pytest,pluggy,iniconfig,packaging,pygments,py.py} python
cp "$build"/python/tensord/_native*.so python/tensord
# shellcheck disable=SC2016  # The loader expands it.
"$venv/bin/patchelf" --set-rpath '$ORIGIN/../../lib' python/tensord/_native*.so

# For another version of Python, the extension is compiled there.
cp -r "$packages"/nanobind/{include,ext/robin_map/include} native
cp -r "$packages/nanobind/src" native/nanobind
(
  cd "$source"
  # Its sources, and those of the project's headers that they include.
  g++ -std=c++20 -MM -MG -I. -Iinclude python/src/*.cc | grep -oE '\S+\.(cc|h)\b' | sort -u |
    while read -r file; do [[ ! -f $file ]] || cp --parents "$file" "$OLDPWD/native"; done
)
# The program for libtorch is always compiled there.
cp -r "$source/include/tensord" native/include
cp "$source/tests/interop/libtorch_on_device.cc" native

cp -r "$source/tests/cuda/python" tests
printf '[pytest]\naddopts = -p no:cacheprovider\n' >tests/pytest.ini
mkdir benchmarks
cp "$source"/benchmarks/{cuda_peers,timing}.py benchmarks
find . -name __pycache__ -prune -exec rm -r {} +
