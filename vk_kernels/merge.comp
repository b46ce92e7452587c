// merge.comp: joins the partial results of one query, which attend.comp left for runs of TOKENS.
#version 460
#include "common.glsl"

layout(local_size_x = GPU_MAX_SPLITS) in;
ARGUMENTS(gpu_attend);

#include "kv.glsl"

shared vec2 totals[GPU_MAX_SPLITS];

void main() {
    const uint query = gl_WorkGroupID.x, kv_head = gl_WorkGroupID.z, size = args.heads.value_size;
    Run run;
    if (!find_queries(args.first_tile + gl_WorkGroupID.y, run) || query >= run.n) return;
    uint n_splits = divide_up(run.n_keys, run.tiles_per_split * GPU_KV_TILE);
    uint stride = 4 + value_squares() * GPU_KV_TILE;
    Floats partials = Floats(find_partial(args.partials, gl_WorkGroupID.y, kv_head, query, 0));
    if (thread < n_splits)
        totals[thread] = vec2(partials.at[thread * stride], partials.at[thread * stride + 1]);
    barrier();
    float top = LOWEST;
    for (uint split = 0; split < n_splits; split++) top = max(top, totals[split].x);

    uvec2 place = find_query(run, kv_head, query);
    Floats y = Floats(row_address(args.y, place.x, args.stride));
    for (uint i = thread; i < size; i += THREADS) {
        vec2 sum = vec2(0);
        for (uint first = 0; first < n_splits; first += 8) { // eight loads in flight
            [[unroll]] for (uint n = 0; n < 8; n++) {
                uint split = min(first + n, n_splits - 1);
                float weight = first + n < n_splits ? exp(totals[split].x - top) : 0;
                sum += weight * vec2(partials.at[split * stride + 4 + i], totals[split].y);
            }
        }
        y.at[place.y * size + i] = sum.x / sum.y;
    }
    uint width = args.heads.n_heads * size;
    if (place.y == 0 && width + thread < round_up(width, GROUP)) y.at[width + thread] = 0;
}
