# infer.c and infer_chat.c compile and link for macOS without a warning. Nothing here can run them.
. tests/support/check.sh
. tests/external/zig.sh
if [ -z "$ZIG" ]; then
    skip "macOS" "Python's ziglang is missing"
    summary
    exit
fi

# links TARGET CPU_TYPE FLAG...: a Mach-O file begins with its magic number and its CPU type.
links() {
    target=$1 cpu_type=$2
    shift 2
    zig_cc "$target" "$@" examples/chat.c "$TMP/vendor/infer_chat.c" "$TMP/vendor/infer.c" -o "$TMP/chat" &&
        [ "$(od -An -N8 -tx4 "$TMP/chat" | xargs)" = "feedfacf $cpu_type" ]
}

check "the two libraries" vendor
check "arm64" links aarch64-macos 0100000c $with_vulkan
check "x86-64" links x86_64-macos 01000007
if [ -n "$CHECK_FULL" ]; then
    check "arm64 with INFER_MINIMAL" links aarch64-macos 0100000c -DINFER_MINIMAL
    check "arm64 with INFER_NO_NET" links aarch64-macos 0100000c -DINFER_NO_NET
fi
summary
