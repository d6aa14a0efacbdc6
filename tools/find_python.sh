#!/bin/sh
# Prints a Python for which Halide 21 has a wheel, or says what to install.
if [ "$(uname -s)" = Linux ] && [ "$(uname -m)" != x86_64 ]; then
    echo "Halide 21 has no wheel for Linux on $(uname -m), so halide-torch cannot be built here." >&2
    exit 1
fi
check='import ensurepip, sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))'
for python in python3 python3.13 python3.12 python3.11 python; do
    if "$python" -c "$check" 2>/dev/null; then
        echo "$python"
        exit
    fi
done
echo "Building needs Python 3.11, 3.12 or 3.13 with venv, since Halide 21 has no wheel for 3.14." >&2
echo "Install one (apt install python3.13-venv, or uv python install 3.13), or pass PYTHON=." >&2
exit 1
