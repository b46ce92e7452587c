# A model that is too large for either of two machines, and runs when it is split between them.
. tests/support/check.sh
. tests/support/workers.sh
if ! python3 -c 'import gguf' 2>/dev/null; then
    skip "a model that fits neither machine" "Python's gguf is missing"
    summary
    exit
fi

# Each process may map 65% of the file's size, all else included.
too_large_for_one() {
    python3 -B tests/external/make_large_model.py "$TMP/large.gguf" --layers 8 --vocabulary 1024 || return
    echo 3 1 4 1 5 >"$TMP/ids"
    logits="$INFER logits -m $TMP/large.gguf --tokens $TMP/ids"
    $logits -o "$TMP/whole.f32" || return
    ulimit -v $(($(wc -c <"$TMP/large.gguf") * 65 / 100 / 1024))
    ! $logits -o "$TMP/split.f32" && start_worker -p 0 --cache-size 0 &&
        $logits -o "$TMP/split.f32" --rpc "$address" -sm layer && cmp "$TMP/whole.f32" "$TMP/split.f32"
}

check "a model that fits neither machine" too_large_for_one
summary
