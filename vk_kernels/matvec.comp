// matvec.comp: all the mat-vec products of one op, for 1 to 8 TOKENS.
//
// Each workgroup norms, gates and quantizes the input into its own shared memory, which is cheaper
// than a dispatch that does so once. It then reads OUTPUTS / 16 panels from end to end. Its threads
// form 16 slices of 16 (split-K): a thread has one row of the panel, and slice s takes every 16th
// group of 32 inputs, from group s on. What args.parts holds depends on the mode:
//
//   STORE, ADD  matrices whose outputs lie side by side; or one matrix for each attention head
//               (MLA), and workgroup z is the head
//   FFN_UP      the dense gate and up, then the routed gate and up. ends[0] is the dense width and
//               SIZE an expert's. A workgroup has one panel of a gate and one of its up.
//   FFN_DOWN    the dense and the routed down. The chosen experts are read as one wide matrix.
//               (The same goes for FFN_DOWN_ADD.)
#version 460
#include "common.glsl"
#extension GL_EXT_integer_dot_product : require

layout(local_size_x = 256) in;
ARGUMENTS(gpu_matvec);

#include "formats.glsl"
#include "input.glsl"

layout(constant_id = GPU_ID_SOFTWARE) const uint IS_SOFTWARE = 0;

const uint K_SLICES = 16, PANELS = OUTPUTS / GPU_PANEL_ROWS;
// The groups of each token that are staged at once as int8. A quarter as many fit as floats.
const uint CHUNK = 512 / TOKENS / 64 * 64;
const bool IS_ROUTED = SIZE != 0, IS_FFN_DOWN = MODE == GPU_FFN_DOWN_ADD || MODE == GPU_FFN_DOWN;

// The staged input, as [quad of a group][token][group]. finish() reuses it for the slices' sums.
shared uvec4 staged[1024];
shared vec2 staged_scales[512]; // each group's scale, and its scale times the sum of its codes
shared float squares[TOKENS][THREADS / 4];
shared uint64_t expert_panels[64];

uint slice, first_token;
vec2 sums[TOKENS]; // one component for each panel

gpu_choice choice(uint slot) {
    return Choices(args.choices).at[first_token * (args.n_used + 1) + slot];
}

gpu_slab find_slab(uint part, uint expert, uint row) {
    return Slabs(args.slabs).at[args.parts[part] + expert * args.expert_slabs + row / GPU_SLAB_ROWS];
}

float find_bias(gpu_slab slab, uint row) {
    return slab.bias == 0 ? 0 : Floats(slab.bias).at[row % GPU_SLAB_ROWS];
}

// ---- Staging

uint chunk_groups(bool floats) { return floats ? CHUNK / 4 : CHUNK; }

uint staged_at(bool floats, uint quad, uint token, uint group) {
    return (quad * TOKENS + token) * chunk_groups(floats) + group;
}

// Group `from` of the token's input becomes group `to` of the chunk.
void stage_group(bool floats, uint token, uint from, uint to) {
    uint row = first_token + token, largest = 0;
    float factor = head_factor(row, from);
    if (IS_FFN_DOWN) {
        uint column = from * GROUP;
        factor = choice(column < args.ends[0] ? args.n_used : (column - args.ends[0]) / SIZE).weight;
    }
    vec4 x[8];
    [[unroll]] for (uint i = 0; i < 8; i++) {
        x[i] = weighted_input(row, 8 * from + i);
        largest = largest_bits(largest, x[i]);
        if (floats) staged[staged_at(true, i, token, to)] = floatBitsToUint(x[i] * factor);
    }
    if (floats) return;
    float top = uintBitsToFloat(largest), inverse = top > 1e-30 ? 127 / top : 0;
    uvec4 codes[2];
    int sum = 0;
    [[unroll]] for (uint i = 0; i < 8; i++) {
        uvec4 bytes = uvec4(ivec4(roundEven(x[i] * inverse))) & 255;
        codes[i / 4][i % 4] = bytes.x | bytes.y << 8 | bytes.z << 16 | bytes.w << 24;
        sum += dotPacked4x8EXT(int(codes[i / 4][i % 4]), 0x01010101);
    }
    staged[staged_at(false, 0, token, to)] = codes[0];
    staged[staged_at(false, 1, token, to)] = codes[1];
    staged_scales[token * CHUNK + to] = factor * top / 127 * vec2(1, sum);
}

// ---- Multiplying

int dot_quads(uvec4 a, uvec4 b) {
    int sum = 0;
    [[unroll]] for (uint i = 0; i < 4; i++) sum += dotPacked4x8EXT(int(a[i]), int(b[i]));
    return sum;
}

void add_group(uint format, uint panel, Raw raw, uint group, uint at) {
    Group g = decode(format, raw, group);
    [[unroll]] for (uint t = 0; t < TOKENS; t++) {
        if (is_float(format)) {
            // The barrier keeps the compiler from loading all tokens at once, which would spill
            // registers. It is left out on lavapipe, whose version 22 mistakes it for barrier().
            if (t > 0 && t % 4 == 0 && IS_SOFTWARE == 0) memoryBarrierShared();
            [[unroll]] for (uint i = 0; i < 8; i++) {
                vec4 x = uintBitsToFloat(staged[staged_at(true, i, t, at)]);
                sums[t][panel] += dot(float_weights(format, raw, i), x);
            }
            continue;
        }
        int low = dot_quads(g.codes[0], staged[staged_at(false, 0, t, at)]);
        int high = dot_quads(g.codes[1], staged[staged_at(false, 1, t, at)]);
        vec2 x = staged_scales[t * CHUNK + at];
        float sum = has_two_scales(format) ? dot(g.scales, vec2(low, high)) : g.scales.x * (low + high);
        if (format == Q2_K) { // each half has a min of its own
            int first_half = dot_quads(uvec4(BYTES(1)), staged[staged_at(false, 0, t, at)]);
            sum += (g.mins.x - g.mins.y) * first_half;
        }
        sums[t][panel] += has_min(format) ? sum * x.x + g.mins.y * x.y : sum * x.x;
    }
}

// One matrix's share of a workgroup's work.
struct Pass {
    gpu_slab slab;
    uint row; // this thread's row in the first panel
    uint first_group; // of the input
    uint n_groups;
    bool spans_experts;
};

void add_chunk(uint format, Pass p, uint first, uint n) {
    Row row = find_row(p.slab, p.row);
    uint64_t offset = row.panel - p.slab.panels;
    for (uint at = slice; at < n; at += K_SLICES) {
        uint group = first + at;
        if (IS_FFN_DOWN && p.spans_experts) {
            row.panel = expert_panels[group / (SIZE / GROUP)] + offset;
            group %= SIZE / GROUP;
        }
        Raw raws[PANELS];
        [[unroll]] for (uint i = 0; i < PANELS; i++)
            raws[i] = fetch(format, move_on(row, i * p.slab.panel_bytes), group);
        [[unroll]] for (uint i = 0; i < PANELS; i++) add_group(format, i, raws[i], group, at);
    }
}

bool is_case(uint format, Pass p) {
    return format != GPU_NO_FORMAT && (FORMAT1 == GPU_NO_FORMAT || format == p.slab.format);
}

bool takes_floats(Pass p) {
    return is_case(FORMAT0, p) ? is_float(FORMAT0) : is_float(p.slab.format);
}

// Multiplies by one matrix. `is_staged` says that the previous pass had the same input in the same
// form.
void run(Pass p, bool is_staged) {
    const bool floats = takes_floats(p);
    const uint chunk = chunk_groups(floats);
    for (uint first = 0; first < p.n_groups; first += chunk) {
        uint n = min(chunk, p.n_groups - first);
        if (!is_staged || p.n_groups > chunk) {
            barrier();
            for (uint i = thread; i < n * TOKENS; i += THREADS)
                stage_group(floats, i % TOKENS, p.first_group + first + i / TOKENS, i / TOKENS);
            barrier();
        }
        if (is_case(FORMAT0, p)) add_chunk(FORMAT0, p, first, n);
        else if (is_case(FORMAT1, p)) add_chunk(FORMAT1, p, first, n);
        else if (is_case(FORMAT2, p)) add_chunk(FORMAT2, p, first, n);
        else if (is_case(FORMAT3, p)) add_chunk(FORMAT3, p, first, n);
    }
}

// Sums over the K slices. Slice t returns the totals of token t.
vec2 finish() {
    barrier();
    [[unroll]] for (uint t = 0; t < TOKENS; t += 2)
        staged[t / 2 * THREADS + thread] = floatBitsToUint(vec4(sums[t], sums[min(t + 1, TOKENS - 1)]));
    barrier();
    if (slice >= TOKENS) return vec2(0);
    vec4 total = vec4(0);
    [[unroll]] for (uint i = 0; i < K_SLICES; i++)
        total += uintBitsToFloat(staged[slice / 2 * THREADS + i * 16 + thread % 16]);
    float sum = 0;
    for (uint i = 0; NORM == GPU_WHOLE_ROW && i < gl_NumSubgroups; i++) sum += squares[slice][i];
    float factor = NORM == GPU_WHOLE_ROW ? norm_factor(sum, args.from.width) : 1;
    return factor * (slice % 2 == 0 ? total.xy : total.zw);
}

void store(uint column, float value) {
    Floats y = Floats(row_address(args.y, first_token + slice, args.stride));
    y.at[column] = MODE == GPU_ADD || MODE == GPU_FFN_DOWN_ADD ? y.at[column] + value : value;
}

// ---- The modes

// FFN_UP has two passes, the gate and then the up matrix. FFN_DOWN has two, the dense and then the
// routed down.
Pass find_pass(uint index) {
    const uint column = gl_WorkGroupID.x * OUTPUTS, n_dense = args.ends[0];
    uint part = index, expert = 0, row = column;
    if (MODE == GPU_FFN_UP && IS_ROUTED && column >= n_dense) {
        part += 2;
        expert = choice((column - n_dense) / SIZE).expert;
        row = (column - n_dense) % SIZE;
    } else if (MODE == GPU_STORE || MODE == GPU_ADD) {
        [[unroll]] for (uint i = 0; i < 5; i++) part += uint(part == i && column >= args.ends[i]);
        expert = gl_WorkGroupID.z;
        row -= part == 0 ? 0 : args.ends[max(part, 1) - 1];
    }
    gpu_slab slab = find_slab(part, expert, row);
    row += thread % 16;
    if (!IS_FFN_DOWN) return Pass(slab, row, gl_WorkGroupID.z * slab.n_groups, slab.n_groups, false);
    return index == 0 ? Pass(slab, row, 0, n_dense / GROUP, false)
                      : Pass(slab, row, n_dense / GROUP, args.n_used * SIZE / GROUP, true);
}

float ffn_down_bias(Pass dense, Pass routed) {
    float sum = dense.n_groups > 0 ? choice(args.n_used).weight * find_bias(dense.slab, dense.row) : 0;
    for (uint slot = 0; slot < args.n_used && routed.slab.bias != 0; slot++)
        sum += choice(slot).weight * find_bias(find_slab(1, choice(slot).expert, dense.row), dense.row);
    return sum;
}

void main() {
    slice = thread / 16;
    first_token = gl_WorkGroupID.y * TOKENS;
    load_tables();
    [[unroll]] for (uint t = 0; t < TOKENS; t++) {
        sums[t] = vec2(0);
        if (NORM != GPU_WHOLE_ROW) continue;
        float part = subgroupAdd(partial_squares(first_token + t));
        if (subgroupElect()) squares[t][gl_SubgroupID] = part;
    }
    const uint first_column = gl_WorkGroupID.x * OUTPUTS, column = first_column + thread % 16;
    if (IS_FFN_DOWN && thread < args.n_used)
        expert_panels[thread] = find_slab(1, choice(thread).expert, first_column).panels;

    // Drivers inline every format's code at each call of run(), so it is called in one place only.
    const uint n_passes = MODE == GPU_FFN_UP || IS_FFN_DOWN ? 2 : 1;
    const Pass first = find_pass(0), last = find_pass(n_passes - 1);
    for (uint i = 0; i < n_passes; i++) {
        run(i == 0 ? first : last, i == 1 && !IS_FFN_DOWN && takes_floats(first) == takes_floats(last));
        [[unroll]] for (uint t = 0; t < TOKENS && MODE == GPU_FFN_UP; t++) sums[t] = sums[t].yx;
    }
    vec2 totals = finish();
    if (slice >= TOKENS) return;
    if (IS_FFN_DOWN) {
        store(column, totals.x + ffn_down_bias(first, last));
    } else if (MODE == GPU_FFN_UP) {
        totals += vec2(find_bias(first.slab, first.row), find_bias(last.slab, last.row));
        store(column, activate(totals.xxxx, totals.yyyy).x);
    } else {
        for (uint i = 0; i < PANELS; i++)
            store(gl_WorkGroupID.z * args.ends[0] + column + 16 * i,
                  apply_cap(vec4(totals[i] + find_bias(first.slab, first.row + 16 * i))).x);
    }
}
