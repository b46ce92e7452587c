#!/bin/sh
# shader_table.sh PROGRAM [WORDS]: runs tests/bench/shader_table.c on Mesa's Vulkan drivers, each
# pretending to have a GPU. DRIVERS picks among them. intel_shim.so must be beside the program.
. "$(dirname "$0")/mesa.sh"
export MESA_SHADER_CACHE_DISABLE=true

# on DRIVER COMMAND...
on() (
    driver=$1
    shift
    case $driver in
    old-radv) # for a Strix Halo
        mesa_choose bookworm radeon
        RADV_FORCE_FAMILY=gfx1151 LD_LIBRARY_PATH=$(mesa_libraries bookworm) "$@" ;;
    radv) # for a Strix Point, the RDNA 3.5 that the fake kernel driver knows
        export AMDGPU_GPU_ID=strix1
        mesa_exec radeon libamdgpu_noop_drm_shim.so "$@" ;;
    anv) # for Iris Xe
        mesa_exec intel "$(dirname "$1")/intel_shim.so libamdgpu_noop_drm_shim.so" "$@" ;;
    nvk) # for Ampere
        export NOUVEAU_CHIPSET=174
        mesa_exec nouveau libnouveau_noop_drm_shim.so "$@" ;;
    *) echo "FAILED: $driver is not old-radv, radv, anv or nvk" && exit 2 ;;
    esac
)

mesa_unpack bookworm && mesa_unpack trixie || exit 1
log=$(mktemp)
trap 'rm -f "$log"' EXIT
status=0
for driver in ${DRIVERS:-old-radv radv anv nvk}; do
    on "$driver" "$@" >"$log" 2>&1 || status=1
    grep -v "invalid pci bus info\|not a recognized processor\|unhandled core DRM ioctl" "$log"
    echo
done
exit $status
