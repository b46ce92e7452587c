// test_interrupt.c: Ctrl-C, in a chat on a pseudo-terminal and while a prompt is evaluated.
#include "check.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/reply.h"
#include "common/disk.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { GIVE_UP_MS = 60000 }; // only a hang takes this long

// A reply goes on until it is stopped: the terminal fills up, and blocks it, before the context.
static char *const arguments[] = {
    "-m", "tests/fixtures/models/qwen35.gguf", "-c", "200000", "-t", "1", "--ignore-eos", "-s", "1",
};

static void chat_on(const char *terminal) {
    setsid();
    setenv("TERM", "dumb", 1);       // check_terminal covers the line editor
    int fd = open(terminal, O_RDWR); // becomes the controlling terminal, which sends SIGINT
    for (int stream = 0; stream < 3; stream++) dup2(fd, stream);
    cli_options options;
    infer_error error;
    _exit(!(flags_parse(&options, FOR_CHAT, LENGTH_OF(arguments), arguments, &error) &&
            command_chat(&options, &error)));
}

// Types `keys`, then reads up to the end of `wanted`.
static bool exchange(int fd, const char *keys, const char *wanted, int patience_ms) {
    char last[64] = "";
    size_t size = strlen(wanted);
    if (!write_fully(fd, keys, strlen(keys))) return false;
    while (memcmp(last, wanted, size) != 0) {
        memmove(last, last + 1, size);
        if (poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, patience_ms) != 1 ||
            read(fd, last + size - 1, 1) != 1)
            return false;
    }
    return true;
}

static void converse(int fd) {
    REQUIRE(exchange(fd, "", "\n> ", GIVE_UP_MS), "the first prompt");
    for (int turn = 0; turn < 2; turn++) {
        // The echo has no "e", so one shows that the reply has begun.
        REQUIRE(exchange(fd, "Hi\n", "e", GIVE_UP_MS), "reply %d", turn);
        REQUIRE(exchange(fd, "\3", "[stopped]\r\n\r\n> ", GIVE_UP_MS), "stopping reply %d", turn);
    }
    // The prompt shows just before the read starts, so one Ctrl-C can come too early.
    bool told = false;
    for (int waited = 0; !told && waited < GIVE_UP_MS; waited += 200)
        told = exchange(fd, "\3", "/exit leaves]\r\n\r\n> ", 200);
    REQUIRE(told, "Ctrl-C at the prompt says how to leave");
    REQUIRE(exchange(fd, "/clear\n", "new conversation]\r\n\r\n> ", GIVE_UP_MS), "it goes on");
    REQUIRE(write_fully(fd, "\4", 1), "Ctrl-D");
}

static void test_ctrl_c_stops_a_reply_not_the_chat(void) {
    int fd = posix_openpt(O_RDWR | O_NOCTTY), status = -1;
    if (fd < 0 || grantpt(fd) != 0 || unlockpt(fd) != 0) {
        check_skip("there are no pseudo-terminals");
        return;
    }
    pid_t child = fork();
    if (child == 0) chat_on(ptsname(fd));
    REQUIRE(child > 0, "fork");
    converse(fd);
    if (check_state.failures) kill(child, SIGKILL);
    CHECK(waitpid(child, &status, 0) == child && status == 0, "status %d", status);
    close(fd);
}

static void test_ctrl_c_stops_a_prompt(void) {
    cli_options options;
    replier r = {0};
    token_list prompt = {0};
    reply outcome = {0};
    infer_error error = {0};
    int saved = dup(STDERR_FILENO), quiet = open("/dev/null", O_WRONLY);
    dup2(quiet, STDERR_FILENO);
    bool ok = flags_parse(&options, FOR_CHAT, LENGTH_OF(arguments), arguments, &error) &&
              replier_open(&r, &options, &error) && replier_load(&r, &error);
    dup2(saved, STDERR_FILENO);
    close(saved);
    close(quiet);
    options.n_predict = 1; // if the interrupt were missed, the reply would not end
    interrupt_catch(false);
    raise(SIGINT);
    CHECK(ok && format_add_turn(&r.format, &prompt, r.model, "Hi", &error) &&
              replier_answer(&r, &prompt, &outcome, &error),
          "%s", error.message);
    CHECK(outcome.end == REPLY_INTERRUPTED && !outcome.begun, "stopped before the reply");
    tokens_free(&prompt);
    replier_close(&r);
    flags_free(&options);
}

int main(void) {
    RUN(test_ctrl_c_stops_a_reply_not_the_chat);
    RUN(test_ctrl_c_stops_a_prompt);
    return check_summary();
}
