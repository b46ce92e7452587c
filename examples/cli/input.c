// input.c: reads the commands' text and token ids, from a file or from stdin.
#include "cli/input.h"

#include "cli/console.h"
#include "common/disk.h"
#include "platform/platform.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_TEXT_BYTES = 1 << 30 };

static bool is_stdin(const char *path) { return !path || strcmp(path, "-") == 0; }
static const char *name_of(const char *path) { return is_stdin(path) ? "stdin" : path; }

bool input_read(buffer *text, const char *path, text_mode mode, infer_error *error) {
    if (is_stdin(path) && platform_is_terminal(STDIN_FILENO))
        note("Type the text, then Ctrl-D on a new line.");
    bool ok = is_stdin(path) ? buffer_read(text, STDIN_FILENO, "stdin", MAX_TEXT_BYTES, error)
                             : buffer_read_file(text, path, MAX_TEXT_BYTES, error);
    if (!ok || !text_decode(text, name_of(path), mode, error)) return false;
    infer_error fault;
    if (mode == TEXT_EXACT && !text_check(text, name_of(path), &fault))
        note("warning: %s, or its bytes are used as they are", fault.message);
    return true;
}

bool input_read_prompt(buffer *text, const char *prompt, const char *path, infer_error *error) {
    if (prompt) {
        buffer_add_string(text, prompt);
        return !text->failed || FAILURE_MEMORY(error);
    }
    if (!input_read(text, path, TEXT_PROSE, error)) return false;
    // A final newline comes from the editor or from echo, and is not part of the prompt.
    if (string_ends(text->data, "\n")) text->data[--text->size] = '\0';
    return true;
}

// ---- Token ids

static bool parse_ids(token_list *ids, const char *text, int n_vocab, infer_error *error) {
    static const char separators[] = " \t\n\f\v,[]";
    for (int line = 1; *text;) {
        size_t size = strcspn(text, separators);
        if (!size) {
            if (*text == '\n') line++;
            text++;
            continue;
        }
        long long number = strtoll(text, NULL, 10);
        if (strspn(text, "0123456789") != size || number >= n_vocab)
            return FAILURE(error, INFER_ERROR_FORMAT,
                           "line %d: '%.*s' is not a token id from 0 to %d", line,
                           size < 40 ? (int)size : 40, text, n_vocab - 1);
        if (!tokens_add(ids, &(infer_token){(infer_token)number}, 1, error)) return false;
        text += size;
    }
    return ids->count || FAILURE(error, INFER_ERROR_FORMAT, "there are no token ids");
}

bool input_read_ids(token_list *ids, const char *path, int n_vocab, infer_error *error) {
    buffer text = {0};
    bool ok = input_read(&text, path, TEXT_PROSE, error);
    if (ok && !parse_ids(ids, text.data, n_vocab, error)) {
        failure_prefix(error, name_of(path));
        ok = false;
    }
    buffer_free(&text);
    return ok;
}
