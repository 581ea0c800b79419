#!/usr/bin/env bash
# usage: arm.sh PYTEST_ARGUMENTS...    (`make arm` sets up for it)
# Cross-compiles for 64-bit Arm, and tests under QEMU with Debian's Python for Arm.
set -euo pipefail

folder=$PWD/build/arm
root=$folder/root
version=$(python -c 'import sysconfig; print(sysconfig.get_python_version())')

# apt keeps its state in the folder and only downloads, so the machine is left as it is.
unpack_python() {
    mkdir -p "$root" "$folder"/apt/{lists,archives}/partial
    touch "$folder/apt/status"
    local apt=(
        apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
        -o Dir::State="$folder/apt" -o Dir::State::status="$folder/apt/status"
        -o Dir::Cache="$folder/apt" -o APT::Sandbox::User="$(id -un)"
    )
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends -y \
        "python$version" "libpython$version-dev" libstdc++6
    for package in "$folder"/apt/archives/*.deb; do dpkg -x "$package" "$root"; done
}

if [[ ! -x $folder/python ]]; then
    unpack_python
    python -m pip install --quiet --target "$folder/dependencies" --only-binary :all: \
        --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
        numpy scipy scikit-learn joblib tqdm jinja2 clarabel pandas pytest pytest-xdist
    # The launcher names itself as the program, so that child processes are emulated too.
    # Static, because the other QEMU aborts in its plugin code when a forked child starts a thread.
    cat > "$folder/python" << END
#!/bin/sh
export PYTHONHOME='$root/usr' PYTHONPATH='$folder/site:$folder/dependencies'
exec qemu-aarch64-static -cpu cortex-a72 -L '$root' -0 "\$0" '$root/usr/bin/python$version' "\$@"
END
    chmod +x "$folder/python"
fi

rm -rf "$folder/site"
CXX=aarch64-linux-gnu-g++ CXXFLAGS="-idirafter $root/usr/include" \
    SETUPTOOLS_EXT_SUFFIX=.cpython-${version/./}-aarch64-linux-gnu.so \
    python -m pip install --quiet --no-build-isolation --no-deps --target "$folder/site" . \
    -C build-dir="$folder/objects" \
    -C cmake.define.CMAKE_SYSTEM_NAME=Linux -C cmake.define.CMAKE_SYSTEM_PROCESSOR=aarch64 \
    -C cmake.define.Python_INCLUDE_DIR="$root/usr/include/python$version"

OPENBLAS_NUM_THREADS=1 exec "$folder/python" -m pytest -q "$@"
