#!/usr/bin/env bash
# usage: cross.sh [win-64 osx-64 osx-arm64]    (`make cross` sets up for it)
# Compiles and links the native modules with Zig's Clang, against conda-forge's Python for each
# platform. Nothing is run.
set -euo pipefail

version=$(python -c 'import sysconfig; print(sysconfig.get_python_version())')
zig=$(python -c 'import pathlib, ziglang; print(pathlib.Path(ziglang.__file__).with_name("zig"))')

for platform in ${@:-win-64 osx-64 osx-arm64}; do
    folder=${CROSS_FOLDER:-$PWD/build/cross}/$platform
    root=$folder/python
    [[ -d $root/include ]] ||
        micromamba create -qy -p "$root" --platform "$platform" -c conda-forge --no-deps "python=$version"
    case $platform in
        win-64)
            target=x86_64-windows-gnu
            options=(-DCMAKE_SYSTEM_NAME=Windows -DCMAKE_SYSTEM_PROCESSOR=AMD64
                -DPython_INCLUDE_DIR="$root/include" -DNB_SUFFIX=.pyd
                -DPython_LIBRARY="$root/libs/python${version/./}.lib") ;;
        *)
            processor=$([[ $platform == osx-64 ]] && echo x86_64 || echo aarch64)
            target=$processor-macos.13.3
            options=(-DCMAKE_SYSTEM_NAME=Darwin -DCMAKE_SYSTEM_PROCESSOR="$processor"
                -DPython_INCLUDE_DIR="$root/include/python$version"
                -DCMAKE_INSTALL_NAME_TOOL=true) ;;
    esac
    for tool in ar ranlib; do
        printf '#!/bin/sh\nexec "%s" %s "$@"\n' "$zig" "$tool" > "$folder/$tool"
    done
    # Zig's linker makes no bundles and takes no list of Python's symbols. So on a Mac a module is
    # a shared library, which looks them up when it loads.
    cat > "$folder/c++" << END
#!/usr/bin/env bash
set -- "\${@/#-bundle/-shared}"
exec '$zig' c++ -target $target "\${@/-Wl,@*/-Wl,-undefined,dynamic_lookup}"
END
    chmod +x "$folder"/{ar,ranlib,c++}
    cmake -S . -B "$folder/objects" -G Ninja -DCMAKE_BUILD_TYPE=Release "${options[@]}" \
        -DCMAKE_CXX_COMPILER="$folder/c++" -DCMAKE_AR="$folder/ar" -DCMAKE_RANLIB="$folder/ranlib" \
        -DCMAKE_CXX_SCAN_FOR_MODULES=OFF -DCMAKE_LINK_DEPENDS_USE_LINKER=OFF \
        -DPython_EXECUTABLE="$(command -v python)" -Dnanobind_DIR="$(python -m nanobind --cmake_dir)"
    cmake --build "$folder/objects"
    echo "Built for $platform:" "$folder"/objects/{cpu,engine,linear}*
done
