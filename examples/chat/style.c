// style.c: recognises a chat template, and reads a ChatML one's habits from its Jinja source.
// The source is untrusted. Every scan stops at its NUL, and none goes back.
#include "chat/chatml.h"

#include <string.h>

// The first match names the family.
static const struct {
    const char *sign, *name;
} families[] = {
    {"<|im_middle|>", "Kimi"},
    {"<|im_sep|>", "Phi-4"},
    {"<|im_start|>", "ChatML"},
    {"<|start_header_id|>", "Llama 3"},
    {"<|header_start|>", "Llama 4"},
    {"<start_of_turn>", "Gemma"},
    {"<|turn>", "Gemma 4"},
    {"<<SYS>>", "Llama 2"},
    {"[INST]", "Mistral"},
    {"[gMASK]", "GLM"},
    {"<|channel|>", "gpt-oss"},
    {"]~b]", "MiniMax"},
    {"\uff5cUser\uff5c", "DeepSeek"},
    {"<|start_of_role|>", "Granite"},
    {"<|START_OF_TURN_TOKEN|>", "Command R"},
    {"<|user|>", "Phi-3 or Zephyr"},
};

static bool require_chatml(const char *source, infer_error *error) {
    if (!source || !*source)
        return FAILURE(error, INFER_ERROR_UNSUPPORTED, "the model has no chat template");
    const char *family = "an unknown";
    for (size_t i = LENGTH_OF(families); i--;)
        if (strstr(source, families[i].sign)) family = families[i].name;
    if (strcmp(family, "ChatML") == 0) return true;
    return FAILURE(error, INFER_ERROR_UNSUPPORTED,
                   "the model's chat template is in %s%s format, and only ChatML is built",
                   string_starts(family, "an ") ? "" : "the ", family);
}

// Appends the string literal whose opening quote is at `at`. Returns what follows it.
static const char *read_literal(const char *at, buffer *text) {
    char quote = *at++;
    for (; *at && *at != quote; at++) {
        bool escaped = *at == '\\' && at[1];
        at += escaped;
        buffer_add(text, escaped && *at == 'n' ? "\n" : at, 1);
    }
    return *at ? at + 1 : at;
}

// A default system message is a single literal that holds a whole message.
static void read_system(const char *source, buffer *system) {
    static const char head[] = "<|im_start|>system\n", tail[] = "<|im_end|>\n";
    for (const char *at = source; !system->data && (at = strstr(at, "<|im_start|>system"));) {
        buffer text = {0};
        at = at > source && strchr("'\"", at[-1]) ? read_literal(at - 1, &text) : at + 1;
        if (text.data && string_starts(text.data, head) && string_ends(text.data, tail))
            buffer_add(system, text.data + strlen(head), text.size - strlen(head) - strlen(tail));
        system->failed |= text.failed;
        buffer_free(&text);
    }
}

// Copies the inside of the next {% statement %} to `tag`, and appends the literals of the
// {{ expressions }} before it to `output`, unless that is NULL. Returns what follows, or NULL.
static const char *next_statement(const char *at, buffer *tag, buffer *output) {
    for (bool in_expression = false; *at && !string_starts(at, "{%");) {
        if (string_starts(at, "{{")) in_expression = true;
        if (string_starts(at, "}}")) in_expression = false;
        at = output && in_expression && strchr("'\"", *at) ? read_literal(at, output) : at + 1;
    }
    if (!*at) return NULL;
    at += 2 + strspn(at + 2, "-+ \n");
    const char *end = strstr(at, "%}");
    if (!end) return NULL;
    tag->size = 0;
    buffer_add(tag, at, (size_t)(end - at));
    return tag->failed ? NULL : end + 2;
}

// Whether a condition on an option, such as enable_thinking, holds when the option is not set.
static bool holds_by_default(const char *tag) {
    return strstr(tag, "if not ") || strstr(tag, " is undefined") || strstr(tag, " is not defined");
}

// Collects what the body of an `if`, which starts at `at`, prints when no option is set.
static const char *read_branch(const char *at, buffer *tag, buffer *output) {
    int depth = 1;
    int skipped_at = 0; // the depth of the `if` that is being skipped, or 0
    bool taken = false; // that `if` has had its branch
    while (depth && (at = next_statement(at, tag, skipped_at ? NULL : output))) {
        bool is_else = string_starts(tag->data, "else");
        if (string_starts(tag->data, "if ")) {
            depth++;
            if (skipped_at || holds_by_default(tag->data)) continue;
            skipped_at = depth;
            taken = false;
        } else if (string_starts(tag->data, "endif")) {
            if (skipped_at == depth--) skipped_at = 0;
        } else if (!is_else && !string_starts(tag->data, "elif")) {
            continue;
        } else if (!skipped_at) {
            skipped_at = depth;
            taken = true;
        } else if (skipped_at == depth && !taken && (is_else || holds_by_default(tag->data))) {
            skipped_at = 0;
        }
    }
    return at;
}

bool chatml_style_read(chatml_style *style, const char *source, infer_error *error) {
    static const char head[] = "<|im_start|>assistant\n";
    *style = (chatml_style){0};
    if (!require_chatml(source, error)) return false;
    style->bos = strstr(source, "bos_token") != NULL;
    read_system(source, &style->system);

    buffer tag = {0}, prompt = {0};
    for (const char *at = source; at && (at = next_statement(at, &tag, NULL));) {
        // With a split, it is only what follows an earlier reply's reasoning that is trimmed.
        if (string_starts(tag.data, "set content =") && strstr(tag.data, "trim") &&
            !strstr(tag.data, "split"))
            style->trims = true;
        if (string_starts(tag.data, "if add_generation_prompt"))
            at = read_branch(at, &tag, &prompt);
    }
    if (prompt.size > strlen(head) && string_starts(prompt.data, head))
        buffer_add_string(&style->opening, prompt.data + strlen(head));

    bool failed = tag.failed || prompt.failed || style->system.failed || style->opening.failed;
    buffer_free(&tag);
    buffer_free(&prompt);
    if (failed) chatml_style_free(style);
    return !failed || FAILURE_MEMORY(error);
}

void chatml_style_free(chatml_style *style) {
    buffer_free(&style->system);
    buffer_free(&style->opening);
}
