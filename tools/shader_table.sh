#!/bin/sh
# shader_table.sh PROGRAM [ARGUMENT...]: runs tests/bench/shader_table.c on two versions of RADV, AMD's
# Vulkan driver, each pretending to have an RDNA 3.5 GPU. They come from the backports of this
# machine's Debian mirror, and are unpacked into a cache, not installed: 300 MB each.
cache=${RADV_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/infer-ci/radv}

# unpack SUITE: its Mesa, with all that that needs, under $cache/SUITE/root.
unpack() (
    set -e
    dir=$cache/$1
    [ ! -d "$dir/root" ] || exit 0
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | head -n 1)
    [ -n "$mirror" ] || { echo "apt knows no Debian mirror; run apt-get update" >&2 && exit 1; }
    mkdir -p "$dir/apt/lists/partial" "$dir/apt/archives/partial" "$dir/apt/none" "$dir/apt/root"
    : >"$dir/apt/status"
    printf 'deb %s %s main\n' "$mirror" "$1" "$mirror" "$1-backports" >"$dir/apt/sources.list"
    apt() {
        apt-get -qq -o Dir::Etc::sourcelist="$dir/apt/sources.list" -o Dir::Etc::sourceparts="$dir/apt/none" \
            -o Dir::State::lists="$dir/apt/lists" -o Dir::State::status="$dir/apt/status" \
            -o Dir::Cache="$dir/apt" -o APT::Sandbox::User="$(id -un)" -o Acquire::Languages=none "$@"
    }
    apt update
    apt install -y -d --no-install-recommends -t "$1-backports" mesa-vulkan-drivers mesa-drm-shim
    for package in "$dir"/apt/archives/*.deb; do dpkg-deb -x "$package" "$dir/apt/root"; done
    mv "$dir/apt/root" "$dir/root"
    rm -rf "$dir/apt"
)

# radv SUITE COMMAND...
radv() (
    suite=$1 root=$cache/$1/root
    shift
    libraries=$root/usr/lib/x86_64-linux-gnu
    export VK_ICD_FILENAMES="$(echo "$root"/usr/share/vulkan/icd.d/radeon_icd*.json)"
    export MESA_SHADER_CACHE_DISABLE=true
    case $suite in
    bookworm) RADV_FORCE_FAMILY=gfx1151 LD_LIBRARY_PATH=$libraries "$@" ;;
    # Later versions need a fake kernel driver, which knows gfx1150, and a newer C library.
    *) AMDGPU_GPU_ID=strix1 "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" \
        --preload "$libraries/libamdgpu_noop_drm_shim.so" "$@" ;;
    esac
)

for suite in bookworm trixie; do
    unpack $suite
    [ $? -eq 0 ] || exit 1
done
radv bookworm "$@" >"$cache/table$$" 2>&1 &
radv trixie "$@"
status=$?
wait $! || status=1
grep -v "invalid pci bus info\|not a recognized processor" "$cache/table$$"
rm "$cache/table$$"
exit $status
