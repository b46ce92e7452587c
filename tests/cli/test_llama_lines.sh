# llama.cpp's command lines, as its users would run them.
. tests/support/check.sh
. tests/support/workers.sh
MODEL=models/bundled.gguf
MODELS=tests/fixtures/models
for name in llama-server llama-cli llama-bench rpc-server; do
    ln -s "$(realpath "$INFER")" "$TMP/$name"
done

# start_server COMMAND...: sets $server to its process id and $url to where it listens.
start_server() {
    : >"$TMP/server.log" # or the last server's address may be read before this one has started
    "$@" 2>"$TMP/server.log" &
    owns $((server = $!))
    eventually grep -q 'listening on' "$TMP/server.log" || ! cat "$TMP/server.log" || return
    url=$(sed -n 's/^listening on //p' "$TMP/server.log" | head -n 1)
}

# ask NAME: prints the text of a model's greedy reply.
ask() {
    curl -sS --noproxy '*' --fail-with-body "$url/v1/chat/completions" -d '{"model": "'"$1"'",
        "messages": [{"role": "user", "content": "Go on."}], "temperature": 0, "max_tokens": 12}' |
        grep -o '"content": *"[^"][^"]*'
}

serves_over_two_workers() {
    INFER=$TMP/llama-server
    start_server "$INFER" -m $MODEL --port 0 -t 1 && ask a >"$TMP/alone" &&
        start_worker -p 0 -c && first=$address && start_worker -p 0 -c &&
        start_server "$INFER" -m $MODEL --port 0 -t 1 --rpc "$first,$address" -ts 1,1,1 &&
        ask a | cmp - "$TMP/alone" && grep "^$first, layer" "$TMP/server.log" &&
        grep "^$address, layer" "$TMP/server.log" && ls "$TMP"/cache/infer/worker-weights/*.weights
}

# Of the two models, only the first has an MTP head.
serves_a_folder() {
    mkdir "$TMP/models" && cp $MODELS/qwen35.gguf "$TMP/models/headed.gguf" &&
        cp $MODELS/llama.gguf "$TMP/models/plain.gguf" || return
    template='{% for m in messages %}{{ m.content }}
{% endfor %}'
    start_server "$TMP/llama-server" --models-dir "$TMP/models" --chat-template "$template" --ctx-size 262114 \
        --fit on --n-gpu-layers 999 --split-mode tensor --parallel 1 --flash-attn on --port 0 --timeout 2200 \
        --spec-type mtp --spec-draft-n-max 4 -t 1 && ask headed && ask plain &&
        [ "$(grep -c 'warning: --spec-type mtp has no effect' "$TMP/server.log")" = 1 ]
}

serves_from_variables() {
    export LLAMA_ARG_MODEL=$MODEL LLAMA_ARG_PORT=0 LLAMA_ARG_THREADS=1 LLAMA_ARG_CTX_SIZE=200 LLAMA_ARG_MLOCK=1
    start_server "$TMP/llama-server" && ask a && grep 'a context of 200;' "$TMP/server.log" || return
    grep -q san_init "$INFER" && return # the sanitizers make mlockall do nothing
    grep 'VmLck:.*[1-9]' /proc/$server/status || grep 'warning: --mlock failed.*ulimit -l' "$TMP/server.log"
}

acts_as_rpc_server() {
    "$TMP/rpc-server" -H 127.0.0.1 -p 0 -t 1 -d CPU --cache 2>"$TMP/worker.log" &
    owns $!
    eventually grep -q '^listening on 127.0.0.1' "$TMP/worker.log"
}

acts_as_llama_cli() {
    set -- -m $MODEL -n 16 -s 1 -t 1
    printf '\357\273\277Be brief.\r\n' >"$TMP/system"
    "$INFER" run "$@" -sys 'Be brief.' -p "$(printf 'Go\non.')" >"$TMP/run" && [ -s "$TMP/run" ] &&
        "$TMP/llama-cli" "$@" -sysf "$TMP/system" -p 'Go\non.' -st | cmp - "$TMP/run" &&
        printf 'Go on.\nAnd then?\n' | "$INFER" chat "$@" >"$TMP/chat" &&
        echo 'And then?' | "$TMP/llama-cli" "$@" -p 'Go on.' --color | cmp - "$TMP/chat"
}

acts_as_llama_bench() {
    "$TMP/llama-bench" -m $MODEL -dev none -t 1 -r 1 -fa 1 -p 2-8*2 -n 0 -pg 4,2 -d 3 -b 4-8+4 \
        -o jsonl -oe md >"$TMP/out" 2>"$TMP/err" && cat "$TMP/out" "$TMP/err" &&
        [ "$(grep -c '^{"model_filename.*}$' "$TMP/out")" = 8 ] && [ "$(wc -l <"$TMP/out")" = 8 ] &&
        grep '"n_prompt": 4, "n_gen": 2, "n_depth": 3,.*"flags": "-b 8"' "$TMP/out" &&
        [ "$(grep -c '| *pp4+tg2 @ d3 |' "$TMP/err")" = 2 ]
}

# logits NAME MODEL FLAG...
logits() {
    out=$TMP/$1 model=$MODELS/$2.gguf
    shift 2
    echo 5 9 200 31 7 7 150 42 | "$INFER" logits -m "$model" --tokens - -o "$out" -t 1 -dev cpu "$@"
}

loads_from_any_part() {
    logits first qwen35moe-00001-of-00003 && logits last qwen35moe-00003-of-00003 && cmp "$TMP/first" "$TMP/last"
}

stretches_the_context() {
    key=llama.rope.scaling
    logits plain llama && logits flags llama --rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 16 &&
        logits keys llama --override-kv $key.type=str:yarn,$key.factor=float:4,$key.original_context_length=int:16 &&
        cmp "$TMP/flags" "$TMP/keys" && ! cmp "$TMP/flags" "$TMP/plain" &&
        "$INFER" info -m $MODEL -dev cpu --rope-scale 4 --yarn-orig-ctx 5000 | grep 'context  *20000, of 20000'
}

warns_of_what_has_no_effect() {
    logits plain llama --override-kv qwen3.context_length=int:9 -ot exps=CPU 2>"$TMP/err" &&
        grep "qwen3.context_length has no effect.*llama\.$" "$TMP/err" && grep 'no experts' "$TMP/err"
}

drafts_from_the_cache() {
    export INFER_CACHE=$TMP/hub
    mkdir -p "$INFER_CACHE/o/small" "$INFER_CACHE/o/head" && cp $MODEL "$INFER_CACHE/o/small/m-Q8_0.gguf" &&
        cp models/bundled-mtp.gguf "$INFER_CACHE/o/head/m-Q8_0.gguf" || return
    set -- run -m $MODEL -p Hi -n 16 -s 1 -t 1 --offline --spec-type draft-simple --draft-max 3
    "$INFER" "$@" -hfd o/small 2>&1 | grep 'accepted [1-9]' &&
        "$INFER" "$@" -hfd o/head 2>&1 | grep -e '-md takes any drafter'
}

lists_devices() { "$TMP/llama-server" --list-devices | grep '^  cpu: .* free)$'; }

if command -v curl >/dev/null; then
    check "a server over two workers with -c" serves_over_two_workers
    check "a router with a guide's flags" serves_a_folder
    check "a server that has only variables" serves_from_variables
else
    skip "the servers" "they need curl"
fi
check "rpc-server" acts_as_rpc_server
check "llama-cli" acts_as_llama_cli
check "llama-bench" acts_as_llama_bench
check "any part of a split model" loads_from_any_part
check "YaRN's flags" stretches_the_context
check "flags that do not fit the model" warns_of_what_has_no_effect
check "-hfd" drafts_from_the_cache
check "--list-devices" lists_devices
summary
