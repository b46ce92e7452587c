# A real model against transformers and llama.cpp, and our conversions in llama.cpp. LLAMA_PREFIX
# names an installed llama.cpp, and Python needs requirements-dev.txt.
. tests/check.sh
source=${SHARED:-../shared}/tools/llama_logits.c
if [ ! -d "$LLAMA_PREFIX" ] || [ ! -f "$source" ] || ! python3 -c 'import gguf' 2>/dev/null; then
    skip "the checks against llama.cpp" "LLAMA_PREFIX, $source or Python's packages are missing"
    summary
    exit
fi

# A llama.cpp with BLAS multiplies batches of 32 or more in f32, and skips its quantized kernels.
builds() {
    sed 's/BATCH_TOKENS = 512/BATCH_TOKENS = 16/' "$source" |
        ${CC:-cc} -O2 -xc - -o "$TMP/llama_logits" -I"$LLAMA_PREFIX/include" -L"$LLAMA_PREFIX/lib" \
            -Wl,-rpath,"$LLAMA_PREFIX/lib" -lllama -lggml -lggml-base
}

check "llama_logits builds" builds
check "llama.cpp runs our conversions" python3 tests/check_conversions.py "$INFER" "$TMP/llama_logits"

python3 tests/check_real_model.py "$INFER" "$TMP/llama_logits" >"$TMP/real.log" 2>&1
status=$?
grep -v '^passed *\(tokenize\|convert\)\|^[0-9]* passed' "$TMP/real.log"
if [ $status -eq 77 ]; then
    skip "the real model" "it cannot be downloaded"
else
    check "the real model" test $status -eq 0
fi
summary
