// matvec.glsl: a workgroup's mat-vec products, of N_ROWS rows of weights by up to 8 TOKENS.
//
// A thread has one row. The threads form K_SLICES slices (split-K), which take turns at runs of
// groups along the rows. Each workgroup norms, gates and quantizes the input into its own shared
// memory, which is cheaper than a dispatch that does so once. It asks for the input and then for
// the weights before it uses either, so the weights arrive while the input is being staged.
#extension GL_EXT_integer_dot_product : require

#include "formats.glsl"
#include "input.glsl"

layout(constant_id = GPU_ID_RUN) const uint RUN = 1;

const uint N_ROWS = MODE == GPU_FFN_UP ? 2 * OUTPUTS : OUTPUTS, K_SLICES = 256 / N_ROWS;

// The groups of each token that are staged at once as int8. A quarter as many fit as floats.
// A chunk holds the longest run of every slice.
const uint CHUNK = TOKENS <= 2 ? MAX(128, 8 * K_SLICES) : 64;

// The staged input, as [token][group][quad]. gather_sums() reuses it for the slices' sums.
shared uvec4 staged[TOKENS * CHUNK * 2];
// Each group's scale, its scale times the sum of its codes, and the sum of its inputs' squares.
shared vec4 staged_totals[TOKENS * CHUNK];

#define own_row (thread % N_ROWS)
#define own_slice (thread / N_ROWS)

// One sweep along the rows. All of it is the same for every thread of the workgroup.
struct Pass {
    uint format, n_groups;
    uint tokens; // a bit for each token that takes part
    uint index;  // for the including shader to tell its passes apart
};

// Where a thread finds a run of groups, and what their products count for.
struct Source {
    Row row;
    uint group;
    float weight;
    bool is_wanted; // if not, the row must still be readable
};

// The including shader defines these two.
Source find_source(Pass p, uint group);
uint first_input_group(Pass p, uint token);

vec2 sums[TOKENS]; // of products, and of the squares of their inputs

bool has_token(Pass p, uint token) { return TOKENS == 1 || (p.tokens >> token & 1) != 0; }

// ---- Staging. An item is half a group of one token, so neighbouring threads share a group.

uint chunk_groups(bool floats) { return floats ? CHUNK / 4 : CHUNK; }

#define Item Input[4]

// Returns an item's token and its group within the chunk.
uvec2 find_item(bool floats, uint item) {
    return uvec2(TOKENS == 1 ? 0 : item / 2 / chunk_groups(floats), item / 2 % chunk_groups(floats));
}

bool is_item(Pass p, bool floats, uint first, uint item) {
    const uvec2 at = find_item(floats, item);
    return item < 2 * TOKENS * chunk_groups(floats) && has_token(p, at.x) && first + at.y < p.n_groups;
}

// In place of an item that does not exist, it fetches one that does. A branch around the loads would
// make the compiler wait for them at its end.
Item fetch_item(Pass p, bool floats, uint first, uint item) {
    const uvec2 at = is_item(p, floats, first, item) ? find_item(floats, item) : uvec2(TOKENS == 1 ? 0 : findLSB(p.tokens), 0);
    const uint group = first_input_group(p, at.x) + first + at.y;
    Item inputs;
    [[unroll]] for (uint i = 0; i < 4; i++) inputs[i] = fetch_input(at.x, 8 * group + item % 2 * 4, i);
    return inputs;
}

// For an RMSNorm of each head: returns 1 / rms of the head, given the squares of one of its groups.
float find_head_factor(uint token, uint group, float squares) {
    if (NORM <= GPU_WHOLE_ROW) return 1;
    if ((NORM & NORM - 1) != 0 || NORM / 16 > gl_SubgroupSize) return head_factor(token, group);
    [[unroll]] for (uint apart = 2; apart < NORM / 16; apart *= 2) squares += subgroupShuffleXor(squares, apart);
    return norm_factor(squares, NORM);
}

void stage_item(bool floats, uint first, uint item, Item inputs) {
    vec4 x[4], square_sums = vec4(0);
    uint largest = 0;
    [[unroll]] for (uint i = 0; i < 4; i++) {
        x[i] = weigh(inputs[i]);
        largest = largest_bits(largest, x[i]);
        square_sums += inputs[i].x * inputs[i].x;
        if (floats) staged[4 * item + i] = floatBitsToUint(x[i]);
    }
    float squares = NORM == 0 ? 0 : dot(square_sums, vec4(1));
    squares += subgroupShuffleXor(squares, 1);
    const uvec2 at = find_item(floats, item);
    vec2 scale_and_sum = vec2(find_head_factor(at.x, first + at.y, squares), 0);
    if (!floats) {
        const float top = uintBitsToFloat(max(largest, subgroupShuffleXor(largest, 1)));
        const float inverse = top > 1e-30 ? 127 / top : 0;
        uvec4 codes;
        int sum = 0;
        [[unroll]] for (uint i = 0; i < 4; i++) {
            uvec4 bytes = rounded_bits(x[i], inverse) & 255;
            codes[i] = bytes.x | bytes.y << 8 | bytes.z << 16 | bytes.w << 24;
            sum += dotPacked4x8EXT(int(codes[i]), 0x01010101);
        }
        staged[item] = codes;
        scale_and_sum = scale_and_sum.x * top / 127 * vec2(1, sum + subgroupShuffleXor(sum, 1));
    }
    if (item % 2 == 0) staged_totals[item / 2] = vec4(scale_and_sum, squares, 0);
}

// Stages the chunk from group `first` on, given the thread's first item.
void stage_chunk(Pass p, bool floats, uint first, Item inputs) {
    barrier();
    if (is_item(p, floats, first, thread)) stage_item(floats, first, thread, inputs);
    [[dont_unroll]] for (uint start = THREADS; start < 2 * TOKENS * chunk_groups(floats); start += THREADS) {
        const uint item = start + thread;
        if (is_item(p, floats, first, item)) stage_item(floats, first, item, fetch_item(p, floats, first, item));
    }
    barrier();
}

// ---- Multiplying

int dot_quads(uvec4 a, uvec4 b) {
    int sum = 0;
    [[unroll]] for (uint i = 0; i < 4; i++) sum += dotPacked4x8EXT(int(a[i]), int(b[i]));
    return sum;
}

// Returns the product of a group of weights with the group staged at `at`.
float multiply_group(uint format, Raw raw, Group g, uint at) {
    const vec2 x = staged_totals[at].xy;
    if (is_float(format)) {
        float sum = 0;
        [[unroll]] for (uint i = 0; i < 8; i++)
            sum += dot(float_weights(format, raw, i), uintBitsToFloat(staged[8 * at + i]));
        return NORM > GPU_WHOLE_ROW ? sum * x.x : sum;
    }
    const int low = dot_quads(g.codes[0], staged[2 * at]), high = dot_quads(g.codes[1], staged[2 * at + 1]);
    float sum = has_two_scales(format) ? dot(g.scales, vec2(low, high)) : g.scales.x * (low + high);
    if (format == Q2_K) // each half has a min of its own
        sum += (g.mins.x - g.mins.y) * dot_quads(uvec4(BYTES(1)), staged[2 * at]);
    return has_min(format) ? sum * x.x + g.mins.y * x.y : sum * x.x;
}

// The groups in a run; gpu_run_groups on the host agrees. When a run is whole blocks, the compiler
// loads each part of a block once, and knows where each group's bits are.
uint run_groups(uint format) {
    if (is_float(format) || has_codebook(format)) return 1;
    return has_eight_groups(format) ? (RUN == 8 ? 8 : 1) : MIN(RUN, 4);
}

// The weights of one thread's run.
struct Run {
    Source from;
    Raw raws[8];
};

// `first` is the group at which the first slice's run starts.
Run fetch_run(uint format, Pass p, uint first) {
    const uint n = run_groups(format), group = first + own_slice * n;
    Run run;
    run.from = find_source(p, min(group, p.n_groups - n));
    run.from.is_wanted = run.from.is_wanted && group < p.n_groups;
    const Row start = n > 1 ? find_block(format, run.from.row, run.from.group) : run.from.row;
    [[unroll]] for (uint i = 0; i < n; i++) run.raws[i] = fetch(format, start, n > 1 ? i : run.from.group);
    return run;
}

// `first` is the run's first group within the chunk.
void multiply_run(uint format, Pass p, Run run, uint first) {
    const uint n = run_groups(format);
    [[unroll]] for (uint i = 0; i < n; i++) {
        const Group g = decode(format, run.raws[i], n > 1 ? i : run.from.group);
        [[unroll]] for (uint t = 0; t < TOKENS; t++) {
            if (!has_token(p, t)) continue;
            const uint at = t * chunk_groups(is_float(format)) + first + i;
            sums[t].x += run.from.weight * multiply_group(format, run.raws[i], g, at);
            if (NORM == GPU_WHOLE_ROW) sums[t].y += staged_totals[at].z;
        }
    }
}

void sweep(uint format, Pass p) {
    const bool floats = is_float(format);
    const uint n = run_groups(format), chunk = chunk_groups(floats);
    for (uint first = 0; first < p.n_groups; first += chunk) {
        const Item inputs = fetch_item(p, floats, first, thread);
        Run run = fetch_run(format, p, first);
        stage_chunk(p, floats, first, inputs);
        [[dont_unroll]] for (uint at = 0;;) {
            if (run.from.is_wanted) multiply_run(format, p, run, at + own_slice * n);
            at += K_SLICES * n;
            if (at >= min(chunk, p.n_groups - first)) break;
            run = fetch_run(format, p, first + at);
        }
    }
}

bool is_case(uint format, Pass p) {
    return format != GPU_NO_FORMAT && (FORMAT1 == GPU_NO_FORMAT || format == p.format);
}

// Adds a pass's products to the thread's sums. Drivers inline the code of every format here, so a
// shader calls this in one place only.
void multiply(Pass p) {
    if (is_case(FORMAT0, p)) sweep(FORMAT0, p);
    else if (is_case(FORMAT1, p)) sweep(FORMAT1, p);
    else if (is_case(FORMAT2, p)) sweep(FORMAT2, p);
    else if (is_case(FORMAT3, p)) sweep(FORMAT3, p);
}

// Every thread calls this first.
void begin() {
    load_tables();
    [[unroll]] for (uint t = 0; t < TOKENS; t++) sums[t] = vec2(0);
}

// ---- The results

// Every thread calls this after its last pass.
void gather_sums() {
    barrier();
    [[unroll]] for (uint t = 0; t < TOKENS; t += 2)
        staged[t / 2 * THREADS + thread] = floatBitsToUint(vec4(sums[t], sums[min(t + 1, TOKENS - 1)]));
    barrier();
}

// Returns the product of one of the workgroup's rows with a token.
float find_product(uint token, uint row) {
    vec2 total = vec2(0);
    [[unroll]] for (uint i = 0; i < K_SLICES; i++) {
        const uvec4 two = staged[token / 2 * THREADS + i * N_ROWS + row];
        total += uintBitsToFloat(TOKENS == 1 || token % 2 == 0 ? two.xy : two.zw);
    }
    return NORM == GPU_WHOLE_ROW ? total.x * norm_factor(total.y, args.from.width) : total.x;
}

float find_bias(gpu_slab slab, uint row) {
    return slab.bias == 0 ? 0 : Floats(slab.bias).at[row % GPU_SLAB_ROWS];
}

void store_result(uint token, uint column, float value) {
    Floats y = Floats(row_address(args.y, token, args.stride));
    y.at[column] = MODE == GPU_ADD ? y.at[column] + value : value;
}
