# shellcheck shell=bash disable=SC1090,SC2154
# The phases of nixpkgs' stdenv that the flake uses, with what its CMake and Ninja hooks do.
set -euo pipefail
export PATH=/usr/bin:/bin SOURCE_DATE_EPOCH=315532800

if [[ -v NIX_ATTRS_SH_FILE ]]; then
    source "$NIX_ATTRS_SH_FILE"
    out=${outputs[out]}
fi

if [[ -v cmakeFlags ]]; then
    cmake -G Ninja -S "$src" -B build "${cmakeFlags[@]}"
    cd build
    if [[ -v compiled ]]; then
        # The quick form: the targets must exist, but the programs come ready made.
        ninja -n "${ninjaFlags[@]}" >/dev/null
        mkdir -p bin
        cp "$compiled"/* bin
    else
        ninja -j "$NIX_BUILD_CORES" "${ninjaFlags[@]}"
    fi
fi

eval "${buildCommand-}"
eval "${installPhase-}"
eval "${installCheckPhase-}"
exit 0
