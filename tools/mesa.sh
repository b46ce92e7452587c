# mesa.sh: Mesa's drivers with no GPU, for scripts to source. They come from the backports of this
# machine's Debian mirror, and are unpacked into a cache, not installed: 300 MB for each suite.
mesa_cache=${RADV_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/infer-ci/radv}

# mesa_unpack SUITE: its Mesa, with all that that needs, under $mesa_cache/SUITE/root. Of two scripts
# that want it at once, one waits.
mesa_unpack() (
    dir=$mesa_cache/$1
    [ ! -d "$dir/root" ] || exit 0
    mkdir -p "$dir" && exec 9>"$dir/lock" && flock 9 || exit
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
    apt update || exit
    apt install -y -d --no-install-recommends -t "$1-backports" mesa-vulkan-drivers mesa-drm-shim || exit
    for package in "$dir"/apt/archives/*.deb; do dpkg-deb -x "$package" "$dir/apt/root" || exit; done
    mv "$dir/apt/root" "$dir/root" && rm -rf "$dir/apt"
)

# mesa_libraries SUITE
mesa_libraries() { echo "$mesa_cache/$1/root/usr/lib/x86_64-linux-gnu"; }

# mesa_choose SUITE DRIVER: makes it the only Vulkan driver.
mesa_choose() {
    VK_DRIVER_FILES=$(echo "$mesa_cache/$1/root/usr/share/vulkan/icd.d/$2"_icd*.json)
    export VK_DRIVER_FILES VK_ICD_FILENAMES="$VK_DRIVER_FILES"
}

# mesa_exec DRIVER PRELOADS COMMAND...: becomes the command, on a driver of trixie's Mesa. That needs
# a fake kernel driver among the preloaded libraries, and its own C library.
mesa_exec() {
    mesa_choose trixie "$1"
    libraries=$(mesa_libraries trixie) preloads=$2
    shift 2
    export VK_LOADER_LAYERS_DISABLE='~implicit~'
    exec "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" --preload "$preloads" "$@"
}
