# The command line on a Vulkan device. Software ones compile slowly, so little is run.
. tests/support/check.sh
MODEL=tests/fixtures/models/qwen35moe-00001-of-00003.gguf

infer() { $RUNNER "$INFER" "$@" >"$TMP/out" 2>&1 || ! cat "$TMP/out"; }
shows() { grep -q -e "$1" "$TMP/out" || ! cat "$TMP/out"; }

if ! infer info --device vulkan >/dev/null; then
    skip "the command line on a GPU" "$(cat "$TMP/out")"
    summary
    exit
fi

places() { infer info -m $MODEL --device vulkan "$@"; }

informs() {
    places && shows 'GPU  *vulkan' && shows 'experts  *2 .* vulkan' && shows '^  on vulkan' &&
        places -ngl 2 && shows 'experts  *1  0 .* cpu' && shows 'experts  *1  1 .* vulkan' &&
        places --n-cpu-moe 1 && shows 'delta net .* vulkan' && shows 'experts  *1  0 .* cpu' &&
        places --cpu-moe && shows 'experts  *2 .* cpu' && shows 'keeps the experts of 2 layers on its CPU' &&
        places -ot '.ffn_.*_exps.=CPU' && shows 'experts  *2 .* cpu' && shows 'delta net .* vulkan' &&
        places -ot 'blk\.0\.ffn_.*_exps=CPU' && shows 'experts  *1  0 .* cpu' && shows 'experts  *1  1 .* vulkan' &&
        places --gpu-memory 1M && shows 'warning.*do not fit its GPU' && shows 'head .* cpu' &&
        ! places --gpu-memory 1M -ngl all && shows 'fewer layers' &&
        places -ngl 0 && shows 'GPU  *none' && shows 'head .* cpu'
}
check 'info shows where the flags put each block' informs

lists() { infer info --list-devices && shows '^  vulkan[0-9]*: .* free)$'; }
check '--list-devices' lists

profiles() {
    infer bench -m $MODEL --device vulkan -p 16 -n 0 -r 1 --n-cpu-moe 1 --profile &&
        shows '| vulkan ' && shows '^attention .* vulkan[0-9]* .*%' && shows '^experts .* cpu .*%'
}
check 'bench --profile' profiles

checks() { infer info --check && shows 'Q4_K.* ok$' && shows '^[1-9][0-9]* passed, 0 failed'; }
[ -z "$CHECK_FULL" ] || check 'info --check' checks

reports() {
    infer info --report --device vulkan && shows '^  driver  *[a-z]' && shows ' passed, 0 failed' &&
        shows '^limits: ' && shows '^experts  *expand .*% of' && [ "$(grep -c '^```$' "$TMP/out")" = 2 ]
}
[ -z "$CHECK_FULL" ] || check 'info --report' reports

tunes() {
    export INFER_CACHE="$TMP/cache"
    infer bench --tune --device vulkan && shows 'run: 4 takes' && ! grep wrong "$TMP/out" && ls "$TMP"/cache/gpu/*
}
[ -z "$CHECK_FULL" ] || check 'bench --tune' tunes

refuses_to_tune() {
    ! infer bench --tune --device cpu && shows 'cannot be cpu' &&
        ! INFER_CACHE=README.md/cache infer bench --tune --device vulkan && shows 'keep a tuning'
}
check 'bench --tune needs a GPU and a folder' refuses_to_tune

summary
