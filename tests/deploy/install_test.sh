#!/usr/bin/env bash
# Installs a build, moves it, and runs programs made with find_package and with pkg-config.
#   install_test.sh BUILD_FOLDER SOURCE_FOLDER COMPILER
set -euo pipefail
build=$1 source=$2 compiler=$3
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

cmake --install "$build" --prefix "$work/installed" >/dev/null
mv "$work/installed" "$work/prefix"
"$work/prefix/bin/tensorctl" --version
library=$(find "$work/prefix" -name libtensord.so)

cmake -S "$source/examples" -B "$work/examples" -G Ninja -DCMAKE_PREFIX_PATH="$work/prefix" \
  -DCMAKE_CXX_COMPILER="$compiler" >/dev/null
cmake --build "$work/examples" --target survive_a_kill
"$work/examples/survive_a_kill" | grep "mended: element 0 is now 1"

read -ra flags < <(PKG_CONFIG_PATH="$(dirname "$library")/pkgconfig" pkg-config --cflags --libs tensord)
"$compiler" -std=c++20 "$source/examples/make_checkpoint.cc" "${flags[@]}" -o "$work/make_checkpoint"
LD_LIBRARY_PATH=$(dirname "$library") "$work/make_checkpoint" "$work/model.safetensors"
test -s "$work/model.safetensors"

# Nothing of gRPC or protobuf may reach a program through the library.
if nm -DC --defined-only "$library" | grep -v 'tensord::' ||
  nm -DC --defined-only "$library" | grep -E 'google|tensord::(v1|shm|ops)::' ||
  ldd "$library" | grep grpc; then
  echo "the library exposes more than its own interface" >&2
  exit 1
fi
