// kv.glsl: where things are, in the KV cache and among the partial results of attention.
// args.heads describes the block, and interface.h the cache.

const uint SQUARE = GPU_KV_TILE * GPU_KV_TILE / 8; // quads

uint key_squares() { return divide_up(args.heads.key_size, GPU_KV_TILE); }
uint value_squares() { return divide_up(args.heads.value_size, GPU_KV_TILE); }
uint head_group() { return args.heads.n_heads / args.heads.n_kv_heads; }

uint64_t find_kv_tile(gpu_span span, uint kv_head, uint index) {
    uint per_page = args.heads.page_tiles, within = kv_head * per_page + index % per_page;
    return Longs(span.state).at[index / per_page] + args.heads.page_offset +
           within * (key_squares() + value_squares()) * (16 * SQUARE);
}

// The queries of one KV head are numbered row by row, and cut into runs of TOKENS within each span.
// The run's keys are shared out in whole tiles, and never fewer than two.
struct Run {
    gpu_span span;
    uint first, n; // queries
    uint n_keys, tiles_per_split;
};

bool find_queries(uint index, out Run run) {
    if (!find_run(args.heads.spans, args.heads.n_spans, head_group(), TOKENS, index, run.span,
                  run.first))
        return false;
    run.n = min(TOKENS, run.span.n_rows * head_group() - run.first);
    run.n_keys = run.span.position + (run.first + run.n - 1) / head_group() + 1;
    run.tiles_per_split = max(divide_up(divide_up(run.n_keys, GPU_KV_TILE), args.heads.n_splits), 2);
    return true;
}

// The row of a run's query, and its head.
uvec2 find_query(Run run, uint kv_head, uint query) {
    query = run.first + min(query, run.n - 1);
    return uvec2(run.span.first_row + query / head_group(),
                 kv_head * head_group() + query % head_group());
}

// A partial result is the largest score and the sum of the weights, in a quad, then the values.
uint64_t find_partial(uint64_t partials, uint run, uint kv_head, uint query, uint split) {
    uint index = ((run * args.heads.n_kv_heads + kv_head) * TOKENS + query) * args.heads.n_splits;
    return row_address(partials, index + split, 4 + value_squares() * GPU_KV_TILE);
}
