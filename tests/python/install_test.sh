#!/usr/bin/env bash
# Installs the package into a clean environment outside the checkout, and runs the README's first
# example, which needs only NumPy, and both programs there.
#   install_test.sh source|git|WHEEL [PYTHON]
set -euo pipefail
way=$1
[[ $way != *.whl ]] || way=$(realpath "$way")
source=$(realpath "$(dirname "$0")/../..")
work=$(mktemp -d /tmp/tensord-install-XXXXXX)
cd "$work"
unset PYTHONPATH TENSORD_DAEMON
export CXX=${CXX:-c++}  # As the other builds call it, so that ccache serves this one.
export TENSORD_SOCKET=$work/tensord.sock
trap 'if [[ -S $TENSORD_SOCKET ]]; then venv/bin/tensorctl shutdown --purge; fi; rm -rf "$work"' EXIT

"${2:-python3}" -m venv venv
install=(venv/bin/pip install --quiet --disable-pip-version-check)
obstacle="CUDA is unavailable"
case $way in
  source) "${install[@]}" "$source" ;;
  git) # Also the build that has no CUDA Toolkit.
    # With the pinned nanobind, whose path stays the same, so that ccache serves the bindings too.
    "$("$source/scripts/python-env")/bin/pip" wheel --quiet --disable-pip-version-check --no-build-isolation \
      --no-deps -C cmake.define.TENSORD_CUDA=OFF "git+file://$source"
    "${install[@]}" ./*.whl "numpy==1.26.*"  # The oldest that we support.
    obstacle="built without the CUDA Toolkit"
    ;;
  *.whl) "${install[@]}" --only-binary :all: "$way" ;;
esac
[[ $(venv/bin/pip freeze --disable-pip-version-check | grep -cvE '^(numpy|tensord)\b') == 0 ]]
ls venv/lib/python*/site-packages/tensord/{py.typed,_native.pyi}

venv/bin/tensord 2>daemon.log &
until venv/bin/tensorctl status >/dev/null 2>&1; do
  kill -0 $!
  sleep 0.05
done
# shellcheck disable=SC2016  # The backticks are Markdown's.
sed -n '/^```python$/,/^```$/{/^```$/q;/^```/!p}' "$source/README.md" >example.py
venv/bin/python example.py
[[ $(venv/bin/tensorctl cat weights --slice 0,:2) == "[42.0, 1.0]" ]]
[[ $(venv/bin/tensorctl create gpu --shape 1 --device cuda 2>&1) == *"$obstacle"* ]]

# The library finds the daemon in the package, and NumPy gets writable views either way.
venv/bin/python -c '
import numpy, tensord
with tensord.temporary() as store:
    tensor = store.create("x", 3)
    tensor.numpy()[0] = 1
    numpy.asarray(tensor)[1] = 2
    assert numpy.from_dlpack(tensor).tolist() == tensor.tolist() == [1, 2, 0]
    assert store.put("y", numpy.arange(3, dtype=">i2")).add_(numpy.int8(1)).tolist() == [1, 2, 3]
    assert tensor.dtype == numpy.dtype("f4") and tensor.view(numpy.dtype("i4")).dtype == "int32"
    store.save("x", "x.h5")
    store.load("again", "x.h5")
    assert store.open("again:x").tolist() == [1, 2, 0]
'
