# The shaders as AMD's driver compiles them, on the emulated GPU of tests/rdna. A report from any of
# its detectors makes a program fail.
. tests/support/check.sh
. tests/external/goldens.sh
. tools/mesa.sh

export RDNA_EMULATOR=$BUILD/tests/librdna.so
unset RDNA_COUNTS RDNA_ONLY RDNA_POISON RDNA_SUBGROUP_SIZE
if [ ! -f "$RDNA_EMULATOR" ] || ! command -v apt-get >/dev/null || ! grep -qw avx2 /proc/cpuinfo; then
    skip "the emulated GPU" "it needs a build with Vulkan, and Debian on x86-64 with AVX2"
    summary
    exit
fi
check "Mesa is unpacked" mesa_unpack trixie

# with SUBGROUP_SIZE COMMAND...
with() {
    export RDNA_SUBGROUP_SIZE=$1
    shift
    "$@"
}

# ---- The emulator itself

compile() {
    "$LAVAPIPE_PREFIX/bin/glslc" --target-env=vulkan1.3 -Werror "tests/rdna/$1.comp" -o "$TMP/$1.spv"
}

# run_variant NAME [no-barrier]: one of faults.comp.
run_variant() {
    number=$(sed -n "s/^const uint $1 = \([0-9]*\);/\1/p" tests/rdna/faults.comp)
    sh tests/rdna/run.sh "$BUILD/tests/run_shader" "$TMP/faults.spv" "${number:?}" $2 >"$TMP/buffer"
}

# The first word is a copy of one that was never written, and the second is the shader's result.
is_sound_and_poisoned() {
    run_variant SOUND && [ "$(od -An -tu4 -N8 "$TMP/buffer" | xargs)" = "4294967295 97792" ]
}

# reports MESSAGE VARIANT [no-barrier]
reports() {
    run_variant "$2" $3 2>"$TMP/reports"
    status=$?
    cat "$TMP/reports"
    [ $status -eq 70 ] && grep -q "^rdna: $1" "$TMP/reports"
}

# has_counts SUBGROUP_SIZE: what can be worked out from faults.comp. Its first dispatch has 8
# workgroups that pass 7 barriers, and that each read 128 words and write 128 shorts and 256 words.
# One thread reads a word more, and writes two.
has_counts() {
    RDNA_COUNTS=$TMP/counts.tsv with "$1" run_variant SOUND && cat "$TMP/counts.tsv" &&
        [ "$(cut -f 2-5,16,17 "$TMP/counts.tsv" | sed -n 2p | xargs)" = \
            "test $1 8x1x1 0 56 1:mapped:2097152:4100:10248" ] &&
        python3 -B tests/rdna/counts.py "$TMP/counts.tsv" | grep '^ *2 *1 .* all$'
}

agrees_with_lavapipe() {
    run="$BUILD/tests/run_shader $TMP/instructions.spv 0"
    [ -s "$TMP/expected" ] || sh tests/external/lavapipe.sh $run >"$TMP/expected" || return
    sh tests/rdna/run.sh $run >"$TMP/buffer" && cmp "$TMP/expected" "$TMP/buffer"
}

# Each of the 8 workgroups counts the right sums in two products of 16 x 16.
multiplies_matrices() {
    sh tests/rdna/run.sh "$BUILD/tests/run_shader" "$TMP/matrices.spv" 0 >"$TMP/buffer" &&
        [ "$(od -An -v -tu4 -N32 "$TMP/buffer" | xargs)" = "512 512 512 512 512 512 512 512" ]
}

if [ -x "$LAVAPIPE_PREFIX/bin/glslc" ]; then
    for shader in faults instructions matrices; do check "$shader.comp compiles" compile $shader; done
    for size in 32 64; do
        check "a sound shader, with subgroups of $size" with $size is_sound_and_poisoned
        check "the counts, with subgroups of $size" has_counts $size
        check "the instructions, with subgroups of $size" with $size agrees_with_lavapipe
        check "matrices, with subgroups of $size" with $size multiplies_matrices
    done
    check "a missing barrier is found" reports "missing barrier between dispatches" SOUND no-barrier
    while read -r variant message; do
        check "$variant is found" reports "$message" "$variant"
    done <<FAULTS
SHARED_READ_AFTER_WRITE  race in shared memory: a read .* a write
SHARED_WRITE_AFTER_READ  race in shared memory: a write .* a read
SHARED_TWO_WRITES        race in shared memory: a write .* a write
SHARED_READ_OF_ATOMIC    race in shared memory: a read .* an atomic
SHARED_UNWRITTEN         read of unwritten shared memory
SHARED_OVERRUN           access outside shared memory
GLOBAL_TWO_WORKGROUPS    race in global memory: a write .* a write by another workgroup
GLOBAL_TWO_WAVES         race in global memory: .* by another wave
GLOBAL_UNCOUNTED         race in global memory: a read .* a write by another workgroup
READ_PAST_THE_END        access outside a buffer: 4 bytes are read
WRITE_BEFORE_THE_START   access outside a buffer: .* written
WAVES_END_EARLY          divergent barrier: .* has ended
TWO_BARRIERS             divergent barrier: .* waits at another
USES_DOUBLES             unknown instruction v_.*f64
FAULTS
else
    skip "the emulator's own tests" "LAVAPIPE_PREFIX is missing"
fi

# ---- infer

PLAIN=$INFER INFER=$TMP/infer
cat >"$INFER" <<SCRIPT
#!/bin/sh
exec sh tests/rdna/run.sh "$PLAIN" "\$@"
SCRIPT
chmod +x "$INFER"

op_check() {
    "$INFER" info --check "$@" >"$TMP/ops"
    status=$?
    grep 'WRONG$' "$TMP/ops" | head -n 10
    return $status
}

# The architectures come first, and then one qwen3moe for each format, whose pipelines take RADV a
# minute to compile. The program is stopped there, so its messages stand for its exit status.
op_check_of_architectures() {
    mkfifo "$TMP/pipe" || return
    "$INFER" info --check >"$TMP/pipe" 2>"$TMP/messages" &
    sed '/^  qwen3moe /q' <"$TMP/pipe" >"$TMP/ops"
    kill $! 2>/dev/null
    wait $!
    ! grep -A 2 '^rdna: ' "$TMP/messages" && ! grep 'WRONG$' "$TMP/ops" &&
        grep -q '^  inkling2_loop .* ok$' "$TMP/ops" && grep -q '^  qwen3moe ' "$TMP/ops"
}

# The counts show that shaders ran, and in waves of the right size.
emulated_goldens() {
    RDNA_COUNTS=$TMP/counts.tsv goldens "$@" >"$TMP/errors" 2>"$TMP/messages"
    status=$?
    cat "$TMP/errors"
    grep -A 2 '^rdna: \|^infer: ' "$TMP/messages" | head -n 12
    [ $status -eq 0 ] &&
        cut -f 2,3 "$TMP/counts.tsv" | grep -q "^\(matvec\|gemm\).*[[:space:]]$RDNA_SUBGROUP_SIZE\$"
}

# way PATTERN SUBGROUP_SIZE FLAG...: PATTERN picks the fixtures without CHECK_FULL, or - for none.
spread="llama|llama-awkward-f16|qwen3next|qwen35moe|minimax-m2|deepseek2|glm-dsa|gemma4-routed|gpt-oss"
spread="$spread|qwen4exp|deepseek4|glm5-next|inkling2_loop|glm4moe|qwen2|lfm2|lfm3|gemma4-e2b"
way() {
    [ -n "$CHECK_FULL" ] || [ "$1" != - ] || return 0
    cases=$1 size=$2
    shift 2
    [ -z "$CHECK_FULL" ] || cases="$spread|$quantized_fixtures"
    check "goldens with subgroups of $size $*" with "$size" emulated_goldens "$cases" "$@"
}

if [ -n "$CHECK_FULL" ]; then
    for size in 32 64; do check "the op check with subgroups of $size" with $size op_check; done
else
    check "the op check of each architecture" with 32 op_check_of_architectures
fi
way qwen35moe 32 --device vulkan
way qwen35-mixed 32 --device vulkan -b 1
way qwen35moe 64 --device vulkan
way qwen3moe-mixed 64 --device vulkan -b 1
summary
