// chat.c: the chat command. The conversation is kept as the tokens that the model read and wrote,
// never rendered again, so each turn only adds to the session.
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/reply.h"
#include "common/text.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    TERMINAL_LINE_BYTES = 4096, // a terminal drops what is typed beyond this
    PASTE_GAP_MS = 30,
};

typedef struct chat {
    replier replier;
    token_list history;
    buffer unsent; // the last message, if it got no reply
    int n_unsent;  // the number of messages that got no reply
    bool typed;    // stdin is a terminal
} chat;

// ---- Reading

// The next line of a paste arrives sooner than anyone types one.
static bool more_is_waiting(void) {
    return poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, PASTE_GAP_MS) > 0;
}

// Appends a line without its line end. Returns false at the end of the input, or with errno set.
static bool read_line(const chat *c, buffer *message) {
    char *line = NULL;
    size_t capacity = 0;
    errno = 0;
    ssize_t size = getline(&line, &capacity, stdin);
    if (c->typed && size >= TERMINAL_LINE_BYTES)
        note("warning: the terminal may have cut that line at %zd bytes; break it up", size - 1);
    if (size > 0 && line[size - 1] == '\n') size--;
    if (size > 0 && line[size - 1] == '\r') size--;
    if (size >= 0) buffer_add(message, line, (size_t)size);
    free(line);
    return size >= 0;
}

// Reads a message, which is one line, or several if they were pasted or end in a backslash.
static bool read_message(const chat *c, buffer *message) {
    if (c->typed) fputs("\n> ", stderr);
    while (read_line(c, message)) {
        bool pasted = c->typed && more_is_waiting();
        bool continued = !pasted && message->size && message->data[message->size - 1] == '\\';
        if (!pasted && !continued) return true;
        if (continued) message->size--;
        buffer_add_string(message, "\n");
    }
    return !errno && message->size;
}

// ---- Answering

static void explain_early_end(const chat *c, const reply *outcome, int n_added) {
    int n_ctx = c->replier.n_ctx;
    if (outcome->end == REPLY_INTERRUPTED)
        note(outcome->begun ? "[stopped]" : "\n[stopped before the reply; /retry goes on]");
    else if (outcome->begun)
        note("The reply was cut short: the context of %d tokens is full. /clear starts a new "
             "conversation, and a larger -c gives more room.",
             n_ctx);
    else
        note("The message was not sent: it needs %d tokens, and the context has %d of %d left. %s",
             n_added + 1, n_ctx - c->history.count, n_ctx,
             c->history.count ? "Send a shorter one, or /clear and then /retry."
                              : "Send a shorter one, or start again with a larger -c.");
}

// Sends c->unsent. If no reply begins, the conversation stays as it was.
static bool send_message(chat *c, infer_error *error) {
    replier *r = &c->replier;
    int n_before = c->history.count;
    reply outcome;
    interrupt_catch(false);
    if (!format_add_turn(&r->format, &c->history, r->model, c->unsent.data, error)) return false;
    bool ok = replier_answer(r, &c->history, &outcome, error);
    int n_added = c->history.count - n_before;
    c->history.count = n_before;
    if (!ok && error->code != INFER_ERROR_NETWORK) return false;
    if (!ok) {
        note("%s\n[once it is back, /retry sends the message again]", error->message);
        return true;
    }
    if (outcome.end != REPLY_FINISHED) explain_early_end(c, &outcome, n_added);
    if (!outcome.begun) return true;
    buffer_free(&c->unsent);
    c->n_unsent--;
    int count;
    const infer_token *tokens = infer_session_tokens(r->session, &count);
    // The stop token is dropped, since the template closes the reply itself, and not always with
    // the same token.
    if (outcome.n_generated && infer_token_flags(r->model, tokens[count - 1]) & INFER_TOKEN_STOP)
        count--;
    return tokens_add(&c->history, tokens + n_before, count - n_before, error);
}

// Anything but the three commands is a message, such as "/think" or "/etc/hosts is empty".
static bool handle_message(chat *c, buffer *message, infer_error *error) {
    if (strcmp(message->data, "/clear") == 0) {
        c->history.count = 0;
        note("[a new conversation]");
        return true;
    }
    if (strcmp(message->data, "/retry") == 0) {
        if (c->unsent.data) return send_message(c, error);
        note("[every message has had its reply]");
        return true;
    }
    if (!message->data[strspn(message->data, " \t\n")]) return true;
    buffer_free(&c->unsent);
    c->unsent = *message;
    *message = (buffer){0};
    c->n_unsent++;
    return send_message(c, error);
}

static bool converse(chat *c, buffer *message, infer_error *error) {
    for (;; buffer_free(message)) {
        interrupt_catch(true);
        if (!read_message(c, message)) {
            if (errno != EINTR) return !errno || FAILURE_ERRNO(error, "cannot read stdin");
            clearerr(stdin);
            note("\n[Ctrl-D or /exit leaves]");
        } else if (!text_decode(message, "the message", TEXT_PROSE, error)) {
            if (!c->typed) return false;
            note("%s", error->message);
        } else if (strcmp(message->data, "/exit") == 0) {
            return true;
        } else if (!handle_message(c, message, error)) {
            return false;
        }
    }
}

bool command_chat(const cli_options *options, infer_error *error) {
    chat c = {.typed = isatty(STDIN_FILENO)};
    buffer message = {0};
    bool ok = replier_open(&c.replier, options, error) && replier_load(&c.replier, error);
    if (ok && c.typed)
        note("Ctrl-C stops a reply, /clear starts afresh, and Ctrl-D or /exit leaves.\n"
             "End a line with \\ to add another.");
    ok = ok && converse(&c, &message, error);
    if (ok && c.typed && feof(stdin)) note("%s", "");
    // A script needs an exit status that says its output is incomplete. A person at a terminal has
    // seen a message already.
    if (ok && !c.typed && c.n_unsent)
        ok =
            FAILURE(error, INFER_ERROR_CONTEXT_FULL, "%d of the messages got no reply", c.n_unsent);
    buffer_free(&message);
    buffer_free(&c.unsent);
    tokens_free(&c.history);
    replier_close(&c.replier);
    return ok;
}
