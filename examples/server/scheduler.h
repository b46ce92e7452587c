// scheduler.h: runs the jobs of many threads on one, so that they share each pass over the weights.
#ifndef SCHEDULER_H
#define SCHEDULER_H

#include "chat/prompt/tokens.h"

typedef struct scheduler scheduler;

typedef enum job_state {
    JOB_QUEUED,
    JOB_STARTED,
    JOB_STOPPED, // by the model: the last token is a stop token
    JOB_AT_LIMIT,
    JOB_FAILED,
} job_state;

typedef struct job_report {
    job_state state;
    int n_generated;
    int n_reused, n_matched, n_known; // of the prompt; the last two as in infer_session_info
    bool is_prepared;                 // those three are known
    int n_read;                       // of the prompt so far, with those that were reused
    int n_drafted, n_accepted;
    double started, first_token, last_token; // on the clock of seconds_now
    infer_error error;
} job_report;

// The caller owns it, and sets the first group of fields.
typedef struct job {
    token_list prompt;
    int marks[INFER_MAX_MARKS], n_marks;
    infer_sampler_options sampling;
    int n_max;                 // tokens to generate; with 0, the prompt is only read
    infer_token *tokens;       // room for them; those that a report counts may be read
    int news;                  // an event, which is set when the report changes
    struct logprobs *logprobs; // gets a row for each token; may be NULL

    job_report report; // these are the scheduler's
    bool is_withdrawn;
    struct job *next;
} job;

typedef enum work_count {
    WORK_REUSED, // tokens of prompts, as is the next
    WORK_READ,
    WORK_READING_SECONDS,
    WORK_GENERATED,
    WORK_TIMED, // those but the first of each reply, which comes of the prompt's last step
    WORK_WRITING_SECONDS,
    WORK_DRAFTS,
    WORK_DRAFTED, // tokens in those
    WORK_ACCEPTED,
    WORK_ACCEPTED_AT, // the first of a count for each position in a draft
    N_WORK_COUNTS = WORK_ACCEPTED_AT + INFER_MAX_DRAFT,
} work_count;

// What was done for one job, or for many. No count ever falls.
typedef struct work_tally {
    double counts[N_WORK_COUNTS];
} work_tally;

// A slot's job, or else its last one.
typedef struct slot_status {
    uint64_t job_number; // from 1, over all slots; 0: it has had none
    bool is_busy;
    int n_prompt, n_max;
    infer_sampler_options sampling; // what it points to may be gone
    work_tally work;
} slot_status;

typedef struct scheduler_status {
    work_tally work, recent;   // since the start, and since the last measurement
    double n_steps, n_stepped; // the second counts each job in each step
    int n_longest;             // tokens of one job
    double n_held;             // tokens, in all the sessions
    int n_running, n_waiting;
} scheduler_status;

typedef struct scheduler_options {
    int max_queue;      // jobs that may wait
    bool saves_prompts; // conversations go to the model's prompt folder in a pause and at the end
    double save_after;  // the seconds without work that make a pause
    infer_log_hook *log;
    void *user;
} scheduler_options;

// Runs as many jobs at once as the model has sessions.
scheduler *scheduler_new(infer_model *model, const scheduler_options *options, infer_error *error);
void scheduler_free(scheduler *s); // accepts NULL

// Works until it is stopped, and then fails every job. False means that prompts were not saved.
bool scheduler_run(scheduler *s, infer_error *error);

// The rest may be called from any thread.

void scheduler_stop(scheduler *s);

// False while a worker or the GPU is down. It never waits for a step or for a worker.
bool scheduler_is_healthy(scheduler *s, infer_error *cause);

// Nor do these.
slot_status scheduler_describe_slot(scheduler *s, int index);
scheduler_status scheduler_measure(scheduler *s);

// Fails if the queue is full. Otherwise the job must be withdrawn before it is freed.
bool scheduler_submit(scheduler *s, job *j, infer_error *error);
void scheduler_report(scheduler *s, const job *j, job_report *report);

// A request for embeddings or scores is no job, since it runs on its own thread. It still takes a
// place in the queue, which may be full, and counts in the status.
bool scheduler_begin_search(scheduler *s, infer_error *error);
void scheduler_end_search(scheduler *s, size_t n_tokens, double seconds);
bool scheduler_is_stopping(scheduler *s);

// Waits for the work to stop, which takes one batch at most. What was computed is kept.
void scheduler_withdraw(scheduler *s, job *j);

#endif
