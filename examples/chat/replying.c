// replying.c: runs the model for one reply. What the turn reports is kept as a list of events, from
// which the caller takes one at a time, and of which the reply's message is made at its end.
#include "chat/chat.h"

#include <stdio.h>
#include <string.h>

// ---- Events

typedef struct queued_event {
    reply_event kind;
    size_t size;
} queued_event;

static void queue_event(void *user, reply_event kind, const char *text, size_t size) {
    buffer *events = user;
    buffer_add(events, &(queued_event){kind, size}, sizeof(queued_event));
    buffer_add(events, text, size);
    buffer_add(events, "", 1);
}

// Reads the event at *at, and moves *at past it. Returns its text.
static const char *read_event(const buffer *events, size_t *at, queued_event *event) {
    memcpy(event, events->data + *at, sizeof *event);
    const char *text = events->data + *at + sizeof *event;
    *at += sizeof *event + event->size + 1;
    return text;
}

// Returns the next event that the caller has not had, or INFER_CHAT_END if there is none yet.
static infer_chat_event show_event(infer_chat *chat) {
    static const infer_chat_event shown_as[] = {
        [REPLY_REASONING] = INFER_CHAT_REASONING,
        [REPLY_CONTENT] = INFER_CHAT_TEXT,
        [REPLY_CALL_START] = INFER_CHAT_CALL,
        [REPLY_ARGUMENTS] = INFER_CHAT_ARGUMENTS,
    };
    open_reply *r = chat->reply;
    while (r->n_shown < r->events.size) {
        queued_event event;
        const char *text = read_event(&r->events, &r->n_shown, &event);
        if (event.kind == REPLY_CALL_END) continue;
        chat->text = text;
        chat->text_size = event.size;
        return shown_as[event.kind];
    }
    return INFER_CHAT_END;
}

// ---- The reply's message

// Some templates want an id of exactly nine letters and digits.
static void keep_call(message_list *list, text_span name, const buffer *arguments) {
    char id[32];
    snprintf(id, sizeof id, "call%05zu", list->calls.size / sizeof(message_call));
    json spelled = {
        .text = arguments->data, .size = (uint32_t)arguments->size, .type = JSON_STRING};
    messages_add_call(list, messages_keep(list, id, strlen(id)), name, &spelled);
}

static bool keep_reply(infer_chat *chat) {
    message_list *list = &chat->messages;
    const buffer *events = &chat->reply->events;
    size_t n_before = messages_count(list);
    buffer arguments = {.heap = chat->heap};
    text_span name = {0};
    messages_open(list, ROLE_ASSISTANT, (int)n_before);
    for (size_t at = 0; at < events->size;) {
        queued_event event;
        const char *text = read_event(events, &at, &event);
        switch (event.kind) {
        case REPLY_REASONING: buffer_add(&list->reasoning, text, event.size); break;
        case REPLY_CONTENT: buffer_add(&list->content, text, event.size); break;
        case REPLY_CALL_START:
            name = messages_keep(list, text, event.size);
            arguments.size = 0;
            break;
        case REPLY_ARGUMENTS: buffer_add(&arguments, text, event.size); break;
        case REPLY_CALL_END: keep_call(list, name, &arguments); break;
        }
    }
    bool ok = arguments.failed ? FAILURE_MEMORY(&chat->error) : messages_finish(list, &chat->error);
    if (!ok) messages_truncate(list, n_before);
    buffer_free(&arguments);
    return ok;
}

// ---- Beginning

// In a dialect without calls, they would come back as text, and the caller would never run them.
static bool check_calls_are_known(infer_chat *chat) {
    return !chat->reply->request.rules.tools || chat->format.dialect->call_open ||
           FAILURE(&chat->error, INFER_ERROR_UNSUPPORTED,
                   "tools: the chat template has a form of tool call that infer does not know");
}

static bool make_turn(infer_chat *chat) {
    open_reply *r = chat->reply;
    if (!chat->vocabulary && turn_needs_vocabulary(&r->request, &chat->format)) {
        chat->vocabulary = grammar_vocabulary_new(chat->model, chat->heap, &chat->error);
        if (!chat->vocabulary) return false;
    }
    int n_ctx = chat->session_options.n_ctx;
    turn_options options = {
        .format = &chat->format,
        .model = chat->model,
        .vocabulary = chat->vocabulary,
        .request = &r->request,
        .prompt = &r->prompt,
        .n_ctx = n_ctx ? n_ctx : infer_model_describe(chat->model)->n_ctx,
        .hook = queue_event,
        .user = &r->events,
    };
    prompt_options making = {.format = &chat->format, .model = chat->model};
    return prompt_make(&r->prompt, &r->request, &making, &chat->error) &&
           turn_open(&r->turn, &options, &chat->error);
}

static bool begin_reply(infer_chat *chat) {
    if (!chat->format.parsed && !settings_open_format(chat, chat->settings, &chat->format))
        return false;
    if (!infer_chat_session(chat, NULL)) return false;
    open_reply *r = chat->reply = heap_zeroed(chat->heap, 1, sizeof *r);
    if (!r) return FAILURE_MEMORY(&chat->error);
    r->events.heap = chat->heap;
    if (!settings_read(chat, chat->settings, &r->request) || !check_calls_are_known(chat) ||
        !make_turn(chat))
        return false;
    const token_prompt *p = &r->prompt;
    int n_reused = infer_session_prepare(chat->session, p->tokens.ids, p->tokens.count, p->marks,
                                         p->n_marks, &chat->error);
    if (n_reused < 0) return false;
    chat->n_reused = n_reused;
    r->sampler = infer_sampler_new(chat->model, &r->turn.sampling, &chat->error);
    return r->sampler != NULL;
}

// ---- Going on, and ending

static bool end_reply(infer_chat *chat, bool is_cut) {
    open_reply *r = chat->reply;
    turn_end end;
    if (!turn_finish(&r->turn, is_cut, &end, &chat->error)) return false;
    if (r->events.failed) return FAILURE_MEMORY(&chat->error);
    chat->was_cut = end == END_AT_LIMIT;
    r->has_ended = true;
    return keep_reply(chat);
}

static bool generate_token(infer_chat *chat) {
    open_reply *r = chat->reply;
    infer_token token = infer_session_generate(chat->session, r->sampler, &chat->error);
    if (token < 0) return false;
    turn_take(&r->turn, token);
    if (r->events.failed) return FAILURE_MEMORY(&chat->error);
    if (infer_token_flags(chat->model, token) & INFER_TOKEN_STOP) return end_reply(chat, false);
    bool is_cut = r->turn.n_taken == r->turn.n_max;
    return !(is_cut || turn_is_over(&r->turn)) || end_reply(chat, is_cut);
}

void reply_drop(infer_chat *chat) {
    open_reply *r = chat->reply;
    chat->text_size = 0;
    if (!r) return;
    infer_sampler_free(r->sampler);
    turn_close(&r->turn);
    prompt_free(&r->prompt);
    chat_request_free(&r->request);
    buffer_free(&r->events);
    heap_free(chat->heap, r);
    chat->reply = NULL;
}

static bool can_resume(const infer_chat *chat) {
    infer_status code = chat->error.code;
    return chat->reply && chat->reply->sampler &&
           (code == INFER_ERROR_CANCELLED || code == INFER_ERROR_NETWORK ||
            code == INFER_ERROR_DEVICE);
}

infer_chat_event infer_chat_next(infer_chat *chat, infer_error *error) {
    if (!chat) {
        failure_set(error, INFER_ERROR_ARGUMENT, "the chat is NULL");
        return INFER_CHAT_FAILED;
    }
    chat->text_size = 0;
    for (bool ok = chat->reply || begin_reply(chat); ok; ok = generate_token(chat)) {
        infer_chat_event event = show_event(chat);
        if (event != INFER_CHAT_END) return event;
        if (!chat->reply->has_ended) continue;
        reply_drop(chat);
        return INFER_CHAT_END;
    }
    if (!can_resume(chat)) reply_drop(chat);
    chat_report(chat, false, error);
    return INFER_CHAT_FAILED;
}

bool infer_chat_stop(infer_chat *chat, infer_error *error) {
    if (!chat) return BAD_REQUEST(error, "the chat is NULL");
    const open_reply *r = chat->reply;
    bool ok = !r || r->has_ended || !r->turn.n_taken || end_reply(chat, true);
    reply_drop(chat);
    return chat_report(chat, ok, error);
}

const char *infer_chat_text(const infer_chat *chat, size_t *size) {
    if (size) *size = chat ? chat->text_size : 0;
    return chat && chat->text_size ? chat->text : "";
}

bool infer_chat_was_cut(const infer_chat *chat) { return chat && chat->was_cut; }

int infer_chat_n_reused(const infer_chat *chat) { return chat ? chat->n_reused : 0; }
