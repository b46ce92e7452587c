# goldens.sh: for checks that use the shared tools, which live beside the repository and need Python
# with numpy. Source it after check.sh.
tools=${SHARED:-../shared}/tools
supported='tiny-(llama|qwen3[a-z0-9]*)-(f32|f16|bf16|q8_0|q[45]_[01]|q[2-6]_k|q4_k_xl|iq[1-4]_[a-z]+|mxfp4)$'

has_tools() { [ -d "$tools" ] && python3 -c 'import numpy' 2>/dev/null; }

# goldens PATTERN FLAG...
goldens() {
    only=$1
    shift
    python3 "$tools/check_goldens.py" "$INFER" --only "$only" -- "$@"
}

synthesize() { python3 "$tools/synth_model.py" "$@"; }
