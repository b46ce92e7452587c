# zig.sh: cross-builds the two libraries as users take them. It sets $ZIG, or leaves that empty.
[ -n "$ZIG" ] || ZIG=$(python3 -c 'import ziglang; print(ziglang.__path__[0] + "/zig")' 2>/dev/null)

# Unoptimised code shows the same warnings and missing symbols in a tenth of the time. zig itself is
# still told -O2 -s, since it would build its C library again for other flags.
[ -n "$CHECK_FULL" ] || zig_quickly='-Xclang -O0'

# Leaves the libraries in $TMP/vendor, with Vulkan's headers if this machine has them.
vendor() {
    mkdir "$TMP/vendor" && cp infer.h examples/chat/infer_chat.h vk_kernels/infer_spirv.inc "$TMP/vendor" &&
        make -s print-infer.c >"$TMP/vendor/infer.c" &&
        make -s print-infer_chat.c >"$TMP/vendor/infer_chat.c" &&
        ln -s /usr/include/vulkan /usr/include/vk_video "$TMP/vendor"
}
[ ! -d /usr/include/vulkan ] || with_vulkan=-DINFER_VULKAN

# zig_cc TARGET ARGUMENT...: fails if the compiler or the linker says anything.
zig_cc() {
    $ZIG cc -target "$@" -std=c11 -O2 -s $zig_quickly -Wall -Wextra -Wshadow -Werror -I"$TMP/vendor" \
        2>"$TMP/warnings"
    status=$?
    cat "$TMP/warnings"
    [ $status -eq 0 ] && [ ! -s "$TMP/warnings" ]
}
