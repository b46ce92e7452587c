// merge.comp: combines the partial softmax results of one query, which attend.comp wrote for each
// split of the keys. TOKENS is the length of attend.comp's runs of queries.
#version 460
#include "common.glsl"

layout(local_size_x = GPU_MAX_SPLITS) in;
ARGUMENTS(gpu_attend);

#include "kv.glsl"

#include "head.glsl"

shared vec2 totals[GPU_MAX_SPLITS];

void main() {
    const uint query = gl_WorkGroupID.x, kv_head = gl_WorkGroupID.z;
    Run run;
    if (!find_queries(args.first_run + gl_WorkGroupID.y, run) || query >= run.n) return;
    const uint n_splits = divide_up(run.end_key - run.first_key, run.split_keys);
    const uvec2 place = find_query(run, kv_head, query);
    Floats partials = Floats(find_partial(args.partials, gl_WorkGroupID.y, kv_head, query, 0));
    if (thread < n_splits)
        totals[thread] = vec2(partials.at[thread * PARTIAL], partials.at[thread * PARTIAL + 1]);
    barrier();
    float sink = has(GPU_HAS_SINKS) ? find_sink(place) : LOWEST, top = sink;
    for (uint split = 0; split < n_splits; split++) top = max(top, totals[split].x);

    for (uint i = thread; i < V_HEAD_DIM; i += THREADS) {
        vec2 sum = vec2(0, exp(sink - top));
        for (uint first = 0; first < n_splits; first += 8) { // eight loads in flight
            [[unroll]] for (uint n = 0; n < 8; n++) {
                uint split = min(first + n, n_splits - 1);
                float weight = first + n < n_splits ? exp(totals[split].x - top) : 0;
                sum += weight * vec2(partials.at[split * PARTIAL + 4 + i], totals[split].y);
            }
        }
        head[i] = sum.x / sum.y;
    }
    barrier();
    rotate_hadamard(true);
    if (has(GPU_UNDOES_ROPE)) apply_rope(run.span.position + place.x - run.span.first_row, -1);
    const uint64_t y = output_row(args.y, place.x, args.y_stride);
    store_head(y, place.y, V_HEAD_DIM, 1);
    const uint width = N_HEADS * V_HEAD_DIM, padding = width + (COMPACT_OUTPUT ? 4 : 1) * thread;
    if (place.y != 0 || padding >= round_up(width, GROUP)) return;
    if (COMPACT_OUTPUT) store_vector(y, padding / 4, vec4(0));
    else Floats(y).at[padding] = 0;
}
