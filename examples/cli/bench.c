// bench.c: the bench command. Its tests and first columns match llama-bench's, for comparison.
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/gpu.h"
#include "cli/profile.h"
#include "cli/scheduling.h"
#include "platform/platform.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WARMUP_PREFILL = 64, WARMUP_DECODE = 2 };

typedef struct bench {
    const cli_options *options;
    const infer_model_info *info;
    infer_session *session;
    infer_token *tokens;  // random tokens, enough for the longest test
    uint64_t done, total; // tokens of the current test that have been and will be evaluated
    int n_rows;
    bool counts_work;  // the profile hook sees every op of the model
    infer_peaks peaks; // the roofline; 0: unknown
} bench;

typedef struct bench_test {
    int n_prompt, n_gen, n_depth;
    char name[48];
    double mean, deviation;      // tokens per second
    double seconds;              // summed over all repetitions
    double bytes, multiply_adds; // per second; these and the shares are NAN if unknown
    double memory_share, arithmetic_share;
} bench_test;

// ---- Measuring

static void report_tokens(void *user, uint64_t done, uint64_t total) {
    const bench *b = user;
    (void)total;
    if (b->done + done <= b->total) progress_report(NULL, b->done + done, b->total);
}

static void fill_random(infer_token *tokens, int count, int n_vocab) {
    uint64_t state = 1;
    for (int i = 0; i < count; i++) {
        state = state * 6364136223846793005U + 1442695040888963407U;
        tokens[i] = (infer_token)((state >> 33) % (uint64_t)n_vocab);
    }
}

// Evaluates `count` tokens from position `depth`, `stride` in each call, and gets the logits after
// each call.
static bool evaluate(bench *b, int depth, int count, int stride, infer_error *error) {
    for (int at = depth; at < depth + count; at += stride) {
        if (!infer_session_append(b->session, b->tokens + at, stride, error) ||
            !infer_session_logits(b->session, error))
            return false;
        b->done += (uint64_t)stride;
    }
    return true;
}

// Prefills in one call, and then decodes a token in each.
static bool run_once(bench *b, int depth, int n_prompt, int n_gen, infer_error *error) {
    return evaluate(b, depth, n_prompt, n_prompt, error) &&
           evaluate(b, depth + n_prompt, n_gen, 1, error);
}

static bool warm_up(bench *b, const bench_test *t, infer_error *error) {
    const int n_prompt = t->n_prompt < WARMUP_PREFILL ? t->n_prompt : WARMUP_PREFILL;
    const int n_gen = t->n_gen < WARMUP_DECODE ? t->n_gen : WARMUP_DECODE;
    return infer_session_sync(b->session, b->tokens, t->n_depth, error) >= 0 &&
           run_once(b, t->n_depth, n_prompt, n_gen, error);
}

static bool measure(bench *b, bench_test *t, infer_error *error) {
    int count = t->n_prompt + t->n_gen, repetitions = b->options->repetitions;
    b->done = 0;
    b->total = (uint64_t)t->n_depth + (uint64_t)count * (uint64_t)repetitions;
    if (!b->options->no_warmup && !warm_up(b, t, error)) return false;
    profile_clear();
    double squares = 0; // Welford's running variance
    for (int i = 0; i < repetitions; i++) {
        if (infer_session_sync(b->session, b->tokens, t->n_depth, error) < 0) return false;
        b->done = (uint64_t)t->n_depth + (uint64_t)count * (uint64_t)i;
        double start = seconds_now();
        profile_resume(true);
        if (!run_once(b, t->n_depth, t->n_prompt, t->n_gen, error)) return false;
        profile_resume(false);
        t->seconds += seconds_now() - start;
        double rate = count / (seconds_now() - start), change = rate - t->mean;
        t->mean += change / (i + 1);
        squares += change * (rate - t->mean);
    }
    t->deviation = repetitions > 1 ? sqrt(squares / (repetitions - 1)) : 0;
    t->bytes = b->counts_work ? profile_total().bytes / t->seconds : NAN;
    t->multiply_adds = b->counts_work ? profile_total().multiply_adds / t->seconds : NAN;
    t->memory_share = b->peaks.bytes > 0 ? t->bytes / b->peaks.bytes : NAN;
    t->arithmetic_share =
        b->peaks.multiply_adds > 0 ? t->multiply_adds / b->peaks.multiply_adds : NAN;
    return true;
}

static void measure_peaks(bench *b, infer_model *model) {
    infer_error cause;
    if (!infer_model_peaks(model, &b->peaks, &cause))
        note("the limits are unknown: %s", cause.message);
    else if (b->peaks.multiply_adds > 0)
        note("limits: %.1f GB/s from memory, %.0f GOPS of int8", 1e-9 * b->peaks.bytes,
             2e-9 * b->peaks.multiply_adds);
    else
        note("limits: %.1f GB/s from memory", 1e-9 * b->peaks.bytes);
}

// ---- Printing

static void print_quoted(FILE *out, const char *text, bool json) {
    fputc('"', out);
    for (const unsigned char *c = (const unsigned char *)text; *c; c++) {
        if (json && (*c < ' ' || *c == '"' || *c == '\\'))
            fprintf(out, "\\u%04x", *c);
        else if (*c == '"')
            fputs("\"\"", out);
        else
            fputc(*c, out);
    }
    fputc('"', out);
}

static const char *backend(const infer_model_info *info) {
    return info->nodes[0]->gpu_weight_bytes > 0 ? "vulkan" : info->isa;
}

// The limit column shows the share of the memory or the arithmetic peak, whichever is larger.
static void print_markdown(FILE *out, const bench *b, const bench_test *t) {
    char rate[32] = "unknown", share[32] = "unknown";
    bool is_arithmetic = t->arithmetic_share > t->memory_share;
    if (!isnan(t->bytes)) snprintf(rate, sizeof rate, "%.1f", 1e-9 * t->bytes);
    if (!isnan(t->memory_share))
        snprintf(share, sizeof share, "%.0f%% of %s",
                 100 * fmax(t->arithmetic_share, t->memory_share),
                 is_arithmetic ? "int8" : "memory");
    const char *varying = b->options->varying.data;
    if (!b->n_rows)
        fprintf(out,
                "| model        |       size |   params | kernels     | threads |            test |"
                "                  t/s |    GB/s |          limit |%s\n"
                "| ------------ | ---------: | -------: | ----------- | ------: | --------------: |"
                " -------------------: | ------: | -------------: |%s\n",
                varying ? " flags |" : "", varying ? " ----- |" : "");
    fprintf(out,
            "| %-12s | %10s | %6.2f B | %-11s | %7d | %15s | %10.2f \u00b1 %7.2f | %7s | %14s |",
            b->info->architecture, size_text(b->info->file_bytes).text,
            (double)b->info->n_parameters * 1e-9, backend(b->info),
            t->n_prompt ? b->info->n_threads_batch : b->info->n_threads, t->name, t->mean,
            t->deviation, rate, share);
    if (varying) fprintf(out, " %s |", varying);
    fputc('\n', out);
}

static void print_record(FILE *out, const char *format, const bench *b, const bench_test *t) {
    const bool is_array = strcmp(format, "json") == 0, json = string_starts(format, "json");
    const struct {
        const char *name, *text;
        double number;
        int decimals;
    } fields[] = {
        {"model_filename", b->options->model, 0, 0},
        {"model_type", b->info->architecture, 0, 0},
        {"model_size", NULL, (double)b->info->file_bytes, 0},
        {"model_n_params", NULL, (double)b->info->n_parameters, 0},
        {"isa", b->info->isa, 0, 0},
        {"gpu_info", b->info->nodes[0]->gpu ? b->info->nodes[0]->gpu : "", 0, 0},
        {"n_threads", NULL, t->n_prompt ? b->info->n_threads_batch : b->info->n_threads, 0},
        {"n_batch", NULL, b->info->n_batch, 0},
        {"n_prompt", NULL, t->n_prompt, 0},
        {"n_gen", NULL, t->n_gen, 0},
        {"n_depth", NULL, t->n_depth, 0},
        {"avg_ts", NULL, t->mean, 6},
        {"stddev_ts", NULL, t->deviation, 6},
        {"gb_s", NULL, 1e-9 * t->bytes, 3},
        {"gops", NULL, 2e-9 * t->multiply_adds, 3},
        {"memory_share", NULL, t->memory_share, 4},
        {"int8_share", NULL, t->arithmetic_share, 4},
        {"flags", b->options->varying.data, 0, 0},
    };
    // The last field, flags, is printed only if some flag has several values.
    size_t last = LENGTH_OF(fields) - (b->options->varying.data ? 1 : 2);
    if (is_array) fputs(b->n_rows ? ",\n  " : "[\n  ", out);
    if (json) fputc('{', out);
    if (!json && !b->n_rows) // the CSV header
        for (size_t i = 0; i <= last; i++)
            fprintf(out, "%s%c", fields[i].name, i < last ? ',' : '\n');
    for (size_t i = 0; i <= last; i++) {
        if (json) fprintf(out, "%s\"%s\": ", i ? " " : "", fields[i].name);
        if (fields[i].text)
            print_quoted(out, fields[i].text, json);
        else if (isnan(fields[i].number))
            fputs(json ? "null" : "", out);
        else
            fprintf(out, "%.*f", fields[i].decimals, fields[i].number);
        if (i < last) fputc(',', out);
    }
    if (json) fputc('}', out);
    if (!is_array) fputc('\n', out);
}

static bool is_format(const char *format, const char *name) {
    return format && strcmp(format, name) == 0;
}

static void print_row(FILE *out, const char *format, const bench *b, const bench_test *t) {
    if (is_format(format, "md"))
        print_markdown(out, b, t);
    else if (format && !is_format(format, "none"))
        print_record(out, format, b, t);
}

// ---- The command

static bool run_test(bench *b, int n_prompt, int n_gen, int n_depth, infer_error *error) {
    if (!n_prompt && !n_gen) return true;
    bench_test t = {.n_prompt = n_prompt, .n_gen = n_gen, .n_depth = n_depth};
    int size = snprintf(t.name, sizeof t.name, "%s%d", n_prompt ? "pp" : "tg",
                        n_prompt ? n_prompt : n_gen);
    if (n_prompt && n_gen)
        size += snprintf(t.name + size, sizeof t.name - (size_t)size, "+tg%d", n_gen);
    if (n_depth) snprintf(t.name + size, sizeof t.name - (size_t)size, " @ d%d", n_depth);
    platform_sleep((int)(1000 * b->options->delay));
    progress_begin(t.name, "tokens");
    bool ok = measure(b, &t, error);
    progress_end();
    if (!ok) return false;
    print_row(stdout, b->options->format, b, &t);
    print_row(stderr, b->options->error_format, b, &t);
    b->n_rows++;
    if (b->options->profile)
        profile_print(t.name, t.seconds, b->options->repetitions * (n_gen ? n_gen : 1));
    // A JSON row has no line end yet, so the next progress line would erase it from a terminal.
    return is_format(b->options->format, "json") || flush_results(error);
}

static int_list list_or(int_list list, int fallback) {
    return list.count ? list : (int_list){{fallback}, 1};
}

static int largest(const int_list *list, int floor) {
    for (int i = 0; i < list->count; i++)
        if (list->values[i] > floor) floor = list->values[i];
    return floor;
}

// Loads the model and adds its tests to the `*n_rows` that the table has so far.
static bool run_tests(const cli_options *options, int *n_rows, infer_error *error) {
    int_list prompts = list_or(options->bench_prompts, 512);
    int_list gens = list_or(options->bench_gens, 128), depths = list_or(options->bench_depths, 0);
    const int *pairs = options->bench_pairs.values, *pairs_end = pairs + options->bench_pairs.count;
    int longest = largest(&prompts, largest(&gens, 1));
    for (const int *pair = pairs; pair < pairs_end; pair += 2)
        if (pair[0] + pair[1] > longest) longest = pair[0] + pair[1];
    const int n_ctx = largest(&depths, 0) + longest;
    // Profiling costs the CPU next to nothing, but on a GPU it could slow what is being timed.
    cli_options counted = *options;
    infer_gpu_info gpu;
    if (!infer_gpu_describe(options->device, &gpu, error)) return false;
    if (!*gpu.name) counted.profile = true;
    infer_model *model = load_model(&counted, INFER_LOAD_ALL, n_ctx, error);
    if (!model) return false;

    bench b = {.options = options, .info = infer_model_describe(model), .n_rows = *n_rows};
    b.counts_work = counted.profile && b.info->nodes[0]->n_layers == b.info->n_layers &&
                    strcmp(b.info->split, "tensor") != 0;
    infer_session_options session_options = {.user = &b, .progress = report_tokens};
    b.session = infer_session_new(model, &session_options, error);
    b.tokens = calloc((size_t)n_ctx, sizeof *b.tokens);
    bool ok = b.session && (b.tokens || FAILURE_MEMORY(error));
    if (ok) measure_peaks(&b, model);
    if (ok) fill_random(b.tokens, n_ctx, b.info->n_vocab);
    for (int d = 0; d < depths.count; d++) {
        for (int i = 0; ok && i < prompts.count; i++)
            ok = run_test(&b, prompts.values[i], 0, depths.values[d], error);
        for (int i = 0; ok && i < gens.count; i++)
            ok = run_test(&b, 0, gens.values[i], depths.values[d], error);
        for (const int *pair = pairs; ok && pair < pairs_end; pair += 2)
            ok = run_test(&b, pair[0], pair[1], depths.values[d], error);
    }
    *n_rows = b.n_rows;
    free(b.tokens);
    infer_session_free(b.session);
    infer_model_free(model);
    return ok;
}

static bool run_combination(const cli_options *first, int index, int *n_rows, infer_error *error) {
    cli_options options;
    char *fetched = NULL;
    bool ok = flags_combination(&options, first, index, error) && scheduling_apply(&options, error);
    if (ok && options.hf_repo) {
        fetched = load_fetch(&options, error);
        options.model = fetched;
    }
    ok = ok && options.model && run_tests(&options, n_rows, error);
    free(fetched);
    flags_free(&options);
    return ok;
}

bool command_bench(const cli_options *options, infer_error *error) {
    if (options->tune && !tune_gpu(options, error)) return false;
    if (!options->model) return true;
    int n_rows = 0;
    bool ok = run_tests(options, &n_rows, error);
    for (int i = 1; ok && i < options->n_combinations; i++)
        ok = run_combination(options, i, &n_rows, error);
    if (n_rows && is_format(options->format, "json")) puts("\n]");
    if (n_rows && is_format(options->error_format, "json")) fputs("\n]\n", stderr);
    return ok;
}
