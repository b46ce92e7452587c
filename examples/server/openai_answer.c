// openai_answer.c: answers in the words of OpenAI's chat and text completions.
#include "server/answer.h"

void openai_write_refusal(buffer *out, const refusal *refused) {
    int status = refusal_status(refused);
    const char *code = status == 401 ? "\"invalid_api_key\"" : "null";
    if (refused->cause.code == INFER_ERROR_CONTEXT_FULL) code = "\"context_length_exceeded\"";
    buffer_add_string(out, "{\"error\":{\"message\":");
    answer_write_text(out, refused->cause.message);
    buffer_format(out, ",\"type\":\"%s\",\"param\":null,\"code\":%s}}",
                  status < 500 ? "invalid_request_error" : "server_error", code);
}

// Writes as far as the opening of the list of choices.
static void open_object(answer *a) {
    bool is_streamed = a->request->is_streamed, is_raw = a->api->is_raw;
    buffer_format(&a->out, "%s{\"id\":\"%s-%s\",\"object\":\"%s\",\"created\":%lld,\"model\":",
                  is_streamed ? "data: " : "", is_raw ? "cmpl" : "chatcmpl", a->id,
                  is_raw        ? "text_completion"
                  : is_streamed ? "chat.completion.chunk"
                                : "chat.completion",
                  a->created);
    answer_write_text(&a->out, a->service->name);
    buffer_add_string(&a->out, ",\"choices\":[");
}

// A text completion has OpenAI's lists, and the `content` that llama.cpp gives in their place.
static void write_logprobs(answer *a, logprob_span span) {
    if (!a->logprobs || (a->request->is_streamed && span.start == span.end)) {
        buffer_add_string(&a->out, "null");
        return;
    }
    buffer_add_string(&a->out, "{\"content\":");
    logprobs_write(&a->out, a->logprobs, span, REPLY_CONTENT);
    if (a->api->is_raw) {
        logprobs_write_columns(&a->out, a->logprobs, span);
    } else {
        buffer_add_string(&a->out, ",\"refusal\":null,\"reasoning_content\":");
        logprobs_write(&a->out, a->logprobs, span, REPLY_REASONING);
    }
    buffer_add_string(&a->out, "}");
}

// `key` is that of the text, the delta or the message, which the caller goes on to write.
static void open_choice(answer *a, const char *key, logprob_span span) {
    open_object(a);
    buffer_add_string(&a->out, "{\"index\":0,\"logprobs\":");
    write_logprobs(a, span);
    buffer_format(&a->out, ",\"%s\":", key);
}

static void close_delta(answer *a) { buffer_add_string(&a->out, ",\"finish_reason\":null}]}\n\n"); }

static void write_reason(answer *a) {
    static const char *const reasons[] = {"stop", "stop", "length", "tool_calls"};
    buffer_format(&a->out, ",\"finish_reason\":\"%s\"}]", reasons[a->end]);
}

static void write_usage(answer *a) {
    int n_prompt = a->prompt->tokens.count, n_reply = a->report.n_generated;
    buffer_format(&a->out,
                  ",\"usage\":{\"prompt_tokens\":%d,\"completion_tokens\":%d,\"total_tokens\":%d,"
                  "\"prompt_tokens_details\":{\"cached_tokens\":%d}}",
                  n_prompt, n_reply, n_prompt + n_reply, a->report.n_reused);
}

// Leaves the function open, for its arguments.
static void write_call(answer *a, int index, const char *name, size_t size) {
    buffer_format(&a->out,
                  "\"id\":\"call_%s_%d\",\"type\":\"function\",\"function\":{\"name\":", a->id,
                  index);
    json_write_string(&a->out, name, size);
    buffer_add_string(&a->out, ",\"arguments\":");
}

// ---- Whole answers

// Writes `before` and the parts of one kind as one string, or else `otherwise`.
static void write_joined(answer *a, reply_event kind, const char *before, const char *otherwise) {
    buffer text = {0};
    for (size_t i = 0; answer_part_at(a, i); i++) {
        const answer_part *part = answer_part_at(a, i);
        if (part->kind == kind) buffer_add(&text, part->text.data, part->text.size);
    }
    buffer_add_string(&a->out, text.size ? before : otherwise);
    if (text.size) json_write_string(&a->out, text.data, text.size);
    a->out.failed |= text.failed;
    buffer_free(&text);
}

static void write_message(answer *a) {
    buffer_add_string(&a->out, "{\"role\":\"assistant\",\"content\":");
    write_joined(a, REPLY_CONTENT, "", a->n_calls ? "null" : "\"\"");
    write_joined(a, REPLY_REASONING, ",\"reasoning_content\":", "");
    int n_calls = 0;
    for (size_t i = 0; answer_part_at(a, i); i++) {
        const answer_part *part = answer_part_at(a, i);
        if (part->kind != REPLY_CALL_START) continue;
        buffer_add_string(&a->out, n_calls ? ",{" : ",\"tool_calls\":[{");
        write_call(a, n_calls++, part->name.data, part->name.size);
        json_write_string(&a->out, part->text.data, part->text.size);
        buffer_add_string(&a->out, "}}");
    }
    buffer_add_string(&a->out, n_calls ? "]}" : "}");
}

static void write_whole(answer *a) {
    open_choice(a, a->api->is_raw ? "text" : "message", (logprob_span){0, a->new_logprobs.end});
    if (a->api->is_raw)
        write_joined(a, REPLY_CONTENT, "", "\"\"");
    else
        write_message(a);
    write_reason(a);
    write_usage(a);
    answer_write_timings(a);
    buffer_add_string(&a->out, "}");
}

// ---- Streams

// Benchmarks take the first delta for the end of the prompt, so the role waits until there is
// another to send.
static void open_delta(answer *a) {
    if (!a->api->is_raw && !a->n_blocks++) {
        open_choice(a, "delta", (logprob_span){0});
        buffer_add_string(&a->out, "{\"role\":\"assistant\",\"content\":\"\"}");
        close_delta(a);
    }
    open_choice(a, a->api->is_raw ? "text" : "delta", a->new_logprobs);
}

static void open_empty_delta(answer *a) {
    open_delta(a);
    buffer_add_string(&a->out, a->api->is_raw ? "\"\"" : "{}");
}

static void stream_idle(answer *a) {
    open_empty_delta(a);
    close_delta(a);
}

static void stream_progress(answer *a) {
    open_empty_delta(a);
    buffer_add_string(&a->out, ",\"finish_reason\":null}]");
    answer_write_progress(a);
    buffer_add_string(&a->out, "}\n\n");
}

static void stream_failure(answer *a, const refusal *refused) {
    buffer_add_string(&a->out, "data: ");
    openai_write_refusal(&a->out, refused);
    buffer_add_string(&a->out, "\n\n");
}

static void stream_text(answer *a, reply_event event, const char *text, size_t size) {
    (void)event;
    open_delta(a);
    json_write_string(&a->out, text, size);
    close_delta(a);
}

static void stream_delta(answer *a, reply_event event, const char *text, size_t size) {
    if (event == REPLY_CALL_END) return;
    open_delta(a);
    if (event < REPLY_CALL_START) {
        buffer_format(&a->out,
                      "{\"%s\":", event == REPLY_CONTENT ? "content" : "reasoning_content");
        json_write_string(&a->out, text, size);
        buffer_add_string(&a->out, "}");
    } else {
        buffer_format(&a->out, "{\"tool_calls\":[{\"index\":%d,", a->n_calls - 1);
        if (event == REPLY_CALL_START)
            write_call(a, a->n_calls - 1, text, size);
        else
            buffer_add_string(&a->out, "\"function\":{\"arguments\":");
        json_write_string(&a->out, text, event == REPLY_CALL_START ? 0 : size);
        buffer_add_string(&a->out, "}}]}");
    }
    close_delta(a);
}

static void stream_end(answer *a) {
    open_empty_delta(a);
    write_reason(a);
    if (a->request->wants_usage) {
        buffer_add_string(&a->out, "}\n\n");
        open_object(a);
        buffer_add_string(&a->out, "]");
        write_usage(a);
    }
    answer_write_timings(a);
    buffer_add_string(&a->out, "}\n\ndata: [DONE]\n\n");
}

const api openai_chat = {
    .read = request_read_chat,
    .make_prompt = request_prompt_from_messages,
    .write_whole = write_whole,
    .write_refusal = openai_write_refusal,
    .stream_event = stream_delta,
    .stream_idle = stream_idle,
    .stream_progress = stream_progress,
    .stream_end = stream_end,
    .stream_failure = stream_failure,
};

const api openai_completion = {
    .read = request_read_completion,
    .make_prompt = request_prompt_from_text,
    .is_raw = true,
    .write_whole = write_whole,
    .write_refusal = openai_write_refusal,
    .stream_event = stream_text,
    .stream_idle = stream_idle,
    .stream_progress = stream_progress,
    .stream_end = stream_end,
    .stream_failure = stream_failure,
};
