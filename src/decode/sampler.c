// sampler.c: turns logits into a token without sorting them, and without allocating.
// Each filter keeps the best tokens down to some cutoff, so the filters only move that cutoff,
// which they find with histograms. Probabilities are integer weights, so their sums are exact.
#include "decode/decode.h"

#include "base/number.h"

#include <float.h>

enum {
    SAMPLER_DEFAULT_WINDOW = 64,
    SAMPLER_MAX_VOCABULARY = 1 << 24,
    SAMPLER_BLOCK = 64, // logits in a block, whose maximum lets filters skip most blocks
    SAMPLER_LANES = 8,
    // A weight is e^-d for a distance d below the best logit. d is counted in steps of 2^-16, whose
    // high and low digits each index a table of factors. From d = 32 on, the weight is 0.
    SAMPLER_STEPS_PER_UNIT = 1 << 16,
    SAMPLER_FAR = 32 * SAMPLER_STEPS_PER_UNIT,
    SAMPLER_FINE = 1 << 10,
    SAMPLER_COARSE = SAMPLER_FAR / SAMPLER_FINE + 1,
};

// Candidates are ordered by falling logit, then by rising id. A cutoff is the last candidate kept.
typedef struct sampler_candidate {
    float logit;
    infer_token token;
} sampler_candidate;

typedef struct sampler_block {
    float maximum;
    uint64_t weight;
} sampler_block;

struct infer_sampler {
    arena memory;
    infer_sampler_options options;
    int n_vocab, n_blocks;
    infer_token *suppressed;
    int n_suppressed;
    uint64_t random_state;
    float *logits; // after biases, penalties and mask; -INFINITY fills the last block
    float best_logit;
    int *counts; // of each token in the window, and zero between picks; NULL without penalties
    sampler_block *blocks;
    sampler_candidate *candidates;
    float coarse[SAMPLER_COARSE], fine[SAMPLER_FINE];
    uint64_t buckets[SAMPLER_COARSE];
};

// ---- Creating a sampler

static bool sampler_check_options(const infer_sampler_options *o, int n_vocab, infer_error *err) {
    const struct {
        const char *name;
        double value, min, max;
        const char *rule;
    } ranges[] = {
        {"the vocabulary size", n_vocab, 1, SAMPLER_MAX_VOCABULARY, "from 1 to 2^24"},
        {"temperature", o->temperature, 0, FLT_MAX, "finite and at least 0"},
        {"top_k", o->top_k, 0, INT_MAX, "at least 0"},
        {"top_p", o->top_p, 0, 1, "from 0 to 1"},
        {"min_p", o->min_p, 0, 1, "from 0 to 1"},
        {"repeat_penalty", o->repeat_penalty, 0, FLT_MAX, "finite and at least 0"},
        {"presence_penalty", o->presence_penalty, -FLT_MAX, FLT_MAX, "finite"},
        {"frequency_penalty", o->frequency_penalty, -FLT_MAX, FLT_MAX, "finite"},
        {"penalty_window", o->penalty_window, -1, INT_MAX, "at least -1"},
        {"n_biases", o->n_biases, 0, o->biases ? INT_MAX : 0, "the length of biases"},
    };
    for (int i = 0; i < COUNT_OF(ranges); i++)
        if (!(ranges[i].value >= ranges[i].min && ranges[i].value <= ranges[i].max))
            return FAIL(err, INFER_ERROR_ARGUMENT, "%s is %g; it must be %s", ranges[i].name,
                        ranges[i].value, ranges[i].rule);
    for (int i = 0; o->biases && i < o->n_biases; i++) {
        infer_logit_bias b = o->biases[i];
        if (b.token < 0 || b.token >= n_vocab)
            return FAIL(err, INFER_ERROR_ARGUMENT, "a bias is for token %d; ids go from 0 to %d",
                        b.token, n_vocab - 1);
        if (!(b.bias < INFINITY))
            return FAIL(err, INFER_ERROR_ARGUMENT,
                        "the bias of token %d is %g; it must be finite or -INFINITY", b.token,
                        b.bias);
    }
    return true;
}

static bool sampler_allocate(infer_sampler *s, const infer_token *suppressed, infer_error *err) {
    infer_sampler_options *o = &s->options;
    arena *a = &s->memory;
    size_t n_vocab = (size_t)s->n_vocab;
    bool penalises = o->repeat_penalty != 1 || o->presence_penalty || o->frequency_penalty;
    if (o->n_biases) {
        infer_logit_bias *copy = arena_reserve(a, (size_t)o->n_biases, sizeof *copy, err);
        if (!copy) return false;
        o->biases = memcpy(copy, o->biases, (size_t)o->n_biases * sizeof *copy);
    }
    if (s->n_suppressed) {
        s->suppressed = arena_reserve(a, (size_t)s->n_suppressed, sizeof *suppressed, err);
        if (!s->suppressed) return false;
        memcpy(s->suppressed, suppressed, (size_t)s->n_suppressed * sizeof *suppressed);
    }
    if (penalises) {
        s->counts = arena_alloc(a, n_vocab, sizeof *s->counts, err);
        if (!s->counts) return false;
    }
    s->logits = arena_reserve(a, (size_t)s->n_blocks, SAMPLER_BLOCK * sizeof *s->logits, err);
    if (!s->logits) return false;
    for (int i = s->n_vocab; i % SAMPLER_BLOCK; i++) s->logits[i] = -INFINITY;
    s->blocks = arena_reserve(a, (size_t)s->n_blocks, sizeof *s->blocks, err);
    if (s->blocks) s->candidates = arena_reserve(a, n_vocab, sizeof *s->candidates, err);
    return s->candidates != NULL;
}

infer_sampler *sampler_new(allocator host, int n_vocab, const infer_token *suppressed,
                           int n_suppressed, const infer_sampler_options *options,
                           infer_error *err) {
    infer_sampler_options o = options ? *options : (infer_sampler_options){0};
    if (!sampler_check_options(&o, n_vocab, err)) return NULL;
    if (o.top_k == 0) o.top_k = n_vocab;
    if (o.top_p == 0) o.top_p = 1;
    if (o.repeat_penalty == 0) o.repeat_penalty = 1;
    if (o.penalty_window == 0) o.penalty_window = SAMPLER_DEFAULT_WINDOW;
    if (o.penalty_window < 0) o.penalty_window = INT_MAX;

    arena memory = {.allocator = host};
    infer_sampler *s = arena_alloc(&memory, 1, sizeof *s, err);
    if (!s) return NULL;
    s->memory = memory;
    s->options = o;
    s->n_vocab = n_vocab;
    s->n_blocks = divide_up(n_vocab, SAMPLER_BLOCK);
    s->n_suppressed = n_suppressed;
    s->random_state = o.seed;
    float best_weight = 0x1p62F / (float)n_vocab, unit = 1.0F / SAMPLER_STEPS_PER_UNIT;
    for (int i = 0; i < SAMPLER_FINE; i++) s->fine[i] = exponential((float)-i * unit);
    for (int i = 0; i < SAMPLER_FAR / SAMPLER_FINE; i++)
        s->coarse[i] = best_weight * exponential((float)-i * unit * SAMPLER_FINE);
    if (sampler_allocate(s, suppressed, err)) return s;
    infer_sampler_free(s);
    return NULL;
}

void infer_sampler_free(infer_sampler *sampler) {
    if (sampler) arena_free(&sampler->memory);
}

int sampler_vocabulary_size(const infer_sampler *sampler) { return sampler->n_vocab; }

// The pick is exact given the top_k logits, plus one for each token that a penalty or a negative
// bias can push out of them. A positive bias or a grammar can select any token, so it needs all.
int sampler_candidates(const infer_sampler *sampler, int most) {
    const infer_sampler_options *o = &sampler->options;
    bool can_raise = o->repeat_penalty < 1 || o->presence_penalty < 0 || o->frequency_penalty < 0;
    for (int i = 0; i < o->n_biases; i++) can_raise |= o->biases[i].bias > 0;
    int64_t n = (int64_t)(o->temperature > 0 ? o->top_k : 1) + o->n_biases + sampler->n_suppressed +
                (sampler->counts ? o->penalty_window : 0);
    return can_raise || o->mask || n > most ? 0 : (int)n;
}

// ---- Adjusting logits

// An id outside the vocabulary takes up a place in the window, and is otherwise ignored.
static void sampler_penalise(infer_sampler *s, const infer_token *history, int n_history) {
    const infer_sampler_options *o = &s->options;
    int first = max_int(0, n_history - o->penalty_window);
    for (int i = first; i < n_history; i++)
        if (history[i] >= 0 && history[i] < s->n_vocab) s->counts[history[i]]++;
    for (int i = first; i < n_history; i++) {
        infer_token token = history[i];
        if (token < 0 || token >= s->n_vocab || !s->counts[token]) continue;
        float logit = s->logits[token];
        logit = logit > 0 ? logit / o->repeat_penalty : fused(logit, o->repeat_penalty, 0);
        s->logits[token] =
            logit - fused((float)s->counts[token], o->frequency_penalty, o->presence_penalty);
        s->counts[token] = 0;
    }
}

static void sampler_adjust(infer_sampler *s, const float *logits, const infer_token *history,
                           int n_history) {
    const infer_sampler_options *o = &s->options;
    memcpy(s->logits, logits, (size_t)s->n_vocab * sizeof *logits);
    for (int i = 0; i < o->n_biases; i++) s->logits[o->biases[i].token] += o->biases[i].bias;
    if (s->counts) sampler_penalise(s, history, n_history);
    if (o->mask) o->mask(o->user, s->logits, s->n_vocab);
    for (int i = 0; i < s->n_suppressed; i++) s->logits[s->suppressed[i]] = -INFINITY;
}

// ---- Choosing. Every comparison with a logit is false for a NaN, so a NaN is never a candidate.

static float sampler_larger(float logit, float best) { return logit > best ? logit : best; }

// The first of the likeliest tokens, or -1 if none is allowed.
static infer_token sampler_find_best(infer_sampler *s) {
    const float *logits = s->logits;
    infer_token token = -1;
    s->best_logit = -INFINITY;
    for (int block = 0; block < s->n_blocks; block++) {
        float lanes[SAMPLER_LANES], maximum = -INFINITY; // lanes let the compiler use vectors
        for (int j = 0; j < SAMPLER_LANES; j++) lanes[j] = maximum;
        for (int i = 0; i < SAMPLER_BLOCK; i += SAMPLER_LANES, logits += SAMPLER_LANES)
            for (int j = 0; j < SAMPLER_LANES; j++) lanes[j] = sampler_larger(logits[j], lanes[j]);
        for (int j = 0; j < SAMPLER_LANES; j++) maximum = sampler_larger(lanes[j], maximum);
        s->blocks[block].maximum = maximum;
        if (maximum > s->best_logit) {
            s->best_logit = maximum;
            token = block * SAMPLER_BLOCK;
        }
    }
    while (token >= 0 && s->logits[token] != s->best_logit) token++;
    return token;
}

static inline int sampler_keeps(sampler_candidate cutoff, float logit, infer_token token) {
    return (logit > cutoff.logit) | ((logit == cutoff.logit) & (token <= cutoff.token));
}

static bool sampler_keeps_any(const infer_sampler *s, sampler_candidate cutoff, int block) {
    return sampler_keeps(cutoff, s->blocks[block].maximum, block * SAMPLER_BLOCK);
}

// Computes each token's distance below the best logit for one block, at `rate` steps per unit of
// logit. A token past the cutoff gets SAMPLER_FAR.
// The loop has no branches, so that the compiler vectorizes it.
static void sampler_measure(const infer_sampler *s, sampler_candidate cutoff, int block, float rate,
                            uint32_t steps[restrict SAMPLER_BLOCK]) {
    const int first = block * SAMPLER_BLOCK;
    const float *logits = s->logits + first, best = s->best_logit;
    for (int i = 0; i < SAMPLER_BLOCK; i++) {
        float distance = (best - logits[i]) * rate;
        uint32_t near =
            -(uint32_t)(sampler_keeps(cutoff, logits[i], first + i) & (distance < SAMPLER_FAR));
        uint32_t bits = (float_to_bits(distance) & near) | (float_to_bits(SAMPLER_FAR) & ~near);
        steps[i] = (uint32_t)(int)float_from_bits(bits);
    }
}

static inline uint64_t sampler_weight(const infer_sampler *s, uint32_t steps) {
    return (uint64_t)(int64_t)(s->coarse[steps / SAMPLER_FINE] * s->fine[steps % SAMPLER_FINE]);
}

// Returns the bucket in which the running sum reaches *goal, and subtracts earlier buckets from
// *goal.
static uint32_t sampler_reach(const infer_sampler *s, uint64_t *goal) {
    uint32_t bucket = 0;
    for (; s->buckets[bucket] < *goal; bucket++) *goal -= s->buckets[bucket];
    return bucket;
}

// Returns the k-th best of `count` candidates, which are in order of id. Each round makes a
// histogram and keeps the bucket that holds the k-th. The highest and the lowest logit never share
// a bucket, so in the end only ties remain.
static sampler_candidate sampler_select(infer_sampler *s, int count, uint64_t k) {
    sampler_candidate *candidates = s->candidates;
    for (;;) {
        float high = -INFINITY, low = INFINITY;
        for (int i = 0; i < count; i++) {
            high = sampler_larger(candidates[i].logit, high);
            low = candidates[i].logit < low ? candidates[i].logit : low;
        }
        if (high == low) return candidates[k - 1];
        double scale = (SAMPLER_COARSE - 1) / ((double)high - low);
        memset(s->buckets, 0, sizeof s->buckets);
        for (int i = 0; i < count; i++)
            s->buckets[(int)(((double)high - candidates[i].logit) * scale)]++;
        int bucket = (int)sampler_reach(s, &k), left = 0;
        for (int i = 0; i < count; i++)
            if ((int)(((double)high - candidates[i].logit) * scale) == bucket)
                candidates[left++] = candidates[i];
        count = left;
    }
}

// The top k are all in the k blocks with the highest maxima, so few others need be looked at.
static sampler_candidate sampler_top_k(infer_sampler *s, sampler_candidate cutoff, int k) {
    sampler_candidate *candidates = s->candidates;
    int count = 0;
    for (int block = 0; block < s->n_blocks; block++) {
        infer_token last = (block + 1) * SAMPLER_BLOCK - 1;
        if (sampler_keeps_any(s, cutoff, block))
            candidates[count++] = (sampler_candidate){s->blocks[block].maximum, last};
    }
    if (count > k) cutoff = sampler_select(s, count, (uint64_t)k);
    count = 0;
    for (int block = 0; block < s->n_blocks; block++) {
        if (!sampler_keeps_any(s, cutoff, block)) continue;
        for (infer_token t = block * SAMPLER_BLOCK; t < (block + 1) * SAMPLER_BLOCK; t++)
            if (sampler_keeps(cutoff, s->logits[t], t))
                candidates[count++] = (sampler_candidate){s->logits[t], t};
    }
    return count > k ? sampler_select(s, count, (uint64_t)k) : cutoff;
}

// Finds the distance at which the weights reach p of their total, high digit first. The tokens at
// that distance weigh the same, so which of them is the last to keep is a matter of counting.
static sampler_candidate sampler_top_p(infer_sampler *s, sampler_candidate cutoff, double p) {
    uint32_t steps[SAMPLER_BLOCK];
    uint64_t total = 0;
    memset(s->buckets, 0, sizeof s->buckets);
    for (int block = 0; block < s->n_blocks; block++) {
        if (!sampler_keeps_any(s, cutoff, block)) continue;
        sampler_measure(s, cutoff, block, SAMPLER_STEPS_PER_UNIT, steps);
        for (int i = 0; i < SAMPLER_BLOCK; i++)
            s->buckets[steps[i] / SAMPLER_FINE] += sampler_weight(s, steps[i]);
    }
    for (int i = 0; i < SAMPLER_COARSE; i++) total += s->buckets[i];
    uint64_t goal = (uint64_t)ceil(p * (double)total);
    uint32_t start = sampler_reach(s, &goal) * SAMPLER_FINE;

    sampler_candidate *candidates = s->candidates;
    int count = 0, n_equal = 0;
    memset(s->buckets, 0, sizeof s->buckets);
    for (int block = 0; block < s->n_blocks; block++) {
        if (!sampler_keeps_any(s, cutoff, block)) continue;
        sampler_measure(s, cutoff, block, SAMPLER_STEPS_PER_UNIT, steps);
        for (int i = 0, token = block * SAMPLER_BLOCK; i < SAMPLER_BLOCK; i++, token++) {
            if (steps[i] - start >= SAMPLER_FINE) continue;
            s->buckets[steps[i] - start]++;
            candidates[count++] = (sampler_candidate){s->logits[token], token};
        }
    }
    for (uint32_t i = 0; i < SAMPLER_FINE; i++) s->buckets[i] *= sampler_weight(s, start + i);
    uint32_t last = start + sampler_reach(s, &goal);

    for (int i = 0; i < count; i++) {
        float distance = (s->best_logit - candidates[i].logit) * SAMPLER_STEPS_PER_UNIT;
        if ((uint32_t)distance == last) candidates[n_equal++] = candidates[i];
    }
    return sampler_select(s, n_equal, (goal - 1) / sampler_weight(s, last) + 1);
}

static sampler_candidate sampler_filter(infer_sampler *s) {
    const infer_sampler_options *o = &s->options;
    sampler_candidate cutoff = {-FLT_MAX, INT32_MAX};
    if (o->top_k < s->n_vocab) cutoff = sampler_top_k(s, cutoff, o->top_k);
    if (o->top_p < 1) cutoff = sampler_top_p(s, cutoff, o->top_p);
    float least = o->min_p > 0 ? s->best_logit + logf(o->min_p) : -FLT_MAX;
    return least > cutoff.logit ? (sampler_candidate){least, INT32_MAX} : cutoff;
}

// Samples by inverse CDF over the kept tokens in order of id. `uniform` is in [0, 1).
static infer_token sampler_draw(infer_sampler *s, sampler_candidate cutoff, double uniform) {
    float rate = fminf(SAMPLER_STEPS_PER_UNIT / s->options.temperature, FLT_MAX);
    uint32_t steps[SAMPLER_BLOCK];
    uint64_t total = 0;
    for (int block = 0; block < s->n_blocks; block++) {
        uint64_t mass = 0;
        if (sampler_keeps_any(s, cutoff, block)) {
            sampler_measure(s, cutoff, block, rate, steps);
            for (int i = 0; i < SAMPLER_BLOCK; i++) mass += sampler_weight(s, steps[i]);
        }
        s->blocks[block].weight = mass;
        total += mass;
    }
    uint64_t point = min_u64((uint64_t)(uniform * (double)total), total - 1);
    int block = 0, i = 0;
    for (; point >= s->blocks[block].weight; block++) point -= s->blocks[block].weight;
    sampler_measure(s, cutoff, block, rate, steps);
    for (; i < SAMPLER_BLOCK - 1 && point >= sampler_weight(s, steps[i]); i++)
        point -= sampler_weight(s, steps[i]);
    return block * SAMPLER_BLOCK + i;
}

// SplitMix64, in [0, 1).
static double sampler_random(infer_sampler *s) {
    s->random_state += 0x9e3779b97f4a7c15;
    uint64_t z = s->random_state;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return (double)((z ^ z >> 31) >> 11) * 0x1p-53;
}

infer_token infer_sampler_pick(infer_sampler *sampler, const float *logits,
                               const infer_token *history, int n_history, infer_error *error) {
    if (!sampler || !logits) {
        error_set(error, INFER_ERROR_ARGUMENT, "%s is NULL", sampler ? "logits" : "sampler");
        return -1;
    }
    if (n_history < 0 || (n_history && !history)) {
        error_set(error, INFER_ERROR_ARGUMENT, "n_history is %d; it must be the length of history",
                  n_history);
        return -1;
    }
    const infer_sampler_options *o = &sampler->options;
    sampler_adjust(sampler, logits, history, n_history);
    infer_token token = sampler_find_best(sampler);
    if (token < 0) {
        if (isnan(logits[0]))
            error_set(error, INFER_ERROR_FORMAT,
                      "no token has a logit that is a number; the weights may be damaged");
        else
            error_set(error, INFER_ERROR_ARGUMENT, "no token is allowed: all are banned or masked");
        return -1;
    }
    // Every pick draws one random number, even a greedy one, so the nth pick always gets the nth
    // number.
    double uniform = sampler_random(sampler);
    if (o->temperature > 0 && sampler->best_logit < INFINITY)
        token = sampler_draw(sampler, sampler_filter(sampler), uniform);
    if (o->accept) o->accept(o->user, token);
    return token;
}
