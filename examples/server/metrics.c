// metrics.c: the body of /metrics. The names are llama.cpp's, so that its dashboards work.
#include "server/scheduler.h"
#include "server/status.h"

static void open_metric(buffer *out, const char *name, const char *type, const char *help) {
    buffer_format(out, "# HELP llamacpp:%s %s\n# TYPE llamacpp:%s %s\n", name, help, name, type);
}

static void write_counters(buffer *out, const work_tally *work) {
    static const struct {
        work_count count;
        const char *name, *help;
    } counters[] = {
        {WORK_READ, "prompt_tokens_total", "Prompt tokens that were evaluated"},
        {WORK_REUSED, "prompt_tokens_cached_total", "Prompt tokens that were reused"},
        {WORK_READING_SECONDS, "prompt_seconds_total", "Time that requests spent in prefill"},
        {WORK_GENERATED, "tokens_predicted_total", "Tokens that were generated"},
        {WORK_WRITING_SECONDS, "tokens_predicted_seconds_total",
         "Time that requests spent in decode"},
        {WORK_DRAFTED, "spec_decode_num_draft_tokens_total", "Tokens that were drafted"},
        {WORK_ACCEPTED, "spec_decode_num_accepted_tokens_total", "Drafted tokens that were right"},
        {WORK_DRAFTS, "spec_decode_num_drafts_total", "Drafts that were verified"},
    };
    for (size_t i = 0; i < LENGTH_OF(counters); i++) {
        open_metric(out, counters[i].name, "counter", counters[i].help);
        buffer_format(out, "llamacpp:%s %.15g\n", counters[i].name,
                      work->counts[counters[i].count]);
    }
    const char *by_position = "spec_decode_num_accepted_tokens_per_pos_total";
    open_metric(out, by_position, "counter", "Drafted tokens that were right, by their position");
    for (int i = 0; i < INFER_MAX_DRAFT && work->counts[WORK_ACCEPTED_AT + i] > 0; i++)
        buffer_format(out, "llamacpp:%s{position=\"%d\"} %.15g\n", by_position, i,
                      work->counts[WORK_ACCEPTED_AT + i]);
}

static double ratio(double part, double whole) { return whole > 0 ? part / whole : 0; }

void status_write_metrics(buffer *out, const service *s) {
    const infer_model_info *info = infer_model_describe(s->model);
    const scheduler_status now = scheduler_measure(s->scheduler);
    const double *recent = now.recent.counts;
    const struct {
        const char *name, *type, *help;
        double value;
    } others[] = {
        {"n_decode_total", "counter", "Steps of the scheduler", now.n_steps},
        {"n_tokens_max", "counter", "The longest prompt and reply so far", now.n_longest},
        {"prompt_tokens_seconds", "gauge", "A request's prefill rate since the last scrape",
         ratio(recent[WORK_READ], recent[WORK_READING_SECONDS])},
        {"predicted_tokens_seconds", "gauge", "A request's decode rate since the last scrape",
         ratio(recent[WORK_TIMED], recent[WORK_WRITING_SECONDS])},
        {"requests_processing", "gauge", "Requests that have a slot", now.n_running},
        {"requests_deferred", "gauge", "Requests that wait for a slot", now.n_waiting},
        {"n_busy_slots_per_decode", "gauge", "Requests in a step, on average",
         ratio(now.n_stepped, now.n_steps)},
        {"kv_cache_tokens", "gauge", "Tokens that the slots hold", now.n_held},
        {"kv_cache_usage_ratio", "gauge", "The part of the slots' contexts that they fill",
         ratio(now.n_held, (double)info->n_ctx * info->n_sessions)},
    };
    write_counters(out, &now.work);
    for (size_t i = 0; i < LENGTH_OF(others); i++) {
        open_metric(out, others[i].name, others[i].type, others[i].help);
        buffer_format(out, "llamacpp:%s %.15g\n", others[i].name, others[i].value);
    }
}
