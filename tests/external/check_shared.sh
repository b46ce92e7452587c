# A second opinion on logits, damaged files and the server's answers, from tools outside the
# repository. See README.md.
. tests/support/check.sh
. tests/support/workers.sh
tools=${SHARED:-../shared}/tools
if [ ! -d "$tools" ] || ! python3 -c 'import numpy' 2>/dev/null; then
    skip "the shared checks" "$tools or numpy is missing"
    summary
    exit
fi

presets='llama qwen3 qwen3moe qwen3next qwen35 qwen35moe minimax-m2 deepseek2 glm-dsa gemma4 gpt-oss'
spread='tiny-(llama-(q4_k_xl|iq2_s)|(qwen35moe|minimax-m2|deepseek2|glm-dsa|gemma4|gpt-oss)-f32)$'
[ -z "$CHECK_FULL" ] || spread=.
[ -n "$CHECK_FULL" ] || presets='llama qwen35moe glm-dsa gemma4'

# goldens PATTERN FLAG...
goldens() {
    only=$1
    shift
    python3 "$tools/check_goldens.py" "$INFER" --only "$only" -- "$@"
}

# cut_cases CASES: those, or with CHECK_FULL all whose tensors can be split.
cut_cases() { [ -n "$CHECK_FULL" ] && echo 'tiny-(llama|qwen|minimax|gpt-oss)' || echo "tiny-($1)\$"; }

synthesize() { python3 "$tools/synth_model.py" "$@"; }

same_bits() {
    synthesize "$1" --type "$2" -o "$TMP/model.gguf" || return
    for flags in "-t 1" "-t 2" "-b 1"; do
        $INFER logits -m "$TMP/model.gguf" --tokens "$tools/../data/goldens/$1-f32.tokens" \
            -o "$TMP/$flags.f32" $flags && cmp "$TMP/-t 1.f32" "$TMP/$flags.f32" || return
    done
}

damaged_files() {
    synthesize "$1" --type q8_0 -o "$TMP/good.gguf" &&
        synthesize "$1" --type q8_0 --shards 3 -o "$TMP/parts.gguf" &&
        python3 "$tools/check_files.py" "$TMP/good.gguf" --shards "$TMP/parts-00001-of-00003.gguf" \
            --run "$INFER run -m {} -p hello -n 2 -c 64"
}

damaged_fixture() {
    python3 "$tools/check_files.py" "tests/fixtures/models/$1.gguf" --run "$INFER run -m {} -p hello -n 2 -c 64"
}

# split_goldens N_WORKERS PATTERN FLAG...
split_goldens() {
    start_workers "$1" && shift && goldens "$@" --rpc "$workers"
}

check "cases of requests and replies" python3 "$tools/check_cases.py" "$INFER" "$tools/../cases" \
    --templates "$tools/../data/templates"
check "goldens" goldens "."
check "goldens on two machines" split_goldens 1 "$spread" -ts 1,1
check "goldens on two machines, token by token" split_goldens 1 "$spread" -sm layer -b 1
check "goldens on three machines" split_goldens 2 "$spread" -ts 0,1,1
check "goldens by tensors on two machines" split_goldens 1 "$(cut_cases 'llama-q4_k_xl|qwen3next-f32')" -sm tensor
check "goldens by tensors on four machines" split_goldens 3 "$(cut_cases 'llama-q8_0|qwen35-f32')" -sm tensor
for n in ${CHECK_FULL:+1 3}; do
    check "goldens by tensors with $n workers, token by token" split_goldens $n "$(cut_cases)" -sm tensor -b 1
done
for isa in scalar avx2 avx512; do
    if $INFER info -m models/bundled.gguf --isa $isa 2>&1 | grep -q 'that this CPU runs'; then
        skip "goldens on $isa" "this CPU lacks its instructions"
        continue
    fi
    for flags in "" "--mmap -b 1" ${CHECK_FULL:+"-b 1" "--mmap"}; do
        check "goldens on $isa $flags" goldens "$spread" --isa $isa $flags
    done
done
for preset in $presets; do
    for type in f32 q4_k_xl; do
        check "same bits for $preset in $type" same_bits tiny-$preset $type
    done
    check "damaged files of $preset" damaged_files tiny-$preset
done
for name in qwen4exp ${CHECK_FULL:+deepseek4 glm5-next inkling2_loop glm4moe qwen2 lfm2 lfm3 gemma4-e2b}; do
    check "damaged files of $name" damaged_fixture $name
done
summary
