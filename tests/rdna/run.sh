#!/bin/sh
# run.sh PROGRAM [ARGUMENT...]: runs a Vulkan program on RADV and the emulated RDNA 3.5 GPU.
# `make rdna` builds the emulator. README.md lists the variables that control it.
root=$(dirname "$0")/../..
. "$root/tools/mesa.sh"
emulator=${RDNA_EMULATOR:-$root/build/tests/librdna.so}
[ $# -gt 0 ] || { echo "usage: $0 PROGRAM [ARGUMENT...]" >&2 && exit 2; }
[ -f "$emulator" ] || { echo "$emulator is missing; run make rdna" >&2 && exit 1; }
mesa_unpack trixie >&2 || exit
export AMDGPU_GPU_ID="${AMDGPU_GPU_ID:-strix1}" RDNA_LOADER="$(mesa_libraries trixie)/libvulkan.so.1"
mesa_exec radeon "$emulator libamdgpu_noop_drm_shim.so" "$@"
