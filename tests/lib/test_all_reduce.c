// The partial sums and best logits that the ranks of a tensor split exchange.
#include "check.h"

#include "cluster/all_reduce.h"

#include <math.h>

static void test_sums_keep_fourteen_bits(void) {
    uint64_t seed = 1;
    for (int exponent = -80; exponent <= 127; exponent++) {
        float before[GROUP] = {0}, after[GROUP], x[GROUP] = {0},
              top = ldexpf(0x1.fffffep0F, exponent);
        for (int i = 0; i < GROUP; i++)
            after[i] = i < 2 ? (i ? -top : top) : top * check_uniform(&seed);
        sum_group g;
        all_reduce_pack(&g, after, before, 1);
        all_reduce_add(x, (const sum_group *[]){&g}, 1, 1);
        for (int i = 0; i < GROUP; i++)
            CHECK(fabs((double)x[i] - after[i]) <= ldexp(1, exponent - 14), "%g became %g",
                  after[i], x[i]);
        after[3] = exponent % 2 ? NAN : INFINITY;
        all_reduce_pack(&g, after, before, 1);
        CHECK(isnan(g.scale), "%g is not hidden", after[3]);
    }
}

static void test_the_best_logits(void) {
    uint64_t seed = 1;
    for (int round = 0; round < 300; round++) {
        float logits[200];
        logit_candidate best[50];
        int k = 1 + check_below(&seed, 50);
        bool is_kept[200] = {false};
        for (int i = 0; i < 200; i++)
            logits[i] = check_below(&seed, 20) ? (float)check_below(&seed, 30) : NAN;
        candidates_find_best(best, k, logits, 200);
        for (int i = 0; i < k; i++) is_kept[best[i].token] = best[i].logit == logits[best[i].token];
        for (int i = 0, n_better = 0; i < 200; i++, n_better = 0) {
            for (int other = 0; other < 200; other++)
                n_better += logits[other] > logits[i] || (logits[other] == logits[i] && other < i);
            CHECK(is_kept[i] == (!isnan(logits[i]) && n_better < k), "round %d, token %d", round,
                  i);
        }
    }
}

int main(void) {
    RUN(test_sums_keep_fourteen_bits);
    RUN(test_the_best_logits);
    return check_summary();
}
