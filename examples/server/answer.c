// answer.c: waits for tokens, stops at stop strings, parses the reply and keeps the stream alive.
#include "server/answer.h"

#include "common/text.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <time.h>
#include <unistd.h>

// ---- Parts

const answer_part *answer_part_at(const answer *a, size_t index) {
    return index < a->parts.size / sizeof(answer_part) ? (answer_part *)a->parts.data + index
                                                       : NULL;
}

static void record(answer *a, reply_event event, const char *text, size_t size) {
    answer_part *last = (answer_part *)answer_part_at(a, a->parts.size / sizeof *last - 1);
    if (event == REPLY_CALL_START || (event < REPLY_CALL_START && (!last || last->kind != event))) {
        buffer_add(&a->parts, &(answer_part){.kind = event}, sizeof *last);
        last = (answer_part *)answer_part_at(a, a->parts.size / sizeof *last - 1);
    }
    a->out.failed |= a->parts.failed;
    if (!last || a->parts.failed) return;
    buffer_add(event == REPLY_CALL_START ? &last->name : &last->text, text, size);
    last->is_whole = event == REPLY_CALL_END;
    a->out.failed |= last->name.failed || last->text.failed;
}

static void hear(void *user, reply_event event, const char *text, size_t size) {
    answer *a = user;
    a->n_calls += event == REPLY_CALL_START;
    (a->request->is_streamed ? a->api->stream_event : record)(a, event, text, size);
}

static void free_parts(answer *a) {
    for (size_t i = 0; i < a->parts.size / sizeof(answer_part); i++) {
        answer_part *part = (answer_part *)a->parts.data + i;
        buffer_free(&part->name);
        buffer_free(&part->text);
    }
    buffer_free(&a->parts);
}

// ---- From tokens to events

typedef struct follower {
    answer *answer;
    job job;
    reply_parser *parser; // NULL for a raw reply
    buffer held;          // text that may be the start of a stop string or of a character
    int n_taken;
    bool has_failed; // for want of memory
} follower;

// Passes on the first `size` bytes that are held.
static void release(follower *f, size_t size) {
    if (!size) return;
    if (f->parser) {
        f->has_failed |= !reply_parser_feed(f->parser, f->held.data, size);
    } else {
        buffer valid = {0};
        utf8_add_valid(&valid, f->held.data, size);
        f->has_failed |= valid.failed;
        if (!valid.failed) hear(f->answer, REPLY_CONTENT, valid.data, valid.size);
        buffer_free(&valid);
    }
    f->held.size -= size;
    memmove(f->held.data, f->held.data + size, f->held.size);
}

// The place of the first whole stop string, which it sets, or else of the first that may grow
// whole.
static size_t find_stop(const request *r, const buffer *held, const json **found) {
    size_t first_partial = held->size;
    for (size_t at = 0; at < held->size; at++) {
        for (int i = 0; i < r->n_stops; i++) {
            size_t left = held->size - at, size = r->stops[i]->size;
            if (memcmp(held->data + at, r->stops[i]->text, size < left ? size : left) != 0)
                continue;
            if (size <= left) {
                *found = r->stops[i];
                return at;
            }
            if (at < first_partial) first_partial = at;
        }
    }
    return first_partial;
}

static void take_token(follower *f, infer_token token) {
    answer *a = f->answer;
    size_t size;
    const char *text = infer_token_text(a->service->model, token, &size);
    unsigned hidden = f->parser ? INFER_TOKEN_STOP : INFER_TOKEN_STOP | INFER_TOKEN_CONTROL;
    if (infer_token_flags(a->service->model, token) & hidden) return;
    buffer_add(&f->held, text, size);
    f->has_failed |= f->held.failed;
    size_t end = find_stop(a->request, &f->held, &a->stop_string);
    if (a->stop_string) f->held.size = end;
    release(f, utf8_whole_size(f->held.data, end));
}

static void finish(follower *f) {
    answer *a = f->answer;
    reply_summary summary = {0};
    bool is_cut = a->stop_string || a->report.state == JOB_AT_LIMIT;
    release(f, f->held.size);
    f->has_failed |= f->parser && !reply_parser_finish(f->parser, is_cut, &summary);
    a->end = summary.has_cut_call ? END_AT_LIMIT
             : a->stop_string     ? END_AT_STOP_STRING
             : is_cut             ? END_AT_LIMIT
             : summary.n_calls    ? END_IN_CALLS
                                  : END_OF_TURN;
}

// Returns when the reply is over or the client has gone.
static void follow(follower *f, connection *c, double keep_alive) {
    answer *a = f->answer;
    bool is_streamed = a->request->is_streamed;
    double last_sent = seconds_now();
    while (!c->is_lost && !f->has_failed && !a->stop_string && a->report.state <= JOB_STARTED) {
        connection_watch(c, f->job.news, is_streamed ? last_sent + keep_alive - seconds_now() : 60);
        eventfd_read(f->job.news, &(eventfd_t){0});
        scheduler_report(a->service->scheduler, &f->job, &a->report);
        while (f->n_taken < a->report.n_generated && !a->stop_string)
            take_token(f, f->job.tokens[f->n_taken++]);
        if (!is_streamed) continue;
        if (!a->out.size && seconds_now() >= last_sent + keep_alive) a->api->stream_idle(a);
        if (a->out.size) last_sent = seconds_now();
        connection_send_events(c, &a->out);
    }
    a->report.n_generated = f->n_taken;
}

// ---- The whole answer

static bool run_job(follower *f, connection *c, double keep_alive, infer_error *error) {
    answer *a = f->answer;
    if (!scheduler_submit(a->service->scheduler, &f->job, error)) return false;
    if (a->request->is_streamed) {
        connection_begin_events(c);
        if (a->api->stream_begin) a->api->stream_begin(a);
        connection_send_events(c, &a->out);
    }
    follow(f, c, keep_alive);
    scheduler_withdraw(a->service->scheduler, &f->job);
    if (c->is_lost) return FAILURE(error, INFER_ERROR_CANCELLED, "the client left");
    if (a->report.state == JOB_FAILED && !a->stop_string) {
        *error = a->report.error;
        return false;
    }
    finish(f);
    (a->request->is_streamed ? a->api->stream_end : a->api->write_whole)(a);
    if (f->has_failed || a->out.failed) return FAILURE_MEMORY(error);
    if (a->request->is_streamed) {
        connection_send_events(c, &a->out);
        connection_end_events(c);
    } else {
        connection_respond(c, 200, &a->out);
    }
    return true;
}

bool answer_give(answer *a, connection *c, double keep_alive, infer_error *error) {
    const request *r = a->request;
    const prompt *p = a->prompt;
    int n_ctx = infer_model_describe(a->service->model)->n_ctx, room = n_ctx - p->tokens.count;
    if (room < 1) // agents know these words, and compact the conversation when they see them
        return FAILURE(error, INFER_ERROR_CONTEXT_FULL,
                       "prompt is too long: %d tokens > %d maximum. This model's maximum context "
                       "length is %d tokens.",
                       p->tokens.count, n_ctx - 1, n_ctx);
    snprintf(a->id, sizeof a->id, "%016" PRIx64, random_bits());
    a->created = (long long)time(NULL);

    grammar_options rules = r->rules;
    rules.dialect = a->api->is_raw ? dialect_detect(NULL) : a->service->dialect;
    rules.in_reasoning = p->in_reasoning;
    rules.skips_reasoning = p->skips_reasoning;
    reply_grammar *grammar;
    if (!grammar_new(&grammar, a->service->vocabulary, &rules, error)) return false;
    reply_options parsing = {rules.dialect, rules.choice == TOOL_CHOICE_NONE ? NULL : rules.tools,
                             p->in_reasoning, hear, a};
    follower f = {a, .parser = a->api->is_raw ? NULL : reply_parser_new(&parsing)};
    f.job = (job){p->tokens, .n_marks = p->n_marks, .sampling = r->sampling,
                  .n_max = r->max_tokens < room ? r->max_tokens : room};
    memcpy(f.job.marks, p->marks, sizeof p->marks);
    grammar_attach(grammar, &f.job.sampling);
    f.job.tokens = malloc((size_t)f.job.n_max * sizeof(infer_token));
    f.job.news = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    bool ok = (f.job.news >= 0 || FAILURE_ERRNO(error, "cannot wait for the reply")) &&
              ((f.job.tokens && (f.parser || a->api->is_raw)) || FAILURE_MEMORY(error)) &&
              run_job(&f, c, keep_alive, error);
    if (f.job.news >= 0) close(f.job.news);
    free(f.job.tokens);
    buffer_free(&f.held);
    reply_parser_free(f.parser);
    grammar_free(grammar);
    free_parts(a);
    buffer_free(&a->out);
    return ok;
}

// ---- What the APIs share

void answer_write_text(buffer *out, const char *text) {
    buffer valid = {0};
    utf8_add_valid(&valid, text, strlen(text));
    json_write_string(out, valid.data, valid.size);
    out->failed |= valid.failed;
    buffer_free(&valid);
}

static void write_speed(buffer *out, const char *name, int count, int n_timed, double seconds) {
    double rate = n_timed > 0 && seconds > 0 ? n_timed / seconds : 0;
    buffer_format(out,
                  ",\"%s_n\":%d,\"%s_ms\":%.3f,\"%s_per_token_ms\":%.3f,\"%s_per_second\":%.3f",
                  name, count, name, seconds * 1e3, name, rate > 0 ? 1e3 / rate : 0, name, rate);
}

// The first token comes of the prompt's last step, so it is not in the reply's rate.
void answer_write_timings(answer *a) {
    const job_report *r = &a->report;
    int n_read = a->prompt->tokens.count - r->n_reused;
    buffer_format(&a->out, ",\"timings\":{\"cache_n\":%d", r->n_reused);
    write_speed(&a->out, "prompt", n_read, n_read, r->first_token - r->started);
    write_speed(&a->out, "predicted", r->n_generated, r->n_generated - 1,
                r->last_token - r->first_token);
    buffer_format(&a->out, ",\"draft_n\":%d,\"draft_n_accepted\":%d}", r->n_drafted, r->n_accepted);
}
