// delta_rule.comp: the delta net's convolution and gated delta rule, for 32 values of one head of
// SIZE. It goes token by token with the state in registers, and fetches TOKENS of them at once. Four
// neighbouring threads share a value, and have a quarter of the keys each. Before a span's own rows,
// the accepted draft rows of the previous span are replayed from this workgroup's part of the log.
// In KDA, PARAMETER0 is the least log of a decay.
#version 460
#include "common.glsl"

layout(local_size_x = 128) in;
ARGUMENTS(gpu_delta);

#include "delta_net.glsl"

layout(constant_id = GPU_ID_HEADS + 6) const uint HEAD_FLAGS = 0;
const bool BY_CHANNEL = (HEAD_FLAGS & GPU_CHANNEL_DECAY) != 0;

const uint OWN = SIZE / 16, HEAD = SIZE / 4; // vec4s of state per thread, and vec4s per head

// A token's convolved channels are its query, its key and its 32 values, here counted in vec4s.
const uint QUERY = 0, KEY = HEAD, VALUES = 2 * HEAD;
const uint N_VECTORS = 2 * HEAD + 8, OWN_VECTORS = (N_VECTORS + 127) / 128;

shared vec4 tokens[TOKENS][N_VECTORS];
shared vec2 rates[TOKENS];   // beta and the decay
shared vec4 decays[TOKENS][BY_CHANNEL ? HEAD : 1];
shared vec2 lengths[TOKENS]; // the inverses of the query's and the key's
shared vec4 results[TOKENS][8];

vec4 state[OWN];
History histories[OWN_VECTORS];

#define own_head (gl_WorkGroupID.x * 32 / SIZE)

float sum_of_four(float x) {
    x += subgroupShuffleXor(x, 1);
    return x + subgroupShuffleXor(x, 2);
}

void store_state(uint64_t to) {
    [[unroll]] for (uint i = 0; i < OWN; i++) Vectors(to + 16 * thread).at[i * THREADS] = state[i];
}

// ---- The span's own rows

// Returns the vector of the op's input for one of the workgroup's.
uint find_vector(uint index) {
    const uint n = args.n_key_heads, key_head = args.tiled != 0 ? own_head % n : own_head / (args.n_value_heads / n);
    if (index >= VALUES) return 2 * n * HEAD + gl_WorkGroupID.x * 8 + index - VALUES;
    return (index / HEAD * n + key_head) * HEAD + index % HEAD;
}

vec4 find_tap(uint tap, uint vector) {
    if (!BY_CHANNEL) return Vectors(args.taps[tap]).at[vector];
    const uint n = args.n_value_heads * HEAD;
    return Vectors(vector < n ? args.taps[0] : vector < 2 * n ? args.taps[1] : args.taps[2]).at[tap * n + vector % n];
}

vec2 find_rates(uint at) {
    const uint64_t row = input_row(args.x, span.first_row + at, args.x_stride);
    const float beta = load_value(row, args.beta + own_head), decay_rate = Floats(args.decay_rate).at[own_head];
    if (BY_CHANNEL) return vec2(sigmoid(beta), 1);
    const float alpha = load_value(row, args.alpha + own_head) + Floats(args.alpha_bias).at[own_head];
    return vec2(sigmoid(beta), exp(decay_rate * softplus(alpha)));
}

vec4 find_decays(uint at, uint i) {
    const uint vector = own_head * HEAD + i;
    const vec4 alpha = raw_input(at, args.alpha / 4 + vector) + Vectors(args.alpha_bias).at[vector];
    return exp(PARAMETER0 * sigmoid(-Floats(args.decay_rate).at[own_head] * alpha));
}

// Fills `tokens` and `rates` from row `first` on. Rows past the span's end repeat its last.
void convolve(uint first) {
    [[unroll]] for (uint i = 0; i < OWN_VECTORS; i++) {
        const uint index = i * THREADS + thread, vector = find_vector(index);
        if (index >= N_VECTORS) continue;
        vec4 taps[4], inputs[TOKENS];
        [[unroll]] for (uint tap = 0; tap < 4; tap++) taps[tap] = find_tap(tap, vector);
        [[unroll]] for (uint t = 0; t < TOKENS; t++) inputs[t] = raw_input(min(first + t, span.n_rows - 1), vector);
        History history = first == 0 ? find_history(vector) : histories[i];
        [[unroll]] for (uint t = 0; t < TOKENS; t++) {
            const vec4 sum = taps[0] * history[0] + taps[1] * history[1] + taps[2] * history[2] + taps[3] * inputs[t];
            tokens[t][index] = sum * sigmoid(sum);
            history = append(history, inputs[t]);
        }
        histories[i] = history;
    }
    for (uint i = thread; BY_CHANNEL && i < TOKENS * HEAD; i += THREADS)
        decays[i / HEAD][i % HEAD] = find_decays(min(first + i / HEAD, span.n_rows - 1), i % HEAD);
    const uint t = THREADS - 1 - thread; // the last threads have the fewest channels
    if (t < TOKENS) rates[t] = find_rates(min(first + t, span.n_rows - 1));
}

// ---- The replay log. An entry is a convolved key, 32 values, the rates and any decays.

uint64_t find_log_entry(uint index) {
    return span.state + 4ul * (args.replay_log + args.log_capacity * n_channels +
                               (gl_WorkGroupID.x * args.log_capacity + index) * ((BY_CHANNEL ? 2 : 1) * SIZE + GPU_LOG_ENTRY_FLOATS));
}

void write_log_entry(uint index, uint t) {
    Vectors entry = Vectors(find_log_entry(index));
    if (thread < HEAD + 8) entry.at[thread] = tokens[t][KEY + thread];
    if (thread == HEAD + 8) entry.at[thread] = vec4(rates[t], 0, 0);
    if (BY_CHANNEL && thread < HEAD) entry.at[HEAD + 9 + thread] = decays[t][thread];
}

// A replayed token's result is not used, so its key stands in for its query.
void read_log_entries(uint first, uint n) {
    for (uint t = 0; t < n && thread <= HEAD + 8; t++) {
        const vec4 x = Vectors(find_log_entry(first + t)).at[thread];
        if (BY_CHANNEL && thread < HEAD) decays[t][thread] = Vectors(find_log_entry(first + t)).at[HEAD + 9 + thread];
        if (thread < HEAD) tokens[t][QUERY + thread] = x;
        if (thread < HEAD + 8) tokens[t][KEY + thread] = x;
        else rates[t] = x.xy;
    }
}

// ---- The recurrence

void find_lengths(uint n) {
    const uint t = thread / 8, side = thread / 4 % 2;
    if (t >= n) return;
    vec4 squares = vec4(0);
    [[unroll]] for (uint i = 0; i < OWN; i++) {
        const vec4 x = tokens[t][side * HEAD + 4 * i + thread % 4];
        squares += x * x;
    }
    const float inverse = inversesqrt(sum_of_four(dot(squares, vec4(1))) + 1e-6);
    if (thread % 4 == 0) lengths[t][side] = inverse;
}

// S = decay S;  S += beta (v - S k) k^T;  returns S q / sqrt(SIZE), for q and k of length 1.
float advance(uint t) {
    const float beta = rates[t].x, decay = rates[t].y, value = tokens[t][VALUES + thread / 16][thread / 4 % 4];
    vec4 sum = vec4(0);
    [[unroll]] for (uint i = 0; i < OWN; i++)
        if (BY_CHANNEL) state[i] *= decays[t][4 * i + thread % 4];
    [[unroll]] for (uint i = 0; i < OWN; i++) sum += state[i] * tokens[t][KEY + 4 * i + thread % 4];
    const float delta = lengths[t].y * beta * (value - decay * lengths[t].y * sum_of_four(dot(sum, vec4(1))));
    sum = vec4(0);
    [[unroll]] for (uint i = 0; i < OWN; i++) {
        state[i] = decay * state[i] + delta * tokens[t][KEY + 4 * i + thread % 4];
        sum += state[i] * tokens[t][QUERY + 4 * i + thread % 4];
    }
    return lengths[t].x * inversesqrt(float(SIZE)) * sum_of_four(dot(sum, vec4(1)));
}

void main() {
    span = Spans(args.spans).at[gl_WorkGroupID.y];
    const uint64_t kept = span.state + 4ul * (args.state + gl_WorkGroupID.x * 32 * SIZE);
    const uint64_t checkpoint = kept + 4ul * args.checkpoint;
    Vectors from = Vectors((span.restore != 0 ? checkpoint : kept) + 16 * thread);
    [[unroll]] for (uint i = 0; i < OWN; i++) state[i] = vec4(0);
    if (span.position > 0) {
        [[unroll]] for (uint i = 0; i < OWN; i++) state[i] = from.at[i * THREADS];
    }

    // Replayed tokens have negative numbers, and are not fetched together with the span's own.
    const int n_kept = int(span.n_rows - span.n_tentative);
    for (int first = -int(span.n_replayed); first < int(span.n_rows);) {
        const int n = min(int(TOKENS), (first < 0 ? 0 : int(span.n_rows)) - first);
        if (first < 0) read_log_entries(span.n_replayed + first, n);
        else convolve(first);
        barrier();
        find_lengths(n);
        barrier();
        for (int t = 0; t < (TOKENS == 1 ? 1 : n); t++) {
            const int at = first + t;
            if (at >= 0 && at == span.checkpoint) store_state(checkpoint);
            if (at >= n_kept) write_log_entry(at - n_kept, t);
            const float result = advance(t);
            if (thread % 4 == 0) results[t][thread / 16][thread / 4 % 4] = result;
            if (at + 1 == n_kept) store_state(kept);
        }
        barrier();
        if (first >= 0 && thread < 8 * n)
            store_vector(output_row(args.y, span.first_row + first + thread / 8, args.y_stride),
                         gl_WorkGroupID.x * 8 + thread % 8, results[thread / 8][thread % 8]);
        first += n;
    }
}
