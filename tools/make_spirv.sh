#!/bin/sh
# Prints vk_kernels/infer_spirv.inc. GLSLC must know GL_KHR_cooperative_matrix, and have spirv-opt
# beside it. Functions are not inlined, which keeps the file small; drivers inline them anyway.
set -eu
glslc=$(command -v "${GLSLC:-glslc}")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# shader NAME SOURCE FLAG...
shader() {
    name=$1
    shift
    "$glslc" -O0 -Werror --target-env=vulkan1.3 -Isrc "$@" -o "$scratch/plain.spv"
    "${glslc%/*}/spirv-opt" --target-env=vulkan1.3 --strip-debug --eliminate-dead-functions \
        --eliminate-local-single-block --eliminate-local-single-store --ssa-rewrite \
        --eliminate-dead-code-aggressive --merge-blocks --eliminate-dead-const --compact-ids \
        "$scratch/plain.spv" -o "$scratch/small.spv"
    echo "static const uint32_t spirv_${name}[] = {"
    od -An -v -tu4 -w96 "$scratch/small.spv" | sed 's/^ *//; s/  */,/g; s/$/,/'
    echo "};"
}

echo '// Generated from vk_kernels/ by `make spirv`. Do not edit.'
echo '// SPDX-License-Identifier: MIT'
for source in $(LC_ALL=C ls vk_kernels/*.comp); do
    stem=$(basename "$source" .comp)
    shader "$stem" "$source"
    if grep -q tiles.glsl "$source"; then shader "${stem}_matrix" "$source" -DMATRIX; fi
done
