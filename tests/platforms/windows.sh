#!/usr/bin/env bash
# Runs Windows's Python under Wine, with the arguments given. The first call sets it up in build/windows.
# It needs Debian, root for apt-get, micromamba, and uv on the PATH.
set -euo pipefail
cd "$(dirname "$0")/../.."
home=$PWD/build/windows

# Wine reads the names of files in the encoding of the locale.
export LC_ALL=C.UTF-8
export WINEPREFIX=$home/prefix WINEDEBUG=-all WINEPATH="$home/python;$home/python/Library/bin"
# Without the first part Wine would download Mono and Gecko. NumPy aborts on Wine's own C runtime.
export WINEDLLOVERRIDES="mscoree,mshtml=;ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b"

if ! command -v wine >/dev/null; then
    apt-get update -qq
    apt-get install -qq --no-install-recommends wine wine64 >/dev/null
fi
if [ ! -e "$home/.python" ]; then
    rm -rf "$home" && mkdir -p "$home"
    micromamba create --quiet --yes --platform win-64 --channel conda-forge --prefix "$home/python" python=3.11
    # micromamba lays out pip's files as on Linux. Wine ignores case, and would take that folder for Python's own Lib.
    rm -rf "$home/python/lib"
    # Wine 8 says that a send would block while another thread's is ending. asyncio takes that for a full socket, and
    # drops the byte that should wake the loop.
    sed -i 's/_csock.setblocking(False)/_csock.setblocking(True)/' "$home/python/Lib/asyncio/proactor_events.py"
    wine wineboot --init
    wine winecfg -v win10
    touch "$home/.python"
fi
if [ pyproject.toml -nt "$home/.packages" ]; then
    install=(uv pip install --quiet --target "$home/python/Lib/site-packages" --python-version 3.11
        --python-platform x86_64-pc-windows-msvc)
    "${install[@]}" --requirements pyproject.toml --extra cpu --extra test
    "${install[@]}" --no-deps tensorflow-serving-api
    # trio asks each socket a question that Wine 8 cannot answer. Without a firewall's layer, this one gives the same.
    sed -i 's/which=WSAIoctls.SIO_BSP_HANDLE_SELECT/which=WSAIoctls.SIO_BASE_HANDLE/' \
        "$home/python/Lib/site-packages/trio/_core/_io_windows.py"
    touch "$home/.packages"
fi

# Python finds no standard streams under Wine unless all three are pipes.
true | PYTHONPATH=Z:$PWD wine "$home/python/python.exe" "$@" 2>&1 | cat
