# infer.c, infer_chat.c and the command compile and link for macOS without a warning. Nothing here can
# run them.
. tests/support/check.sh
. tests/external/zig.sh
if [ -z "$ZIG" ]; then
    skip "macOS" "Python's ziglang is missing"
    summary
    exit
fi

# is_for CPU_TYPE FILE: a Mach-O file begins with its magic number and its CPU type.
is_for() { [ "$(od -An -N8 -tx4 "$2" | xargs)" = "feedfacf $1" ]; }

# links TARGET CPU_TYPE FLAG...
links() {
    target=$1 cpu_type=$2
    shift 2
    zig_cc "$target" "$@" -c "$TMP/vendor/infer.c" -o "$TMP/infer.o" &&
        zig_cc "$target" "$@" examples/chat.c "$TMP/vendor/infer_chat.c" "$TMP/infer.o" -o "$TMP/chat" &&
        is_for "$cpu_type" "$TMP/chat"
}

# command_links TARGET CPU_TYPE: with the library that `links` has just compiled.
command_links() {
    objects="$TMP/$1/examples/cli/main.o $TMP/$1/libcli.a"
    make -s $objects BUILD="$TMP/$1" CC="$ZIG cc -target $1" AR="$ZIG ar" VULKAN=0 WERROR=-Werror \
        CFLAGS="-O2 -g0 $zig_quickly" &&
        zig_cc "$1" $objects "$TMP/infer.o" -o "$TMP/infer" && is_for "$2" "$TMP/infer"
}

check "the two libraries" vendor
check "arm64" links aarch64-macos 0100000c $with_vulkan
check "the command for arm64" command_links aarch64-macos 0100000c
check "x86-64" links x86_64-macos 01000007
check "the command for x86-64" command_links x86_64-macos 01000007
if [ -n "$CHECK_FULL" ]; then
    check "arm64 with INFER_MINIMAL" links aarch64-macos 0100000c -DINFER_MINIMAL
    check "arm64 with INFER_NO_NET" links aarch64-macos 0100000c -DINFER_NO_NET
fi
summary
