// chat.c: chats with an instruct model, a message to a line, and gives it one tool. Build it with
// `cc -O2 chat.c infer_chat.c infer.c -pthread -lm`.
#include "infer_chat.h"

#include <stdio.h>
#include <string.h>
#include <time.h>

enum { MAX_LINE = 1 << 16, MAX_ROUNDS = 8 };

// The answer goes to stdout, and the reasoning to stderr.
static bool stream_reply(infer_chat *chat, infer_error *error) {
    infer_chat_event event;
    while ((event = infer_chat_next(chat, error)) > 0) {
        if (event == INFER_CHAT_REASONING) fputs(infer_chat_text(chat, NULL), stderr);
        if (event == INFER_CHAT_TEXT) fputs(infer_chat_text(chat, NULL), stdout);
        fflush(stdout);
    }
    putchar('\n');
    fflush(stdout);
    if (event == INFER_CHAT_END && infer_chat_was_cut(chat)) fputs("[cut short]\n", stderr);
    return event == INFER_CHAT_END;
}

static bool run_call(infer_chat *chat, int index, infer_error *error) {
    const char *name = infer_chat_call_name(chat, index);
    char result[64] = "There is no such tool.";
    time_t now = time(NULL);
    if (strcmp(name, "get_time") == 0)
        strftime(result, sizeof result, "{\"local_time\": \"%A %Y-%m-%d %H:%M\"}", localtime(&now));
    fprintf(stderr, "[%s %s: %s]\n", name, infer_chat_call_arguments(chat, index), result);
    return infer_chat_add_result(chat, index, result, error);
}

// The model replies again after its calls are answered, until it makes none.
static bool answer(infer_chat *chat, const char *message, infer_error *error) {
    if (!infer_chat_add(chat, "user", message, error)) return false;
    for (int round = 0; round < MAX_ROUNDS; round++) {
        if (!stream_reply(chat, error)) return false;
        int n_calls = infer_chat_n_calls(chat);
        for (int i = 0; i < n_calls; i++)
            if (!run_call(chat, i, error)) return false;
        if (n_calls == 0) break;
    }
    return true;
}

static void converse(infer_chat *chat, infer_error *error) {
    static char line[MAX_LINE];
    if (!infer_chat_add_tool(chat, "get_time", "Gives the local date and time.", NULL, true, error))
        return;
    while (fgets(line, sizeof line, stdin)) {
        if (strlen(line) == MAX_LINE - 1) {
            *error = (infer_error){INFER_ERROR_ARGUMENT, "a line is too long"};
            return;
        }
        line[strcspn(line, "\r\n")] = '\0';
        if (*line && !answer(chat, line, error)) return;
    }
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fputs("usage: chat MODEL\n", stderr);
        return 2;
    }
    infer_error error = {0};
    // A hybrid model resumes from the prompt cache when its template drops old reasoning.
    infer_model_options options = {.prompt_cache_limit = 1 << 30};
    infer_model *model = infer_model_load(argv[1], &options, &error);
    infer_chat *chat = model ? infer_chat_new(model, NULL, &error) : NULL;
    if (chat) converse(chat, &error);
    if (error.code) fprintf(stderr, "chat: %s\n", error.message);
    infer_chat_free(chat);
    infer_model_free(model);
    return error.code != INFER_OK;
}
