# Published embedding models and a reranker against transformers. Python needs
# tools/requirements-dev.txt.
. tests/support/check.sh
title="published embedding models"
if ! python3 -c 'import huggingface_hub' 2>/dev/null; then
    skip "$title" "Python's packages are missing"
    summary
    exit
fi

check "embed_texts builds" ${CC:-cc} -I. tests/external/embed_texts.c "$BUILD/libinfer.a" \
    -o "$TMP/embed_texts" -pthread -lm -ldl
python3 tests/external/check_embedders.py "$INFER" "$TMP/embed_texts" ${CHECK_FULL:+--full} \
    >"$TMP/real.log" 2>&1
status=$?
cat "$TMP/real.log"
if [ $status -eq 77 ]; then
    skip "$title" "they cannot be downloaded"
else
    check "$title" test $status -eq 0
fi
summary
