# `infer embed`, as a user runs it. The library's suite compares the numbers with transformers'.
. tests/support/check.sh
MODELS=tests/fixtures/embed
RAIN='The rain falls mainly on the plain.'
QUERY='Where does the rain fall?'
LONG=$(printf 'x %.0s' $(seq 200))
printf '%s\n\nCrème brûlée\n' "$RAIN" >"$TMP/texts"

embed() {
    model=$MODELS/$1.gguf
    shift
    "$INFER" embed -m "$model" -t 1 --device cpu "$@"
}

# refuses STATUS PATTERN COMMAND...: it must print no result.
refuses() {
    status=$1 pattern=$2
    shift 2
    "$@" >"$TMP/out" 2>"$TMP/err"
    [ $? -eq "$status" ] && [ ! -s "$TMP/out" ] && grep -e "$pattern" "$TMP/err" || ! cat "$TMP/err"
}

# agree FILE FILE: each has one line with the same numbers, within rounding.
agree() {
    cat "$1" "$2" | tr -d '[] ' | awk -F, '
        NR == 1 { n = split($0, first) }
        NR == 2 { for (i = 1; i <= n; i++) if ((first[i] - $i) ^ 2 > 4e-4) wrong = 1 }
        END { exit wrong || NR != 2 || NF != n || n == 0 }'
}

# as_transformers MODEL FLAG...: the first text of a fixture is $RAIN.
as_transformers() {
    sed -n '2s/.*"result": \(.*\)},/\1/p' "$MODELS/$1.json" >"$TMP/expected"
    embed "$@" -p "$RAIN" >"$TMP/out" && agree "$TMP/out" "$TMP/expected"
}
check "mean pooling" as_transformers bert-mean
check "a decoder" as_transformers qwen3-last
check "a reranker" as_transformers bert-rank --query "$QUERY"

one_text_to_a_line() {
    for text in "$RAIN" "" "Crème brûlée"; do embed "$@" -p "$text" || return; done >"$TMP/alone"
    [ "$(sort -u "$TMP/alone" | wc -l)" -eq 3 ] &&
        embed "$@" -f "$TMP/texts" | cmp - "$TMP/alone" &&
        embed "$@" -p "$RAIN" -p "" -p "Crème brûlée" | cmp - "$TMP/alone" &&
        printf '\357\273\277%s\r\n\r\nCrème brûlée' "$RAIN" | embed "$@" | cmp - "$TMP/alone"
}
check "lines, also with a BOM and CRLF" one_text_to_a_line qwen3-last
finds_the_home() {
    embed bert-mean -f "$TMP/texts" >"$TMP/expected" &&
        HOME=$TMP embed bert-mean --file='~/texts' | cmp - "$TMP/expected" &&
        HOME=$TMP embed bert-mean -p '~/texts' >"$TMP/out" && embed bert-mean -p '~/texts' | cmp - "$TMP/out"
}
check "~/ is expanded in a path, and not in a text" finds_the_home
check "a score for each line" one_text_to_a_line bert-rank --query "$QUERY"

shortens() {
    embed bert-mean -p "$RAIN" | tr -d '[]' |
        awk -F, '{ l = sqrt($1 ^ 2 + $2 ^ 2 + $3 ^ 2); print $1 / l "," $2 / l "," $3 / l }' \
            >"$TMP/expected"
    embed bert-mean -p "$RAIN" --dimensions 3 >"$TMP/out" && agree "$TMP/out" "$TMP/expected"
}
check "--dimensions" shortens

follows_pooling() {
    embed qwen3-last -p "$RAIN" >"$TMP/last" &&
        embed qwen3-last -p "$RAIN" --override-kv qwen3.pooling_type=int:1 >"$TMP/mean" &&
        embed qwen3-last -p "$RAIN" --pooling mean | cmp - "$TMP/mean" && ! cmp "$TMP/last" "$TMP/mean" &&
        "$INFER" embed -m models/bundled.gguf --device cpu -p "$RAIN" --pooling last | grep '^\[.*\]$'
}
check "--pooling" follows_pooling

# The command takes 4,096 lines at a time.
many_lines() {
    yes a | head -n 4096 >"$TMP/many" && echo b >>"$TMP/many" &&
        embed bert-cls -f "$TMP/many" --dimensions 2 >"$TMP/out" &&
        [ "$(uniq -c "$TMP/out" | awk '{ printf "%s ", $1 }')" = "4096 1 " ] &&
        [ "$(tail -n 1 "$TMP/out")" = "$(embed bert-cls -p b --dimensions 2)" ] &&
        echo "$LONG" >>"$TMP/many" &&
        refuses 1 'line 4098 has 202 tokens, but the model takes at most 160$' embed bert-cls -f "$TMP/many"
}
check "a long file" many_lines

check "a long text" refuses 1 'has 202 tokens, but' embed bert-mean -p "$LONG"
check "a long query" refuses 1 'line 1 has .* with the query' embed bert-rank --query "$LONG" -f "$TMP/texts"
check "-c" refuses 1 'at most 8; -c can raise that to 160$' embed bert-mean -c 8 -p "$RAIN"
check "no text" refuses 1 'there is no text' embed bert-mean
check "not UTF-8" refuses 1 'not UTF-8' embed bert-mean -p "$(printf 'caf\351')"
check "two files" refuses 2 'takes one file' embed bert-mean -f "$TMP/texts" -f "$TMP/texts"
check "a text and a file" refuses 2 'not both' embed bert-mean -p a -f "$TMP/texts"
check "no query" refuses 1 'is a reranker; give it a query' embed bert-rank -p a
check "a needless query" refuses 1 'makes embeddings' embed bert-mean -p a --query b
check "too many dimensions" refuses 1 'embeddings have' embed bert-mean -p a --dimensions 9999
check "dimensions of a score" refuses 2 'not both' embed bert-rank -p a --query b --dimensions 1
check "a chat model" refuses 1 'generates text' "$INFER" embed -m models/bundled.gguf -p a
for name in bert-mean qwen3-last; do
    check "run with $name" refuses 1 'use `infer embed`' "$INFER" run -m $MODELS/$name.gguf -p a
done

# The refusal names the flag, which must then work.
generates_again() {
    set -- "$INFER" run -m $MODELS/qwen3-last.gguf --device cpu -p a -n 2 --ignore-eos
    flag=$("$@" 2>&1 | grep -o -e '--override-kv .*') && "$@" $flag 2>&1 | grep -a 'reply: 2 tokens'
}
check "a decoder without its pooling" generates_again

# An encoder has no chat template and no logits, so advice on those would mislead.
refuses_at_once() {
    refuses 1 'use `infer embed`' "$INFER" "$1" -m $MODELS/bert-mean.gguf -f "$TMP/texts" &&
        [ "$(wc -l <"$TMP/err")" -eq 1 ]
}
for command in run template perplexity; do
    check "$command with an encoder" refuses_at_once $command
done
check "--embedding" refuses 1 'generates text' "$INFER" serve -m models/bundled.gguf --port 0 --embedding
check "--rerank" refuses 1 'makes embeddings' "$INFER" serve -m $MODELS/bert-mean.gguf --port 0 --rerank
summary
