# The headers of published files, as tools/make_preset.py rebuilds them: each must load, have the
# published size, and fit the machines that people run it on. The weights are holes in sparse files.
. tests/support/check.sh
. tests/support/workers.sh
if ! python3 -c 'import gguf' 2>/dev/null; then
    skip "published headers" "Python's gguf is missing"
    summary
    exit
fi

MACHINE="--device cpu --memory 116G" # 124.6 GB, which is what a 128 GB machine has free

# plans PRESET FLAG...
plans() {
    model=$TMP/$1.gguf
    shift
    $INFER info -m "$model" -t 1 "$@" >"$TMP/info" && cat "$TMP/info"
}

# is_published PRESET TENSORS VALUES BILLIONS. infer's count leaves out an MTP layer, padding and the
# tables that are not matrices, so it is given apart, and may be 0.01 off.
is_published() {
    python3 -B tools/make_preset.py "$1" "$TMP/$1.gguf" | grep -Fx "$2 tensors, $3 parameters" &&
        plans "$1" --device cpu --memory 1000G -c 4096 &&
        awk -v wanted="$4" '$1 == "parameters" { ok = ($2 - wanted) ^ 2 < 0.015 ^ 2 } END { exit !ok }' "$TMP/info"
}

fits_one() { plans flash-q4 $MACHINE -c 262144 "$@" && grep '^  context  *262144,' "$TMP/info"; }

fits_one_with_mtp() {
    python3 -B tools/make_preset.py flash-mtp "$TMP/mtp.gguf" && fits_one -md "$TMP/mtp.gguf" &&
        grep '^  drafters.*mtp' "$TMP/info"
}

needs_two() {
    ! plans "$1" $MACHINE -c 65536 && start_worker -p 0 --cache-size 0 $MACHINE &&
        plans "$1" $MACHINE -c 65536 --rpc "$address"
}

# The counts of tensors and values are those that llama.cpp and Hugging Face report for the real files.
check "Qwen3.8-Flash-Next" is_published flash-q4 1224 176943899520 176.94
check "DeepSeek V4 Flash" is_published ds4-q4 1328 284334567511 284.33
check "GLM-5.3-Flash" is_published glm5-q4 1412 320759404382 313.33
check "Inkling 2 Mini" is_published inkling-q4 704 26070385152 26.07
check "GLM-4.5-Air" is_published air-q4 803 110468824832 106.85
check "Flash-Next fits one machine, with its whole context" fits_one
check "and with its MTP file" fits_one_with_mtp
check "DeepSeek V4 Flash fits two machines" needs_two ds4-q4
check "GLM-5.3-Flash fits two machines" needs_two glm5-q4
summary
