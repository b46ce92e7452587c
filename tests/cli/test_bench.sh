# `infer bench` with several values of a flag, and what the commands say about their machine.
. tests/support/check.sh
A=models/bundled.gguf
B=tests/fixtures/models/qwen35.gguf

bench() { "$INFER" bench -p 4 -n 0 -r 1 --device cpu "$@" >"$TMP/out" 2>"$TMP/err"; }

# has_rows COUNT PATTERN
has_rows() { [ "$(grep -c -e "$2" "$TMP/out")" -eq "$1" ] || ! cat "$TMP/out" "$TMP/err"; }

runs_both_models() {
    bench -t 1 -m $A -m $B && has_rows 1 '^| model' && has_rows 1 "| -m $A |" && has_rows 1 "| -m $B |" &&
        bench -t 1 -m $A,$B -o json && has_rows 2 model_filename && has_rows 1 '^\[' && has_rows 1 '^]'
}

runs_each_combination() {
    bench -t 1 -m $A -b 1,2 -ctk f16 -ctk q8_0 -o csv && has_rows 1 '^model_filename' &&
        has_rows 4 "^\"$A\"" && has_rows 1 ',"-b 2 -ctk q8_0"$'
}

keeps_a_comma_in_a_name() { cp $A "$TMP/a,b.gguf" && bench -t 1 -m "$TMP/a,b.gguf" && has_rows 1 pp4; }

fails_for_any_model() { ! bench -t 1 -m "$TMP/missing.gguf" -m $A && ! bench -t 1 -m $A -m "$TMP/missing.gguf"; }

# The emulated CPU is the one that virtual machines get by default.
warns_without_avx2() {
    qemu-x86_64 -cpu qemu64 "$INFER" info --device cpu 2>&1 | grep 'warning: .*AVX2.*virtual machine' &&
        ! qemu-x86_64 -cpu max "$INFER" info --device cpu 2>&1 | grep AVX2
}

check "two models" runs_both_models
check "two flags with two values each" runs_each_combination
check "a comma in a model's name" keeps_a_comma_in_a_name
check "a missing model" fails_for_any_model
if [ "$(uname -m)" = x86_64 ] && command -v qemu-x86_64 >/dev/null && ! grep -q 'san_init' "$INFER"; then
    check "a CPU without AVX2" warns_without_avx2
else
    skip "a CPU without AVX2" "it needs qemu-x86_64, and a build without sanitizers"
fi
summary
