// scheduler.c: gives jobs to sessions, steps the sessions together and samples their tokens.
// The lock guards the queue and what jobs share with their owners. It is never held during a step.
#include "server/scheduler.h"

#include "common/embedding.h"
#include "platform/platform.h"
#include "server/logprobs.h"

#include <limits.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum {
    SHARED_PROMPT_TOKENS = 128, // in a step that others' replies wait for
    WORTH_COPYING = 256,        // tokens that one session has and another needs
    CHECK_MILLISECONDS = 500,   // between checks of the workers, while there is no work
    SLOW_CHECK_SECONDS = 2,     // a check that lasts longer is connecting to a worker again
};

typedef struct slot {
    scheduler *scheduler;
    infer_session *session;
    job *job;               // NULL: it is free. Changed only under the lock.
    infer_sampler *sampler; // NULL until the session has the job's prompt
    job_report report;
    int n_read_before;              // of the prompt, when the step began
    uint64_t n_drafted, n_accepted; // before this job
    double last_used;
    work_tally work;    // for the job
    int draft_position; // of the next token that may be accepted
    slot_status status; // changed only under the lock
} slot;

struct scheduler {
    infer_model *model;
    scheduler_options options;
    int n_slots, n_places; // the second counts those in the queue too
    slot *slots;
    infer_session **stepping;
    float *logits; // a copy, for logprobs
    bool has_unsaved;
    int first_slot; // in the next step

    pthread_mutex_t lock;
    pthread_cond_t changed;
    job *queue;
    int n_jobs, n_running, n_searches;
    bool is_stopping;
    infer_error fault;    // why a worker or the GPU is down; INFER_OK: none is
    double check_started; // 0: no check is under way
    uint64_t n_admitted;
    scheduler_status status; // only its work, its steps and n_longest are kept up to date
};

// ---- What other threads call

// The caller has the lock.
static bool has_place(const scheduler *s, infer_error *error) {
    const int n_taken = s->n_jobs + s->n_searches;
    if (s->is_stopping) return FAILURE(error, INFER_ERROR_CANCELLED, "the server is stopping");
    return n_taken < s->n_places ||
           FAILURE(error, INFER_ERROR_MEMORY,
                   "the server is busy with %d requests; see --max-queue", n_taken);
}

bool scheduler_submit(scheduler *s, job *j, infer_error *error) {
    pthread_mutex_lock(&s->lock);
    bool ok = has_place(s, error);
    if (ok) {
        job **last = &s->queue;
        while (*last) last = &(*last)->next;
        *last = j;
        s->n_jobs++;
        pthread_cond_broadcast(&s->changed);
    }
    pthread_mutex_unlock(&s->lock);
    return ok;
}

void scheduler_report(scheduler *s, const job *j, job_report *report) {
    pthread_mutex_lock(&s->lock);
    *report = j->report;
    pthread_mutex_unlock(&s->lock);
}

void scheduler_withdraw(scheduler *s, job *j) {
    pthread_mutex_lock(&s->lock);
    j->is_withdrawn = true;
    for (job **link = &s->queue; *link; link = &(*link)->next) {
        if (*link != j) continue;
        *link = j->next;
        j->report.state = JOB_FAILED;
        s->n_jobs--;
        break;
    }
    while (j->report.state <= JOB_STARTED) pthread_cond_wait(&s->changed, &s->lock);
    pthread_mutex_unlock(&s->lock);
}

bool scheduler_begin_search(scheduler *s, infer_error *error) {
    pthread_mutex_lock(&s->lock);
    bool ok = has_place(s, error);
    s->n_searches += ok;
    pthread_mutex_unlock(&s->lock);
    return ok;
}

static void count_reading(work_tally *work, size_t n_tokens, double seconds) {
    work->counts[WORK_READ] += (double)n_tokens;
    work->counts[WORK_READING_SECONDS] += seconds;
}

void scheduler_end_search(scheduler *s, size_t n_tokens, double seconds) {
    pthread_mutex_lock(&s->lock);
    s->n_searches--;
    count_reading(&s->status.work, n_tokens, seconds);
    count_reading(&s->status.recent, n_tokens, seconds);
    pthread_mutex_unlock(&s->lock);
}

bool scheduler_is_stopping(scheduler *s) {
    pthread_mutex_lock(&s->lock);
    bool is_stopping = s->is_stopping;
    pthread_mutex_unlock(&s->lock);
    return is_stopping;
}

void scheduler_stop(scheduler *s) {
    pthread_mutex_lock(&s->lock);
    s->is_stopping = true;
    pthread_cond_broadcast(&s->changed);
    pthread_mutex_unlock(&s->lock);
}

bool scheduler_is_healthy(scheduler *s, infer_error *cause) {
    pthread_mutex_lock(&s->lock);
    *cause = s->fault;
    bool is_slow = s->check_started > 0 && seconds_now() - s->check_started > SLOW_CHECK_SECONDS;
    pthread_mutex_unlock(&s->lock);
    return cause->code == INFER_OK &&
           (!is_slow || FAILURE(cause, INFER_ERROR_NETWORK, "waiting for it to start again"));
}

slot_status scheduler_describe_slot(scheduler *s, int index) {
    pthread_mutex_lock(&s->lock);
    slot_status status = s->slots[index].status;
    status.is_busy |= index < s->n_searches;
    pthread_mutex_unlock(&s->lock);
    return status;
}

static int count_held(const slot_status *status) {
    const double *work = status->work.counts;
    return (int)(work[WORK_REUSED] + work[WORK_READ] + work[WORK_GENERATED]);
}

scheduler_status scheduler_measure(scheduler *s) {
    pthread_mutex_lock(&s->lock);
    scheduler_status status = s->status;
    status.n_running = s->n_running + s->n_searches;
    status.n_waiting = s->n_jobs - s->n_running;
    for (int i = 0; i < s->n_slots; i++) status.n_held += count_held(&s->slots[i].status);
    s->status.recent = (work_tally){0};
    pthread_mutex_unlock(&s->lock);
    return status;
}

// ---- Workers

static void say(const scheduler *s, infer_log_level level, const char *news, const char *cause) {
    char line[sizeof s->fault.message + 64];
    snprintf(line, sizeof line, "%s%s", news, cause);
    s->options.log(s->options.user, level, line);
}

// NULL means that all is well. Only a change is logged.
static void set_fault(scheduler *s, const infer_error *cause) {
    bool was_down = s->fault.code != INFER_OK;
    if (cause && !was_down) say(s, INFER_LOG_WARNING, "the model cannot run: ", cause->message);
    if (!cause && was_down) say(s, INFER_LOG_NOTICE, "the model can run again", "");
    pthread_mutex_lock(&s->lock);
    s->fault = cause ? *cause : (infer_error){0};
    s->check_started = 0;
    pthread_mutex_unlock(&s->lock);
}

static bool check_workers(scheduler *s, infer_error *error) {
    pthread_mutex_lock(&s->lock);
    s->check_started = s->n_searches ? 0 : seconds_now(); // it may wait for a search's long step
    pthread_mutex_unlock(&s->lock);
    bool ok = infer_model_reconnect(s->model, error);
    set_fault(s, ok ? NULL : error);
    return ok;
}

// ---- One job

static void update_work(slot *at) {
    const job_report *r = &at->report;
    double *work = at->work.counts;
    work[WORK_REUSED] = fmax(r->n_reused, 0);
    work[WORK_READ] = r->is_prepared ? r->n_read - r->n_reused : 0;
    work[WORK_READING_SECONDS] = (r->first_token > 0 ? r->first_token : seconds_now()) - r->started;
    work[WORK_GENERATED] = r->n_generated;
    work[WORK_TIMED] = r->n_generated - 1;
    work[WORK_WRITING_SECONDS] = r->last_token - r->first_token;
    work[WORK_DRAFTED] = r->n_drafted;
    work[WORK_ACCEPTED] = r->n_accepted;
}

// Adds what is new in the slot's work to all that other threads see. The caller has the lock.
static void show_work(scheduler *s, slot *at) {
    for (int i = 0; i < N_WORK_COUNTS; i++) {
        double more = fmax(at->work.counts[i] - at->status.work.counts[i], 0);
        at->status.work.counts[i] += more;
        s->status.work.counts[i] += more;
        s->status.recent.counts[i] += more;
    }
    int n_held = count_held(&at->status);
    if (n_held > s->status.n_longest) s->status.n_longest = n_held;
}

// Shows the slot's report to the job's owner, who may free a job that has ended.
static void publish(scheduler *s, slot *at) {
    bool has_ended = at->report.state > JOB_STARTED;
    if (has_ended) {
        infer_sampler_free(at->sampler);
        at->sampler = NULL;
        at->last_used = seconds_now();
    }
    update_work(at);
    pthread_mutex_lock(&s->lock);
    show_work(s, at);
    at->status.is_busy = !has_ended;
    at->job->report = at->report;
    platform_set_event(at->job->news);
    if (has_ended) {
        at->job = NULL;
        s->n_jobs--;
        s->n_running--;
        pthread_cond_broadcast(&s->changed);
    }
    pthread_mutex_unlock(&s->lock);
}

static void fail(scheduler *s, slot *at, const infer_error *cause) {
    at->report.state = JOB_FAILED;
    at->report.error = *cause;
    publish(s, at);
}

static bool begin(scheduler *s, slot *at, infer_error *error) {
    const job *j = at->job;
    job_report *r = &at->report;
    r->n_reused = infer_session_prepare(at->session, j->prompt.ids, j->prompt.count, j->marks,
                                        j->n_marks, error);
    if (r->n_reused < 0) return false;
    const infer_session_info *info = infer_session_describe(at->session);
    r->is_prepared = true;
    r->n_read = r->n_reused;
    r->n_matched = info->n_matched;
    r->n_known = info->n_known;
    at->n_drafted = info->n_drafted;
    at->n_accepted = info->n_accepted;
    at->sampler = infer_sampler_new(s->model, &j->sampling, error);
    return at->sampler != NULL;
}

// The progress hook. It is called on the scheduler's thread, in the middle of a step.
static void report_progress(void *user, uint64_t done, uint64_t total) {
    slot *at = user;
    if (!at->job || at->report.n_generated) return;
    // A session that has lost its state has more to do than was pending, and starts further back.
    int n_prompt = at->job->prompt.count, n_pending = n_prompt - at->n_read_before;
    int n_read =
        (total > (uint64_t)n_pending ? n_prompt - (int)total : at->n_read_before) + (int)done;
    if (n_read <= at->report.n_read) return;
    at->report.n_read = n_read;
    publish(at->scheduler, at);
}

// The logits are at hand, since no token is pending, but are valid only until one is picked.
static infer_token generate(scheduler *s, slot *at, infer_error *error) {
    logprobs *wanted = at->job->logprobs;
    if (!wanted) return infer_session_generate(at->session, at->sampler, error);
    const float *logits = infer_session_logits(at->session, error);
    if (!logits) return -1;
    memcpy(s->logits, logits, (size_t)infer_model_describe(s->model)->n_vocab * sizeof *logits);
    infer_token token = infer_session_generate(at->session, at->sampler, error);
    return token >= 0 && logprobs_add(wanted, s->logits, token, error) ? token : -1;
}

// Notes whether the last token came with a new draft, and whether it was in the draft.
static void count_drafts(slot *at) {
    job_report *r = &at->report;
    const infer_session_info *info = infer_session_describe(at->session);
    int n_drafted = (int)(info->n_drafted - at->n_drafted);
    int n_accepted = (int)(info->n_accepted - at->n_accepted);
    if (n_drafted > r->n_drafted) {
        at->work.counts[WORK_DRAFTS]++;
        at->draft_position = 0;
    }
    if (n_accepted > r->n_accepted && at->draft_position < INFER_MAX_DRAFT)
        at->work.counts[WORK_ACCEPTED_AT + at->draft_position++]++;
    r->n_drafted = n_drafted;
    r->n_accepted = n_accepted;
}

// Takes the tokens that need no further step.
static void sample(scheduler *s, slot *at) {
    job_report *r = &at->report;
    while (at->job && infer_session_describe(at->session)->n_pending == 0) {
        r->n_read = at->job->prompt.count;
        if (at->job->n_max == 0) {
            r->first_token = r->last_token = seconds_now();
            r->state = JOB_AT_LIMIT;
            publish(s, at);
            return;
        }
        infer_token token = generate(s, at, &r->error);
        count_drafts(at);
        r->last_token = seconds_now();
        if (!r->n_generated) r->first_token = r->last_token;
        if (token >= 0) at->job->tokens[r->n_generated++] = token;
        r->state = token < 0                                               ? JOB_FAILED
                   : infer_token_flags(s->model, token) & INFER_TOKEN_STOP ? JOB_STOPPED
                   : r->n_generated == at->job->n_max                      ? JOB_AT_LIMIT
                                                                           : JOB_STARTED;
        publish(s, at);
    }
}

// ---- Choosing a session

// How much of the prompt the slot's session has, and how long its history is.
static int count_shared(const slot *at, const token_list *prompt, int *n_history) {
    const infer_token *history = infer_session_tokens(at->session, n_history);
    int n = 0;
    while (n < *n_history && n < prompt->count && history[n] == prompt->ids[n]) n++;
    return n;
}

// A conversation goes on in its own session, and a new one takes the session used longest ago.
static slot *choose_slot(scheduler *s, const token_list *prompt) {
    slot *chosen = s->slots, *nearest = s->slots;
    int best_score = -1, n_chosen = 0, n_nearest = 0;
    for (slot *at = s->slots; at < s->slots + s->n_slots; at++) {
        int n_history, n_shared = count_shared(at, prompt, &n_history);
        int score = 2 * n_shared >= n_history ? n_shared : 0;
        if (n_shared > n_nearest) {
            nearest = at;
            n_nearest = n_shared;
        }
        if (at->job || score < best_score) continue;
        if (score == best_score && at->last_used >= chosen->last_used) continue;
        chosen = at;
        best_score = score;
        n_chosen = n_shared;
    }
    // Sub-agents start with the same system text, which then need not be read again.
    if (n_nearest >= n_chosen + WORTH_COPYING) infer_session_remember(nearest->session, NULL);
    return chosen;
}

static bool can_admit(const scheduler *s) { return s->queue && s->n_running < s->n_slots; }

static void admit(scheduler *s) {
    pthread_mutex_lock(&s->lock);
    while (can_admit(s)) {
        job *j = s->queue;
        s->queue = j->next;
        s->n_running++;
        pthread_mutex_unlock(&s->lock);
        slot *at = choose_slot(s, &j->prompt);
        at->report = (job_report){JOB_STARTED, .started = seconds_now()}; // it may never begin
        at->work = (work_tally){0};
        pthread_mutex_lock(&s->lock);
        at->job = j;
        at->status = (slot_status){++s->n_admitted, true, j->prompt.count, j->n_max,
                                   .sampling = j->sampling};
        s->has_unsaved = s->options.saves_prompts;
    }
    pthread_mutex_unlock(&s->lock);
}

// ---- Steps

// The cancel hook: between batches, a long prompt gives way to whatever has changed.
static bool has_news(void *user) {
    scheduler *s = ((slot *)user)->scheduler;
    pthread_mutex_lock(&s->lock);
    bool found = s->is_stopping || can_admit(s);
    for (const slot *at = s->slots; at < s->slots + s->n_slots; at++)
        found |= at->job && at->job->is_withdrawn;
    pthread_mutex_unlock(&s->lock);
    return found;
}

static void drop_withdrawn(scheduler *s) {
    for (slot *at = s->slots; at < s->slots + s->n_slots; at++) {
        pthread_mutex_lock(&s->lock);
        bool is_withdrawn = at->job && at->job->is_withdrawn;
        pthread_mutex_unlock(&s->lock);
        if (is_withdrawn) fail(s, at, &(infer_error){INFER_ERROR_CANCELLED, "withdrawn"});
    }
}

static bool step(scheduler *s, infer_error *error) {
    int n_stepping = 0;
    bool is_replying = false;
    for (int i = 0; i < s->n_slots; i++) {
        slot *at = &s->slots[(s->first_slot + i) % s->n_slots];
        if (at->job && !at->sampler) {
            if (!begin(s, at, error)) return false;
            publish(s, at);
        }
        sample(s, at);
        if (!at->job) continue;
        at->n_read_before = at->job->prompt.count - infer_session_describe(at->session)->n_pending;
        s->stepping[n_stepping++] = at->session;
        is_replying |= at->report.n_generated > 0;
    }
    s->first_slot = (s->first_slot + 1) % s->n_slots;
    pthread_mutex_lock(&s->lock);
    s->status.n_steps += n_stepping > 0;
    s->status.n_stepped += n_stepping;
    pthread_mutex_unlock(&s->lock);
    // A prompt that is alone goes in one call, which keeps every machine of a split busy.
    int max_tokens = is_replying       ? SHARED_PROMPT_TOKENS
                     : n_stepping == 1 ? INT_MAX
                                       : infer_model_describe(s->model)->n_batch;
    return !n_stepping || infer_advance(s->stepping, n_stepping, max_tokens, error) ||
           error->code == INFER_ERROR_CANCELLED;
}

static void fail_running(scheduler *s, const infer_error *cause) {
    for (slot *at = s->slots; at < s->slots + s->n_slots; at++)
        if (at->job) fail(s, at, cause);
}

// A worker that was restarted during a pause fails the next step, and no job need suffer for that.
static bool step_after_pause(scheduler *s, infer_error *error) {
    if (step(s, error)) return true;
    if (error->code != INFER_ERROR_NETWORK) return false;
    for (slot *at = s->slots; at < s->slots + s->n_slots; at++) {
        if (!at->job || at->report.n_generated) continue;
        infer_sampler_free(at->sampler);
        at->sampler = NULL;
    }
    return step(s, error);
}

// After a failure the conversations are still unsaved, so the next save tries again.
static bool save_prompts(scheduler *s, infer_error *error) {
    if (!s->has_unsaved) return true;
    bool ok = true;
    for (int i = 0; i < s->n_slots; i++) ok &= infer_session_remember(s->slots[i].session, error);
    ok &= infer_model_save_prompts(s->model, error);
    if (!ok) failure_prefix(error, "the conversations were not all saved");
    s->has_unsaved = !ok;
    return ok;
}

// Returns true if there is still nothing to do after a short wait.
static bool stays_idle(scheduler *s) {
    struct timespec due;
    clock_gettime(CLOCK_REALTIME, &due);
    long nanoseconds = due.tv_nsec + CHECK_MILLISECONDS * 1000000L;
    due = (struct timespec){due.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
    pthread_mutex_lock(&s->lock);
    if (!s->is_stopping && !s->n_jobs) pthread_cond_timedwait(&s->changed, &s->lock, &due);
    bool is_idle = !s->is_stopping && !s->n_jobs;
    pthread_mutex_unlock(&s->lock);
    return is_idle;
}

// Returns false once the scheduler is stopped.
static bool await_work(scheduler *s) {
    for (double save_at = seconds_now() + s->options.save_after; stays_idle(s);) {
        infer_error cause;
        check_workers(s, &cause);
        if (seconds_now() < save_at) continue;
        if (!save_prompts(s, &cause)) say(s, INFER_LOG_WARNING, "", cause.message);
        save_at = INFINITY;
    }
    return !scheduler_is_stopping(s);
}

bool scheduler_run(scheduler *s, infer_error *error) {
    while (await_work(s)) {
        bool has_paused = !s->n_running;
        infer_error cause;
        drop_withdrawn(s);
        admit(s);
        bool can_run = s->fault.code == INFER_OK || check_workers(s, &cause);
        if (can_run && (has_paused ? step_after_pause(s, &cause) : step(s, &cause))) continue;
        if (cause.code == INFER_ERROR_NETWORK) set_fault(s, &cause);
        fail_running(s, &cause);
    }
    const infer_error stopping = {INFER_ERROR_CANCELLED, "the server is stopping"};
    fail_running(s, &stopping);
    pthread_mutex_lock(&s->lock);
    for (job *j = s->queue; j; j = j->next) {
        j->report = (job_report){JOB_FAILED, .error = stopping};
        platform_set_event(j->news);
    }
    s->queue = NULL;
    pthread_mutex_unlock(&s->lock);
    return save_prompts(s, error);
}

// ---- Making one

scheduler *scheduler_new(infer_model *model, const scheduler_options *options, infer_error *error) {
    int n_slots = infer_model_describe(model)->n_sessions;
    size_t n_vocab = (size_t)infer_model_describe(model)->n_vocab;
    scheduler *s = malloc(sizeof *s);
    if (s)
        *s = (scheduler){.model = model,
                         .options = *options,
                         .n_places = n_slots + options->max_queue,
                         .slots = calloc((size_t)n_slots, sizeof(slot)),
                         .stepping = (infer_session **)calloc((size_t)n_slots, sizeof(void *)),
                         .logits = malloc(n_vocab * sizeof(float)),
                         .lock = PTHREAD_MUTEX_INITIALIZER,
                         .changed = PTHREAD_COND_INITIALIZER};
    bool ok = (s && s->slots && s->stepping && s->logits) || FAILURE_MEMORY(error);
    for (; ok && s->n_slots < n_slots; s->n_slots++) {
        slot *at = &s->slots[s->n_slots];
        infer_session_options hooks = {.user = at, .progress = report_progress, .cancel = has_news};
        at->scheduler = s;
        if (purpose_of(model) != PURPOSE_GENERATE) continue; // it gets no jobs
        at->session = infer_session_new(model, &hooks, error);
        ok = at->session != NULL;
    }
    if (!ok) scheduler_free(s);
    return ok ? s : NULL;
}

void scheduler_free(scheduler *s) {
    if (!s) return;
    for (int i = 0; i < s->n_slots; i++) infer_session_free(s->slots[i].session);
    free(s->slots);
    free((void *)s->stepping);
    free(s->logits);
    free(s);
}
