# A real model against transformers and llama.cpp, and our conversions in llama.cpp. LLAMA_PREFIX
# names an installed llama.cpp, and Python needs tools/requirements-dev.txt.
. tests/support/check.sh
if [ ! -d "$LLAMA_PREFIX" ] || ! python3 -c 'import gguf' 2>/dev/null; then
    skip "the checks against llama.cpp" "LLAMA_PREFIX or Python's packages are missing"
    summary
    exit
fi

builds() {
    ${CC:-cc} -O2 tests/external/llama_logits.c -o "$TMP/llama_logits" -I"$LLAMA_PREFIX/include" \
        -L"$LLAMA_PREFIX/lib" -Wl,-rpath,"$LLAMA_PREFIX/lib" -lllama -lggml -lggml-base
}

# with_real_model NAME SCRIPT ARGUMENT...
with_real_model() {
    title=$1
    shift
    python3 "$@" >"$TMP/real.log" 2>&1
    status=$?
    grep -v '^passed *\(tokenize\|convert\)\|^[0-9]* passed' "$TMP/real.log"
    if [ $status -eq 77 ]; then
        skip "$title" "it cannot be downloaded"
    else
        check "$title" test $status -eq 0
    fi
}

check "llama_logits builds" builds
check "llama.cpp runs our conversions" python3 tests/external/check_conversions.py "$INFER" "$TMP/llama_logits"
check "RoPE's flags" python3 tests/external/check_rope_flags.py "$INFER" "$TMP/llama_logits"
python3 tests/external/check_llama_flags.py "$INFER" "$LLAMA_PREFIX/bin"
check "every flag of llama.cpp's is known" test $? -eq 0
with_real_model "the real model" tests/external/check_real_model.py "$INFER" "$TMP/llama_logits"
if [ -n "$CHECK_FULL" ]; then
    with_real_model "quantized weights and caches" tests/external/check_accuracy.py "$INFER" \
        "$TMP/llama_logits" "$LLAMA_PREFIX/bin/llama-quantize"
fi
summary
