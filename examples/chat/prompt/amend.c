// amend.c: puts each thing that a template would drop in a place where the template shows it.
#include "chat/prompt/amend.h"

#include "chat/prompt/content.h"
#include "chat/prompt/history.h"
#include "chat/prompt/tool_schema.h"

#include <string.h>

typedef struct amender {
    const template_gaps *gaps;
    const chat_dialect *dialect;
    buffer out, origins;
    buffer call_texts; // as JSON: for each call opening in the prompt, the text that goes before it
    content_builder held; // that waits for the next message of its role
    const json *at;       // the message in hand; NULL after the last
    const int *origin;    // its index in the request, or else the last one's
    size_t max_bytes;     // of `out`
} amender;

static bool has_role(const json *message, const char *role) {
    return json_equals(json_get(message, "role"), role);
}

static const json *content_of(const json *message) { return json_get(message, "content"); }

static void pass_message(amender *a) {
    a->at = json_next(a->at);
    if (a->at) a->origin++;
}

// ---- Writing messages

static void begin_message(amender *a) {
    if (a->origins.size) buffer_add_string(&a->out, ",");
    buffer_add(&a->origins, a->origin, sizeof *a->origin);
}

static void copy_message(amender *a) {
    begin_message(a);
    json_write(&a->out, a->at);
    pass_message(a);
}

// Writes a message with the content that is held, up to its closing brace. It gets the name and the
// reasoning of `source`, which may be NULL.
static void open_message(amender *a, const char *role, const json *source) {
    static const char *const kept[] = {"name", "reasoning_content", "thinking"};
    begin_message(a);
    buffer_format(&a->out, "{\"role\":\"%s\",\"content\":", role);
    content_write(&a->held, &a->out);
    for (size_t i = 0; i < LENGTH_OF(kept); i++) {
        if (!json_get(source, kept[i])) continue;
        buffer_format(&a->out, ",\"%s\":", kept[i]);
        json_write(&a->out, json_get(source, kept[i]));
    }
}

static void put_message(amender *a, const char *role, const json *source) {
    open_message(a, role, source);
    buffer_add_string(&a->out, "}");
}

// ---- The system text, the user's, and results

// Compaction can leave a history that does not begin with the user.
static void add_opening_words(amender *a) {
    static const char words[] = "Continue.";
    content_add_text(&a->held,
                     &(json){.text = words, .size = sizeof words - 1, .type = JSON_STRING});
}

static void put_system(amender *a, const json *tools) {
    bool is_given = has_role(a->at, "system");
    if (is_given) content_add_text(&a->held, content_of(a->at));
    if (a->gaps->drops_tools && tools->size) content_add_tools(&a->held, tools, a->dialect);
    const json *next = is_given ? json_next(a->at) : a->at;
    if (!a->gaps->drops_system && (is_given || a->held.text.size))
        put_message(a, "system", is_given ? a->at : NULL);
    if (!has_role(next, "user")) {
        if (!a->held.text.size && a->gaps->needs_user_first) add_opening_words(a);
        // A result that follows becomes the user's text too, and may have to share this message.
        bool waits = has_role(next, "tool") && a->gaps->drops_second_user;
        if (a->held.text.size && !waits) put_message(a, "user", NULL);
    }
    if (is_given) pass_message(a);
}

static void put_user(amender *a) {
    const json *name = json_get(a->at, "name");
    if (a->gaps->drops_names && name && name->size)
        content_add_named_text(&a->held, name, content_of(a->at));
    else
        content_add_text(&a->held, content_of(a->at));
    if (!a->gaps->drops_second_user || !has_role(json_next(a->at), "user"))
        put_message(a, "user", a->at);
    pass_message(a);
}

// Many templates refuse two messages of the user's in a row, so results join the one that follows.
static void put_result_as_text(amender *a) {
    content_add_result(&a->held, content_of(a->at));
    const json *next = json_next(a->at);
    if (!has_role(next, "tool") && !has_role(next, "user")) put_message(a, "user", NULL);
    pass_message(a);
}

static void put_result(amender *a, bool is_stray) {
    bool joins_others = a->held.text.size != 0;
    if (joins_others || a->gaps->drops_results || (is_stray && a->gaps->drops_stray_results))
        put_result_as_text(a);
    else
        copy_message(a);
}

static void put_empty_result(amender *a, const json *call) {
    begin_message(a);
    buffer_add_string(&a->out, "{\"role\":\"tool\",\"content\":\"\",\"tool_call_id\":");
    json_write(&a->out, json_get(call, "id"));
    buffer_add_string(&a->out, "}");
}

// ---- Replies

static void add_call_text(amender *a, const buffer *text) {
    if (a->call_texts.size) buffer_add_string(&a->call_texts, ",");
    json_write_string(&a->call_texts, text->data, text->size);
    a->call_texts.failed |= text->failed;
}

// Writes a reply with the calls from `first` to before `end`.
static void put_calls(amender *a, const json *source, const json *first, const json *end) {
    if (a->gaps->misplaces_text) {
        add_call_text(a, &a->held.text);
        content_free(&a->held);
    }
    open_message(a, "assistant", source);
    for (const json *call = first; call != end; call = json_next(call)) {
        buffer_add_string(&a->out, call == first ? ",\"tool_calls\":[" : ",");
        json_write(&a->out, call);
        if (call != first && a->gaps->opens_each_call) add_call_text(a, &(buffer){0});
    }
    buffer_add_string(&a->out, "]}");
}

static bool answers(const json *result, const json *call) {
    const char *id = json_string(json_get(call, "id"), NULL);
    return id && has_role(result, "tool") && json_equals(json_get(result, "tool_call_id"), id);
}

// Each call becomes a reply of its own, which its result follows. Results are in the calls' order.
static void put_calls_apart(amender *a, const json *first) {
    const json *source = a->at;
    for (const json *call = first; call; call = json_next(call)) {
        put_calls(a, call == first ? source : NULL, call, json_next(call));
        if (call == first) pass_message(a);
        if (answers(a->at, call)) put_result(a, false);
        while (answers(a->at, call) && !answers(a->at, json_next(call))) put_result(a, false);
    }
}

static void put_reply(amender *a) {
    const json *first = json_first(json_get(a->at, "tool_calls")), *source = a->at;
    content_add_text(&a->held, content_of(source));
    if (first && !a->gaps->drops_calls) {
        if (a->gaps->drops_later_calls) {
            put_calls_apart(a, first);
            return;
        }
        put_calls(a, source, first, NULL);
        pass_message(a);
        if (a->gaps->needs_results && !has_role(a->at, "tool"))
            for (const json *call = first; call; call = json_next(call)) put_empty_result(a, call);
        return;
    }
    for (const json *call = first; call; call = json_next(call))
        content_add_call(&a->held, call, a->dialect);
    if (!a->gaps->drops_second_turn || !has_role(json_next(source), "assistant"))
        put_message(a, "assistant", source);
    pass_message(a);
}

// ---- The whole

static void put_messages(amender *a, const json *tools) {
    put_system(a, tools);
    for (bool follows_call = false; a->at && a->out.size <= a->max_bytes;) {
        if (has_role(a->at, "tool")) {
            // A result has a name if it was matched with a call. The others come last.
            put_result(a, !follows_call || !json_get(a->at, "name"));
            continue;
        }
        follows_call = json_get(a->at, "tool_calls") != NULL;
        if (has_role(a->at, "assistant"))
            put_reply(a);
        else
            put_user(a);
    }
}

static bool put_tools(amender *a, const json *tools, infer_error *error) {
    if (a->gaps->drops_tools)
        return !tools->size || a->dialect->notation ||
               BAD_REQUEST(error, "tools: the chat template does not show them to the model");
    if (!a->gaps->drops_schema) json_write_items(&a->out, tools);
    for (const json *tool = json_first(tools);
         tool && a->gaps->drops_schema && a->out.size <= a->max_bytes; tool = json_next(tool)) {
        if (!tool_schema_write(&a->out, tool, a->gaps, error)) return false;
        if (json_next(tool)) buffer_add_string(&a->out, ",");
    }
    return true;
}

json *amend_history(json *history, buffer *origins, const chat_format *f, size_t max_bytes,
                    infer_error *error) {
    buffer empty = {.heap = f->heap};
    amender a = {.gaps = &f->gaps,
                 .dialect = f->dialect,
                 .out = empty,
                 .origins = empty,
                 .call_texts = empty,
                 .held = {.parts = empty, .text = empty},
                 .at = json_first(json_get(history, "messages")),
                 .origin = (const int *)origins->data,
                 .max_bytes = max_bytes};
    const json *tools = json_get(history, "tools");
    buffer_add_string(&a.out, "{\"messages\":[");
    put_messages(&a, tools);
    buffer_add_string(&a.out, "],\"tools\":[");
    bool ok = put_tools(&a, tools, error);
    buffer_add_string(&a.out, "],\"call_texts\":[");
    buffer_add(&a.out, a.call_texts.data, a.call_texts.size);
    buffer_add_string(&a.out, "],\"kwargs\":");
    json_write(&a.out, json_get(history, "kwargs"));
    buffer_add_string(&a.out, "}");
    json_free(history);
    a.out.failed |= a.origins.failed || a.call_texts.failed || a.held.text.failed;
    ok = ok && history_check_size(a.out.size, max_bytes, error);
    json *amended = ok ? json_parse_buffer(&a.out, error) : NULL;
    buffer_free(origins);
    *origins = a.origins;
    buffer_free(&a.out);
    buffer_free(&a.call_texts);
    content_free(&a.held);
    return amended;
}

// ---- The rendered prompt

static void add_own(chat_prompt *p, const char *text) {
    chat_prompt_add(p, text, strlen(text), ORIGIN_TEMPLATE);
}

static void add_stretch(chat_prompt *to, const chat_prompt *from, size_t start, size_t end) {
    buffer_add(&to->text, from->text.data + start, end - start);
    buffer_add(&to->origins, from->origins.data + start, end - start);
}

// Puts each text before its call, where the model wrote it. The dialect may make it a preamble.
static bool insert_call_texts(chat_prompt *rendered, const json *texts, const chat_format *f,
                              infer_error *error) {
    const char *const *preamble = f->dialect->preamble;
    chat_prompt whole = {.text.heap = f->heap, .origins.heap = f->heap, .source.heap = f->heap};
    size_t done = 0, at = 0;
    for (const json *text = json_first(texts); text && at != SIZE_MAX; text = json_next(text)) {
        at = gaps_find_call(&f->gaps, rendered, text == json_first(texts) ? 0 : at + 1);
        if (at == SIZE_MAX || !text->size) continue;
        add_stretch(&whole, rendered, done, at);
        done = at;
        if (preamble[0]) add_own(&whole, preamble[0]);
        chat_prompt_add(&whole, text->text, text->size, ORIGIN_REQUEST);
        if (preamble[1]) add_own(&whole, preamble[1]);
    }
    add_stretch(&whole, rendered, done, rendered->text.size);
    buffer_add(&whole.source, rendered->source.data, rendered->source.size);
    chat_prompt_free(rendered);
    *rendered = whole;
    return at != SIZE_MAX || BAD_REQUEST(error, "the chat template leaves out a past tool call");
}

// A model that writes its own headers has to write the first one too, since that says what follows.
static void open_reply_turn(chat_prompt *rendered, const chat_format *f) {
    const char *header = f->dialect->header;
    if (!header) add_own(rendered, f->gaps.reply_opening);
    if (!header || !rendered->text.size || !string_ends(rendered->text.data, header)) return;
    rendered->origins.size = rendered->text.size -= strlen(header);
    rendered->text.data[rendered->text.size] = rendered->origins.data[rendered->text.size] = '\0';
}

bool amend_prompt(chat_prompt *rendered, const json *amended, const chat_format *f,
                  bool opens_reply, infer_error *error) {
    const json *texts = json_get(amended, "call_texts");
    if (texts->size && !insert_call_texts(rendered, texts, f, error)) return false;
    if (!chat_prompt_check(rendered, error)) return false;
    if (opens_reply) open_reply_turn(rendered, f);
    return chat_prompt_check(rendered, error);
}
