// chat.c: makes and frees a chat, and has what all its public functions do first and last.
#include "chat/chat.h"

#include "common/text.h"

#include <string.h>

// ---- Failures

bool chat_report(const infer_chat *chat, bool ok, infer_error *error) {
    if (!ok && error) *error = chat->error;
    return ok;
}

bool chat_can_change(infer_chat *chat, infer_error *error) {
    if (!chat) return BAD_REQUEST(error, "the chat is NULL");
    bool ok = !chat->reply ||
              BAD_REQUEST(&chat->error,
                          "a reply is being made; read it to its end, or call infer_chat_stop");
    return chat_report(chat, ok, error);
}

bool chat_check_text(infer_chat *chat, const char *text, const char *name) {
    if (!text) return BAD_REQUEST(&chat->error, "%s is NULL", name);
    size_t size = strlen(text), n_valid = utf8_valid_size(text, size);
    return n_valid == size ||
           BAD_REQUEST(&chat->error, "%s is not UTF-8, at byte %zu", name, n_valid);
}

json *chat_parse(infer_chat *chat, const char *text, json_type type, const char *name) {
    if (!chat_check_text(chat, text, name)) return NULL;
    json *root = json_parse_in(chat->heap, text, strlen(text), &chat->error);
    if (json_is(root, type)) return root;
    if (root)
        failure_set(&chat->error, INFER_ERROR_ARGUMENT, "expected a JSON %s",
                    type == JSON_OBJECT ? "object" : "list");
    if (chat->error.code == INFER_ERROR_FORMAT) chat->error.code = INFER_ERROR_ARGUMENT;
    failure_prefix(&chat->error, name);
    json_free(root);
    return NULL;
}

const char *infer_chat_error(const infer_chat *chat) { return chat ? chat->error.message : ""; }

// ---- Making and freeing

static bool check_chat_options(const infer_model *model, const infer_chat_options *o,
                               infer_error *error) {
    if (!model) return BAD_REQUEST(error, "the model is NULL");
    return !o->allocate == !o->release ||
           BAD_REQUEST(error, "set both allocate and release, or neither");
}

infer_chat *infer_chat_new(infer_model *model, const infer_chat_options *options,
                           infer_error *error) {
    const infer_chat_options o = options ? *options : (infer_chat_options){0};
    if (!check_chat_options(model, &o, error)) return NULL;
    heap_hooks hooks = {o.user, o.allocate, o.release};
    infer_chat *chat = heap_zeroed(o.allocate ? &hooks : NULL, 1, sizeof *chat);
    if (!chat) {
        failure_set(error, INFER_ERROR_MEMORY, "out of memory");
        return NULL;
    }
    chat->model = model;
    chat->session_options = (infer_session_options){o.n_ctx, o.user, o.progress, o.cancel};
    chat->hooks = hooks;
    chat->heap = chat->exported.heap = o.allocate ? &chat->hooks : NULL;
    chat->messages = messages_begin(chat->heap);
    return chat;
}

void infer_chat_free(infer_chat *chat) {
    if (!chat) return;
    reply_drop(chat);
    infer_session_free(chat->session);
    grammar_vocabulary_free(chat->vocabulary);
    chat_format_close(&chat->format);
    buffer_free(&chat->exported);
    messages_free(&chat->messages);
    json_free(chat->settings);
    heap_free(chat->heap, chat);
}

infer_session *infer_chat_session(infer_chat *chat, infer_error *error) {
    if (!chat) {
        failure_set(error, INFER_ERROR_ARGUMENT, "the chat is NULL");
        return NULL;
    }
    if (!chat->session)
        chat->session = infer_session_new(chat->model, &chat->session_options, &chat->error);
    chat_report(chat, chat->session != NULL, error);
    return chat->session;
}
