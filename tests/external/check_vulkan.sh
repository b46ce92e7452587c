# The shaders on lavapipe under the validation layer, and as AMD's driver compiles them.
# LAVAPIPE_PREFIX names a conda-forge environment with the packages that .ci/run lists.
. tests/support/check.sh
. tests/external/goldens.sh
shader_cache=${XDG_CACHE_HOME:-$HOME/.cache} # workers.sh moves it
. tests/support/workers.sh

if [ ! -x "$BUILD/tests/shader_table" ]; then
    skip "the Vulkan checks" "this build has no Vulkan"
    summary
    exit
fi

compiles_well() { XDG_CACHE_HOME=$shader_cache sh tools/shader_table.sh "$BUILD/tests/shader_table"; }
if command -v apt-get >/dev/null && [ "$(uname -m)" = x86_64 ]; then
    check "the shader table" compiles_well
else
    skip "the shader table" "it needs Debian on x86-64"
fi

if [ ! -d "$LAVAPIPE_PREFIX" ] || ! python3 -c 'import gguf' 2>/dev/null; then
    skip "the checks on lavapipe" "LAVAPIPE_PREFIX or Python's gguf is missing"
    summary
    exit
fi

# ---- The SPIR-V

spirv_is_current() {
    GLSLC=$LAVAPIPE_PREFIX/bin/glslc sh tools/make_spirv.sh | cmp - vk_kernels/infer_spirv.inc
}

spirv_is_valid() {
    python3 - "$TMP" <<'PYTHON' || return
import array, pathlib, re, sys
source = pathlib.Path("vk_kernels/infer_spirv.inc").read_text()
for name, words in re.findall(r"(\w+)\[\] = \{([^}]*)\}", source):
    code = array.array("I", map(int, re.findall(r"\d+", words)))
    pathlib.Path(sys.argv[1], f"{name}.spv").write_bytes(code.tobytes())
PYTHON
    for module in "$TMP"/*.spv; do
        "$LAVAPIPE_PREFIX/bin/spirv-val" --target-env vulkan1.3 "$module" || return
    done
}

check "the SPIR-V is current" spirv_is_current
check "the SPIR-V is valid" spirv_is_valid

# ---- Goldens. The layer writes to stdout, which `logits` and `worker` leave empty.

PLAIN=$INFER INFER=$TMP/infer
export MESA_SHADER_CACHE_DIR="$shader_cache" VK_LAYER_PATH="$LAVAPIPE_PREFIX/share/vulkan/explicit_layer.d"
cat >"$INFER" <<SCRIPT
#!/bin/sh
export VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation VK_LAYER_VALIDATE_SYNC=1
exec sh tests/external/lavapipe.sh "$PLAIN" "\$@" >>"$TMP/messages"
SCRIPT
chmod +x "$INFER"
export VK_LAYER_REPORT_FLAGS=error,warn,perf

layer_is_there() {
    VK_LAYER_REPORT_FLAGS=info "$INFER" info --device vulkan && cat "$TMP/messages" &&
        grep -q 'Enables:.*SYNCHRONIZATION' "$TMP/messages" && grep -q ', with matrix units' "$TMP/messages"
}

# validated SUBGROUP_SIZE COMMAND...
validated() {
    export LP_NATIVE_VECTOR_WIDTH=$((32 * $1))
    shift
    : >"$TMP/messages" && "$@" && ! head -n 15 "$TMP/messages" | grep .
}

worker_goldens() {
    start_worker -p 0 --cache-size 0 --device vulkan &&
        "$PLAIN" info -m models/bundled.gguf --device cpu --rpc "$address" | grep ' on vulkan' &&
        goldens "$@" --device cpu --rpc "$address" -ts 1,1
}

# tensor_goldens PATTERN N_WORKERS FLAG...
tensor_goldens() {
    only=$1 n=$2
    shift 2
    [ -z "$CHECK_FULL" ] || only=$tensor_split_fixtures
    start_workers "$n" --device vulkan && goldens "$only" --device vulkan --rpc "$workers" -sm tensor "$@"
}

# way PATTERN SUBGROUP_SIZE FUNCTION FLAG...: PATTERN picks the fixtures without CHECK_FULL, or - for none.
way() {
    [ -n "$CHECK_FULL" ] || [ "$1" != - ] || return 0
    cases=$1 size=$2 run=$3
    shift 3
    [ -z "$CHECK_FULL" ] || cases=$all_fixtures
    check "$run with subgroups of $size $*" validated "$size" "$run" "$cases" "$@"
}

check "the validation layer checks synchronization, and there are matrices" layer_is_there
way 'qwen35moe|qwen4exp' 8 goldens --device vulkan
way 'qwen35-mixed|llama-low-bit' 8 goldens --device vulkan -b 1
way 'llama-mixed|llama-low-bit' 4 goldens --device vulkan:no-matrix
way - 4 goldens --device vulkan:no-matrix -b 1
way - 8 goldens --device vulkan:no-matrix
way - 8 goldens --device vulkan:no-matrix -b 1
way - 16 goldens --device vulkan:no-matrix
way qwen3 16 goldens --device vulkan:no-matrix -b 1
way qwen35moe 8 goldens --device vulkan:staging -ngl 2
way qwen3moe 8 goldens --device vulkan --n-cpu-moe 2
way qwen3 8 worker_goldens
way minimax-m2 8 tensor_goldens 1
way - 8 tensor_goldens 1 -b 1
way - 8 tensor_goldens 3
way - 8 tensor_goldens 3 -b 1
[ -z "$CHECK_FULL" ] ||
    check "the server's prompt cache" validated 8 env INFER="$INFER" python3 -B tests/external/check_server_reuse.py on_vulkan

# ---- Suites with a few cases for a GPU, which they skip under run.sh.

with_a_gpu() {
    VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation VK_LAYER_VALIDATE_SYNC=1 \
        sh tests/external/lavapipe.sh "$BUILD/tests/$1" >"$TMP/suite.log" 2>&1
    status=$?
    grep -v ' passed, ' "$TMP/suite.log" # run.sh would take that line for this script's
    [ $status -eq 0 ] && ! grep 'no Vulkan device\|^Validation' "$TMP/suite.log"
}

for suite in test_drafters test_reuse test_speculation test_stored_state test_vulkan_experts test_vulkan_trial; do
    check "$suite with a GPU" with_a_gpu $suite
done

# ---- Lavapipe's limits: 128 MiB for a descriptor's range, and 2 GiB for an allocation.

# like_the_cpu TYPE LEAST_MIB NMSE: a layer of Llama 3, whose embedding and LM head are each 280 MiB
# or more. The token is the embedding's last row.
like_the_cpu() {
    python3 -B tests/external/make_large_model.py "$TMP/large.gguf" --type "$1" &&
        [ $(($(wc -c <"$TMP/large.gguf") >> 20)) -gt "$2" ] && echo 128255 >"$TMP/ids" || return
    logits="logits -m $TMP/large.gguf --tokens $TMP/ids -ngl all"
    $PLAIN $logits -o "$TMP/cpu.f32" --device cpu && $INFER $logits -o "$TMP/gpu.f32" --device vulkan &&
        python3 - "$TMP/gpu.f32" "$TMP/cpu.f32" "$3" <<'PYTHON'
import numpy, sys
gpu, cpu = (numpy.fromfile(path, "<f4") for path in sys.argv[1:3])
error = numpy.square(gpu - cpu).sum() / numpy.square(cpu).sum()
print(f"NMSE {error:.2e}")
sys.exit(0 if error < float(sys.argv[3]) else 1)
PYTHON
}

check "tensors over maxStorageBufferRange" validated 8 like_the_cpu q4_0 560 1e-3
[ -z "$CHECK_FULL" ] || check "a model over maxMemoryAllocationSize" validated 8 like_the_cpu f16 2048 1e-5
summary
