#!/usr/bin/env bash
# Runs Debian's Python for 64-bit Arm under qemu, with the arguments given. The first call sets it up in build/arm.
# It needs Debian 12, root for apt-get, and uv on the PATH.
set -euo pipefail
cd "$(dirname "$0")/../.."
home=$PWD/build/arm
python=$home/root/usr/bin/emulated-python

if ! command -v qemu-aarch64-static >/dev/null; then
    apt-get update -qq
    apt-get install -qq --no-install-recommends qemu-user-static >/dev/null
fi
if [ ! -x "$python" ]; then
    # apt gets lists and a cache of its own, so that the machine's architectures stay as they are.
    rm -rf "$home" && mkdir -p "$home"/apt/{lists,archives}/partial && touch "$home/apt/status"
    apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User=root
        -o "Dir::State=$home/apt" -o "Dir::State::status=$home/apt/status" -o "Dir::Cache=$home/apt")
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends python3.11 libstdc++6
    for package in "$home"/apt/archives/*.deb; do dpkg -x "$package" "$home/root"; done
    # Python takes this script for its executable, so its subprocesses are emulated too, with no help from binfmt.
    cat >"$python" <<END
#!/bin/sh
exec qemu-aarch64-static -cpu neoverse-n1 -L "$home/root" -0 "\$0" "$home/root/usr/bin/python3.11" "\$@"
END
    chmod +x "$python"
fi
if [ pyproject.toml -nt "$home/.packages" ]; then
    install=(uv pip install --quiet --target "$home/root/usr/lib/python3/dist-packages" --python-version 3.11
        --python-platform aarch64-manylinux_2_28 --compile-bytecode)
    "${install[@]}" --requirements pyproject.toml --extra cpu --extra test
    "${install[@]}" --no-deps tensorflow-serving-api
    touch "$home/.packages"
fi

# TensorFlow's Python is very slow under emulation, so the machine's own makes the tests' models and expected answers.
ORACLE_PYTHON=$(command -v python) PYTHONPATH=$PWD exec "$python" "$@"
