// mpi.c: a layer or tensor split over MPI, which starts the processes and can use InfiniBand and
// RoCE. Rank 0 is the coordinator, and the other ranks are its workers. Build it with `make mpi`.
//
//     mpirun -H a,b,c,d --bind-to none build/mpi model.gguf tensor "Once upon a time"
//
// A worker that has the file at the same path reads it. The others are sent their weights.
#include "infer.h"

#include <mpi.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { MAX_RANKS = 1 + INFER_MAX_WORKERS, MAX_PROMPT = 4096, MAX_REPLY = 128 };

// NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): it does not know that MPI_Test ends a request

// ---- A stream to another rank: one message at a time each way, and an empty one to end it

// MPI makes progress on a message longer than SHORT_MESSAGE_BYTES only while its sender keeps
// calling MPI.
enum { MESSAGE_BYTES = 1 << 20, SHORT_MESSAGE_BYTES = 4000 };

typedef struct mpi_stream {
    infer_transport transport;
    int peer;
    bool is_cut;    // this rank has ended the stream
    bool has_ended; // the peer has ended the stream
    MPI_Request sending, ending, receiving;
    int n_received, n_read;
    char out[MESSAGE_BYTES], in[MESSAGE_BYTES];
} mpi_stream;

static pthread_mutex_t mpi_lock = PTHREAD_MUTEX_INITIALIZER; // guards MPI and the streams

// Lets MPI make progress, and returns the events that the stream is ready for.
static int stream_poll(mpi_stream *s) {
    int has_sent = 0, has_received = 0;
    MPI_Status status;
    MPI_Test(&s->sending, &has_sent, MPI_STATUS_IGNORE);
    if (s->n_read == s->n_received && !s->has_ended) {
        if (s->receiving == MPI_REQUEST_NULL)
            MPI_Irecv(s->in, MESSAGE_BYTES, MPI_BYTE, s->peer, 0, MPI_COMM_WORLD, &s->receiving);
        MPI_Test(&s->receiving, &has_received, &status);
    }
    if (has_received) {
        MPI_Get_count(&status, MPI_BYTE, &s->n_received);
        s->n_read = 0;
        s->has_ended = s->n_received == 0;
    }
    if (s->is_cut || s->has_ended) return INFER_CAN_RECEIVE | INFER_CAN_SEND;
    return (s->n_read < s->n_received ? INFER_CAN_RECEIVE : 0) | (has_sent ? INFER_CAN_SEND : 0);
}

// Releases mpi_lock, and returns the bytes moved, or -1 if the stream has ended.
static ptrdiff_t stream_finish(const mpi_stream *s, size_t n_moved, infer_error *error) {
    bool is_over = s->is_cut || s->has_ended;
    pthread_mutex_unlock(&mpi_lock);
    if (is_over && error) *error = (infer_error){INFER_ERROR_NETWORK, "the stream has ended"};
    return is_over ? -1 : (ptrdiff_t)n_moved;
}

// The last byte of a long message is held back. The library then keeps calling to send that byte,
// which keeps MPI making progress on the rest.
static ptrdiff_t stream_send(infer_transport *t, const infer_bytes *pieces, int n_pieces,
                             infer_error *error) {
    mpi_stream *s = (mpi_stream *)t;
    size_t size = 0;
    pthread_mutex_lock(&mpi_lock);
    bool is_free = stream_poll(s) & INFER_CAN_SEND && !s->is_cut && !s->has_ended;
    for (int i = 0; is_free && i < n_pieces; i++) {
        size_t n = pieces[i].size < MESSAGE_BYTES - size ? pieces[i].size : MESSAGE_BYTES - size;
        if (n > 0) memcpy(s->out + size, pieces[i].data, n);
        size += n;
    }
    if (size > SHORT_MESSAGE_BYTES) size--;
    if (size > 0) MPI_Isend(s->out, (int)size, MPI_BYTE, s->peer, 0, MPI_COMM_WORLD, &s->sending);
    return stream_finish(s, size, error);
}

static ptrdiff_t stream_receive(infer_transport *t, void *to, size_t size, infer_error *error) {
    mpi_stream *s = (mpi_stream *)t;
    pthread_mutex_lock(&mpi_lock);
    stream_poll(s);
    size_t n_left = (size_t)(s->n_received - s->n_read), n = size < n_left ? size : n_left;
    memcpy(to, s->in + s->n_read, n);
    s->n_read += (int)n;
    return stream_finish(s, n, error);
}

static double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

// MPI has no wait with a timeout, so this polls: without a pause for a millisecond, and then every
// 100 microseconds.
static int stream_wait(infer_transport *t, int events, double seconds) {
    for (double began = seconds_now();;) {
        pthread_mutex_lock(&mpi_lock);
        int ready = stream_poll((mpi_stream *)t) & events;
        pthread_mutex_unlock(&mpi_lock);
        double waited = seconds_now() - began;
        if (ready || waited >= seconds) return ready;
        if (waited < 1e-3)
            sched_yield();
        else
            nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL);
    }
}

static void stream_cut(infer_transport *t) {
    mpi_stream *s = (mpi_stream *)t;
    pthread_mutex_lock(&mpi_lock);
    if (!s->is_cut) MPI_Isend(NULL, 0, MPI_BYTE, s->peer, 0, MPI_COMM_WORLD, &s->ending);
    s->is_cut = true;
    pthread_mutex_unlock(&mpi_lock);
}

// Ends every stream and drains it, since MPI_Finalize allows no messages in flight. The library's
// threads have exited by now.
static void streams_close(infer_transport *const *transports, int n_ranks) {
    for (bool is_open = true; is_open; sched_yield()) {
        is_open = false;
        for (int i = 0; i < n_ranks; i++) {
            mpi_stream *s = (mpi_stream *)transports[i];
            int has_sent_end = 0;
            if (!s) continue;
            stream_cut(&s->transport);
            s->n_read = s->n_received;
            stream_poll(s);
            MPI_Test(&s->ending, &has_sent_end, MPI_STATUS_IGNORE);
            is_open |= !s->has_ended || !has_sent_end || s->sending != MPI_REQUEST_NULL;
        }
    }
}

// ---- The two roles

static void run_worker(const char *path, infer_transport *const *transports, int n_ranks,
                       infer_error *error) {
    const infer_worker_options options = {.model_path = access(path, R_OK) == 0 ? path : NULL,
                                          .transports = transports,
                                          .n_transports = n_ranks};
    infer_worker *worker = infer_worker_new(&options, error);
    if (worker) infer_worker_run(worker, error);
    infer_worker_free(worker);
}

static void generate(infer_model *model, char **argv, infer_error *error) {
    const char *text = argv[3];
    infer_token prompt[MAX_PROMPT];
    int n =
        infer_tokenize(model, text, strlen(text), INFER_TOKENIZE_BOS, prompt, MAX_PROMPT, error);
    if (n > MAX_PROMPT) *error = (infer_error){INFER_ERROR_ARGUMENT, "the prompt is too long"};
    infer_session *session = error->code ? NULL : infer_session_new(model, NULL, error);
    infer_sampler *sampler = session ? infer_sampler_new(model, NULL, error) : NULL;
    bool has_prompt = sampler && infer_session_append(session, prompt, n, error);
    for (int i = 0; has_prompt && i < MAX_REPLY; i++) {
        infer_token token = infer_session_generate(session, sampler, error);
        if (token < 0 || infer_token_flags(model, token) & INFER_TOKEN_STOP) break;
        fputs(infer_token_text(model, token, NULL), stdout);
        fflush(stdout);
    }
    putchar('\n');
    infer_sampler_free(sampler);
    infer_session_free(session);
}

static void show_log(void *user, infer_log_level level, const char *line) {
    (void)user;
    if (level != INFER_LOG_INFO) fprintf(stderr, "%s\n", line);
}

typedef void model_job(infer_model *model, char **argv, infer_error *error);

// Runs `job` on rank 0 and a worker on every other rank. Returns the exit status.
static int run_rank(const char *path, const char *split, model_job *job, char **argv) {
    static mpi_stream streams[MAX_RANKS];
    int threading = 0, rank = 0, n_ranks = 0;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &threading);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &n_ranks);
    if (n_ranks > MAX_RANKS || threading < MPI_THREAD_SERIALIZED) {
        if (rank == 0) fprintf(stderr, "mpi: it needs threads, and at most %d ranks\n", MAX_RANKS);
        MPI_Finalize();
        return 2;
    }
    infer_transport *transports[MAX_RANKS] = {NULL};
    for (int i = 0; i < n_ranks; i++) {
        mpi_stream *s = &streams[i];
        s->transport = (infer_transport){
            .send = stream_send, .receive = stream_receive, .wait = stream_wait, .cut = stream_cut};
        s->peer = i;
        s->sending = s->ending = s->receiving = MPI_REQUEST_NULL;
        if (i != rank) transports[i] = &s->transport;
    }
    infer_error error = {0};
    if (rank == 0) {
        // The workers are named by rank. The list is cut after the last one.
        char names[] = "1,2,3,4,5,6,7";
        names[n_ranks > 1 ? 2 * n_ranks - 3 : 0] = 0;
        const infer_model_options options = {
            .log = show_log, .workers = names, .split = split, .transports = transports + 1};
        infer_model *model = infer_model_load(path, &options, &error);
        if (model) job(model, argv, &error);
        infer_model_free(model);
    } else {
        run_worker(path, transports, n_ranks, &error);
    }
    if (error.code) fprintf(stderr, "mpi: rank %d: %s\n", rank, error.message);
    streams_close(transports, n_ranks);
    MPI_Finalize();
    return error.code != INFER_OK;
}

// NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker)

int main(int argc, char **argv) {
    if (argc != 4) {
        fputs("usage: mpi MODEL auto|layer|tensor PROMPT\n", stderr);
        return 2;
    }
    return run_rank(argv[1], argv[2], generate, argv);
}
