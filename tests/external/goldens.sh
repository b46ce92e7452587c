# goldens.sh: for checks that use the shared tools, which live beside the repository and need Python
# with numpy. Source it after check.sh.
tools=${SHARED:-../shared}/tools
supported=.

has_tools() { [ -d "$tools" ] && python3 -c 'import numpy' 2>/dev/null; }

# goldens PATTERN FLAG...
goldens() {
    only=$1
    shift
    python3 "$tools/check_goldens.py" "$INFER" --only "$only" -- "$@"
}

# cut_cases CASES: those, or with CHECK_FULL all whose tensors can be split.
cut_cases() { [ -n "$CHECK_FULL" ] && echo 'tiny-(llama|qwen|minimax|gpt-oss)' || echo "tiny-($1)\$"; }

synthesize() { python3 "$tools/synth_model.py" "$@"; }
