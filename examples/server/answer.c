// answer.c: waits for tokens, parses the reply, ends it at its limits and keeps the stream alive.
#include "server/answer.h"

#include "chat/reply/limits.h"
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
    chat_dialect *dialect;
    reply_parser *parser; // NULL for a raw reply
    buffer partial;       // of a raw reply: the start of a character
    reply_limits limits;
    int n_taken;
    bool has_failed; // for want of memory
} follower;

// Passes on the first `size` bytes of a raw reply's text, as content.
static void release_raw(follower *f, size_t size) {
    if (!size) return;
    buffer valid = {0};
    utf8_add_valid(&valid, f->partial.data, size);
    f->has_failed |= valid.failed;
    if (!valid.failed) reply_limits_hear(&f->limits, REPLY_CONTENT, valid.data, valid.size);
    buffer_free(&valid);
    f->partial.size -= size;
    memmove(f->partial.data, f->partial.data + size, f->partial.size);
}

static void take_token(follower *f, infer_token token) {
    const infer_model *model = f->answer->service->model;
    size_t size;
    const char *text = infer_token_text(model, token, &size);
    unsigned hidden = f->parser ? INFER_TOKEN_STOP : INFER_TOKEN_STOP | INFER_TOKEN_CONTROL;
    if (infer_token_flags(model, token) & hidden) return;
    if (!f->parser) {
        buffer_add(&f->partial, text, size);
        f->has_failed |= f->partial.failed;
        release_raw(f, utf8_whole_size(f->partial.data, f->partial.size));
    } else if (dialect_has_token(f->dialect, token)) {
        f->has_failed |= !reply_parser_feed_marker(f->parser, text, size);
    } else {
        f->has_failed |= !reply_parser_feed(f->parser, text, size);
    }
}

static void finish(follower *f) {
    answer *a = f->answer;
    reply_summary summary = {0};
    bool is_cut = a->report.state == JOB_AT_LIMIT;
    release_raw(f, f->partial.size);
    f->has_failed |= f->parser && !reply_parser_finish(f->parser, is_cut, &summary);
    f->has_failed |= !reply_limits_finish(&f->limits);
    a->stop_string = f->limits.stop_string;
    a->end = a->stop_string                   ? END_AT_STOP_STRING
             : f->limits.is_reached           ? END_IN_CALLS
             : is_cut || summary.has_cut_call ? END_AT_LIMIT
             : summary.n_calls                ? END_IN_CALLS
                                              : END_OF_TURN;
}

// Returns when the reply is over or the client has gone.
static void follow(follower *f, connection *c, double keep_alive) {
    answer *a = f->answer;
    bool is_streamed = a->request->is_streamed;
    double last_sent = seconds_now();
    while (!c->is_lost && !f->has_failed && !f->limits.is_reached &&
           a->report.state <= JOB_STARTED) {
        connection_watch(c, f->job.news, is_streamed ? last_sent + keep_alive - seconds_now() : 60);
        eventfd_read(f->job.news, &(eventfd_t){0});
        scheduler_report(a->service->scheduler, &f->job, &a->report);
        while (f->n_taken < a->report.n_generated && !f->limits.is_reached)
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
    if (a->report.state == JOB_FAILED && !f->limits.is_reached) {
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

    follower f = {a, .limits = {r->stops, r->n_stops, r->rules.single_call, hear, .user = a}};
    f.dialect = dialect_with_tokens(a->api->is_raw ? dialect_detect(NULL) : a->service->dialect,
                                    a->service->model, error);
    grammar_options rules = r->rules;
    rules.dialect = f.dialect;
    rules.in_reasoning = p->in_reasoning;
    rules.skips_reasoning = p->skips_reasoning;
    reply_grammar *grammar;
    if (!f.dialect || !grammar_new(&grammar, a->service->vocabulary, &rules, error)) {
        free(f.dialect);
        return false;
    }
    reply_options parsing = {.dialect = f.dialect,
                             .tools = rules.choice == TOOL_CHOICE_NONE ? NULL : rules.tools,
                             .in_reasoning = p->in_reasoning,
                             .hook = reply_limits_hear,
                             .user = &f.limits,
                             .json_content = rules.json_content,
                             .prefill = r->prefill};
    f.parser = a->api->is_raw ? NULL : reply_parser_new(&parsing);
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
    buffer_free(&f.partial);
    reply_limits_free(&f.limits);
    reply_parser_free(f.parser);
    grammar_free(grammar);
    free(f.dialect);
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
