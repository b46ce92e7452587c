// sampler.c: turns logits into a token without sorting them, and without allocating.
// It draws by the Gumbel-max trick, with noise that depends only on the seed, the number of the
// draw and the token. So a drafter can choose with the very noise that will decide the token.
// Each filter keeps the best tokens down to some cutoff. Probabilities are integer weights, so
// their sums are exact.
#include "decode/drafters.h"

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

struct infer_sampler {
    arena memory;
    infer_sampler_options options;
    int n_vocab, n_blocks;
    infer_token *suppressed;
    int n_suppressed;
    uint64_t n_draws; // one for each pick so far
    float *logits;    // after biases, penalties and mask; -INFINITY fills the last block
    float best_logit;
    int *counts;   // of each token in the window, and zero between picks; NULL without penalties
    float *maxima; // of each block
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

static infer_sampler_options sampler_fill_defaults(infer_sampler_options o, int n_vocab) {
    if (o.top_k == 0) o.top_k = n_vocab;
    if (o.top_p == 0) o.top_p = 1;
    if (o.repeat_penalty == 0) o.repeat_penalty = 1;
    if (o.penalty_window == 0) o.penalty_window = SAMPLER_DEFAULT_WINDOW;
    if (o.penalty_window < 0) o.penalty_window = INT_MAX;
    return o;
}

static bool sampler_penalises(const infer_sampler_options *o) {
    return o->repeat_penalty != 1 || o->presence_penalty || o->frequency_penalty;
}

static bool sampler_allocate(infer_sampler *s, const infer_token *suppressed, infer_error *err) {
    infer_sampler_options *o = &s->options;
    arena *a = &s->memory;
    size_t n_vocab = (size_t)s->n_vocab;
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
    if (sampler_penalises(o)) {
        s->counts = arena_alloc(a, n_vocab, sizeof *s->counts, err);
        if (!s->counts) return false;
    }
    s->logits = arena_reserve(a, (size_t)s->n_blocks, SAMPLER_BLOCK * sizeof *s->logits, err);
    if (!s->logits) return false;
    for (int i = s->n_vocab; i % SAMPLER_BLOCK; i++) s->logits[i] = -INFINITY;
    s->maxima = arena_reserve(a, (size_t)s->n_blocks, sizeof *s->maxima, err);
    if (s->maxima) s->candidates = arena_reserve(a, n_vocab, sizeof *s->candidates, err);
    return s->candidates != NULL;
}

infer_sampler *sampler_new(allocator host, int n_vocab, const infer_token *suppressed,
                           int n_suppressed, const infer_sampler_options *options,
                           infer_error *err) {
    infer_sampler_options o = options ? *options : (infer_sampler_options){0};
    if (!sampler_check_options(&o, n_vocab, err)) return NULL;

    arena memory = {.allocator = host};
    infer_sampler *s = arena_alloc(&memory, 1, sizeof *s, err);
    if (!s) return NULL;
    s->memory = memory;
    s->options = sampler_fill_defaults(o, n_vocab);
    s->n_vocab = n_vocab;
    s->n_blocks = divide_up(n_vocab, SAMPLER_BLOCK);
    s->n_suppressed = n_suppressed;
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

// The tokens before a pick: a history, and then for a drafter its draft so far.
typedef struct sampler_history {
    const infer_token *tokens, *draft;
    int n_tokens, n_draft;
} sampler_history;

static infer_token sampler_token_at(sampler_history h, int i) {
    return i < h.n_tokens ? h.tokens[i] : h.draft[i - h.n_tokens];
}

// An id outside the vocabulary takes up a place in the window, and is otherwise ignored.
static void sampler_penalise(infer_sampler *s, sampler_history history) {
    const infer_sampler_options *o = &s->options;
    const int end = history.n_tokens + history.n_draft, first = max_int(0, end - o->penalty_window);
    for (int i = first; i < end; i++) {
        infer_token token = sampler_token_at(history, i);
        if (token >= 0 && token < s->n_vocab) s->counts[token]++;
    }
    for (int i = first; i < end; i++) {
        infer_token token = sampler_token_at(history, i);
        if (token < 0 || token >= s->n_vocab || !s->counts[token]) continue;
        float logit = s->logits[token];
        logit = logit > 0 ? logit / o->repeat_penalty : fused(logit, o->repeat_penalty, 0);
        s->logits[token] =
            logit - fused((float)s->counts[token], o->frequency_penalty, o->presence_penalty);
        s->counts[token] = 0;
    }
}

static void sampler_adjust(infer_sampler *s, sampler_history history) {
    const infer_sampler_options *o = &s->options;
    for (int i = 0; i < o->n_biases; i++) s->logits[o->biases[i].token] += o->biases[i].bias;
    if (sampler_penalises(o)) sampler_penalise(s, history);
    if (o->mask) o->mask(o->user, s->logits, s->n_vocab);
    for (int i = 0; i < s->n_suppressed; i++) s->logits[s->suppressed[i]] = -INFINITY;
}

// ---- Weights. Every comparison with a logit is false for a NaN, so a NaN is never a candidate.

INFER_HOT_INLINE float sampler_larger(float logit, float best) {
    return logit > best ? logit : best;
}

// The first of the likeliest tokens, or -1 if none is allowed.
INFER_HOT static infer_token sampler_find_best(infer_sampler *s) {
    const float *logits = s->logits;
    infer_token token = -1;
    s->best_logit = -INFINITY;
    for (int block = 0; block < s->n_blocks; block++) {
        float lanes[SAMPLER_LANES], maximum = -INFINITY; // lanes let the compiler use vectors
        for (int j = 0; j < SAMPLER_LANES; j++) lanes[j] = maximum;
        for (int i = 0; i < SAMPLER_BLOCK; i += SAMPLER_LANES, logits += SAMPLER_LANES)
            for (int j = 0; j < SAMPLER_LANES; j++) lanes[j] = sampler_larger(logits[j], lanes[j]);
        for (int j = 0; j < SAMPLER_LANES; j++) maximum = sampler_larger(lanes[j], maximum);
        s->maxima[block] = maximum;
        if (maximum > s->best_logit) {
            s->best_logit = maximum;
            token = block * SAMPLER_BLOCK;
        }
    }
    while (token >= 0 && s->logits[token] != s->best_logit) token++;
    return token;
}

INFER_HOT_INLINE int sampler_keeps(sampler_candidate cutoff, float logit, infer_token token) {
    return (logit > cutoff.logit) | ((logit == cutoff.logit) & (token <= cutoff.token));
}

static bool sampler_keeps_any(const infer_sampler *s, sampler_candidate cutoff, int block) {
    return sampler_keeps(cutoff, s->maxima[block], block * SAMPLER_BLOCK);
}

// Computes each token's distance below the best logit for one block, at `rate` steps per unit of
// logit. A token past the cutoff gets SAMPLER_FAR.
// The loop has no branches, so that the compiler vectorizes it.
INFER_HOT static void sampler_measure(const infer_sampler *s, sampler_candidate cutoff, int block,
                                      float rate, uint32_t steps[restrict SAMPLER_BLOCK]) {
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

static inline int64_t sampler_weight(const infer_sampler *s, uint32_t steps) {
    return (int64_t)(s->coarse[steps / SAMPLER_FINE] * s->fine[steps % SAMPLER_FINE]);
}

static inline int64_t sampler_logit_weight(const infer_sampler *s, float logit, float rate) {
    const float distance = (s->best_logit - logit) * rate;
    return distance < SAMPLER_FAR ? sampler_weight(s, (uint32_t)(int)distance) : 0;
}

// ---- Top-k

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
            candidates[count++] = (sampler_candidate){s->maxima[block], last};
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

// ---- Drawing
//
// The Gumbel-max trick is written here as a race. Each token has exponential noise e, arrives at
// the time e / weight, and the first to arrive is drawn. The Gumbel noise is -log(e).
//
// A block's noise is made from its least value up. The least of 64 exponentials is an exponential
// divided by 64, it belongs to any of the tokens with equal chance, and the others exceed it by
// exponentials again. So one random number rules out most blocks, however flat the logits are.

typedef struct sampler_race {
    uint64_t key; // of the noise
    float rate;   // steps for each unit of logit, at the temperature
    sampler_candidate cutoff;
    infer_token leader;
    double time; // at which the leader arrives
} sampler_race;

// Returns the number at `index` in the SplitMix64 sequence of `key`.
static inline uint64_t sampler_random(uint64_t key, uint64_t index) {
    uint64_t z = key + (index + 1) * 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
}

// Returns a number in [0, 1), from the high bits.
static inline double sampler_uniform(uint64_t bits) {
    return (double)(int64_t)(bits >> 11) * 0x1p-53;
}

static double sampler_exponential(uint64_t bits) { return -log(1 - sampler_uniform(bits)); }

// Tokens take the first numbers of the key's sequence, and blocks take those after them.
static inline uint64_t sampler_block_bits(uint64_t key, int block) {
    return sampler_random(key, (uint64_t)SAMPLER_MAX_VOCABULARY + (uint64_t)block);
}

static void sampler_race_block(const infer_sampler *s, sampler_race *race, int block) {
    const uint64_t bits = sampler_block_bits(race->key, block);
    const double least = sampler_exponential(bits) / SAMPLER_BLOCK;
    uint32_t steps[SAMPLER_BLOCK];
    sampler_measure(s, race->cutoff, block, race->rate, steps);
    for (int i = 0; i < SAMPLER_BLOCK; i++) {
        const infer_token token = block * SAMPLER_BLOCK + i;
        const double mass = (double)sampler_weight(s, steps[i]);
        double noise = least;
        if (noise >= race->time * mass) continue;
        if (i != (int)(bits % SAMPLER_BLOCK))
            noise += sampler_exponential(sampler_random(race->key, (uint64_t)token));
        if (noise >= race->time * mass) continue;
        race->time = noise / mass;
        race->leader = token;
    }
}

// Draws one of the tokens that the cutoff keeps. The best token's block runs first, which sets a
// time that few other blocks can beat.
static infer_token sampler_draw(const infer_sampler *s, sampler_candidate cutoff, infer_token best,
                                uint64_t key) {
    sampler_race race = {.key = key,
                         .rate = fminf(SAMPLER_STEPS_PER_UNIT / s->options.temperature, FLT_MAX),
                         .cutoff = cutoff,
                         .leader = best,
                         .time = FLT_MAX};
    sampler_race_block(s, &race, best / SAMPLER_BLOCK);
    for (int block = 0; block < s->n_blocks; block++) {
        if (block == best / SAMPLER_BLOCK || !sampler_keeps_any(s, cutoff, block)) continue;
        // An exponential is never less than the uniform number that it is made from.
        const double noise = sampler_uniform(sampler_block_bits(key, block)) / SAMPLER_BLOCK;
        const double mass = (double)sampler_logit_weight(s, s->maxima[block], race.rate);
        if (noise < race.time * mass) sampler_race_block(s, &race, block);
    }
    return race.leader;
}

// ---- Top-p
//
// A token is in the nucleus if the tokens ahead of it have less than top_p of the total weight. The
// nucleus is never worked out: a token is drawn as if there were none, and is then tested. If it
// fails, so do all behind it, and the same race is run again among those ahead of it.

// Returns the weight of the tokens that the cutoff keeps.
static double sampler_sum(const infer_sampler *s, sampler_candidate cutoff) {
    uint32_t steps[SAMPLER_BLOCK];
    int64_t sum = 0;
    for (int block = 0; block < s->n_blocks; block++) {
        if (!sampler_keeps_any(s, cutoff, block)) continue;
        sampler_measure(s, cutoff, block, SAMPLER_STEPS_PER_UNIT, steps);
        for (int i = 0; i < SAMPLER_BLOCK; i++) sum += sampler_weight(s, steps[i]);
    }
    return (double)sum;
}

// Returns e^x up to 6.2% too high, for x from -88 to 0, by Schraudolph's approximation: 127 + y in
// fixed point has nearly the bits of the float 2^y. Adding 256 leaves that number in the mantissa.
INFER_HOT_INLINE uint32_t sampler_rough_exp_bits(float x) {
    return float_to_bits(x * EXP_LOG2_E + (256 + 127)) << 8 & INT32_MAX;
}

// Returns the rough weight of a block's logits from `least` up. The loop is made to be vectorized.
INFER_HOT static float sampler_estimate_block(const float *logits, float best, float least) {
    float lanes[SAMPLER_LANES / 2] = {0};
    for (int i = 0; i < SAMPLER_BLOCK; i += COUNT_OF(lanes))
        for (int j = 0; j < COUNT_OF(lanes); j++)
            lanes[j] += float_from_bits(sampler_rough_exp_bits(logits[i + j] - best) &
                                        -(uint32_t)(logits[i + j] >= least));
    return (lanes[0] + lanes[2]) + (lanes[1] + lanes[3]);
}

// Returns sampler_sum roughly, in units of the best token's weight, and several times as fast.
// Logits that tie with the cutoff count in the blocks before its own, and not in those after.
static double sampler_estimate_sum(const infer_sampler *s, sampler_candidate cutoff) {
    const float best = s->best_logit, farthest = best - 40; // at most 80 once it is rounded
    if (farthest > cutoff.logit) cutoff = (sampler_candidate){farthest, INT32_MAX};
    const float above = nextafterf(cutoff.logit, INFINITY);
    const int own = cutoff.token / SAMPLER_BLOCK;
    double sum = 0;
    for (int block = 0; block < s->n_blocks; block++) {
        const float least = block < own ? cutoff.logit : above;
        if (s->maxima[block] >= least)
            sum += sampler_estimate_block(s->logits + (size_t)block * SAMPLER_BLOCK, best, least);
    }
    for (infer_token t = own * SAMPLER_BLOCK; own < s->n_blocks && t <= cutoff.token; t++)
        if (s->logits[t] == cutoff.logit)
            sum += float_from_bits(sampler_rough_exp_bits(cutoff.logit - best));
    return sum;
}

typedef struct sampler_total {
    sampler_candidate cutoff; // of the tokens that count
    double estimate, exact;   // 0: not yet needed
} sampler_total;

// Whether the token that follows the cutoff `ahead` is in the nucleus. Estimates settle all but
// close cases, and never disagree with the exact sums.
static bool sampler_is_in_nucleus(const infer_sampler *s, sampler_candidate ahead,
                                  sampler_total *total) {
    if (total->estimate == 0) total->estimate = sampler_estimate_sum(s, total->cutoff);
    const double p = s->options.top_p, margin = 1.07, rounding = 1e-4 * total->estimate;
    const double front = sampler_estimate_sum(s, ahead), rest = total->estimate - front;
    if ((1 - p) * front * margin < p * (rest - rounding)) return true;
    if ((1 - p) * front > p * (rest + rounding) * margin) return false;
    if (total->exact == 0) total->exact = sampler_sum(s, total->cutoff);
    return sampler_sum(s, ahead) < p * total->exact;
}

// ---- Picking

// Chooses from the adjusted logits with the noise of the given draw. Returns -1 if no token is
// allowed.
static infer_token sampler_choose(infer_sampler *s, uint64_t draw) {
    const infer_sampler_options *o = &s->options;
    const infer_token best = sampler_find_best(s);
    if (best < 0 || o->temperature == 0 || s->best_logit == INFINITY) return best;

    sampler_candidate cutoff = {-FLT_MAX, INT32_MAX};
    if (o->top_k < s->n_vocab) cutoff = sampler_top_k(s, cutoff, o->top_k);
    sampler_total total = {.cutoff = cutoff};
    const float least = o->min_p > 0 ? s->best_logit + logf(o->min_p) : -FLT_MAX;
    if (least > cutoff.logit) cutoff = (sampler_candidate){least, INT32_MAX};

    const uint64_t key = sampler_random(o->seed, draw);
    for (;;) {
        const infer_token token = sampler_draw(s, cutoff, best, key);
        cutoff = (sampler_candidate){s->logits[token], token - 1};
        if (token == best || o->top_p == 1 || sampler_is_in_nucleus(s, cutoff, &total))
            return token;
    }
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
    memcpy(sampler->logits, logits, (size_t)sampler->n_vocab * sizeof *logits);
    sampler_adjust(sampler, (sampler_history){.tokens = history, .n_tokens = n_history});
    const infer_token token = sampler_choose(sampler, sampler->n_draws);
    if (token < 0) {
        if (isnan(logits[0]))
            error_set(error, INFER_ERROR_FORMAT,
                      "no token has a logit that is a number; the weights may be damaged");
        else
            error_set(error, INFER_ERROR_ARGUMENT, "no token is allowed: all are banned or masked");
        return -1;
    }
    sampler->n_draws++; // also for a greedy pick, so the nth pick always gets the nth noise
    if (o->accept) o->accept(o->user, token);
    return token;
}

// ---- Choosing for a drafter

void sampler_share(const infer_sampler *sampler, int position, draft_sampling *shared) {
    infer_sampler_options o = sampler->options;
    const int n_banned = min_int(sampler->n_suppressed, DRAFT_SAMPLING_BIASES);
    for (int i = 0; i < n_banned; i++)
        shared->biases[i] = (infer_logit_bias){sampler->suppressed[i], -INFINITY};
    o.n_biases = min_int(o.n_biases, DRAFT_SAMPLING_BIASES - n_banned);
    for (int i = 0; i < o.n_biases; i++) shared->biases[n_banned + i] = o.biases[i];
    o.n_biases += n_banned;
    o.biases = NULL;
    o.mask = NULL;
    shared->options = o;
    shared->draw_offset = sampler->n_draws - (uint64_t)position;
}

// Any penalty gives it the memory for all of them.
infer_sampler *sampler_new_for_drafts(allocator host, int n_vocab, infer_error *err) {
    const infer_sampler_options penalising = {.presence_penalty = 1};
    infer_sampler *s = sampler_new(host, n_vocab, NULL, 0, &penalising, err);
    for (int i = 0; s && i < n_vocab; i++) s->logits[i] = -INFINITY;
    return s;
}

uint64_t sampler_bytes_for_drafts(int n_vocab) {
    const uint64_t n_blocks = (uint64_t)divide_up(n_vocab, SAMPLER_BLOCK);
    const uint64_t token_bytes = sizeof(float) + sizeof(int) + sizeof(sampler_candidate);
    const uint64_t headers = (uint64_t)16 * CACHE_LINE; // of its five allocations
    return sizeof(infer_sampler) + n_blocks * (SAMPLER_BLOCK * token_bytes + sizeof(float)) +
           headers;
}

float *sampler_draft_logits(infer_sampler *s) { return s->logits; }

int sampler_draft_shortlist(infer_sampler *s, int most, infer_token *tokens) {
    if (sampler_find_best(s) < 0 || s->best_logit == INFINITY) return 0;
    const sampler_candidate all = {-FLT_MAX, INT32_MAX}, cutoff = sampler_top_k(s, all, most);
    int n = 0;
    for (int block = 0; block < s->n_blocks; block++) {
        if (!sampler_keeps_any(s, all, block)) continue;
        for (infer_token t = block * SAMPLER_BLOCK; t < (block + 1) * SAMPLER_BLOCK; t++) {
            if (sampler_keeps(cutoff, s->logits[t], t))
                tokens[n++] = t;
            else
                s->logits[t] = -INFINITY;
        }
    }
    return n;
}

infer_token sampler_draft(infer_sampler *s, const draft_session *ds, int n_tokens,
                          const token_draft *draft) {
    s->options = sampler_fill_defaults(ds->sampling.options, s->n_vocab);
    s->options.biases = ds->sampling.biases;
    sampler_adjust(s, (sampler_history){ds->tokens, draft->tokens, n_tokens, draft->n});
    return sampler_choose(s, ds->sampling.draw_offset + (uint64_t)n_tokens + (uint64_t)draft->n);
}
