# -DINFER_MINIMAL: its size, what it refuses, and that the rest has the full build's bits.
. tests/support/check.sh
CC=${CC:-cc}
MOST_BYTES=350000
FIXTURES=tests/fixtures/models

builds() {
    probe=$BUILD/tests/external/minimal_probe.o
    $CC -O2 -Wall -Wextra -Wshadow -Werror -DINFER_MINIMAL -c infer.c -o "$TMP/infer.o" &&
        $CC -O2 -s -I. examples/hello.c "$TMP/infer.o" -pthread -lm -o "$TMP/hello" &&
        $CC "$probe" "$TMP/infer.o" -pthread -lm -o "$TMP/minimal" &&
        $CC "$probe" "$BUILD/libinfer.a" -pthread -lm -ldl -o "$TMP/full"
}

is_small() { wc -c "$TMP/hello" && [ "$(wc -c <"$TMP/hello")" -lt $MOST_BYTES ]; }

exports_the_api() {
    grep -v '^ *//\|^typedef' infer.h | grep -o 'infer_[a-z_]*(' | tr -d '(' | sort >"$TMP/declared"
    nm -g --defined-only "$TMP/infer.o" | awk '{ print $3 }' | sort | diff - "$TMP/declared"
}

has_no_sockets() { nm -u "$TMP/infer.o" >"$TMP/used" && ! grep -wE 'socket|getaddrinfo' "$TMP/used"; }

refuses_requests() {
    sed 's/: \(.*\)/: this build has no \1 (INFER_MINIMAL)/' >"$TMP/expected" <<'TEXT'
workers: workers
link_rate: workers
split: tensor split
device: GPU
draft_path: drafters with weights
speculation: drafters with weights
prompt_folder: prompt cache on disk
prompt_overflow_folder: prompt cache on disk
infer_worker_new: workers
infer_gpu_check: GPU
infer_gpu_time: GPU
infer_session_save: saved sessions
infer_session_restore: saved sessions
TEXT
    "$TMP/minimal" models/bundled.gguf | diff "$TMP/expected" -
}

# refuses FIXTURE PART
refuses() {
    "$TMP/minimal" best i16 "$FIXTURES/$1.gguf" | tee "$TMP/out" &&
        grep "this build has no $2 (INFER_MINIMAL)" "$TMP/out"
}

# A model is refused by name, or has the full build's bits.
is_right_or_refused() {
    set -- best i16 $(ls $FIXTURES/*.gguf | grep -v '0000[2-9]-of')
    "$TMP/full" "$@" >"$TMP/expected" && "$TMP/minimal" "$@" >"$TMP/actual" &&
        ! grep -v '(INFER_MINIMAL)$' "$TMP/actual" | grep -vFx -f "$TMP/expected"
}

# The fixtures mix in rare formats, so these copies have the common ones.
quantizes() {
    for type in q4_0 q4_k_m q5_k_m q6_k; do
        $INFER convert $FIXTURES/llama-mixed.gguf -o "$TMP/$type.gguf" --type $type || return
    done
    $INFER convert models/bundled.gguf -o "$TMP/q5_0.gguf" --type q4_k_m # too narrow for Q4_K
}

# has_the_same_bits TIER KV_TYPE MODEL...
has_the_same_bits() {
    tier=$1
    shift
    "$TMP/full" best "$@" >"$TMP/expected" && ! grep failed "$TMP/expected" &&
        "$TMP/minimal" "$tier" "$@" | diff "$TMP/expected" -
}

check "it builds without a warning" builds
check "every function of infer.h links" exports_the_api
check "it has no sockets" has_no_sockets
if [ "$(uname -m)" = x86_64 ] && ! $CC --version | grep -q clang; then
    check "hello is under $MOST_BYTES bytes" is_small
else
    skip "the size of hello" "the limit is for gcc on x86-64"
fi

check "requests for what it lacks are refused" refuses_requests
check "a codebook format is refused" refuses llama-low-bit 'weight type [A-Z0-9_]*'
check "a rare direct format is refused" refuses llama-nvfp4 'weight type Q2_0'
check "MoE is refused" refuses llama-experts 'mixture of experts'
check "MLA is refused" refuses deepseek2 'architecture deepseek2'
check "every fixture is right or refused" is_right_or_refused

check "copies in the common formats" quantizes
small="models/bundled.gguf $TMP/q*.gguf"
for name in llama llama-awkward-f16 llama-awkward-bf16 qwen3 qwen35 gemma4-dense gemma4-e2b \
    smollm3 qwen2 lfm2 lfm3; do
    small="$small $FIXTURES/$name.gguf"
done
for tier in best scalar $(grep -qw avx2 /proc/cpuinfo && echo avx2); do
    check "the same bits with the $tier kernels" has_the_same_bits $tier i16 $small tests/fixtures/embed/*.gguf
done
for type in f16 q8_0 q4_0; do
    check "the same bits with a $type cache" has_the_same_bits best $type models/bundled.gguf
done
summary
