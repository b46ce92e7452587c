// reply.c: sets up sampling from the flags and the model's file, and streams a reply.
#include "cli/reply.h"

#include "cli/commands.h"
#include "cli/console.h"
#include "common/text.h"

#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

// ---- Setting up

static bool check_biases(const cli_options *options, int n_vocab, infer_error *error) {
    const infer_logit_bias *biases = (const infer_logit_bias *)options->biases.data;
    for (size_t i = 0; i < options->biases.size / sizeof *biases; i++)
        if (biases[i].token >= n_vocab)
            return FAILURE(error, INFER_ERROR_ARGUMENT,
                           "--logit-bias names token %d, and the model's last is %d",
                           biases[i].token, n_vocab - 1);
    return true;
}

static bool is_stop(const replier *r, infer_token token) {
    return infer_token_flags(r->model, token) & INFER_TOKEN_STOP;
}

// The flag if it was given, or else the file's value if it is in range, or else the default.
static double setting(const replier *r, double given, const char *name, double fallback, double min,
                      double max) {
    if (!isnan(given)) return given;
    char key[64];
    snprintf(key, sizeof key, "general.sampling.%s", name);
    double value = infer_model_number(r->model, key, fallback);
    if (value >= min && value <= max) return value;
    note("warning: the model's %s is %g, which is out of range; using %g", key, value, fallback);
    return fallback;
}

static uint64_t random_seed(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    uint64_t mixed = ((uint64_t)now.tv_sec << 30 | (uint64_t)now.tv_nsec) ^ (uint64_t)getpid()
                                                                                << 40;
    return mixed * 0x9e3779b97f4a7c15 >> 33; // short enough to type again
}

static infer_sampler_options sampling_options(const replier *r) {
    const cli_options *o = r->options;
    infer_sampler_options s = {
        .temperature = (float)setting(r, o->temperature, "temp", 0.8, 0, 1000),
        .top_k = (int)fmax(0, setting(r, o->top_k, "top_k", 40, -1, INT_MAX)),
        .top_p = (float)setting(r, o->top_p, "top_p", 0.95, 0, 1),
        .min_p = (float)setting(r, o->min_p, "min_p", 0.05, 0, 1),
        .penalty_window = (int)setting(r, o->repeat_last_n, "penalty_last_n", 64, -1, INT_MAX),
        .seed = o->has_seed ? o->seed : random_seed(),
    };
    // In infer.h, zero means off or the default. On a command line it means none.
    if (s.top_p == 0) s.top_k = 1;
    if (s.penalty_window) {
        s.repeat_penalty = (float)setting(r, o->repeat_penalty, "penalty_repeat", 1, 0.001, 1000);
        s.presence_penalty = (float)o->presence_penalty;
        s.frequency_penalty = (float)o->frequency_penalty;
    }
    return s;
}

static bool open_sampler(replier *r, infer_error *error) {
    infer_sampler_options s = sampling_options(r);
    if (s.temperature > 0)
        note("sampling: temp %g, top-k %d, top-p %g, min-p %g, seed %" PRIu64, s.temperature,
             s.top_k, s.top_p, s.min_p, s.seed);
    buffer biases = {0};
    buffer_add(&biases, r->options->biases.data, r->options->biases.size);
    int n_vocab = infer_model_describe(r->model)->n_vocab;
    for (infer_token token = 0; r->options->ignore_eos && token < n_vocab; token++)
        if (is_stop(r, token))
            buffer_add(&biases, &(infer_logit_bias){token, -INFINITY}, sizeof(infer_logit_bias));
    if (biases.failed) {
        buffer_free(&biases);
        return FAILURE_MEMORY(error);
    }
    s.biases = (const infer_logit_bias *)biases.data;
    s.n_biases = (int)(biases.size / sizeof *s.biases);
    r->sampler = infer_sampler_new(r->model, &s, error);
    buffer_free(&biases);
    return r->sampler != NULL;
}

bool replier_open(replier *r, const cli_options *options, infer_error *error) {
    *r = (replier){.options = options};
    infer_model *vocabulary = load_model(options, INFER_LOAD_VOCABULARY, 0, error);
    bool ok = vocabulary &&
              (options->raw || (format_open(&r->format, options, vocabulary, error) &&
                                format_check(&r->format, vocabulary, error))) &&
              check_biases(options, infer_model_describe(vocabulary)->n_vocab, error);
    infer_model_free(vocabulary);
    return ok;
}

static void report_tokens(void *user, uint64_t done, uint64_t total) {
    progress_follow("reading the prompt", "tokens", done, total);
    (void)user;
}

bool replier_load(replier *r, infer_error *error) {
    r->model = load_model(r->options, INFER_LOAD_ALL, 0, error);
    if (!r->model) return false;
    r->n_ctx = infer_model_describe(r->model)->n_ctx;
    infer_session_options hooks = {.progress = report_tokens, .cancel = interrupt_pending};
    double since = 0;
    do r->session = infer_session_new(r->model, &hooks, error);
    while (!r->session && await_worker(r->options, &since, error));
    return r->session && open_sampler(r, error);
}

void replier_close(replier *r) {
    infer_sampler_free(r->sampler);
    infer_session_free(r->session);
    infer_model_free(r->model);
    format_close(&r->format);
}

// ---- Replying

// Prints the whole characters of `pending` and `text`, and keeps the rest in `pending`.
static bool stream_text(buffer *pending, const char *text, size_t size, infer_error *error) {
    buffer_add(pending, text, size);
    if (pending->failed) return FAILURE_MEMORY(error);
    size_t whole = utf8_whole_size(pending->data, pending->size);
    fwrite(pending->data, 1, whole, stdout);
    pending->size -= whole;
    memmove(pending->data, pending->data + whole, pending->size);
    return flush_results(error);
}

// Control tokens are hidden, but for those that part a thought from the answer.
static bool is_shown(const replier *r, infer_token token) {
    static const char *const dividers[] = {"<think>",     "</think>",    "<|channel>", "<channel|>",
                                           "<|channel|>", "<|message|>", "<|end|>",    "<|start|>"};
    if (!(infer_token_flags(r->model, token) & INFER_TOKEN_CONTROL)) return true;
    for (size_t i = 0; i < LENGTH_OF(dividers); i++)
        if (strcmp(infer_token_text(r->model, token, NULL), dividers[i]) == 0) return true;
    return false;
}

static bool stream_tokens(replier *r, buffer *pending, reply *outcome, infer_error *error) {
    while (outcome->n_generated != r->options->n_predict) {
        if (interrupt_pending(NULL)) return FAILURE(error, INFER_ERROR_CANCELLED, "interrupted");
        infer_token token;
        double since = 0;
        do token = infer_session_generate(r->session, r->sampler, error);
        while (token < 0 && await_worker(r->options, &since, error));
        if (token < 0) return false;
        outcome->n_generated++;
        if (is_stop(r, token)) break;
        if (!is_shown(r, token)) continue;
        size_t size;
        const char *text = infer_token_text(r->model, token, &size);
        if (!stream_text(pending, text, size, error)) return false;
    }
    return true;
}

// Ctrl-C and a full context end a reply without failing the command.
static bool ended_early(reply *outcome, const infer_error *error) {
    if (error->code == INFER_ERROR_CANCELLED) outcome->end = REPLY_INTERRUPTED;
    if (error->code == INFER_ERROR_CONTEXT_FULL) outcome->end = REPLY_CONTEXT_FULL;
    return outcome->end != REPLY_FINISHED;
}

static bool stream_reply(replier *r, reply *outcome, infer_error *error) {
    // An open <think> is shown, so that the </think> that the model writes has its partner.
    const char *opening = r->format.opens_thought ? "<think>\n" : "";
    buffer pending = {0}; // a character that the reply's end cuts short is dropped
    double start = seconds_now();
    bool ok = stream_text(&pending, opening, strlen(opening), error) &&
              (stream_tokens(r, &pending, outcome, error) || ended_early(outcome, error));
    progress_end();
    outcome->reply_seconds = seconds_now() - start;
    buffer_free(&pending);
    putchar('\n');
    return flush_results(ok ? error : NULL) && ok;
}

static double rate(int count, double seconds) { return seconds > 0 ? count / seconds : 0; }

bool replier_answer(replier *r, const token_list *prompt, reply *outcome, infer_error *error) {
    *outcome = (reply){0};
    if (prompt->count >= r->n_ctx) {
        outcome->end = REPLY_CONTEXT_FULL;
        return true;
    }
    double start = seconds_now();
    int n_reused;
    double since = 0;
    do n_reused = infer_session_sync(r->session, prompt->ids, prompt->count, error);
    while (n_reused < 0 && await_worker(r->options, &since, error));
    progress_end();
    if (n_reused < 0) return ended_early(outcome, error);
    outcome->begun = true;
    outcome->n_evaluated = prompt->count - n_reused;
    outcome->prompt_seconds = seconds_now() - start;
    const infer_session_info before = *infer_session_describe(r->session);
    if (!stream_reply(r, outcome, error)) return false;
    const infer_session_info *after = infer_session_describe(r->session);
    char drafts[64] = "";
    if (*infer_model_describe(r->model)->drafters)
        snprintf(drafts, sizeof drafts, ", accepted %d of %d drafted",
                 (int)(after->n_accepted - before.n_accepted),
                 (int)(after->n_drafted - before.n_drafted));
    note("[prompt: %d tokens, %.1f/s; reply: %d tokens, %.1f/s%s; context: %d of %d]",
         outcome->n_evaluated, rate(outcome->n_evaluated, outcome->prompt_seconds),
         outcome->n_generated, rate(outcome->n_generated, outcome->reply_seconds), drafts,
         prompt->count + outcome->n_generated, r->n_ctx);
    return true;
}
