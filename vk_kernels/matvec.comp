// matvec.comp: all the products of one op, for 1 to 8 TOKENS.
//
// A workgroup norms, gates and quantizes the input into shared memory for itself, which is cheaper
// than a dispatch that does it once. It then reads OUTPUTS / 16 panels from end to end: 16
// neighbouring threads have a row each, and the 16 such teams take turns at the groups.
//
//   STORE, ADD  the parts are matrices whose outputs lie side by side; or there is a matrix for each
//               head, and z is the head
//   EXPAND      the parts are the dense gate and up, then the routed ones; ends[0] is the dense
//               width and SIZE an expert's; a workgroup has a panel of each of one pair
//   COMBINE     the parts are the dense and the routed down; the chosen experts count as one wide
//               matrix
#version 460
#include "common.glsl"
#extension GL_EXT_integer_dot_product : require

layout(local_size_x = 256) in;
ARGUMENTS(gpu_matvec);

#include "formats.glsl"
#include "input.glsl"

const uint TEAMS = 16, PANELS = OUTPUTS / GPU_PANEL_ROWS;
const uint CHUNK = 512 / TOKENS / 64 * 64; // quantized groups of each token; of floats, a quarter
const bool IS_ROUTED = SIZE != 0, COMBINES = MODE == GPU_COMBINE || MODE == GPU_COMBINE_ALONE;

// [quad of a group][token][group], and at the end the teams' sums.
shared uvec4 staged[1024];
shared vec2 staged_scales[512]; // and the sums of their groups
shared float squares[TOKENS][THREADS / 4];
shared uint64_t expert_panels[64];

uint team, first_token;
vec2 sums[TOKENS]; // of each panel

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
    if (COMBINES) {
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
            if (t > 0 && t % 4 == 0) memoryBarrierShared(); // read all at once, they would spill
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
    uint row;         // this thread's, in its first panel
    uint first_group; // of the input
    uint n_groups;
    bool spans_experts;
    uint first_panel, n_panels; // where its sums go
};

void add_chunk(uint format, Pass p, uint first, uint n) {
    Row row = find_row(p.slab, p.row);
    uint64_t offset = row.panel - p.slab.panels;
    for (uint at = team; at < n; at += TEAMS) {
        uint group = first + at;
        if (p.spans_experts) {
            row.panel = expert_panels[group / (SIZE / GROUP)] + offset;
            group %= SIZE / GROUP;
        }
        Raw raws[2];
        [[unroll]] for (uint i = 0; i < 2; i++)
            if (i < p.n_panels)
                raws[i] = fetch(format, move_on(row, i * p.slab.panel_bytes), group);
        [[unroll]] for (uint i = 0; i < 2; i++)
            if (i < p.n_panels) add_group(format, p.first_panel + i, raws[i], group, at);
    }
}

bool is_case(uint format, Pass p) {
    return format != GPU_NO_FORMAT && (FORMAT1 == GPU_NO_FORMAT || format == p.slab.format);
}

bool takes_floats(Pass p) {
    return is_case(FORMAT0, p) ? is_float(FORMAT0) : is_float(p.slab.format);
}

// With `is_staged`, the last pass had the same input in the same form.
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

// Adds up the teams. Team t gets the sums of token t.
vec2 finish() {
    barrier();
    [[unroll]] for (uint t = 0; t < TOKENS; t += 2)
        staged[t / 2 * THREADS + thread] = floatBitsToUint(vec4(sums[t], sums[min(t + 1, TOKENS - 1)]));
    barrier();
    if (team >= TOKENS) return vec2(0);
    vec4 total = vec4(0);
    [[unroll]] for (uint i = 0; i < TEAMS; i++)
        total += uintBitsToFloat(staged[team / 2 * THREADS + i * 16 + thread % 16]);
    float sum = 0;
    for (uint i = 0; NORM == GPU_WHOLE_ROW && i < gl_NumSubgroups; i++) sum += squares[team][i];
    float factor = NORM == GPU_WHOLE_ROW ? norm_factor(sum, args.from.width) : 1;
    return factor * (team % 2 == 0 ? total.xy : total.zw);
}

void store(uint column, float value) {
    Floats y = Floats(row_address(args.y, first_token + team, args.stride));
    y.at[column] = MODE == GPU_ADD || MODE == GPU_COMBINE ? y.at[column] + value : value;
}

// ---- The modes

void project(uint first_column) {
    uint part = 0;
    while (first_column >= args.ends[part]) part++;
    uint row = first_column - (part == 0 ? 0 : args.ends[part - 1]);
    uint head = gl_WorkGroupID.z;
    gpu_slab slab = find_slab(part, head, row);
    row += thread % 16;
    run(Pass(slab, row, head * slab.n_groups, slab.n_groups, false, 0, PANELS), false);
    vec2 totals = finish();
    for (uint i = 0; i < PANELS && team < TOKENS; i++)
        store(head * args.ends[0] + first_column + 16 * i + thread % 16,
              apply_cap(vec4(totals[i] + find_bias(slab, row + 16 * i))).x);
}

void expand(uint first_column) {
    bool is_dense = !IS_ROUTED || first_column < args.ends[0];
    uint routed_column = first_column - args.ends[0];
    uint row = is_dense ? first_column : routed_column % SIZE, part = is_dense ? 0 : 2;
    uint expert = is_dense ? 0 : choice(routed_column / SIZE).expert;
    gpu_slab gate = find_slab(part, expert, row), up = find_slab(part + 1, expert, row);
    row += thread % 16;
    run(Pass(gate, row, 0, gate.n_groups, false, 0, 1), false);
    run(Pass(up, row, 0, up.n_groups, false, 1, 1), is_float(gate.format) == is_float(up.format));
    vec2 totals = finish() + vec2(find_bias(gate, row), find_bias(up, row));
    if (team < TOKENS) store(first_column + thread % 16, activate(totals.xxxx, totals.yyyy).x);
}

void combine(uint first_column) {
    uint row = first_column + thread % 16, n_dense = args.ends[0] / GROUP;
    if (thread < args.n_used)
        expert_panels[thread] = find_slab(1, choice(thread).expert, first_column).panels;
    gpu_slab dense = find_slab(0, 0, first_column), routed = find_slab(1, 0, first_column);
    run(Pass(dense, row, 0, n_dense, false, 0, 1), false);
    run(Pass(routed, row, n_dense, args.n_used * SIZE / GROUP, true, 0, 1), false);
    float total = finish().x;
    if (team > 0) return;
    if (n_dense > 0) total += choice(args.n_used).weight * find_bias(dense, row);
    for (uint slot = 0; slot < args.n_used && routed.bias != 0; slot++)
        total += choice(slot).weight * find_bias(find_slab(1, choice(slot).expert, row), row);
    store(row, total);
}

void main() {
    team = thread / 16;
    first_token = gl_WorkGroupID.y * TOKENS;
    load_tables();
    [[unroll]] for (uint t = 0; t < TOKENS; t++) {
        sums[t] = vec2(0);
        if (NORM != GPU_WHOLE_ROW) continue;
        float part = subgroupAdd(partial_squares(first_token + t));
        if (subgroupElect()) squares[t][gl_SubgroupID] = part;
    }
    if (MODE == GPU_EXPAND) expand(gl_WorkGroupID.x * OUTPUTS);
    else if (COMBINES) combine(gl_WorkGroupID.x * OUTPUTS);
    else project(gl_WorkGroupID.x * OUTPUTS);
}
