// bench_sampler.c: the CPU time of a pick from 248,320 logits, for each filter and distribution.
#include "decode/decode.h"

#include "check.h"

#include <time.h>

enum { N_VOCAB = 248320, N_ROWS = 4, N_PICKS = 200, N_ROUNDS = 5 };

typedef enum shape { PEAKED, BROAD, FLAT, N_SHAPES } shape;

// Peaked and broad logits follow Zipf's law with exponents of 2 and 1, in a random order of tokens.
// Flat ones all lie within 1 of each other.
static void fill_row(float *logits, shape kind, uint64_t *seed) {
    for (int i = 0; i < N_VOCAB; i++) {
        const float log_rank = logf((float)(i + 1));
        const int other = check_below(seed, i + 1);
        logits[i] = logits[other]; // Fisher and Yates's shuffle
        logits[other] = kind == PEAKED  ? -2 * log_rank
                        : kind == BROAD ? -log_rank
                                        : (float)i / N_VOCAB;
    }
}

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

// Returns the median over the rounds, in milliseconds.
static double time_pick(const infer_sampler_options *options, float rows[N_ROWS][N_VOCAB]) {
    infer_sampler *sampler = sampler_new((allocator){0}, N_VOCAB, NULL, 0, options, NULL);
    double times[N_ROUNDS];
    for (int round = 0; round < N_ROUNDS; round++) {
        const clock_t start = clock();
        for (int i = 0; i < N_PICKS; i++)
            if (infer_sampler_pick(sampler, rows[i % N_ROWS], NULL, 0, NULL) < 0) abort();
        times[round] = 1e3 * (double)(clock() - start) / CLOCKS_PER_SEC / N_PICKS;
    }
    infer_sampler_free(sampler);
    qsort(times, N_ROUNDS, sizeof *times, compare);
    return times[N_ROUNDS / 2];
}

int main(void) {
    static const struct {
        const char *name;
        infer_sampler_options options;
    } cases[] = {
        {"greedy", {.temperature = 0}},
        {"the defaults", {.temperature = 0.8F, .top_k = 40, .top_p = 0.95F, .min_p = 0.05F}},
        {"temperature 1", {.temperature = 1}},
        {"min-p 0.05", {.temperature = 1, .min_p = 0.05F}},
        {"top-p 0.95", {.temperature = 1, .top_p = 0.95F}},
        {"top-p 0.5", {.temperature = 1, .top_p = 0.5F}},
        {"top-p 0.01", {.temperature = 1, .top_p = 0.01F}},
        {"top-p 0.95, hot", {.temperature = 2, .top_p = 0.95F}},
    };
    static float rows[N_SHAPES][N_ROWS][N_VOCAB];
    uint64_t seed = 1;
    for (shape kind = 0; kind < N_SHAPES; kind++)
        for (int i = 0; i < N_ROWS; i++) fill_row(rows[kind][i], kind, &seed);
    printf("%-16s %7s %7s %7s\n", "ms a token", "peaked", "broad", "flat");
    for (int i = 0; i < COUNT_OF(cases); i++) {
        printf("%-16s", cases[i].name);
        for (shape kind = 0; kind < N_SHAPES; kind++)
            printf(" %7.3f", time_pick(&cases[i].options, rows[kind]));
        printf("\n");
    }
    return 0;
}
