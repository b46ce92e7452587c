// answer.c: submits a job, gives its tokens to the turn as they come, and keeps the stream alive.
#include "server/answer.h"

#include "common/text.h"
#include "platform/platform.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

// ---- Parts

const answer_part *answer_part_at(const answer *a, size_t index) {
    return index < a->parts.size / sizeof(answer_part) ? (answer_part *)a->parts.data + index
                                                       : NULL;
}

static void record(answer *a, reply_event event, const char *text, size_t size) {
    answer_part *last = (answer_part *)answer_part_at(a, a->parts.size / sizeof *last - 1);
    if (event == REPLY_CALL_START || (event < REPLY_CALL_START && (!last || last->kind != event))) {
        buffer_add(&a->parts, &(answer_part){.kind = event, .logprobs = a->new_logprobs},
                   sizeof *last);
        last = (answer_part *)answer_part_at(a, a->parts.size / sizeof *last - 1);
    }
    a->out.failed |= a->parts.failed;
    if (!last || a->parts.failed) return;
    buffer_add(event == REPLY_CALL_START ? &last->name : &last->text, text, size);
    last->is_whole = event == REPLY_CALL_END;
    last->logprobs.end = a->new_logprobs.end;
    a->out.failed |= last->name.failed || last->text.failed;
}

static void hear_logprobs(answer *a, size_t size) {
    logprobs_hear(a->logprobs, size);
    a->new_logprobs.end = a->logprobs->n_due;
}

static void hear(void *user, reply_event event, const char *text, size_t size) {
    answer *a = user;
    a->n_calls += event == REPLY_CALL_START;
    if (a->logprobs && event < REPLY_CALL_START) hear_logprobs(a, size);
    if (!a->request->is_streamed || a->api->streams_parts_again) record(a, event, text, size);
    if (a->request->is_streamed && !a->out.failed) a->api->stream_event(a, event, text, size);
    a->new_logprobs.start = a->new_logprobs.end;
}

static void free_parts(answer *a) {
    for (size_t i = 0; i < a->parts.size / sizeof(answer_part); i++) {
        answer_part *part = (answer_part *)a->parts.data + i;
        buffer_free(&part->name);
        buffer_free(&part->text);
    }
    buffer_free(&a->parts);
}

// ---- Following the job

typedef struct follower {
    answer *answer;
    job job;
    chat_turn turn;
    int n_read_shown; // the progress that the client last heard of; -1: none
} follower;

static void take_news(follower *f) {
    answer *a = f->answer;
    platform_clear_event(f->job.news);
    scheduler_report(a->service->scheduler, &f->job, &a->report);
    bool shows_progress = a->request->is_streamed && a->request->wants_progress;
    if (shows_progress && a->report.is_prepared && a->report.n_read != f->n_read_shown) {
        f->n_read_shown = a->report.n_read;
        a->api->stream_progress(a);
    }
    while (f->turn.n_taken < a->report.n_generated && !turn_is_over(&f->turn)) {
        if (a->logprobs) logprobs_take(a->logprobs, turn_offset(&f->turn));
        turn_take(&f->turn, f->job.tokens[f->turn.n_taken]);
    }
}

// Returns when the reply is over or the client has gone.
static void follow(follower *f, connection *c, double keep_alive) {
    answer *a = f->answer;
    bool is_streamed = a->request->is_streamed;
    double last_sent = seconds_now();
    while (!c->is_lost && !turn_is_over(&f->turn) && a->report.state <= JOB_STARTED) {
        connection_watch(c, f->job.news, is_streamed ? last_sent + keep_alive - seconds_now() : 60);
        take_news(f);
        if (!is_streamed) continue;
        if (!a->out.size && seconds_now() >= last_sent + keep_alive) a->api->stream_idle(a);
        if (a->out.size) last_sent = seconds_now();
        connection_send_events(c, &a->out);
        if (a->logprobs && !a->api->streams_parts_again) logprobs_note_sent(a->logprobs);
    }
    a->report.n_generated = f->turn.n_taken;
    a->n_reasoning = f->turn.n_reasoning;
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
    if (a->report.state == JOB_FAILED && !turn_is_over(&f->turn)) {
        *error = a->report.error;
        return false;
    }
    if (!turn_finish(&f->turn, a->report.state == JOB_AT_LIMIT, &a->end, error)) return false;
    a->stop_string = f->turn.limits.stop_string;
    if (a->logprobs && a->api->is_raw && !a->stop_string) hear_logprobs(a, SIZE_MAX);
    if (!a->out.failed) (a->request->is_streamed ? a->api->stream_end : a->api->write_whole)(a);
    if (a->out.failed) return FAILURE_MEMORY(error);
    if (a->request->is_streamed) {
        connection_send_events(c, &a->out);
        connection_end_events(c);
    } else {
        connection_respond(c, 200, &a->out);
    }
    return true;
}

static bool make_job(follower *f, const token_prompt *p, infer_error *error) {
    job *j = &f->job;
    *j = (job){p->tokens, .n_marks = p->n_marks, .sampling = f->turn.sampling,
               .n_max = f->turn.n_max, .logprobs = f->answer->logprobs};
    memcpy(j->marks, p->marks, sizeof p->marks);
    j->news = platform_open_event();
    if (j->news < 0) return FAILURE_ERRNO(error, "cannot wait for the reply");
    j->tokens = malloc(((size_t)j->n_max + 1) * sizeof(infer_token));
    return j->tokens || FAILURE_MEMORY(error);
}

answer answer_begin(const api *through, const service *s, const request *r, const token_prompt *p) {
    answer a = {through, s, r, p, .created = (long long)time(NULL)};
    snprintf(a.id, sizeof a.id, "%016" PRIx64, random_bits());
    return a;
}

// A response is copied once as it is sent. A stream that gives its parts again has them in four
// events, and a raw reply has its logprobs in two forms.
static int count_copies(const answer *a) {
    if (a->request->is_streamed && a->api->streams_parts_again) return 8;
    return a->api->is_raw ? 4 : 2;
}

bool answer_give(answer *a, connection *c, double keep_alive, allowance *memory,
                 infer_error *error) {
    const service *s = a->service;
    logprobs scores = {
        .options = {s->model, a->request->n_top_logprobs, memory, count_copies(a), a->api->is_raw}};
    a->logprobs = a->request->wants_logprobs ? &scores : NULL;
    turn_options options = {
        .format = s->format,
        .model = s->model,
        .vocabulary = s->vocabulary,
        .request = &a->request->chat,
        .prompt = a->prompt,
        .n_ctx = infer_model_describe(s->model)->n_ctx,
        .is_raw = a->api->is_raw,
        .hook = hear,
        .user = a,
        .trace = a->logprobs ? logprobs_trace : NULL,
        .trace_user = a->logprobs,
    };
    follower f = {a, .job.news = -1, .n_read_shown = -1};
    bool ok = turn_open(&f.turn, &options, error) && make_job(&f, a->prompt, error) &&
              run_job(&f, c, keep_alive, error);
    if (f.job.news >= 0) platform_close_socket(f.job.news);
    free(f.job.tokens);
    turn_close(&f.turn);
    free_parts(a);
    buffer_free(&a->out);
    logprobs_free(&scores);
    a->logprobs = NULL;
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

void answer_write_bytes(buffer *out, const char *bytes, size_t size) {
    buffer_add_string(out, "[");
    for (size_t i = 0; i < size; i++) buffer_format(out, i ? ",%d" : "%d", (unsigned char)bytes[i]);
    buffer_add_string(out, "]");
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

void answer_write_progress(answer *a) {
    const job_report *r = &a->report;
    double seconds = (r->first_token > 0 ? r->first_token : seconds_now()) - r->started;
    buffer_format(
        &a->out,
        ",\"prompt_progress\":{\"total\":%d,\"cache\":%d,\"processed\":%d,\"time_ms\":%.0f}",
        a->prompt->tokens.count, r->n_reused, r->n_read, seconds * 1e3);
}
