// anthropic_answer.c: answers in the words of Anthropic's Messages API.
#include "server/answer.h"

#include <string.h>

static void open_event(buffer *out, const char *type) {
    buffer_format(out, "event: %s\ndata: {\"type\":\"%s\"", type, type);
}

static void close_event(buffer *out) { buffer_add_string(out, "}\n\n"); }

static const char *error_type(int status) {
    switch (status) {
    case 401: return "authentication_error";
    case 403: return "permission_error";
    case 404: return "not_found_error";
    case 413: return "request_too_large";
    case 500: return "api_error";
    case 503: return "overloaded_error";
    default: return "invalid_request_error";
    }
}

static void write_refusal(buffer *out, const refusal *refused) {
    buffer_format(out, "{\"type\":\"error\",\"error\":{\"type\":\"%s\",\"message\":",
                  error_type(refusal_status(refused)));
    answer_write_text(out, refused->cause.message);
    buffer_add_string(out, "}}");
}

// Writes as far as the opening of the list of blocks.
static void open_message(answer *a) {
    buffer_format(
        &a->out,
        "{\"id\":\"msg_%s\",\"type\":\"message\",\"role\":\"assistant\",\"model\":", a->id);
    answer_write_text(&a->out, a->service->name);
    buffer_add_string(&a->out, ",\"content\":[");
}

static void write_reason(answer *a) {
    static const char *const reasons[] = {"end_turn", "stop_sequence", "max_tokens", "tool_use"};
    buffer_format(&a->out, "\"stop_reason\":\"%s\",\"stop_sequence\":", reasons[a->end]);
    json_write(&a->out, a->end == END_AT_STOP_STRING ? a->stop_string : NULL);
}

static void write_usage(answer *a) {
    buffer_format(&a->out,
                  ",\"usage\":{\"input_tokens\":%d,\"cache_read_input_tokens\":%d,"
                  "\"cache_creation_input_tokens\":0,\"output_tokens\":%d}",
                  a->prompt->tokens.count - a->report.n_reused, a->report.n_reused,
                  a->report.n_generated);
}

// The input of a call that is not whole is not JSON, so it is left empty. Thinking is signed with
// the answer's id, since clients take a block without a signature for one that was cut off.
static void write_block(answer *a, const answer_part *part, int call_index) {
    if (part->kind == REPLY_CALL_START) {
        buffer_format(&a->out, "{\"type\":\"tool_use\",\"id\":\"toolu_%s_%d\",\"name\":", a->id,
                      call_index);
        json_write_string(&a->out, part->name.data, part->name.size);
        buffer_format(&a->out, ",\"input\":%s}", part->is_whole ? part->text.data : "{}");
        return;
    }
    if (part->kind == REPLY_CONTENT)
        buffer_add_string(&a->out, "{\"type\":\"text\",\"text\":");
    else
        buffer_format(&a->out, "{\"type\":\"thinking\",\"signature\":\"%s\",\"thinking\":",
                      a->request->is_streamed ? "" : a->id);
    json_write_string(&a->out, part->text.data, part->text.size);
    buffer_add_string(&a->out, "}");
}

static void write_whole(answer *a) {
    open_message(a);
    int n_calls = 0;
    for (size_t i = 0; answer_part_at(a, i); i++) {
        if (i) buffer_add_string(&a->out, ",");
        write_block(a, answer_part_at(a, i), n_calls);
        n_calls += answer_part_at(a, i)->kind == REPLY_CALL_START;
    }
    buffer_add_string(&a->out, "],");
    write_reason(a);
    write_usage(a);
    answer_write_timings(a);
    buffer_add_string(&a->out, "}");
}

// ---- Streams. `open_block` is the event that adds to the block, or REPLY_CALL_END if none is
// open.

static void stream_begin(answer *a) {
    a->open_block = REPLY_CALL_END;
    open_event(&a->out, "message_start");
    buffer_add_string(&a->out, ",\"message\":");
    open_message(a);
    buffer_add_string(&a->out, "],\"stop_reason\":null,\"stop_sequence\":null");
    write_usage(a); // what is reused is not yet known, and the last delta puts that right
    buffer_add_string(&a->out, "}");
    close_event(&a->out);
}

static void stream_delta(answer *a, const char *type, const char *key, const char *text,
                         size_t size) {
    open_event(&a->out, "content_block_delta");
    buffer_format(&a->out,
                  ",\"index\":%d,\"delta\":{\"type\":\"%s_delta\",\"%s\":", a->n_blocks - 1, type,
                  key);
    json_write_string(&a->out, text, size);
    buffer_add_string(&a->out, "}");
    close_event(&a->out);
}

static void close_block(answer *a) {
    if (a->open_block == REPLY_CALL_END) return;
    if (a->open_block == REPLY_REASONING)
        stream_delta(a, "signature", "signature", a->id, strlen(a->id));
    open_event(&a->out, "content_block_stop");
    buffer_format(&a->out, ",\"index\":%d", a->n_blocks - 1);
    close_event(&a->out);
    a->open_block = REPLY_CALL_END;
}

static void stream_event(answer *a, reply_event event, const char *text, size_t size) {
    if (event != a->open_block) close_block(a);
    if (event == REPLY_CALL_END) return;
    if (event != a->open_block) {
        open_event(&a->out, "content_block_start");
        buffer_format(&a->out, ",\"index\":%d,\"content_block\":", a->n_blocks++);
        write_block(a, &(answer_part){event, .name = {.data = (char *)text, .size = size}},
                    a->n_calls - 1);
        close_event(&a->out);
        a->open_block = event == REPLY_CALL_START ? REPLY_ARGUMENTS : event;
    }
    if (event == REPLY_REASONING) stream_delta(a, "thinking", "thinking", text, size);
    if (event == REPLY_CONTENT) stream_delta(a, "text", "text", text, size);
    if (event == REPLY_ARGUMENTS) stream_delta(a, "input_json", "partial_json", text, size);
}

// Claude Code does not count pings, so this is an empty delta, in the block that is likely next.
static void stream_idle(answer *a) {
    bool will_reason = !a->n_blocks && a->prompt->in_reasoning;
    reply_event next = will_reason ? REPLY_REASONING : REPLY_CONTENT;
    stream_event(a, a->open_block == REPLY_CALL_END ? next : a->open_block, "", 0);
}

static void stream_progress(answer *a) {
    open_event(&a->out, "ping");
    answer_write_progress(a);
    close_event(&a->out);
}

static void stream_failure(answer *a, const refusal *refused) {
    buffer_add_string(&a->out, "event: error\ndata: ");
    write_refusal(&a->out, refused);
    buffer_add_string(&a->out, "\n\n");
}

static void stream_end(answer *a) {
    close_block(a);
    open_event(&a->out, "message_delta");
    buffer_add_string(&a->out, ",\"delta\":{");
    write_reason(a);
    buffer_add_string(&a->out, "}");
    write_usage(a);
    answer_write_timings(a);
    close_event(&a->out);
    open_event(&a->out, "message_stop");
    close_event(&a->out);
}

const api anthropic_messages = {
    .read = request_read_anthropic,
    .make_prompt = request_prompt_from_messages,
    .write_whole = write_whole,
    .write_refusal = write_refusal,
    .stream_begin = stream_begin,
    .stream_event = stream_event,
    .stream_idle = stream_idle,
    .stream_progress = stream_progress,
    .stream_end = stream_end,
    .stream_failure = stream_failure,
};
