// Frames that are well formed, frames that break one rule, and seeded damage to both.
#include "protocol_fuzzer.h"

static infer_error play(buffer b) {
    infer_error error = fuzz_one((const uint8_t *)b.data, b.size);
    buffer_free(&b);
    return error;
}

static void test_seeds_are_read_to_their_end(void) {
    static const size_t pieces[] = {0, 1, 5};
    for (int i = 0; i < N_FUZZ_READERS * COUNT_OF(pieces); i++) {
        fuzz_reader which = i % N_FUZZ_READERS;
        buffer b = fuzz_seed(which);
        b.data[1] = (char)pieces[i / N_FUZZ_READERS];
        infer_error error = play(b);
        bool needs_key = which == FUZZ_LISTENER || which == FUZZ_GREETING_COORDINATOR;
        CHECK(needs_key ? error.code == INFER_ERROR_AUTHENTICATION
                        : !!strstr(error.message, "script is over"),
              "reader %d: %s", which, error.message);
    }
}

// The session holds 8 tokens and has 3, and a batch holds 4.
static void test_impossible_spans(void) {
    static const struct {
        const char *name;
        step_span span;
    } cases[] = {
        {"no such session", {2, 0, 1, 0, -1, false, 0, 0, 0}},
        {"before the start", {1, -1, 1, 0, -1, false, 0, 0, 0}},
        {"after a gap", {1, 4, 1, 0, -1, false, 0, 0, 0}},
        {"no rows", {1, 0, 0, 0, -1, false, 0, 0, 0}},
        {"over the batch", {1, 0, 5, 0, -1, false, 0, 0, 0}},
        {"a count that overflows", {1, 3, INT_MAX, 0, -1, false, 0, 0, 0}},
        {"more outputs than rows", {1, 3, 1, 2, -1, false, 0, 0, 0}},
        {"negative outputs", {1, 3, 1, -1, -1, false, 0, 0, 0}},
        {"a checkpoint past its rows", {1, 3, 1, 0, 1, false, 0, 0, 0}},
        {"no checkpoint to restore", {1, 3, 1, 0, -1, true, 0, 0, 0}},
        {"no row that is kept", {1, 3, 1, 0, -1, false, 1, 0, 0}},
        {"rows that were not noted", {1, 3, 1, 0, -1, false, 0, 1, 0}},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        buffer b = {0};
        buffer_add(&b, (uint8_t[]){FUZZ_LOADED_WORKER, 0}, 2);
        fuzz_add(&b, FRAME_OPEN, &(wire_open){1, 8}, sizeof(wire_open), NULL, 0);
        fuzz_add_step(&b, (step_span){1, 0, 3, 0, -1, false, 0, 0, 0});
        fuzz_add_step(&b, cases[i].span);
        infer_error error = play(b);
        CHECK(strstr(error.message, "STEP frame"), "%s: %s", cases[i].name, error.message);
    }
}

static void test_impossible_transfers(void) {
    static const struct {
        const char *name;
        state_transfer state_transfer;
    } cases[] = {
        {"no such session", {2, TRANSFER_PAGE, 0, 1, false, false}},
        {"no such kind", {1, N_TRANSFER_KINDS, 0, 1, false, false}},
        {"backwards", {1, TRANSFER_PAGE, 2, 1, false, false}},
        {"never written", {1, TRANSFER_PAGE, 0, 4, false, false}},
        {"after a gap", {1, TRANSFER_PAGE, 4, 5, true, false}},
        {"past the context", {1, TRANSFER_PAGE, 0, 9, true, false}},
        {"no checkpoint", {1, TRANSFER_CHECKPOINT, 3, 3, false, false}},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        buffer b = {0};
        buffer_add(&b, (uint8_t[]){FUZZ_LOADED_WORKER, 0}, 2);
        fuzz_add(&b, FRAME_OPEN, &(wire_open){1, 8}, sizeof(wire_open), NULL, 0);
        fuzz_add_step(&b, (step_span){1, 0, 3, 0, -1, false, 0, 0, 0});
        fuzz_add(&b, FRAME_TRANSFER, &cases[i].state_transfer, sizeof(state_transfer), NULL, 0);
        infer_error error = play(b);
        CHECK(strstr(error.message, "TRANSFER frame"), "%s: %s", cases[i].name, error.message);
    }
}

static void test_impossible_sums(void) {
    static const uint8_t zeros[sizeof(sum_group) + 1];
    static const struct {
        const char *name;
        wire_sum sum;
        size_t size;
    } cases[] = {
        {"another block", {2, 1, 0}, sizeof(sum_group)},
        {"other rows", {1, 2, 0}, sizeof(sum_group)},
        {"too long", {1, 1, 0}, sizeof(sum_group) + 1},
        {"too short", {1, 1, 0}, sizeof(sum_group) - 1},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        buffer b = {0};
        buffer_add(&b, (uint8_t[]){FUZZ_RANK, 0}, 2);
        fuzz_add(&b, FRAME_OPEN, &(wire_open){1, 8}, sizeof(wire_open), NULL, 0);
        fuzz_add_step(&b, (step_span){1, 0, 1, 1, -1, false, 0, 0, 0});
        fuzz_add(&b, FRAME_SUM, &cases[i].sum, sizeof(wire_sum), zeros, cases[i].size);
        infer_error error = play(b);
        CHECK(strstr(error.message, "SUM frame"), "%s: %s", cases[i].name, error.message);
    }
}

static void test_impossible_requests(void) {
    const wire_load shard = {1 << 24,
                             0,
                             (uint32_t)fuzz.net.n_layers,
                             16,
                             4,
                             .key_format = FORMAT_F16,
                             .value_format = FORMAT_F16,
                             .is_shard = true};
    const struct {
        frame frame;
        const void *payload;
        const char *message;
    } cases[] = {
        {{sizeof(wire_rendezvous), FRAME_RENDEZVOUS},
         &(wire_rendezvous){.rank = 0, .n_ranks = 2},
         "RENDEZVOUS frame"},
        {{sizeof(wire_rendezvous), FRAME_RENDEZVOUS},
         &(wire_rendezvous){.rank = 2, .n_ranks = 2},
         "RENDEZVOUS frame"},
        {{sizeof(wire_rendezvous), FRAME_RENDEZVOUS},
         &(wire_rendezvous){.rank = 1, .n_ranks = 5},
         "RENDEZVOUS frame"},
        {{sizeof(wire_rendezvous), FRAME_RENDEZVOUS},
         &(wire_rendezvous){.rank = 1, .n_ranks = 4},
         "has not called"},
        {{sizeof(calibration_request), FRAME_CALIBRATE},
         &(calibration_request){.n_bytes = 1 << 24},
         "CALIBRATE frame"},
        {{sizeof(calibration_request), FRAME_CALIBRATE},
         &(calibration_request){.formats = {0, 0, 999}},
         "CALIBRATE frame"},
        {{sizeof shard, FRAME_LOAD}, &shard, "2 or 4 machines, not 0"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const manifest *o = &fuzz.config.manifest;
        buffer b = {0};
        buffer_add(&b, (uint8_t[]){FUZZ_NEW_WORKER, 0}, 2);
        fuzz_add(&b, FRAME_MODEL, &(wire_model){.worker_number = 1}, sizeof(wire_model), o->bytes,
                 o->size);
        fuzz_add(&b, cases[i].frame.type, cases[i].payload, cases[i].frame.size, NULL, 0);
        infer_error error = play(b);
        CHECK(strstr(error.message, cases[i].message), "case %d: %s", i, error.message);
    }
}

static void test_damage(void) {
    uint64_t seed = 1;
    for (int i = 0; i < (check_full() ? 60000 : 3000); i++) {
        buffer b = fuzz_seed(i % N_FUZZ_READERS);
        for (int n = 1 + check_below(&seed, 3); n > 0; n--) {
            int reach = check_below(&seed, 2) ? (int)b.size : min_int((int)b.size, 64);
            b.data[1 + check_below(&seed, reach - 1)] = (char)check_random(&seed);
        }
        infer_error error = play(b);
        CHECK(error.code != INFER_OK, "input %d", i);
    }
}

// An earlier `now` makes a yield look slow.
static void test_a_slow_yield_pauses_polling(void) {
    spin_window window = {.until = INFINITY};
    const double start = thread_seconds();
    CHECK(channel_spin(&window, start - 0.004), "it polls at first");
    CHECK(!channel_spin(&window, start + 0.05), "then it sleeps");
    CHECK(channel_spin(&window, window.from), "and later it polls again");

    window.from = -INFINITY;
    channel_spin(&window, start - 3600);
    CHECK(window.from < thread_seconds() + 1, "a suspended process is not paused for long");
}

int main(void) {
    fuzz_start();
    RUN(test_seeds_are_read_to_their_end);
    RUN(test_impossible_spans);
    RUN(test_impossible_transfers);
    RUN(test_impossible_sums);
    RUN(test_impossible_requests);
    RUN(test_damage);
    RUN(test_a_slow_yield_pauses_polling);
    return check_summary();
}
