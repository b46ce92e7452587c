// responses_answer.c: answers in the words of OpenAI's Responses API. Each part of the reply is an
// item of the output. A stream gives an item in pieces and then whole, and Codex reads the whole.
#include "server/answer.h"
#include "server/responses_tools.h"

// ---- Items

typedef enum item_kind { ITEM_REASONING, ITEM_MESSAGE, ITEM_FUNCTION, ITEM_CUSTOM } item_kind;

static const struct item_words {
    const char *type, *id_prefix;
    const char *events; // the start of the names of those that carry its text
    const char *key;    // of its whole text
} item_words[] = {
    [ITEM_REASONING] = {"reasoning", "rs", "reasoning_text", "text"},
    [ITEM_MESSAGE] = {"message", "msg", "output_text", "text"},
    [ITEM_FUNCTION] = {"function_call", "fc", "function_call_arguments", "arguments"},
    [ITEM_CUSTOM] = {"custom_tool_call", "ctc", "custom_tool_call_input", "input"},
};

typedef struct item {
    const answer_part *part;
    size_t index;
    item_kind kind;
    client_tool tool;
} item;

static item item_at(const answer *a, size_t index) {
    item found = {answer_part_at(a, index), .index = index};
    if (found.part->kind != REPLY_CALL_START) {
        found.kind = found.part->kind == REPLY_REASONING ? ITEM_REASONING : ITEM_MESSAGE;
    } else {
        found.tool = responses_find_tool(a->request, found.part->name.data);
        found.kind = found.tool.is_custom ? ITEM_CUSTOM : ITEM_FUNCTION;
    }
    return found;
}

static bool is_call(const item *it) { return it->kind >= ITEM_FUNCTION; }

// The input of a custom tool is the one string of its arguments, whatever the model named it.
static void write_item_text(answer *a, const item *it) {
    const buffer *text = &it->part->text;
    infer_error fault = {0};
    json *arguments = it->kind == ITEM_CUSTOM && it->part->is_whole
                          ? json_parse(text->data, text->size, &fault)
                          : NULL;
    const json *input =
        arguments && arguments->size == 1 ? json_first(arguments) : json_get(arguments, "input");
    if (json_is(input, JSON_STRING))
        json_write(&a->out, input);
    else
        json_write_string(&a->out, text->data, text->size);
    a->out.failed |= fault.code == INFER_ERROR_MEMORY;
    json_free(arguments);
}

static void write_text_member(answer *a, const item *it, bool is_empty) {
    buffer_format(&a->out, ",\"%s\":%s", item_words[it->kind].key, is_empty ? "\"\"" : "");
    if (!is_empty) write_item_text(a, it);
}

// Only a message has them.
static void write_logprobs(answer *a, const item *it, logprob_span span) {
    if (it->kind != ITEM_MESSAGE) return;
    buffer_add_string(&a->out, a->logprobs ? ",\"logprobs\":" : ",\"logprobs\":[]");
    if (a->logprobs) logprobs_write(&a->out, a->logprobs, span, REPLY_CONTENT);
}

static void write_content_part(answer *a, const item *it, bool is_empty) {
    buffer_format(&a->out, "{\"type\":\"%s\"", item_words[it->kind].events);
    write_text_member(a, it, is_empty);
    write_logprobs(a, it, is_empty ? (logprob_span){0} : it->part->logprobs);
    buffer_add_string(&a->out, it->kind == ITEM_MESSAGE ? ",\"annotations\":[]}" : "}");
}

static void write_item_id(answer *a, const char *key, const item *it) {
    buffer_format(&a->out, ",\"%s\":\"%s_%s_%zu\"", key, item_words[it->kind].id_prefix, a->id,
                  it->index);
}

// An item that has only just begun has no text.
static void write_item(answer *a, const item *it, bool is_beginning) {
    bool is_last = !answer_part_at(a, it->index + 1);
    bool is_cut = is_call(it) ? !it->part->is_whole : is_last && a->end == END_AT_LIMIT;
    const char *status = is_cut ? "incomplete" : "completed";
    buffer_format(&a->out, "{\"type\":\"%s\",\"status\":\"%s\"", item_words[it->kind].type,
                  is_beginning ? "in_progress" : status);
    write_item_id(a, "id", it);
    if (is_call(it)) {
        buffer_format(&a->out, ",\"call_id\":\"call_%s_%zu\",\"name\":", a->id, it->index);
        answer_write_text(&a->out, it->tool.name);
        if (it->tool.space) {
            buffer_add_string(&a->out, ",\"namespace\":");
            answer_write_text(&a->out, it->tool.space);
        }
        write_text_member(a, it, is_beginning || (is_cut && it->kind == ITEM_CUSTOM));
    } else {
        buffer_add_string(&a->out,
                          it->kind == ITEM_MESSAGE ? ",\"role\":\"assistant\"" : ",\"summary\":[]");
        buffer_add_string(&a->out, ",\"content\":[");
        if (!is_beginning) write_content_part(a, it, false);
        buffer_add_string(&a->out, "]");
    }
    buffer_add_string(&a->out, "}");
}

// ---- The response

static void write_echo(answer *a, const char *key, const char *otherwise) {
    const json *given = json_field(a->request->body, key);
    buffer_format(&a->out, ",\"%s\":%s", key, given ? "" : otherwise);
    if (given) json_write(&a->out, given);
}

// Writes as far as the opening of the list of items.
static void open_response(answer *a, const char *status) {
    buffer_format(&a->out,
                  "{\"id\":\"resp_%s\",\"object\":\"response\",\"created_at\":%lld,\"status\":\"%"
                  "s\",\"store\":false,\"model\":",
                  a->id, a->created, status);
    answer_write_text(&a->out, a->service->name);
    write_echo(a, "tools", "[]");
    write_echo(a, "tool_choice", "\"auto\"");
    write_echo(a, "parallel_tool_calls", "true");
    buffer_add_string(&a->out, ",\"output\":[");
}

static void write_usage(answer *a) {
    int n_prompt = a->prompt->tokens.count, n_reply = a->report.n_generated;
    buffer_format(&a->out,
                  ",\"usage\":{\"input_tokens\":%d,\"output_tokens\":%d,\"total_tokens\":%d,"
                  "\"input_tokens_details\":{\"cached_tokens\":%d,\"cache_write_tokens\":0},"
                  "\"output_tokens_details\":{\"reasoning_tokens\":%d}}",
                  n_prompt, n_reply, n_prompt + n_reply, a->report.n_reused, a->n_reasoning);
}

static void write_whole(answer *a) {
    bool is_cut = a->end == END_AT_LIMIT;
    open_response(a, is_cut ? "incomplete" : "completed");
    for (size_t i = 0; answer_part_at(a, i); i++) {
        item it = item_at(a, i);
        json_write_comma(&a->out);
        write_item(a, &it, false);
    }
    buffer_format(&a->out, "],\"error\":null,\"incomplete_details\":%s",
                  is_cut ? "{\"reason\":\"max_output_tokens\"}" : "null");
    write_usage(a);
    answer_write_timings(a);
    buffer_add_string(&a->out, "}");
}

// ---- Streams. `n_blocks` counts the items that have begun.

static void open_event(answer *a, const char *subject, const char *step) {
    buffer_format(&a->out,
                  "event: response.%s%s\ndata: {\"type\":\"response.%s%s\",\"sequence_number\":%d",
                  subject, step, subject, step, a->n_events++);
}

static void close_event(answer *a) { buffer_add_string(&a->out, "}\n\n"); }

static void open_status_event(answer *a, const char *name) {
    open_event(a, name, "");
    buffer_add_string(&a->out, ",\"response\":");
    open_response(a, "in_progress");
    buffer_add_string(&a->out, "]}");
}

static void stream_begin(answer *a) {
    open_status_event(a, "created");
    close_event(a);
}

static void stream_idle(answer *a) {
    open_status_event(a, "in_progress");
    close_event(a);
}

static void stream_progress(answer *a) {
    open_status_event(a, "in_progress");
    answer_write_progress(a);
    close_event(a);
}

static void stream_item(answer *a, const item *it, bool is_beginning) {
    open_event(a, "output_item", is_beginning ? ".added" : ".done");
    buffer_format(&a->out, ",\"output_index\":%zu,\"item\":", it->index);
    write_item(a, it, is_beginning);
    close_event(a);
}

// An event about the text of an item.
static void open_text_event(answer *a, const item *it, const char *subject, const char *step) {
    open_event(a, subject, step);
    write_item_id(a, "item_id", it);
    buffer_format(&a->out, ",\"output_index\":%zu%s", it->index,
                  is_call(it) ? "" : ",\"content_index\":0");
}

static void open_own_event(answer *a, const item *it, const char *step) {
    open_text_event(a, it, item_words[it->kind].events, step);
}

static void stream_content_part(answer *a, const item *it, bool is_beginning) {
    if (is_call(it)) return;
    open_text_event(a, it, "content_part", is_beginning ? ".added" : ".done");
    buffer_add_string(&a->out, ",\"part\":");
    write_content_part(a, it, is_beginning);
    close_event(a);
}

// Codex runs a call as soon as it is done, so one that was cut off never is.
static void end_item(answer *a) {
    if (!a->n_blocks) return;
    item it = item_at(a, (size_t)a->n_blocks - 1);
    if (is_call(&it) && !it.part->is_whole) return;
    if (it.kind == ITEM_CUSTOM) {
        open_own_event(a, &it, ".delta");
        buffer_add_string(&a->out, ",\"delta\":");
        write_item_text(a, &it);
        close_event(a);
    }
    open_own_event(a, &it, ".done");
    write_logprobs(a, &it, it.part->logprobs);
    write_text_member(a, &it, false);
    if (it.kind == ITEM_FUNCTION) {
        buffer_add_string(&a->out, ",\"name\":");
        answer_write_text(&a->out, it.tool.name);
    }
    close_event(a);
    stream_content_part(a, &it, false);
    stream_item(a, &it, false);
}

// The event has been added to the parts already.
static void stream_event(answer *a, reply_event event, const char *text, size_t size) {
    bool is_new = answer_part_at(a, (size_t)a->n_blocks) != NULL;
    if (is_new) {
        end_item(a);
        a->n_blocks++;
    }
    item it = item_at(a, (size_t)a->n_blocks - 1);
    if (is_new) {
        stream_item(a, &it, true);
        stream_content_part(a, &it, true);
    }
    if (event == REPLY_CALL_START || event == REPLY_CALL_END || it.kind == ITEM_CUSTOM) return;
    open_own_event(a, &it, ".delta");
    write_logprobs(a, &it, a->new_logprobs);
    buffer_add_string(&a->out, ",\"delta\":");
    json_write_string(&a->out, text, size);
    close_event(a);
}

static void stream_end(answer *a) {
    end_item(a);
    open_event(a, a->end == END_AT_LIMIT ? "incomplete" : "completed", "");
    buffer_add_string(&a->out, ",\"response\":");
    write_whole(a);
    close_event(a);
}

static void stream_failure(answer *a, const refusal *refused) {
    const char *code = refusal_status(refused) < 500 ? "invalid_prompt" : "server_error";
    if (refused->cause.code == INFER_ERROR_CONTEXT_FULL) code = "context_length_exceeded";
    if (!a->n_events) stream_begin(a);
    open_event(a, "failed", "");
    buffer_add_string(&a->out, ",\"response\":");
    open_response(a, "failed");
    buffer_format(&a->out, "],\"error\":{\"code\":\"%s\",\"message\":", code);
    answer_write_text(&a->out, refused->cause.message);
    buffer_add_string(&a->out, "}}");
    close_event(a);
}

const api openai_responses = {
    .read = request_read_responses,
    .make_prompt = request_prompt_from_messages,
    .write_whole = write_whole,
    .write_refusal = openai_write_refusal,
    .streams_parts_again = true,
    .streams_overflow = true,
    .stream_begin = stream_begin,
    .stream_event = stream_event,
    .stream_idle = stream_idle,
    .stream_progress = stream_progress,
    .stream_end = stream_end,
    .stream_failure = stream_failure,
};
