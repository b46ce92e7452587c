// Keys, strangers, and workers and links that fail.
#include "workers.h"

#include "cluster/all_reduce.h"
#include "cluster/listener.h"
#include "failing_allocator.h"

#define MODEL "models/bundled.gguf"
#define TIMEOUT 0.5

static bool by_tensors; // the tests of faults run for both splits

static infer_model_options split_with(const char *workers) {
    return by_tensors ? tensor_halves(workers) : halves(workers);
}

// The one whose bits a split must have. For tensors that takes workers, which `*spare` gets.
static infer_model *open_reference(int n_machines, worker_set **spare) {
    *spare = worker_set_start((infer_worker_options){0});
    return model_open(MODEL, by_tensors ? worker_set_options(*spare, n_machines)
                                        : (infer_model_options){.n_threads = 1});
}

// RFC 4231's cases, but for the fifth, which is about truncation.
static void test_hmac(void) {
    static const struct {
        const char *key, *data; // a single byte is repeated
        size_t head_dim, data_size;
        const char *mac;
    } cases[] = {
        {"\x0b", "Hi There", 20, 8,
         "b0344c61d8db38535ca8afceaf0bf12b881dc200c9833da726e9376c2e32cff7"},
        {"Jefe", "what do ya want for nothing?", 4, 28,
         "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843"},
        {"\xaa", "\xdd", 20, 50,
         "773ea91e36800e46854db8ebd09181a72959098b3ef8c122d9635514ced565fe"},
        {"\1\2\3\4\5\6\7\10\11\12\13\14\15\16\17\20\21\22\23\24\25\26\27\30\31", "\xcd", 25, 50,
         "82558a389a443c0ea4cc819899f2083a85f0faa3e578f8077a2e3ff46729665b"},
        {"\xaa", "Test Using Larger Than Block-Size Key - Hash Key First", 131, 54,
         "60e431591ee0b67f0d8a26aacbf5b77f8e0bc6213728c5140546040f0ee37f54"},
        {"\xaa",
         "This is a test using a larger than block-size key and a larger than block-size data. The "
         "key needs to be hashed before being used by the HMAC algorithm.",
         131, 152, "9b09ffa71b942fcb27635fbcd5b0e944bfdc63644f0713938a7f51535c3a35e2"},
        // From Python's hmac: the lengths around which the padding takes a second block.
        {"k", "d", 64, 55, "dda040c9378a184dbf9cd16b752d27758ac398b6c38ee547bf730a19ef946c6c"},
        {"k", "d", 65, 56, "c0e1e8e3aab74b40b0580ba57400ab53cf1533c861171b387d978f4bd674e829"},
        {"k", "d", 0, 64, "94db6723ed5cb499d78326c99f3b88e8d314b4893f05fb7629a1127429d99de3"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        char key[160], data[160], hex[2 * SHA256_BYTES + 1];
        uint8_t mac[SHA256_BYTES];
        for (size_t at = 0; at < sizeof key; at++) {
            key[at] = cases[i].key[at % strlen(cases[i].key)];
            data[at] = cases[i].data[at % strlen(cases[i].data)];
        }
        hash_hmac(mac, (text){key, cases[i].head_dim}, (text){data, cases[i].data_size});
        for (size_t at = 0; at < sizeof mac; at++) snprintf(hex + 2 * at, 3, "%02x", mac[at]);
        CHECK(strcmp(hex, cases[i].mac) == 0, "case %d gave %s", i, hex);
    }
}

static void test_keys(void) {
    static const struct {
        const char *worker, *coordinator, *message;
    } cases[] = {
        {"open sesame", "open sesamE", "different keys"},
        {"open sesame", NULL, "it needs a key"},
        {NULL, "open sesame", "it has no key"},
    };
    infer_error error = {0};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        test_worker *w = worker_start((infer_worker_options){.key = cases[i].worker});
        infer_model_options o = split_with(w->address);
        o.worker_key = cases[i].coordinator;
        CHECK(!split_agrees(MODEL, o, &error) && error.code == INFER_ERROR_AUTHENTICATION &&
                  strstr(error.message, w->address) && strstr(error.message, cases[i].message),
              "%s", error.message);
        o.worker_key = cases[i].worker;
        CHECK(split_agrees(MODEL, o, &error), "then the right key: %s", error.message);
        worker_stop(w);
    }
    CHECK(!infer_worker_new(&(infer_worker_options){.address = "0.0.0.0:0"}, &error) &&
              error.code == INFER_ERROR_AUTHENTICATION,
          "%s", error.message);
}

// One end of a connection, played by the test.
typedef struct actor {
    tcp_socket socket;
    channel channel;
} actor;

static void actor_call(actor *a, const char *address) {
    if (!tcp_connect(&a->socket, address, 10, NULL)) abort();
    channel_open(&a->channel, &a->socket.transport, 20);
}

typedef struct impostor {
    tcp_socket listener;
    uint32_t version;
} impostor;

// Claims to have the key, and answers the coordinator's proof with that same proof.
static void *impersonate(void *argument) {
    impostor *self = argument;
    actor a;
    handshake h;
    uint8_t proof[SHA256_BYTES];
    while (!tcp_accept(&self->listener, &a.socket)) pause_briefly();
    channel_open(&a.channel, &a.socket.transport, 20);
    protocol_make_hello(&h.worker, "a guess", NULL);
    h.worker.version = self->version;
    if (channel_expect(&a.channel, FRAME_HELLO, &h.coordinator, sizeof h.coordinator, NULL) &&
        channel_send(&a.channel, FRAME_HELLO, &h.worker, sizeof h.worker, NULL) &&
        channel_expect(&a.channel, FRAME_PROOF, proof, sizeof proof, NULL))
        channel_send(&a.channel, FRAME_PROOF, proof, sizeof proof, NULL);
    tcp_close(&a.socket);
    return NULL;
}

static void test_the_head_checks_the_worker(void) {
    static const char *const messages[] = {"different keys",
                                           "version 3, and this machine version 2"};
    for (uint32_t i = 0; i < 2; i++) {
        impostor fake = {.version = PROTOCOL_VERSION + i};
        pthread_t thread;
        REQUIRE(tcp_bind(&fake.listener, "127.0.0.1:0", NULL) && tcp_listen(&fake.listener, NULL) &&
                    pthread_create(&thread, NULL, impersonate, &fake) == 0,
                "a listener");
        infer_model_options o = split_with(fake.listener.name);
        infer_error error = {0};
        o.worker_key = "open sesame";
        CHECK(!split_agrees(MODEL, o, &error) && strstr(error.message, messages[i]), "%s",
              error.message);
        pthread_join(thread, NULL);
        tcp_close(&fake.listener);
    }
}

// A coordinator sends one if the worker is slow to greet it.
static void test_a_heartbeat_within_the_handshake(void) {
    test_worker *w = worker_start((infer_worker_options){0});
    actor a;
    handshake h;
    uint8_t proof[SHA256_BYTES];
    infer_error error = {0};
    actor_call(&a, w->address);
    protocol_make_hello(&h.coordinator, "", NULL);
    bool ok = channel_send(&a.channel, FRAME_HELLO, &h.coordinator, sizeof h.coordinator, &error) &&
              channel_beat(&a.channel, 0) &&
              channel_expect(&a.channel, FRAME_HELLO, &h.worker, sizeof h.worker, &error);
    if (ok) protocol_prove(proof, &h, "", false);
    CHECK(ok && channel_send(&a.channel, FRAME_PROOF, proof, sizeof proof, &error) &&
              channel_expect(&a.channel, FRAME_PROOF, proof, sizeof proof, &error),
          "%s", error.message);
    tcp_close(&a.socket);
    worker_stop(w);
}

static void test_strangers_cost_only_their_connection(void) {
    test_worker *w = worker_start((infer_worker_options){0});
    actor *silent = check_alloc((size_t)2 * LISTENER_MAX_CLIENTS, sizeof *silent), a;
    for (int i = 0; i < 2 * LISTENER_MAX_CLIENTS; i++) actor_call(&silent[i], w->address);
    infer_model *model = model_open(MODEL, split_with(w->address));
    worker_set *spare = NULL;
    infer_model *alone = open_reference(2, &spare);
    infer_session *s = model_session(model);

    static const text garbage[] = {{"GET / HTTP/1.1\r\n\r\n", 18},
                                   {"\xff\xff\xff\xff\1\0\0\0", 8},
                                   {"\0\0\0\0\5\0\0\0", 8},
                                   {"\10\0\0\0\1\0\0\0INFR\1\0\0\0", 16}};
    for (int i = 0; i < COUNT_OF(garbage); i++) {
        actor_call(&a, w->address);
        transport *t = &a.socket.transport;
        t->send(t, &(infer_bytes){garbage[i].data, garbage[i].size}, 1, NULL);
        CHECK(count_reaches(&w->n_refused, i + 1), "garbage %d", i);
        tcp_close(&a.socket);
    }
    wire_hello hello = {PROTOCOL_MAGIC, .version = 7};
    actor_call(&a, w->address);
    CHECK(channel_send(&a.channel, FRAME_HELLO, &hello, 12, NULL) &&
              channel_expect(&a.channel, FRAME_HELLO, &hello, sizeof hello, NULL) &&
              hello.version == PROTOCOL_VERSION,
          "another version is told ours");
    tcp_close(&a.socket);

    infer_error error = {0};
    CHECK(!split_agrees(MODEL, split_with(w->address), &error) &&
              error.code == INFER_ERROR_NETWORK && strstr(error.message, w->address) &&
              strstr(error.message, "busy"),
          "%s", error.message);
    CHECK(infer_session_append(s, (infer_token[]){1, 2}, 2, NULL) && model_agrees(alone, s) &&
              w->n_finished == 0,
          "the first coordinator was disturbed");
    for (int i = 0; i < 2 * LISTENER_MAX_CLIENTS; i++) tcp_close(&silent[i].socket);
    free(silent);
    infer_session_free(s);
    infer_model_free(model);
    infer_model_free(alone);
    worker_set_stop(spare);
    worker_stop(w);
}

static bool names(const infer_error *error, const char *address) {
    return error->code == INFER_ERROR_NETWORK && strstr(error->message, address);
}

enum { N_PROMPT = 200, N_REPLY = 12 };

// Samples a reply. Each failure must name the relay, which is then healed. Returns how many came.
static int reply(infer_model *model, relay *r, infer_token tokens[N_PROMPT + N_REPLY]) {
    infer_session *s = model_session(model);
    infer_sampler *sampler =
        infer_sampler_new(model, &(infer_sampler_options){.temperature = 1}, NULL);
    model_random_tokens(model, &(uint64_t){1}, tokens, N_PROMPT);
    int n_failures = 0;
    for (int at = N_PROMPT - 1; at < N_PROMPT + N_REPLY && n_failures < 5;) {
        infer_error error = {0};
        if (at < N_PROMPT ? infer_session_sync(s, tokens, N_PROMPT, &error) >= 0
                          : (tokens[at] = infer_session_generate(s, sampler, &error)) >= 0) {
            at++;
            continue;
        }
        CHECK(r && names(&error, r->listener.name), "%s", error.message);
        if (r) r->fault = RELAY_SOUND;
        n_failures++;
    }
    infer_sampler_free(sampler);
    infer_session_free(s);
    return n_failures;
}

// The relay stands before the first of several workers, so the others are left with steps under
// way. In a tensor split of four, they reach that one through the relay too.
static infer_model_options through_relay(const relay *r, const worker_set *peers, int n_machines) {
    static char list[3 * TCP_NAME_BYTES];
    *list = 0;
    for (int i = 0; i < n_machines - 1; i++)
        list_append(list, sizeof list, i ? peers->workers[i]->address : r->listener.name);
    return split_with(list);
}

// What passes the relay for each token of a prompt.
static uint64_t bytes_of_a_row(const worker_set *peers, int n_machines) {
    static const infer_token tokens[N_PROMPT];
    relay *r = relay_start(peers->workers[0]->address, 0);
    infer_model *model = model_open(MODEL, through_relay(r, peers, n_machines));
    infer_session *s = model_session(model);
    uint64_t before = relay_total(r);
    CHECK(infer_session_append(s, tokens, N_PROMPT, NULL), "a prompt");
    uint64_t n_bytes = (relay_total(r) - before) / N_PROMPT;
    infer_session_free(s);
    infer_model_free(model);
    relay_stop(r);
    return n_bytes;
}

static void test_the_same_text_after_a_fault(void) {
    for (int n = by_tensors ? 2 : 3; n <= 4; n += 2) {
        infer_token expected[N_PROMPT + N_REPLY], actual[N_PROMPT + N_REPLY];
        worker_set *peers = NULL;
        infer_model *alone = open_reference(n, &peers);
        reply(alone, NULL, expected);
        infer_model_free(alone);
        const uint64_t row_bytes = by_tensors ? bytes_of_a_row(peers, n) : 1024;
        const uint64_t prompt_bytes = N_PROMPT * row_bytes, token_bytes = row_bytes + 44;
        uint64_t seed = 1;
        for (int i = 0; i < (check_full() ? 48 : 8); i += by_tensors && !check_full() ? 3 : 1) {
            relay *r = relay_start(peers->workers[0]->address, 0);
            infer_model_options o = through_relay(r, peers, n);
            o.shares = (const double[]){1, 2, 1};
            o.n_shares = by_tensors ? 0 : 3;
            o.worker_timeout = TIMEOUT;
            infer_model *model = model_open(MODEL, o);
            uint64_t at = i % 2 ? prompt_bytes + check_random(&seed) % (9 * token_bytes)
                                : 1000 + check_random(&seed) % prompt_bytes;
            relay_fail_after(r, i % 8 < 6 ? RELAY_CUT : RELAY_PARTITION, at);
            CHECK(reply(model, r, actual) > 0 && !memcmp(actual, expected, sizeof actual),
                  "%d machines, fault %d, at byte %" PRIu64, n, i, at);
            infer_model_free(model);
            relay_stop(r);
        }
        worker_set_stop(peers);
    }
}

static void test_faults_while_loading(void) {
    static const uint64_t places[] = {0, 70, 140, 300000, 527000, 700000};
    test_worker *w = worker_start((infer_worker_options){0});
    for (int i = 0; i <= COUNT_OF(places); i++) {
        relay *r = relay_start(w->address, 0);
        bool is_last = i == COUNT_OF(places);
        relay_fail_after(r, is_last ? RELAY_PARTITION : RELAY_CUT, places[i - is_last]);
        infer_model_options o = split_with(r->listener.name);
        infer_error error = {0};
        o.worker_timeout = TIMEOUT;
        CHECK(!split_agrees(MODEL, o, &error) && names(&error, r->listener.name), "%s",
              error.message);
        relay_stop(r);
        CHECK(split_agrees(MODEL, split_with(w->address), &error), "the next coordinator: %s",
              error.message);
    }
    worker_stop(w);
}

static void test_a_restart_between_calls(void) {
    test_worker *w = worker_start((infer_worker_options){0});
    char address[TCP_NAME_BYTES];
    memcpy(address, w->address, sizeof address);
    infer_model *model = model_open(MODEL, split_with(address));
    worker_set *spare = NULL;
    infer_model *alone = open_reference(2, &spare);
    infer_session *a = model_session(model), *b = model_session(model);
    infer_token tokens[40];
    infer_error error = {0};
    int n = 0;
    model_random_tokens(model, &(uint64_t){1}, tokens, 40);
    CHECK(infer_session_sync(a, tokens, 30, NULL) == 0 && infer_session_append(b, tokens, 9, NULL),
          "first");
    worker_stop(w);
    CHECK(!infer_session_append(a, tokens, 1, &error) && names(&error, address), "%s",
          error.message);
    CHECK(infer_session_tokens(a, &n) && n == 30, "the history has %d", n);
    w = worker_start((infer_worker_options){.address = address});
    CHECK(infer_session_append(a, tokens + 30, 1, NULL) && model_agrees(alone, a), "rebuilt");
    tokens[25] ^= 1;
    CHECK(infer_session_sync(a, tokens, 40, NULL) == 22, "with its checkpoint");
    worker_stop(w);
    w = worker_start((infer_worker_options){.address = address});
    CHECK(infer_session_sync(b, tokens, 20, NULL) == 0 && model_agrees(alone, b), "with no error");
    infer_session_free(a);
    infer_session_free(b);
    infer_model_free(model);
    infer_model_free(alone);
    worker_set_stop(spare);
    worker_stop(w);
}

static void dawdle(void *user, const char *worker, uint64_t done, uint64_t total) {
    (void)user, (void)worker;
    if (done == total) poll(NULL, 0, (int)(1500 * TIMEOUT));
}

static void test_slow_is_not_dead_and_gone_is(void) {
    test_worker *w = worker_start((infer_worker_options){.progress = dawdle});
    int n_idle = w->n_live;
    relay *r = relay_start(w->address, 0);
    infer_model_options o = split_with(r->listener.name);
    o.worker_timeout = TIMEOUT;
    infer_model *model = model_open(MODEL, o);
    infer_session *s = model_session(model);
    dawdle(NULL, NULL, 0, 0);
    CHECK(infer_session_append(s, (infer_token[]){1}, 1, NULL) && w->n_finished == 0, "kept alive");
    relay_fail_after(r, RELAY_PARTITION, 0);
    CHECK(count_reaches(&w->n_finished, 1) && w->n_live == n_idle, "the worker freed its state");
    infer_session_free(s);
    infer_model_free(model);
    relay_stop(r);
    worker_stop(w);
}

#ifdef __linux__
static _Atomic(const test_worker *) slow_rank; // over its next block

void true_pack(sum_group *to, const float *after, const float *before,
               size_t n) __asm__("__real_all_reduce_pack");
void slow_pack(sum_group *to, const float *after, const float *before,
               size_t n) __asm__("__wrap_all_reduce_pack");
void slow_pack(sum_group *to, const float *after, const float *before, size_t n) {
    const test_worker *w = slow_rank;
    if (w && pthread_equal(w->thread, pthread_self())) {
        slow_rank = NULL;
        dawdle(NULL, NULL, 0, 0);
    }
    true_pack(to, after, before, n);
}

static void test_workers_wait_for_a_slow_rank(void) {
    worker_set *peers = worker_set_start((infer_worker_options){0});
    infer_model_options o = worker_set_options(peers, 4);
    o.worker_timeout = TIMEOUT;
    infer_model *model = model_open(MODEL, o);
    infer_session *s = model_session(model);
    const unsigned n_starts = model->tp_group->n_starts;
    infer_error error = {0};
    slow_rank = peers->workers[2];
    CHECK(infer_session_append(s, (infer_token[]){1}, 1, &error) && !slow_rank &&
              model->tp_group->n_starts == n_starts,
          "%s", error.message);
    slow_rank = NULL;
    infer_session_free(s);
    infer_model_free(model);
    worker_set_stop(peers);
}
#endif

static void test_each_allocation_fails(void) {
    test_worker *w = worker_start((infer_worker_options){0});
    const char *path = FIXTURES "models/llama-fused-qkv.gguf";
    int stride = check_full() ? 1 : by_tensors ? 7 : 3;
    for (int on_worker = 0; on_worker < 2; on_worker++) {
        for (int nth = 0;; nth += stride) {
            failing_allocator b = {.left = on_worker ? INT_MAX : nth};
            w->fail_at = on_worker ? nth + 1 : 0;
            infer_model_options o = split_with(w->address);
            o.user = &b;
            o.allocate = failing_allocate;
            o.release = failing_release;
            infer_error error = {0};
            bool ok = split_agrees(path, o, &error),
                 was_hit = on_worker ? w->fail_at == 0 : b.left < 0;
            CHECK(b.live == 0 && (was_hit ? error.code == INFER_ERROR_MEMORY : ok && nth > 30),
                  "allocation %d of the %s: %s", nth, on_worker ? "worker" : "coordinator",
                  error.message);
            if (!was_hit) break;
        }
    }
    worker_stop(w);
}

// A client that claims a rank is checked like any other, and does not displace the coordinator.
static void test_workers_prove_the_key_to_each_other(void) {
    worker_set *peers = worker_set_start((infer_worker_options){.key = "open sesame"});
    infer_model_options o = worker_set_options(peers, 4);
    o.worker_key = "open sesame";
    infer_model *model = model_open(MODEL, o);
    infer_session *s = model_session(model);
    for (int knows = 0; knows < 2; knows++) {
        actor a;
        actor_call(&a, peers->workers[0]->address);
        CHECK(remote_handshake(&a.channel, knows ? o.worker_key : "a guess", 1, 2, true, NULL) ==
                  knows,
              "key %d", knows);
        CHECK(infer_session_append(s, (infer_token[]){1}, 1, NULL) &&
                  peers->workers[0]->n_finished == 0,
              "the split goes on");
        tcp_close(&a.socket);
    }
    infer_session_free(s);
    infer_model_free(model);
    worker_set_stop(peers);
}

#define RUN_ON_SPLIT(test) (test(), check_finish(by_tensors ? #test " by tensors" : #test))

int main(void) {
    RUN(test_hmac);
    RUN(test_the_head_checks_the_worker);
    RUN(test_a_heartbeat_within_the_handshake);
    for (int i = 0; i < 2; i++, by_tensors = true) {
        RUN_ON_SPLIT(test_the_same_text_after_a_fault);
        RUN_ON_SPLIT(test_a_restart_between_calls);
        RUN_ON_SPLIT(test_each_allocation_fails);
        RUN_ON_SPLIT(test_keys);
        if (by_tensors && !check_full()) break;
        RUN_ON_SPLIT(test_strangers_cost_only_their_connection);
        RUN_ON_SPLIT(test_faults_while_loading);
        RUN_ON_SPLIT(test_slow_is_not_dead_and_gone_is);
    }
    RUN_ON_LINUX(test_workers_wait_for_a_slow_rank, "the linker's --wrap");
    RUN(test_workers_prove_the_key_to_each_other);
    return check_summary();
}
