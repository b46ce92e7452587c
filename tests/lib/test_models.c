// Every fixture model against transformers, and against itself under every way of running it.
#include "cpu/kernels.h"
#include "models.h"

static void test_reference(const fixture *f) {
    size_t size = 0;
    float *expected = check_read_file(f->logits_path, &size);
    REQUIRE(expected && size > 0, "%s", f->logits_path);
    infer_model *model = model_open(f->path, (infer_model_options){0});
    float *logits = model_logits(model, f->tokens, f->n_tokens);
    size_t n_all = (size_t)f->n_tokens * model_row_bytes(model) / sizeof(float);
    size_t n_kept = size / sizeof(float);
    double error = model_nmse(logits + n_all - n_kept, expected, n_kept);
    CHECK(error < f->tolerance, "NMSE %.3g, over %.3g", error, f->tolerance);
    infer_model_free(model);
    free(logits);
    free(expected);
}

static void test_same_bits(const fixture *f) {
#ifdef __aarch64__
    static const char *const tiers[] = {"scalar", "neon", "dotprod"}; // the first run has the best
#else
    static const char *const tiers[] = {"scalar", "avx2", "avx512"};
#endif
    static const int batches[] = {0, 1, 3, 37};
    infer_model *model = model_open(f->path, (infer_model_options){.n_threads = 1});
    float *expected = model_logits(model, f->tokens, f->n_tokens);
    size_t size = (size_t)f->n_tokens * model_row_bytes(model);
    infer_model_free(model);
    for (int i = 0; i < 3 * 4 * 3 * 2; i++) {
        infer_model_options o = {.isa = tiers[i / 4 % 3],
                                 .n_batch = batches[i % 4],
                                 .n_threads = 1 + i / 12 % 3,
                                 .mmap = i / 36};
        // This stride meets every value of each option.
        if (!kernels_find(o.isa, NULL) || (!check_full() && i % 11 != 0)) continue;
        model = model_open(f->path, o);
        float *actual = model_logits(model, f->tokens, f->n_tokens);
        CHECK(memcmp(actual, expected, size) == 0, "%s, batch %d, %d threads, mmap %d", o.isa,
              o.n_batch, o.n_threads, o.mmap);
        infer_model_free(model);
        free(actual);
    }
    free(expected);
}

int main(void) {
    fixtures_run("logits", test_reference);
    fixtures_run("same bits", test_same_bits);
    return check_summary();
}
