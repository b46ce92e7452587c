// score.c: the logits and perplexity commands, which need the logits of many positions.
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/divergence.h"
#include "cli/input.h"
#include "common/disk.h"
#include "common/embedding.h"
#include "common/logits.h"
#include "platform/platform.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
               "logits are written as they lie in memory");

// A row of logits can be 1 MB, so they are taken a slice at a time.
enum { SLICE_BYTES = 64 << 20, DEFAULT_CHUNK = 512 };

typedef struct scorer {
    infer_model *model;
    infer_session *session;
    int n_vocab;
    int n_rows; // in a slice
    float *logits;
    uint64_t done, total; // tokens
} scorer;

static void report_tokens(void *user, uint64_t done, uint64_t total) {
    const scorer *s = user;
    (void)total;
    progress_report(NULL, s->done + done, s->total);
}

static bool scorer_open(scorer *s, const cli_options *options, int n_ctx, uint64_t total,
                        infer_error *error) {
    s->model = load_model(options, INFER_LOAD_ALL, n_ctx, error);
    if (!s->model) return false;
    infer_session_options hooks = {
        .user = s, .progress = report_tokens, .cancel = interrupt_pending};
    s->session = infer_session_new(s->model, &hooks, error);
    if (!s->session) return false;
    s->n_vocab = infer_model_describe(s->model)->n_vocab;
    s->n_rows = SLICE_BYTES / (int)sizeof(float) / s->n_vocab + 1;
    if (s->n_rows > n_ctx) s->n_rows = n_ctx;
    s->logits = calloc((size_t)s->n_rows * (size_t)s->n_vocab, sizeof(float));
    s->total = total;
    progress_begin("evaluating", "tokens");
    return s->logits || FAILURE_MEMORY(error);
}

static void scorer_close(scorer *s) {
    progress_end();
    free(s->logits);
    infer_session_free(s->session);
    infer_model_free(s->model);
}

// Appends `n_skipped` tokens, then as many of the next `count` as a slice has room for. Returns
// how many rows of logits that gave, or -1.
static int scorer_step(scorer *s, const infer_token *tokens, int n_skipped, int count,
                       infer_error *error) {
    int n_rows = count < s->n_rows ? count : s->n_rows;
    infer_span span = {.session = s->session,
                       .tokens = tokens,
                       .n_tokens = n_skipped + n_rows,
                       .n_outputs = n_rows,
                       .logits = s->logits};
    if (!infer_step(&span, 1, error)) return -1;
    s->done += (uint64_t)span.n_tokens;
    return n_rows;
}

// ---- logits

static bool write_logits(const cli_options *options, const token_list *ids, int fd,
                         infer_error *error) {
    scorer s = {0};
    bool ok = scorer_open(&s, options, ids->count, (uint64_t)ids->count, error);
    for (int at = 0, n_rows; ok && at < ids->count; at += n_rows) {
        n_rows = scorer_step(&s, ids->ids + at, 0, ids->count - at, error);
        ok = n_rows > 0 &&
             (write_fully(fd, s.logits, (size_t)n_rows * (size_t)s.n_vocab * sizeof(float)) ||
              FAILURE_ERRNO(error, "cannot write %s", options->output));
    }
    scorer_close(&s);
    return ok;
}

// A file is replaced atomically. Pipes, devices and /dev/stdout are written directly.
static bool save_logits_at(const char *path, const cli_options *options, const token_list *ids,
                           infer_error *error) {
    platform_status status;
    if (platform_describe_link(path, &status) && status.kind != ENTRY_FILE) {
        int fd = platform_open(path, O_WRONLY | O_CREAT | O_TRUNC);
        if (fd < 0) return FAILURE_ERRNO(error, "cannot create %s", path);
        bool ok = write_logits(options, ids, fd, error);
        return close(fd) == 0 ? ok : ok && FAILURE_ERRNO(error, "cannot write %s", path);
    }
    interrupt_catch(false); // so that Ctrl-C removes a temporary file that has a name
    disk_atomic file;
    bool ok = disk_atomic_open(&file, path, 0, error) &&
              write_logits(options, ids, file.fd, error) && disk_atomic_commit(&file, error);
    disk_atomic_close(&file);
    return ok;
}

// A symbolic link is followed to its file.
static bool save_logits(const cli_options *options, const token_list *ids, infer_error *error) {
    const char *path = options->output;
    char *target = disk_is_same_file(path, "/dev/stdout") ? NULL : platform_real_path(path);
    const bool ok = save_logits_at(target ? target : path, options, ids, error);
    free(target);
    return ok;
}

bool command_logits(const cli_options *options, infer_error *error) {
    if (disk_is_gguf(options->output) || disk_is_same_file(options->output, options->tokens))
        return FAILURE(error, INFER_ERROR_ARGUMENT, "-o %s would overwrite an input or a model",
                       options->output);
    infer_model *vocabulary = load_model(options, INFER_LOAD_VOCABULARY, 0, error);
    if (!vocabulary) return false;
    int n_vocab = infer_model_describe(vocabulary)->n_vocab;
    infer_model_free(vocabulary);
    token_list ids = {0};
    bool ok =
        input_read_ids(&ids, options->tokens, n_vocab, error) && save_logits(options, &ids, error);
    tokens_free(&ids);
    return ok;
}

// ---- perplexity

// One model's pass over the text.
typedef struct text_pass {
    token_list *ids;
    int size, n_chunks; // the size is that of a chunk
    divergence *kl;     // NULL if there is no base model
    bool is_base;
    double sum, squares, count; // of the negative log-likelihoods
} text_pass;

static bool score_position(text_pass *p, const float *logits, int n_vocab, infer_token actual,
                           infer_error *error) {
    double nats = log_sum_exp(logits, (size_t)n_vocab) - logits[actual];
    p->sum += nats;
    p->squares += nats * nats;
    p->count++;
    if (!p->kl) return true;
    return p->is_base ? divergence_record(p->kl, logits, error)
                      : divergence_compare(p->kl, logits, error);
}

// Only the second half is scored, so that every prediction has some context.
static bool score_chunk(scorer *s, const infer_token *chunk, text_pass *p, infer_error *error) {
    if (infer_session_sync(s->session, NULL, 0, error) < 0) return false;
    for (int at = 0, n_skipped = p->size / 2; at < p->size - 1; n_skipped = 0) {
        int n_rows = scorer_step(s, chunk + at, n_skipped, p->size - 1 - at - n_skipped, error);
        if (n_rows < 0) return false;
        at += n_skipped;
        for (int row = 0; row < n_rows; row++) {
            const float *logits = s->logits + (size_t)row * (size_t)s->n_vocab;
            if (!score_position(p, logits, s->n_vocab, chunk[at + row + 1], error)) return false;
        }
        at += n_rows;
    }
    return true;
}

static bool score_text(const cli_options *options, text_pass p, infer_error *error) {
    scorer s = {0};
    bool ok =
        scorer_open(&s, options, p.size, (uint64_t)p.n_chunks * (uint64_t)(p.size - 1), error);
    infer_token bos = ok ? tokens_expected_bos(s.model) : -1;
    double start = seconds_now();
    for (int i = 0; ok && i < p.n_chunks; i++) {
        infer_token *chunk = p.ids->ids + (size_t)i * (size_t)p.size;
        if (bos >= 0) chunk[0] = bos;
        ok = score_chunk(&s, chunk, &p, error);
        if (ok && options->verbose) note("[%d]%.4f", i + 1, exp(p.sum / p.count));
    }
    double seconds = seconds_now() - start;
    scorer_close(&s);
    if (!ok) return false;
    if (isnan(p.sum))
        return FAILURE(error, INFER_ERROR_FORMAT,
                       "the logits are not numbers; the weights may be damaged");
    note("%d chunks of %d tokens, %.0f tokens scored, %.1f tokens/s", p.n_chunks, p.size, p.count,
         (double)s.done / seconds);
    double mean = p.sum / p.count, variance = p.squares / p.count - mean * mean;
    double spread = p.count > 1 && variance > 0 ? sqrt(variance / (p.count - 1)) : 0;
    printf("%s: PPL = %.4f +/- %.5f\n", p.is_base ? "Base model" : "Final estimate", exp(mean),
           exp(mean) * spread);
    return true;
}

// Logits can be compared only if each id means the same to both models.
static bool check_same_tokens(const infer_model *model, const infer_model *base, const char *name,
                              infer_error *error) {
    const int n_vocab = infer_model_describe(model)->n_vocab;
    bool is_same = infer_model_describe(base)->n_vocab == n_vocab &&
                   tokens_expected_bos(base) == tokens_expected_bos(model);
    for (infer_token i = 0; is_same && i < n_vocab; i++)
        is_same = strcmp(infer_token_text(model, i, NULL), infer_token_text(base, i, NULL)) == 0;
    return is_same ||
           FAILURE(error, INFER_ERROR_ARGUMENT, "%s has another vocabulary than the model", name);
}

// The base model is that of --kl-model, or else the same file, and is never requantized. Both loads
// are planned first, so that neither can be refused after a long wait.
static bool score_with_base(const cli_options *options, text_pass p, infer_error *error) {
    cli_options base = *options;
    base.requantize = NULL;
    if (options->kl_base) base.model = options->kl_base;
    infer_model *plan = load_model(options, INFER_LOAD_PLAN, p.size, error);
    infer_model *base_plan = plan ? load_model(&base, INFER_LOAD_PLAN, p.size, error) : NULL;
    bool ok = base_plan && check_same_tokens(plan, base_plan, base.model, error);
    const int n_vocab = ok ? infer_model_describe(plan)->n_vocab : 0;
    infer_model_free(plan);
    infer_model_free(base_plan);
    if (!ok) return false;

    divergence kl;
    p.kl = &kl;
    text_pass base_pass = p;
    base_pass.is_base = true;
    const size_t n_positions = (size_t)p.n_chunks * (size_t)(p.size - 1 - p.size / 2);
    ok = divergence_open(&kl, n_vocab, n_positions, error) && score_text(&base, base_pass, error) &&
         score_text(options, p, error);
    if (ok) divergence_print(&kl);
    divergence_close(&kl);
    return ok;
}

static bool score_tokens(const cli_options *options, token_list *ids, infer_error *error) {
    text_pass p = {.ids = ids, .size = options->n_ctx ? options->n_ctx : DEFAULT_CHUNK};
    p.n_chunks = ids->count / p.size;
    if (!p.n_chunks)
        return FAILURE(error, INFER_ERROR_ARGUMENT,
                       "%s has %d tokens, and a chunk needs %d; use a longer text or a smaller -c",
                       options->file, ids->count, p.size);
    if (options->n_chunks > 0 && options->n_chunks < p.n_chunks) p.n_chunks = options->n_chunks;
    return options->requantize || options->kl_base ? score_with_base(options, p, error)
                                                   : score_text(options, p, error);
}

bool command_perplexity(const cli_options *options, infer_error *error) {
    buffer text = {0};
    token_list ids = {0};
    infer_model *vocabulary = load_model(options, INFER_LOAD_VOCABULARY, 0, error);
    bool ok = vocabulary &&
              (!model_is_encoder(vocabulary) || purpose_check_generation(vocabulary, error)) &&
              input_read(&text, options->file, TEXT_PROSE, error);
    if (ok && text.size && text.data[text.size - 1] == '\n') text.size--; // as llama.cpp does
    ok = ok && tokens_add_text(&ids, vocabulary, text.data, text.size, INFER_TOKENIZE_BOS, error);
    infer_model_free(vocabulary);
    buffer_free(&text);
    ok = ok && score_tokens(options, &ids, error);
    tokens_free(&ids);
    return ok;
}
