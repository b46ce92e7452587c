# `infer worker` and --rpc as a user runs them, over loopback.
. tests/support/check.sh
. tests/support/workers.sh
MODEL=models/bundled.gguf

story() { "$INFER" run -m $MODEL -p "Tell me a story." --seed 1 -n 40 -t 1 "$@"; }
story >"$TMP/alone" 2>/dev/null

tells_the_same() { story --rpc "$address" -sm layer "$@" 2>"$TMP/err" | cmp - "$TMP/alone" || ! cat "$TMP/err"; }

# fails_with PATTERN FLAG...
fails_with() {
    pattern=$1
    shift
    story --rpc "$address" "$@" 2>"$TMP/err"
    [ $? -eq 1 ] && grep "worker $address: .*$pattern" "$TMP/err"
}

splits_by_default() {
    start_worker -p 0 && tells_the_same && grep "^worker $address: round trip .* MB/s" "$TMP/err" &&
        grep "^$address, layer" "$TMP/err" && ls "$TMP"/cache/infer/worker-weights/*.weights &&
        "$INFER" info -m $MODEL --rpc "$address" -ts 3/1 | grep "^$address, layer 3" &&
        kill -TERM $worker && reap $worker && fails_with "cannot connect"
}

splits_tensors() {
    start_worker -p 0 && story --rpc "$address" -sm tensor >"$TMP/first" 2>"$TMP/err" &&
        grep "^$address, a part of each layer" "$TMP/err" && grep "part 2 of 2" "$TMP/worker.log" &&
        story --rpc "$address" -sm tensor | cmp - "$TMP/first" && [ -s "$TMP/first" ] &&
        story --rpc "$address" 2>&1 | grep "^splitting by .*, as decoding is predicted"
}

# predicts FLAG...
predicts() {
    "$INFER" info -m $MODEL "$@" | grep -A 3 '^predicted' >"$TMP/out" && cat "$TMP/out" &&
        [ "$(grep -Ec '^  (one machine|layer split|tensor split)( +[0-9]+\.[0-9]){2}' "$TMP/out")" = 3 ]
}

predicts_for_a_worker() { start_worker -p 0 && predicts --rpc "$address"; }

takes_a_key_file() {
    printf '\357\273\277# The key\r\nopen sesame\r\n' >"$TMP/key"
    start_worker -p 0 --key-file "$TMP/key" --cache-size 0 && fails_with "needs a key" &&
        (INFER_KEY=open && export INFER_KEY && fails_with "different keys") &&
        (INFER_KEY='open sesame' && export INFER_KEY && tells_the_same) &&
        tells_the_same --key-file "$TMP/key"
}

reads_its_own_copy() {
    start_worker -p 0 -m $MODEL --mmap && tells_the_same -ts 1,3 &&
        start_worker -p 0 -m tests/fixtures/models/qwen35.gguf && fails_with "other weights"
}

refuses_to_start() {
    start_worker -p 0 && ! "$INFER" worker -p "${address##*:}" 2>"$TMP/err" &&
        grep "$address: cannot listen" "$TMP/err" &&
        ! "$INFER" worker -p 0 -m "$TMP/missing.gguf" 2>"$TMP/err" && grep missing.gguf "$TMP/err" &&
        ! "$INFER" worker -p 0 --cache $MODEL 2>"$TMP/err" && grep "cannot keep weights" "$TMP/err"
}

benches_without_limits() {
    start_worker -p 0 --numa isolate --prio -1 &&
        "$INFER" bench -m $MODEL -p 0 -n 2 -t 1 --device cpu --rpc "$address" -ts 1,1 2>"$TMP/err" |
        grep 'unknown | *unknown |$' && grep 'limits are unknown: a worker' "$TMP/err"
}

has_replies() { [ "$(grep -c '^\[prompt' "$TMP/err")" -eq "$1" ]; }

chat_outlives_the_worker() {
    chat="$INFER chat -m $MODEL --temp 0 -n 20 -t 1"
    printf 'Hello!\nGo on.\n' | $chat >"$TMP/expected" && mkfifo "$TMP/typed" && start_worker -p 0 || return
    $chat --rpc "$address" -ts 1,1 <"$TMP/typed" >"$TMP/out" 2>"$TMP/err" &
    owns $((coordinator = $!))
    exec 3>"$TMP/typed"
    echo 'Hello!' >&3 && eventually has_replies 1 && kill -9 $worker || return
    reap $worker
    echo 'Go on.' >&3 && eventually grep -q "^worker $address: cannot connect" "$TMP/err" &&
        start_worker -p "${address##*:}" && printf '/retry\n/exit\n' >&3 && reap $coordinator &&
        cmp "$TMP/out" "$TMP/expected"
}

example_has_both_ends() {
    "$BUILD/two_nodes" 127.0.0.1:0 2>"$TMP/example.log" &
    owns $!
    "$BUILD/hello" $MODEL "Once upon a time" >"$TMP/expected" &&
        eventually grep -q listening "$TMP/example.log" &&
        "$BUILD/two_nodes" "$(cut -d' ' -f3 "$TMP/example.log")" $MODEL "Once upon a time" |
        cmp - "$TMP/expected"
}

check "a split with no flags" splits_by_default
check "a tensor split" splits_tensors
check "predictions for a worker" predicts_for_a_worker
check "predictions for a machine not yet bought" predicts --link usb4
check "a key from a file with a BOM, CRLF and a comment" takes_a_key_file
check "a worker's own copy" reads_its_own_copy
check "a port in use, a missing model and a bad cache" refuses_to_start
check "bench says that the limits are unknown" benches_without_limits
check "a chat outlives its worker" chat_outlives_the_worker
check "two_nodes" example_has_both_ends
summary
