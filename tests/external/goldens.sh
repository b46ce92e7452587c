# goldens.sh: compares the fixture models' logits with those of transformers, through $INFER.
# Source it after check.sh. A pattern is a regular expression for whole names in manifest.tsv.
all_fixtures='.*'
quantized_fixtures='.*-(mixed|low-bit|mxfp4|nvfp4)' # together they hold every quantized format
tensor_split_fixtures='(llama|qwen|minimax|gpt-oss).*'

# goldens PATTERN FLAG...
goldens() { python3 tests/external/compare_logits.py "$INFER" "$@"; }

# tensor_split_cases PATTERN: that pattern, or with CHECK_FULL all whose tensors can be split.
tensor_split_cases() { if [ -n "$CHECK_FULL" ]; then echo "$tensor_split_fixtures"; else echo "$1"; fi; }
