// reply.c: loads the model for run and chat, and streams a reply.
#include "cli/reply.h"

#include "chat/prompt/sampling.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/sampling.h"
#include "cli/terminal.h"
#include "cli/thoughts.h"
#include "common/embedding.h"
#include "common/text.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

// ---- Setting up

static bool is_stop(const replier *r, infer_token token) {
    return infer_token_flags(r->model, token) & INFER_TOKEN_STOP;
}

static bool open_sampler(replier *r, infer_error *error) {
    infer_sampler_options s = sampling_options(r->options, r->model);
    sampling_take_zeros(&s);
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
    if (r->format.budget.is_set) budget_attach(&r->budget, &s);
    r->sampler = infer_sampler_new(r->model, &s, error);
    buffer_free(&biases);
    return r->sampler != NULL;
}

bool replier_open(replier *r, const cli_options *options, infer_error *error) {
    *r = (replier){.options = options};
    infer_model *vocabulary = load_model(options, INFER_LOAD_VOCABULARY, 0, error);
    bool ok = vocabulary && purpose_check_generation(vocabulary, error) &&
              (options->raw || (format_open(&r->format, options, vocabulary, error) &&
                                format_check(&r->format, vocabulary, error))) &&
              sampling_check(options, vocabulary, error);
    infer_model_free(vocabulary);
    return ok;
}

// Shows progress for prefill only. During decode, a progress line would overwrite the reply.
static void report_tokens(void *user, uint64_t done, uint64_t total) {
    if (total > 1 + INFER_MAX_DRAFT) progress_follow("reading the prompt", "tokens", done, total);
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

// Control tokens are hidden, except those that separate reasoning from the answer.
static bool is_shown(const replier *r, infer_token token) {
    static const char *const dividers[] = {
        "<think>",     "</think>", "<|channel>", "<channel|>",           "<|channel|>",
        "<|message|>", "<|end|>",  "<|start|>",  "<|content_thinking|>", "<|content_text|>"};
    if (!(infer_token_flags(r->model, token) & INFER_TOKEN_CONTROL)) return true;
    for (size_t i = 0; i < LENGTH_OF(dividers); i++)
        if (strcmp(infer_token_text(r->model, token, NULL), dividers[i]) == 0) return true;
    return false;
}

// A reply goes to a terminal through `thoughts`, and anywhere else as the model wrote it.
typedef struct reply_output {
    thought_printer thoughts;
    buffer pending; // a character that the reply's end cuts short is dropped
} reply_output;

static bool open_output(const replier *r, reply_output *out, infer_error *error) {
    if (!r->options->raw && terminal_is_capable(STDOUT_FILENO))
        return thoughts_open(&out->thoughts, r->format.chat.marked, r->format.in_reasoning, error);
    // If the prompt ends in <think>, that tag is printed too, to match the model's </think>.
    const char *opening = r->format.opens_thought ? "<think>\n" : "";
    return stream_text(&out->pending, opening, strlen(opening), error);
}

static bool print_token(const replier *r, reply_output *out, infer_token token,
                        infer_error *error) {
    reply_parser *parser = out->thoughts.parser;
    if (!is_shown(r, token) && !(parser && dialect_has_token(r->format.chat.marked, token)))
        return true;
    if (parser)
        return reply_parser_feed_token(parser, r->model, token) ? flush_results(error)
                                                                : FAILURE_MEMORY(error);
    size_t size;
    const char *text = infer_token_text(r->model, token, &size);
    return stream_text(&out->pending, text, size, error);
}

static bool stream_tokens(replier *r, reply_output *out, reply *outcome, infer_error *error) {
    while (outcome->n_generated != r->options->n_predict) {
        if (interrupt_pending(NULL)) return FAILURE(error, INFER_ERROR_CANCELLED, "interrupted");
        infer_token token;
        double since = 0;
        do token = infer_session_generate(r->session, r->sampler, error);
        while (token < 0 && await_worker(r->options, &since, error));
        if (token < 0) return false;
        outcome->n_generated++;
        if (is_stop(r, token)) break;
        if (!print_token(r, out, token, error)) return false;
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
    reply_output out = {0};
    double start = seconds_now();
    chat_request request = {.budget = r->format.budget};
    bool ok = budget_open(&r->budget, &request, r->format.in_reasoning, &r->format.chat, r->model,
                          error) &&
              open_output(r, &out, error) &&
              (stream_tokens(r, &out, outcome, error) || ended_early(outcome, error));
    ok = ok && (!r->budget.is_out_of_memory || FAILURE_MEMORY(error));
    budget_close(&r->budget);
    progress_end();
    outcome->reply_seconds = seconds_now() - start;
    bool is_cut = outcome->end != REPLY_FINISHED || outcome->n_generated == r->options->n_predict;
    thoughts_close(&out.thoughts, is_cut);
    buffer_free(&out.pending);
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
