# The Arm tiers, cross-compiled and run under qemu as a CPU of each kind.
. tests/support/check.sh
. tests/external/goldens.sh
. tests/external/static.sh
gcc=aarch64-linux-gnu-gcc
if ! command -v $gcc >/dev/null || ! command -v qemu-aarch64 >/dev/null || ! command -v python3 >/dev/null; then
    skip "Arm" "$gcc, qemu-aarch64 or python3 is missing"
    summary
    exit
fi
arm=$BUILD/arm

# Floats are slow to emulate, and the tiers share their kernels, so only one CPU runs them.
floats=qwen35moe

# build COMPILER: leaves $TMP/infer and $TMP/test_kernels.
build() {
    rm -f "$TMP/infer" "$TMP/test_kernels" &&
        make -s static CC="$1" BUILD="$arm" CFLAGS=-O2 WERROR=-Werror STATIC_TESTS=test_kernels &&
        cp "$arm/infer-static" "$TMP/infer" && cp "$arm/static-${1%% *}"-*/tests/test_kernels "$TMP"
}

# qemu takes its CPU from QEMU_CPU.
printf '#!/bin/sh\nexec qemu-aarch64 "%s" "$@"\n' "$TMP/infer" >"$TMP/emulated"
chmod +x "$TMP/emulated"

chooses() { "$TMP/emulated" info -m models/bundled.gguf | grep -w "$1"; }

emulated_goldens() { INFER=$TMP/emulated && goldens "$@"; }

same_bits_as_here() {
    seq 300 340 >"$TMP/tokens"
    logits="logits -m models/bundled.gguf --tokens $TMP/tokens -o"
    $INFER $logits "$TMP/here.f32" && "$TMP/emulated" $logits "$TMP/arm.f32" &&
        cmp "$TMP/here.f32" "$TMP/arm.f32"
}

# check_cpus COMPILER
check_cpus() {
    by=${1%% *}
    check "the build with $by" build "$1"
    check "it is small and needs no library" is_self_contained "$TMP/infer" 2500000
    for pair in cortex-a72:neon neoverse-n1:dotprod max,sve=off:i8mm; do
        export QEMU_CPU=${pair%:*}
        on="$QEMU_CPU with $by"
        check "the tier on $on" chooses "${pair#*:}"
        check "kernels on $on" qemu-aarch64 "$TMP/test_kernels"
        check "this machine's bits on $on" same_bits_as_here
        check "goldens on $on" emulated_goldens "$quantized_fixtures"
        check "goldens on $on, token by token" emulated_goldens "$quantized_fixtures" -b 1
    done
    check "goldens in floats on $on" emulated_goldens "$floats"
}

if [ -z "$CHECK_FULL" ]; then
    skip "Arm with clang" "CHECK_FULL is not set"
elif command -v clang >/dev/null; then
    check_cpus "clang --target=aarch64-linux-gnu"
else
    skip "Arm with clang" "clang is missing"
fi
[ -z "$CHECK_FULL" ] || floats='llama-awkward.*|qwen3|qwen3moe|qwen3next|qwen35moe'
check_cpus $gcc
summary
