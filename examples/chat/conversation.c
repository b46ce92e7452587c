// conversation.c: the public functions that add, read and drop a chat's messages.
#include "chat/chat.h"
#include "chat/prompt/message_json.h"

#include <string.h>

// ---- Adding

// Ends the messages that were added after the first `n_before`, or drops them all.
static bool keep_added(infer_chat *chat, size_t n_before, bool ok, infer_error *error) {
    ok = ok && messages_finish(&chat->messages, &chat->error);
    if (!ok) messages_truncate(&chat->messages, n_before);
    return chat_report(chat, ok, error);
}

static bool open_with_text(infer_chat *chat, message_role role, const char *text) {
    if (!chat_check_text(chat, text, "text")) return false;
    messages_open(&chat->messages, role, infer_chat_n_messages(chat));
    messages_add_text(&chat->messages, text, strlen(text));
    return true;
}

static bool read_role(infer_chat *chat, const char *name, message_role *role) {
    return (name && message_role_find(role, name) && *role != ROLE_TOOL) ||
           BAD_REQUEST(&chat->error, "role must be system, user or assistant");
}

bool infer_chat_add(infer_chat *chat, const char *role, const char *text, infer_error *error) {
    if (!chat_can_change(chat, error)) return false;
    message_role found = ROLE_USER;
    bool ok = read_role(chat, role, &found) && open_with_text(chat, found, text);
    return keep_added(chat, messages_count(&chat->messages), ok, error);
}

bool infer_chat_add_json(infer_chat *chat, const char *messages, infer_error *error) {
    if (!chat_can_change(chat, error)) return false;
    size_t n_before = messages_count(&chat->messages);
    json *given = chat_parse(chat, messages, JSON_ARRAY, "messages");
    bool ok = given && messages_read_json(&chat->messages, given, &chat->error) &&
              messages_check_newest(&chat->messages, &chat->error);
    json_free(given);
    return keep_added(chat, n_before, ok, error);
}

// ---- Calls

// The last message that is not a result, or NULL.
static const chat_message *last_before_results(const infer_chat *chat) {
    for (size_t i = chat ? messages_count(&chat->messages) : 0; i-- > 0;)
        if (messages_at(&chat->messages, i)->role != ROLE_TOOL)
            return messages_at(&chat->messages, i);
    return NULL;
}

static const message_call *last_call(const infer_chat *chat, int index) {
    const chat_message *m = last_before_results(chat);
    return m && index >= 0 ? messages_call(&chat->messages, m, (size_t)index) : NULL;
}

int infer_chat_n_calls(const infer_chat *chat) {
    const chat_message *m = last_before_results(chat);
    return m ? (int)m->n_calls : 0;
}

const char *infer_chat_call_name(const infer_chat *chat, int index) {
    const message_call *made = last_call(chat, index);
    return made ? messages_text(&chat->messages, made->name) : "";
}

const char *infer_chat_call_arguments(const infer_chat *chat, int index) {
    const message_call *made = last_call(chat, index);
    return made ? messages_text(&chat->messages, made->arguments) : "";
}

static bool has_result(const infer_chat *chat, const message_call *made) {
    const message_list *list = &chat->messages;
    for (size_t i = messages_count(list); i-- > 0 && messages_at(list, i)->role == ROLE_TOOL;)
        if (made->id.size && messages_at(list, i)->call_id.size &&
            !strcmp(messages_text(list, messages_at(list, i)->call_id),
                    messages_text(list, made->id)))
            return true;
    return false;
}

static bool check_unanswered(infer_chat *chat, int index) {
    const message_call *made = last_call(chat, index);
    if (!made)
        return BAD_REQUEST(&chat->error, "there is no call %d; the last reply has %d", index,
                           infer_chat_n_calls(chat));
    return !has_result(chat, made) ||
           BAD_REQUEST(&chat->error, "call %d has a result already", index);
}

bool infer_chat_add_result(infer_chat *chat, int index, const char *text, infer_error *error) {
    if (!chat_can_change(chat, error)) return false;
    bool ok = check_unanswered(chat, index) && open_with_text(chat, ROLE_TOOL, text);
    if (ok) chat->messages.open.call_id = last_call(chat, index)->id;
    return keep_added(chat, messages_count(&chat->messages), ok, error);
}

// ---- All the messages

int infer_chat_n_messages(const infer_chat *chat) {
    return chat ? (int)messages_count(&chat->messages) : 0;
}

const char *infer_chat_json(infer_chat *chat, infer_error *error) {
    if (!chat) {
        failure_set(error, INFER_ERROR_ARGUMENT, "the chat is NULL");
        return NULL;
    }
    buffer_free(&chat->exported);
    messages_write_json(&chat->exported, &chat->messages);
    bool ok = !chat->exported.failed || FAILURE_MEMORY(&chat->error);
    return chat_report(chat, ok, error) ? chat->exported.data : NULL;
}

void infer_chat_truncate(infer_chat *chat, int n_messages) {
    if (!chat) return;
    reply_drop(chat);
    if (n_messages >= 0) messages_truncate(&chat->messages, (size_t)n_messages);
}
