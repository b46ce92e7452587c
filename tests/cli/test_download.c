// test_download.c: downloads through faults of the network, the server and the disk.
#include "disk_faults.h"
#include "hub_cases.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

// The examples of FIPS 180, with and without the CPU's instructions, in pieces of many sizes.
static void test_sha256(void) {
    static const struct {
        const char *text;
        size_t n_repeats;
        const char *hash;
    } cases[] = {
        {"", 1, "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"},
        {"abc", 1, "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"},
        {"abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq", 1,
         "248d6a61d20638b8e5c026930c3e6039a33ce45964ff2167f6ecedd419db06c1"},
        {"a", 1000000, "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0"},
    };
    for (size_t i = 0; i < 2 * LENGTH_OF(cases); i++) {
        buffer input = {0};
        for (size_t j = 0; j < cases[i / 2].n_repeats; j++)
            buffer_add_string(&input, cases[i / 2].text);
        sha256_stream hash = sha256_start();
        if (i % 2) hash.uses_instructions = false;
        for (size_t at = 0, size = 1; at < input.size; at += size, size++)
            sha256_add(&hash, input.data + at, size < input.size - at ? size : input.size - at);
        char digits[SHA256_DIGITS + 1];
        sha256_finish(hash, digits);
        CHECK(strcmp(digits, cases[i / 2].hash) == 0, "case %zu: %s", i, digits);
        buffer_free(&input);
    }
}

static void start_and_break(void) {
    reset();
    publish("m.gguf");
    mock->state.budget = FILE_BYTES / 3;
    EXPECT(refuses("o/r", "lost the connection"));
    mock->state.budget = 0;
}

static void test_resuming(void) {
    start_and_break();
    mock->state.cut = FILE_BYTES / 4;
    EXPECT(fetches("o/r", 0) && mock->state.bytes_sent == FILE_BYTES);

    start_and_break();
    mock->state.ignores_ranges = true;
    EXPECT(fetches("o/r", 0));

    start_and_break();
    mock->state.served_hash = "another"; // it changes between the listing and the download
    EXPECT(refuses("o/r", "not the file that was listed"));
    mock->state.served_hash = NULL;
    mock->contents[0][FILE_BYTES / 4] ^= 1;
    list_hash(0);
    mock->state.bytes_sent = 0;
    EXPECT(fetches("o/r", 0) && mock->state.bytes_sent == FILE_BYTES);
}

// ---- Damage

// Changes a weight. The file's time is set, since a write within one tick of the clock may keep it.
static void damage(const char *name) {
    int fd = open(cached(name).text, O_WRONLY);
    CHECK(pwrite(fd, "damage", 6, FILE_BYTES / 4) == 6 &&
              futimens(fd, (struct timespec[]){{.tv_sec = 1}, {.tv_sec = 1}}) == 0,
          "%s", name);
    close(fd);
}

// Changes a weight and puts the file's times back, until the clock has moved its change time.
static void damage_quietly(const char *name) {
    int fd = open(cached(name).text, O_WRONLY);
    struct stat before, after;
    bool ok = fstat(fd, &before) == 0;
    do {
        ok = ok && pwrite(fd, "damage", 6, FILE_BYTES / 4) == 6 &&
             futimens(fd, (struct timespec[]){before.st_atim, before.st_mtim}) == 0 &&
             fstat(fd, &after) == 0;
    } while (ok && after.st_ctim.tv_sec == before.st_ctim.tv_sec &&
             after.st_ctim.tv_nsec == before.st_ctim.tv_nsec);
    CHECK(ok, "%s", name);
    close(fd);
}

static void test_damage_on_the_way(void) {
    int first = publish_split_model("m");
    char *byte = &mock->contents[first + 2][mock->state.sizes[first + 2] - 1];
    *byte ^= 1;
    EXPECT(refuses("o/r", "m-00003-of-00003.gguf did not have the SHA-256"));
    EXPECT(disk_file_size(cached("m-00003-of-00003.gguf").text) < 0);
    EXPECT(disk_file_size(cached("m-00003-of-00003.gguf.part").text) < 0);
    *byte ^= 1;
    EXPECT(fetches("o/r", first) && holds(cached("m-00003-of-00003.gguf").text, first + 2));
}

static void test_damaged_partial_files(void) {
    start_and_break();
    damage("m.gguf.part");
    EXPECT(fetches("o/r", 0));

    reset();
    publish("m.gguf");
    mock->state.hashes[0][0] = '\0'; // with no hash to check it by, it is not resumed
    mock->state.budget = FILE_BYTES / 3;
    EXPECT(refuses("o/r", "lost the connection"));
    mock->state.budget = 0;
    damage("m.gguf.part");
    EXPECT(fetches("o/r", 0));
}

static void count_checking(void *user, const char *label, uint64_t done, uint64_t total) {
    *(int *)user += string_starts(label, "checking") && done == total;
}

static int count_files_hashed(void) {
    int count = 0;
    free(hub_fetch(&(hub_request){.spec = "o/r", .progress = count_checking, .user = &count},
                   &hub_error));
    return count;
}

static void test_damaged_cache(void) {
    publish("m.gguf");
    EXPECT(fetches("o/r", 0) && count_files_hashed() == 0);
    EXPECT(unlink(cached("m.gguf.checked").text) ==
           0); // as in a cache from before there were such marks
    mock->state.n_requests = 0;
    EXPECT(count_files_hashed() == 1);
    EXPECT(count_files_hashed() == 0 && mock->state.n_requests == 0);

    damage("m.gguf");
    EXPECT(fetches("o/r", 0));
    damage_quietly("m.gguf");
    EXPECT(fetches("o/r", 0) && holds(cached("m.gguf").text, 0));
    damage("m.gguf");
    mock->state.status = 404;
    EXPECT(refuses("o/r", "SHA-256") && disk_file_size(cached("m.gguf").text) < 0);
}

// ---- Trying again

static void test_retries(void) {
    static const struct {
        int faults[MOCK_FAULTS];
        const char *header;
        double seconds;      // of waiting, in all
        const char *message; // NULL: it succeeds
    } cases[] = {
        {{429}, "", 0.5, NULL},
        {{500, 502, 503, 504}, "", 0.5 + 1 + 2 + 4, NULL},
        {{408, MOCK_HANG_UP}, "", 0.5 + 1, NULL},
        {{503, 503}, "Retry-After: 20\r\n", 20 + 20, NULL},
        {{429}, "Retry-After: Sun, 06 Nov 1994 08:49:37 GMT\r\n", 0.5, NULL},
        {{429}, "Retry-After: -5\r\n", 0.5, NULL},
        {{429}, "RateLimit: \"resolvers\";r=0;t=90\r\n", 90, NULL},
        {{429}, "Retry-After: 86400\r\n", 0, "asks for a wait of 86400 seconds"},
        {{429}, "Retry-After: Fri, 01 Jan 2100 00:00:00 GMT\r\n", 0, "asks for a wait"},
        {{503, 503, 503, 503, 503, 503, 503}, "", 31.5, "HTTP 503 for m.gguf"},
        {{404}, "", 0, "HTTP 404"},
        {{403}, "Retry-After: 1\r\n", 0, "HTTP 403"},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        reset();
        publish("m.gguf");
        memcpy(mock->state.faults, cases[i].faults, sizeof mock->state.faults);
        snprintf(mock->state.fault_header, sizeof mock->state.fault_header, "%s", cases[i].header);
        CHECK(cases[i].message ? refuses("o/r", cases[i].message) : fetches("o/r", 0),
              "case %zu: %s", i, hub_error.message);
        CHECK(seconds_waited == cases[i].seconds, "case %zu waited %g s", i, seconds_waited);
    }
}

static void test_progress_renews_retries(void) {
    publish("m.gguf");
    mock->state.cut = FILE_BYTES / 12 + 1;
    memcpy(mock->state.faults, (int[MOCK_FAULTS]){0, 503, 503, 503, 0, 503, 503, 503},
           sizeof mock->state.faults);
    EXPECT(fetches("o/r", 0) && mock->state.bytes_sent == FILE_BYTES);
}

static void test_listing_is_retried(void) {
    publish("m-Q8_0.gguf");
    publish("m-Q6_K.gguf");
    int best = publish("m-Q4_K_M.gguf");
    mock->state.listing_fault = 503;
    EXPECT(fetches("o/r", best) && seconds_waited == 0.5);
}

// ---- Disks, processes and servers

static bool download_fails(void) { return refuses("o/r", "cannot write"); }

static void test_full_disks_and_kills(void) {
    static const size_t places[] = {0, 1000, FILE_BYTES / 2, FILE_BYTES - 1};
    for (size_t i = 0; i < N_DISK_FAULTS * LENGTH_OF(places); i++) {
        reset();
        publish("m.gguf");
        EXPECT(disk_fault_strikes(i % N_DISK_FAULTS, places[i / N_DISK_FAULTS], download_fails));
        EXPECT(disk_file_size(cached("m.gguf").text) < 0);
        EXPECT(fetches("o/r", 0));
    }
}

static void test_two_processes(void) {
    publish("m.gguf");
    mock->state.cut = FILE_BYTES / 4;
    pid_t other = fork();
    if (other == 0) _exit(!fetches("o/r", 0));
    EXPECT(fetches("o/r", 0));
    int status = 1;
    EXPECT(waitpid(other, &status, 0) == other && status == 0);
    EXPECT(mock->state.bytes_sent == FILE_BYTES);
}

static void test_token(void) {
    publish("m.gguf");
    setenv("HF_TOKEN", MOCK_TOKEN "\nheader = x", 1);
    EXPECT(refuses("o/r", "HF_TOKEN holds") && !strstr(hub_error.message, MOCK_TOKEN));
    EXPECT(mock->state.n_requests == 0);
    setenv("HF_TOKEN", MOCK_TOKEN, 1);
    EXPECT(fetches("o/r", 0));
    EXPECT(mock->state.n_tokens[MOCK_SITE] == mock->state.n_requests - 2); // the store has two
    EXPECT(mock->state.n_tokens[MOCK_STORE] == 0);
}

static void test_bad_servers(void) {
    static const struct {
        int status;
        const char *message;
    } cases[] = {{401, "needs HF_TOKEN"},
                 {403, "accept its terms"},
                 {404, "does not exist"},
                 {500, "HTTP 500"},
                 {200, "not JSON"}};
    EXPECT(refuses("o/r", "no GGUF or safetensors"));
    publish("m.gguf");
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        mock->state.status = cases[i].status;
        EXPECT(refuses("o/r", cases[i].message));
    }
    mock->state.status = 0;
    EXPECT(access(cache.text, F_OK) != 0);

    mock->state.location = "not-http:m.gguf";
    EXPECT(refuses("o/r", "not an HTTP address"));
    mock->state.location = "/o/r/resolve/main/m.gguf";
    EXPECT(refuses("o/r", "redirects over"));
    mock->state.location = NULL;
    mock->state.sends_too_much = true;
    EXPECT(refuses("o/r", "sent more"));
    mock->state.sends_too_much = false;
    mock->state.listed_size = FILE_BYTES + 1;
    EXPECT(refuses("o/r", "not the file that was listed"));
    mock->state.listed_size = 0;
    EXPECT(fetches("o/r", 0));
}

static void test_bad_machines(void) {
    static const char *const specs[] = {"", "o", "o/", "o/r/x", "o/r:", "../r", "o/..", "o/r;x"};
    for (size_t i = 0; i < LENGTH_OF(specs); i++)
        EXPECT(refuses(specs[i], "OWNER/REPO") && hub_error.code == INFER_ERROR_ARGUMENT);
    publish("m.gguf");

    const char *search = getenv("PATH");
    char *saved = strdup(search ? search : "/usr/bin");
    REQUIRE(saved, "PATH");
    setenv("PATH", scratch.text, 1);
    EXPECT(refuses("o/r", "need curl"));
    setenv("PATH", saved, 1);
    free(saved);

    int port = 0, deaf = mock_bind(&port); // ours, but it does not listen
    set_endpoint(port);
    EXPECT(refuses("o/r", "cannot reach http://127.0.0.1") && seconds_waited == 0.5 + 1);
    close(deaf);
    set_endpoint(mock->ports[MOCK_SITE]);

    mock->state.listed_size = mock->state.served_size = 1ULL << 53;
    EXPECT(refuses("o/r", "not enough disk space"));
    mock->state.listed_size = mock->state.served_size = 0;

    struct rlimit before;
    getrlimit(RLIMIT_FSIZE, &before);
    signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){FILE_BYTES / 2, before.rlim_max});
    EXPECT(refuses("o/r", "cannot write"));
    setrlimit(RLIMIT_FSIZE, &before);
    EXPECT(fetches("o/r", 0));
}

int main(void) {
    hub_cases_begin();
    RUN(test_sha256);
    RUN_ON_MOCK(test_resuming);
    RUN_ON_MOCK(test_damage_on_the_way);
    RUN_ON_MOCK(test_damaged_partial_files);
    RUN_ON_MOCK(test_damaged_cache);
    RUN_ON_MOCK(test_retries);
    RUN_ON_MOCK(test_progress_renews_retries);
    RUN_ON_MOCK(test_listing_is_retried);
    RUN_ON_MOCK(test_full_disks_and_kills);
    RUN_ON_MOCK(test_two_processes);
    RUN_ON_MOCK(test_token);
    RUN_ON_MOCK(test_bad_servers);
    RUN_ON_MOCK(test_bad_machines);
    return hub_cases_end();
}
