# --requantize-dense and perplexity's KL divergence, as a user runs them.
. tests/support/check.sh
. tests/support/workers.sh
MODEL=models/bundled.gguf
mkdir "$TMP/temporary"
export TMPDIR="$TMP/temporary"

story() { "$INFER" run -m $MODEL -p "Tell me a story." --seed 1 -n 40 -t 1 --device cpu "$@"; }
score() { "$INFER" perplexity -f tests/fixtures/heldout.txt -c 64 --chunks 4 -t 1 --device cpu "$@"; }
mean_kl() { score "$@" | awk '/^Mean KLD:/ { print $3 }'; }
story >"$TMP/plain" 2>/dev/null
story --requantize-dense q4_0 >"$TMP/changed" 2>/dev/null

# fails_with PATTERN COMMAND...
fails_with() {
    pattern=$1
    shift
    "$@" 2>"$TMP/err"
    [ $? -eq 1 ] && grep -e "$pattern" "$TMP/err" || ! cat "$TMP/err"
}

changes_the_model() {
    [ -s "$TMP/changed" ] && ! cmp "$TMP/plain" "$TMP/changed" &&
        story --requantize-dense Q4_0 --mmap -t 2 | cmp - "$TMP/changed" &&
        story --requantize-dense q8_0 2>"$TMP/err" | cmp - "$TMP/plain" &&
        grep "no dense tensor would be smaller" "$TMP/err" && [ -z "$(ls -A "$TMPDIR")" ]
}

# The least --memory, in KiB, that a load is planned within.
least_memory() {
    low=0 high=65536
    while [ $((high - low)) -gt 64 ]; do
        middle=$(((low + high) / 2))
        if story --memory ${middle}K -c 64 -n 0 "$@" >/dev/null 2>&1; then high=$middle; else low=$middle; fi
    done
    echo $high
}

fits_less_memory() {
    limit=$(($(least_memory) - 256))K
    fails_with "not fit" story --memory $limit -c 64 &&
        story --memory $limit -c 64 --requantize-dense q4_0 &&
        fails_with "not fit" story --memory 64K --requantize-dense q4_0 &&
        ! grep "dense tensors as" "$TMP/err"
}

needs_a_folder() { TMPDIR=$TMP/absent && fails_with "TMPDIR.*absent" story --requantize-dense q4_0; }

cached() { ls "$TMP"/cache/infer/worker-weights/*.weights | wc -l; }

workers_keep_both() {
    start_worker -p 0 && split="--rpc $address -sm layer -ts 1,1" &&
        story $split | cmp - "$TMP/plain" && plain=$(cached) &&
        story $split --requantize-dense q4_0 | cmp - "$TMP/changed" && both=$(cached) &&
        story $split --requantize-dense q4_0 | cmp - "$TMP/changed" &&
        story $split | cmp - "$TMP/plain" && [ "$both" -gt "$plain" ] && [ "$(cached)" -eq "$both" ] &&
        story --rpc "$address" -sm tensor --requantize-dense q4_0 >"$TMP/out" && [ -s "$TMP/out" ]
}

refuses_a_workers_own_copy() {
    start_worker -p 0 -m $MODEL &&
        fails_with "other weights.*without -m" story --rpc "$address" -ts 1,1 --requantize-dense q4_0
}

no_divergence_from_itself() {
    score -m $MODEL >"$TMP/alone" && ! grep KLD "$TMP/alone" &&
        score -m $MODEL --kl-model $MODEL >"$TMP/out" && grep -Fxf "$TMP/alone" "$TMP/out" &&
        grep -x 'Mean KLD: 0.000000 +/- 0.000000' "$TMP/out" && grep -x 'Same top token: 100.00%' "$TMP/out"
}

fewer_bits_diverge_more() {
    "$INFER" convert $MODEL -o "$TMP/q5.gguf" --type q5_k_m -t 2 &&
        five=$(mean_kl -m "$TMP/q5.gguf" --kl-model $MODEL) &&
        four=$(mean_kl -m $MODEL --requantize-dense q4_0) && echo "$five $four" &&
        awk "BEGIN { exit !(0 < $five && 2 * $five < $four && $four < 0.2) }"
}

refuses_a_bad_base() {
    fails_with "another vocabulary" score -m $MODEL --kl-model tests/fixtures/models/qwen35.gguf &&
        fails_with "absent.gguf" score -m $MODEL --kl-model "$TMP/absent.gguf"
}

check "the flag changes the model, and leaves no file" changes_the_model
check "the budget counts the smaller tensors" fits_less_memory
check "a missing TMPDIR" needs_a_folder
check "a worker caches each model apart" workers_keep_both
check "a worker's own copy is refused" refuses_a_workers_own_copy
check "a model does not diverge from itself" no_divergence_from_itself
check "fewer bits diverge more" fewer_bits_diverge_more
check "a base model that is missing, or has other tokens" refuses_a_bad_base
summary
