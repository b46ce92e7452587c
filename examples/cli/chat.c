// chat.c: the chat command. The conversation is kept as the tokens that the model read and wrote,
// never rendered again, so each turn only adds to the session.
#include "cli/chat_input.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/input.h"
#include "cli/reply.h"
#include "common/disk.h"
#include "common/text.h"
#include "platform/platform.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_FILE_BYTES = 1 << 26 };

typedef struct chat {
    replier replier;
    chat_input input;
    token_list history;
    buffer files;   // what /read has gathered for the next message
    buffer last;    // the last message
    bool is_unsent; // it has had no reply
    int last_start; // where it starts in the history, if it has; -1 after /clear
    int n_unsent;   // the number of messages that got no reply
    bool is_over;
} chat;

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

// Sends c->last. If no reply begins, the conversation stays as it was.
static bool send_message(chat *c, infer_error *error) {
    replier *r = &c->replier;
    int n_before = c->history.count;
    reply outcome;
    interrupt_catch(false);
    if (!format_add_turn(&r->format, &c->history, r->model, c->last.data, error)) return false;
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
    c->is_unsent = false;
    c->last_start = n_before;
    c->n_unsent--;
    int count;
    const infer_token *tokens = infer_session_tokens(r->session, &count);
    // The stop token is dropped, since the template closes the reply itself, and not always with
    // the same token.
    if (outcome.n_generated && infer_token_flags(r->model, tokens[count - 1]) & INFER_TOKEN_STOP)
        count--;
    return tokens_add(&c->history, tokens + n_before, count - n_before, error);
}

// Sends a new message, after the files that were read for it.
static bool send_new_message(chat *c, const char *text, infer_error *error) {
    buffer_free(&c->last);
    c->last = c->files;
    c->files = (buffer){0};
    if (c->last.size && *text) buffer_add_string(&c->last, "\n\n");
    buffer_add_string(&c->last, text);
    c->is_unsent = true;
    c->n_unsent++;
    return c->last.failed ? FAILURE_MEMORY(error) : send_message(c, error);
}

// A person can try again after bad input. A script would go on to get the wrong answers.
static bool survives_bad_input(const chat *c, const infer_error *error) {
    if (c->input.is_typed) note("%s", error->message);
    return c->input.is_typed;
}

// ---- Commands

typedef bool chat_action(chat *c, const char *argument, infer_error *error);

// Drops the backslash that a shell puts before a blank or a sign, unless the file has it in its
// name.
static char *without_escapes(char *path) {
    if (!path || disk_file_size(path) >= 0) return path;
    char *to = path;
    for (const char *at = path; *at; at++) {
        if (*at == '\\' && at[1] && strchr(" ()[]{}&;,!#$'\"", at[1])) at++;
        *to++ = *at;
    }
    *to = '\0';
    return path;
}

// Takes a path as a shell would show it: in quotes or with backslashes, as when a file is dropped
// on the terminal, or under "~/".
static char *expand_path(const char *typed) {
    int size = (int)strlen(typed);
    if (size > 1 && strchr("'\"", *typed) && typed[size - 1] == *typed)
        return string_format("%.*s", size - 2, typed + 1);
    return without_escapes(strdup(disk_expand_home(typed).text));
}

static bool read_file(chat *c, const char *argument, infer_error *error) {
    char *path = expand_path(argument);
    if (!path) return FAILURE_MEMORY(error);
    buffer text = {0};
    bool ok = *path ? text_read_file(&text, path, MAX_FILE_BYTES, error)
                    : BAD_REQUEST(error, "/read needs the name of a file");
    if (ok) {
        if (string_ends(text.data, "\n")) text.data[--text.size] = '\0';
        buffer_format(&c->files, "%s<file name=\"%s\">\n%s\n</file>", c->files.size ? "\n\n" : "",
                      path, text.data);
        note("[%s, %s, will go with your next message]", path, size_text(text.size).text);
    }
    buffer_free(&text);
    free(path);
    return ok || survives_bad_input(c, error);
}

static bool retry(chat *c, const char *argument, infer_error *error) {
    (void)argument;
    if (c->is_unsent) return send_message(c, error);
    note("[every message has had its reply]");
    return true;
}

static bool regenerate(chat *c, const char *argument, infer_error *error) {
    (void)argument;
    if (!c->is_unsent && c->last_start < 0) {
        note("[there is no reply to write again]");
        return true;
    }
    if (!c->is_unsent) {
        c->history.count = c->last_start;
        c->is_unsent = true;
        c->n_unsent++;
    }
    return send_message(c, error);
}

static bool clear(chat *c, const char *argument, infer_error *error) {
    (void)argument, (void)error;
    c->history.count = 0;
    c->last_start = -1;
    buffer_free(&c->files);
    note("[a new conversation]");
    return true;
}

static bool leave(chat *c, const char *argument, infer_error *error) {
    (void)argument, (void)error;
    c->is_over = true;
    return true;
}

static chat_action help;

static const struct chat_command {
    const char *name, *argument;
    chat_action *action;
    const char *summary;
} chat_commands[] = {
    {"/read", "FILE", read_file, "puts a text file before your next message"},
    {"/regen", "", regenerate, "replaces the last reply with a new one"},
    {"/retry", "", retry, "sends the last message again, if it got no reply"},
    {"/clear", "", clear, "starts a new conversation"},
    {"/help", "", help, "shows this"},
    {"/exit", "", leave, "leaves, as Ctrl-D does"},
};

static bool help(chat *c, const char *argument, infer_error *error) {
    (void)argument, (void)error;
    for (size_t i = 0; i < LENGTH_OF(chat_commands); i++)
        note("%-6s %-6s %s", chat_commands[i].name, chat_commands[i].argument,
             chat_commands[i].summary);
    note("Ctrl-C stops a reply. End a line with \\ to add another, or paste several.");
    if (c->input.is_edited)
        note("Arrows and Emacs's keys edit, Up recalls a message, and Alt-Enter adds a line.");
    return true;
}

// The command that a line is, or NULL: "/think" and "/etc/hosts is empty" are messages.
static const struct chat_command *find_command(const char *line) {
    size_t size = strcspn(line, " ");
    bool has_argument = line[size + strspn(line + size, " ")] != '\0';
    for (size_t i = 0; !strchr(line, '\n') && i < LENGTH_OF(chat_commands); i++) {
        const struct chat_command *command = &chat_commands[i];
        if (strlen(command->name) == size && string_starts(line, command->name) &&
            (*command->argument || !has_argument))
            return command;
    }
    return NULL;
}

// ---- The conversation

static bool handle_message(chat *c, message_text *message, infer_error *error) {
    buffer *text = &message->text;
    if (!text_decode(text, "the message", TEXT_PROSE, error)) return survives_bad_input(c, error);
    const struct chat_command *command = message->is_pasted ? NULL : find_command(text->data);
    if (command) {
        while (text->data[text->size - 1] == ' ') text->data[--text->size] = '\0';
        const char *rest = text->data + strlen(command->name);
        return command->action(c, rest + strspn(rest, " "), error);
    }
    if (text->data[strspn(text->data, " \t\n")]) return send_new_message(c, text->data, error);
    // Enter alone sends the files that were read. In a script, an empty line means nothing.
    return !(c->input.is_typed && c->files.size) || send_new_message(c, "", error);
}

static bool converse(chat *c, infer_error *error) {
    bool ok = true;
    while (ok && !c->is_over) {
        message_text message = {0};
        input_end end = chat_input_read(&c->input, &message, error);
        if (end == INPUT_INTERRUPTED) note("[Ctrl-D or /exit leaves]");
        c->is_over = end == INPUT_CLOSED;
        ok = end == INPUT_MESSAGE ? handle_message(c, &message, error) : end != INPUT_FAILED;
        buffer_free(&message.text);
    }
    return ok;
}

// A script needs an exit status that says its output is incomplete. A person at a terminal has seen
// a message already.
static bool check_complete(const chat *c, infer_error *error) {
    if (c->input.is_typed) return true;
    if (c->files.size) return BAD_REQUEST(error, "no message came after /read");
    return !c->n_unsent ||
           FAILURE(error, INFER_ERROR_CONTEXT_FULL, "%d of the messages got no reply", c->n_unsent);
}

bool command_chat(const cli_options *options, infer_error *error) {
    chat c = {.last_start = -1};
    buffer first = {0};
    bool ok = (!options->prompt && !options->file) ||
              input_read_prompt(&first, options->prompt, options->file, error);
    chat_input_open(&c.input); // before the wait for the weights, during which a user may paste
    ok = ok && replier_open(&c.replier, options, error) && replier_load(&c.replier, error);
    if (ok && c.input.is_typed)
        note("/help lists the commands. Ctrl-C stops a reply, and Ctrl-D or /exit leaves.");
    if (ok && first.size) ok = send_new_message(&c, first.data, error);
    ok = ok && converse(&c, error) && check_complete(&c, error);
    chat_input_close(&c.input);
    buffer_free(&first);
    buffer_free(&c.files);
    buffer_free(&c.last);
    tokens_free(&c.history);
    replier_close(&c.replier);
    return ok;
}
