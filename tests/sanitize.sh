#!/usr/bin/env bash
# Usage: tests/sanitize.sh SANITIZERS TESTS...
# Builds the core with -fsanitize=SANITIZERS beside the usual build, and runs the tests on it.
set -euo pipefail
sanitizers=$1
shift
build=build/sanitize-${sanitizers//,/-}
python=$PWD/.venv/bin/python

"$python" -m pip install --quiet --no-deps --no-build-isolation --upgrade --target "$build/site" . \
  -Cbuild-dir="$build/core" -Cinstall.strip=false -Ccmake.define.LONGTAIL_TEST_VARIANT=ON \
  -Ccmake.define.LONGTAIL_SANITIZE="$sanitizers"

runtime=$([ "$sanitizers" = thread ] && echo libtsan.so || echo libasan.so)
preload="$(c++ -print-file-name=$runtime) $(c++ -print-file-name=libstdc++.so)"
packages=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')

# Python and torch keep memory until exit, and are not instrumented.
export ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1
export UBSAN_OPTIONS=print_stacktrace=1
export TSAN_OPTIONS=halt_on_error=1:ignore_noninstrumented_modules=1:die_after_fork=0
export PYTHONPATH=$PWD/$build/site:$packages
# -S leaves out the editable install's import hook. Older runtimes need a fixed address layout.
setarch -R env LD_PRELOAD="$preload" "$python" -S -c "
import sys, pytest, longtail._core as core
assert '$build' in core.__file__, core.__file__
sys.exit(pytest.main(sys.argv[1:]))" -q --capture=sys -m 'not slow and not compiles' "$@"
