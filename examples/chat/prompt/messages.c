// messages.c: keeps the messages and the calls in two arrays, and all their text in one block.
#include "chat/prompt/messages.h"

#include <stdio.h>
#include <string.h>

message_list messages_begin(const heap_hooks *heap) {
    buffer empty = {.heap = heap};
    return (message_list){
        .messages = empty, .calls = empty, .text = empty, .content = empty, .reasoning = empty};
}

void messages_free(message_list *list) {
    buffer_free(&list->messages);
    buffer_free(&list->calls);
    buffer_free(&list->text);
    buffer_free(&list->content);
    buffer_free(&list->reasoning);
}

// ---- Reading

size_t messages_count(const message_list *list) {
    return list->messages.size / sizeof(chat_message);
}

const chat_message *messages_at(const message_list *list, size_t index) {
    return index < messages_count(list) ? (const chat_message *)list->messages.data + index : NULL;
}

const message_call *messages_call(const message_list *list, const chat_message *m, size_t index) {
    return m && index < m->n_calls ? (const message_call *)list->calls.data + m->first_call + index
                                   : NULL;
}

const char *messages_text(const message_list *list, text_span span) {
    return span.size ? list->text.data + span.start : "";
}

const char *message_role_name(message_role role) {
    static const char *const names[] = {"system", "user", "assistant", "tool"};
    return names[role];
}

void messages_write_span(buffer *out, const char *before, const message_list *list,
                         text_span span) {
    buffer_add_string(out, before);
    json_write_string(out, messages_text(list, span), span.size);
}

// ---- Filling

text_span messages_keep(message_list *list, const char *text, size_t size) {
    text_span span = {list->text.size, size};
    if (!size) return span;
    buffer_add(&list->text, text, size);
    buffer_add(&list->text, "", 1);
    return list->text.failed ? (text_span){0} : span;
}

text_span messages_keep_string(message_list *list, const json *string) {
    return json_is(string, JSON_STRING) ? messages_keep(list, string->text, string->size)
                                        : (text_span){0};
}

static text_span keep_and_free(message_list *list, buffer *text) {
    text_span span = messages_keep(list, text->data, text->size);
    list->text.failed |= text->failed;
    buffer_free(text);
    return span;
}

static void close_message(message_list *list) {
    if (!list->is_open) return;
    chat_message *m = &list->open;
    m->content = keep_and_free(list, &list->content);
    m->reasoning = keep_and_free(list, &list->reasoning);
    // Where a result cannot hold a tool's image, clients send it in a message of the user's.
    const chat_message *last = messages_at(list, messages_count(list) - 1);
    if (m->role == ROLE_USER && m->unreadable.size && !m->has_text && last &&
        last->role == ROLE_TOOL)
        m->role = ROLE_SYSTEM;
    buffer_add(&list->messages, m, sizeof *m);
    list->is_open = false;
}

void messages_open(message_list *list, message_role role, int origin) {
    close_message(list);
    list->open = (chat_message){role, origin, .text_start = list->text.size,
                                .first_call = list->calls.size / sizeof(message_call)};
    list->is_open = true;
}

static void add_paragraph(buffer *whole, const char *text, size_t size) {
    if (size && whole->size) buffer_add_string(whole, "\n\n");
    buffer_add(whole, text, size);
}

void messages_add_text(message_list *list, const char *text, size_t size) {
    add_paragraph(&list->content, text, size);
    list->open.has_text |= size > 0;
}

void messages_add_reasoning(message_list *list, const char *text, size_t size) {
    add_paragraph(&list->reasoning, text, size);
}

void messages_add_note(message_list *list, const char *type) {
    // The type is the client's word, and the note quotes it only if it is a short, plain one.
    size_t size = strspn(type, "abcdefghijklmnopqrstuvwxyz0123456789_");
    if (!size || size > 60 || type[size]) type = "unknown";
    char note[160];
    snprintf(note, sizeof note,
             "[A part of type %s was left out here: this model reads only text.]", type);
    add_paragraph(&list->content, note, strlen(note));
    if (!list->open.unreadable.size)
        list->open.unreadable = messages_keep(list, type, strlen(type));
}

static void write_arguments(buffer *out, const json *given) {
    bool is_string = json_is(given, JSON_STRING);
    if (!given || (is_string && !given->size)) {
        buffer_add_string(out, "{}");
        return;
    }
    infer_error fault = {0};
    json *parsed = is_string ? json_parse_in(out->heap, given->text, given->size, &fault) : NULL;
    const json *object = is_string ? parsed : given;
    if (json_is(object, JSON_OBJECT)) {
        json_write(out, object);
    } else {
        json_write_after(out, "{\"arguments\":", given);
        buffer_add_string(out, "}");
    }
    out->failed |= fault.code == INFER_ERROR_MEMORY;
    json_free(parsed);
}

void messages_add_call(message_list *list, text_span id, text_span name, const json *arguments) {
    buffer object = {.heap = list->text.heap};
    write_arguments(&object, arguments);
    message_call added = {id, name, keep_and_free(list, &object)};
    buffer_add(&list->calls, &added, sizeof added);
    list->open.n_calls += !list->calls.failed;
}

bool messages_finish(message_list *list, infer_error *error) {
    close_message(list);
    return !(list->messages.failed || list->calls.failed || list->text.failed) ||
           FAILURE_MEMORY(error);
}

void messages_truncate(message_list *list, size_t count) {
    const chat_message *first_dropped = messages_at(list, count);
    if (first_dropped) {
        list->text.size = first_dropped->text_start;
        list->calls.size = first_dropped->first_call * sizeof(message_call);
        list->messages.size = count * sizeof(chat_message);
    }
    list->is_open = list->messages.failed = list->calls.failed = list->text.failed = false;
    buffer_free(&list->content);
    buffer_free(&list->reasoning);
}

// ---- Refusing

const char *messages_field(const message_list *list) {
    return list->field ? list->field : "messages";
}

bool messages_check_newest(const message_list *list, infer_error *error) {
    const chat_message *newest = NULL;
    for (size_t i = messages_count(list); i-- > 0;) {
        const chat_message *m = messages_at(list, i);
        if (m->role == ROLE_ASSISTANT) break;
        if (m->role == ROLE_TOOL) return true;
        if (m->role == ROLE_USER && !newest) newest = m;
    }
    return !newest || !newest->unreadable.size ||
           BAD_REQUEST(
               error, "%s[%d].content has a part of type %s, and this model reads only text",
               messages_field(list), newest->origin, messages_text(list, newest->unreadable));
}

bool messages_refuse(const message_list *list, const char *complaint, infer_error *error) {
    if (list->open.origin < 0) return BAD_REQUEST(error, "the system text%s", complaint);
    return BAD_REQUEST(error, "%s[%d]%s", messages_field(list), list->open.origin, complaint);
}
