// request.c: what the readers of all APIs share, and the way from a request to its prompt.
#include "server/request.h"

#include "server/logprobs.h"

#include <math.h>
#include <string.h>

bool request_begin(request *r, json *body, const service *s, infer_error *error) {
    *r = (request){.body = body, .chat = chat_request_begin(&s->defaults, NULL)};
    r->chat.messages = &r->messages;
    return request_read_bool(body, "stream", &r->is_streamed, error) &&
           request_read_bool(body, "return_progress", &r->wants_progress, error);
}

void request_free(request *r) {
    json_free(r->body);
    json_free(r->toolset);
    messages_free(&r->messages);
    chat_request_free(&r->chat);
    buffer_free(&r->prefill);
}

// ---- Fields

// Each of these would change the answer, unless it is false, empty or at its harmless value.
bool request_refuse_unsupported(const json *body, infer_error *error) {
    static const struct {
        const char *key;
        double harmless;
    } fields[] = {
        {"n", 1},
        {"best_of", 1},
        {"prompt_logprobs", NAN},
        {"echo", NAN},
        {"suffix", NAN},
        {"min_tokens", 0},
        {"functions", NAN},
        {"audio", NAN},
        {"grammar", NAN},
        {"json_schema", NAN},
        {"mirostat", 0},
        {"typical_p", 1},
        {"dynatemp_range", 0},
        {"dry_multiplier", 0},
        {"lora", NAN},
        {"xtc_probability", 0},
        {"continue_final_message", NAN},
    };
    for (size_t i = 0; i < LENGTH_OF(fields); i++) {
        const json *given = json_field(body, fields[i].key);
        if (!given || given->type == JSON_FALSE || (given->type >= JSON_STRING && !given->size) ||
            json_number(given, NAN) == fields[i].harmless)
            continue;
        // Benchmarks send both, and without stop tokens every reply is at its longest.
        if (!strcmp(fields[i].key, "min_tokens") && json_bool(json_get(body, "ignore_eos"), false))
            continue;
        return isnan(fields[i].harmless)
                   ? BAD_REQUEST(error, "%s is not supported", fields[i].key)
                   : BAD_REQUEST(error, "%s can only be %g", fields[i].key, fields[i].harmless);
    }
    return true;
}

// Text completions have the number of likeliest tokens in `logprobs` itself, and llama.cpp has it
// in `n_probs`.
bool request_read_logprobs(request *r, infer_error *error) {
    static const char *const keys[] = {"n_probs", "logprobs", "top_logprobs"};
    for (size_t i = 0; i < LENGTH_OF(keys); i++) {
        const json *given = json_field(r->body, keys[i]);
        if (!given) continue;
        bool is_switch = strcmp(keys[i], "logprobs") == 0;
        int64_t n_top = is_switch && given->type <= JSON_TRUE ? 0 : json_natural(given);
        if (n_top < 0 || n_top > LOGPROBS_MAX_TOP)
            return BAD_REQUEST(error, "%s must be %sa whole number from 0 to %d", keys[i],
                               is_switch ? "true, false or " : "", LOGPROBS_MAX_TOP);
        if (n_top) r->n_top_logprobs = (int)n_top;
        r->wants_logprobs |= n_top || (is_switch && given->type != JSON_FALSE);
    }
    if (!r->wants_logprobs) return true;
    if (json_is(json_get(r->body, "logprobs"), JSON_FALSE))
        return BAD_REQUEST(error, "logprobs is false, but another field asks for them");
    return !json_bool(json_get(r->body, "post_sampling_probs"), false) ||
           BAD_REQUEST(error, "post_sampling_probs is not supported: logprobs are the model's own");
}

// A forced call or format leaves no place for text to go on from, so there the message stays one
// of the past.
bool request_take_prefill(request *r, infer_error *error) {
    size_t count = messages_count(&r->messages);
    const chat_message *last = messages_at(&r->messages, count - 1);
    bool is_forced = r->chat.rules.json_content || r->chat.rules.choice == TOOL_CHOICE_REQUIRED;
    if (count < 2 || last->role != ROLE_ASSISTANT || last->n_calls || is_forced) return true;
    buffer_add_string(&r->prefill, messages_text(&r->messages, last->content));
    messages_truncate(&r->messages, count - 1);
    if (r->prefill.size) r->chat.prefill = r->prefill.data;
    return !r->prefill.failed || FAILURE_MEMORY(error);
}

// ---- Tools

void request_open_tool(buffer *out, const char *name, const json *declared,
                       const json *parameters) {
    const json *description = json_field(declared, "description");
    json_write_comma(out);
    buffer_add_string(out, "{\"type\":\"function\",\"function\":{\"name\":");
    json_write_string(out, name, strlen(name));
    if (description) json_write_after(out, ",\"description\":", description);
    json_write_after(out, ",\"parameters\":", parameters);
    if (json_bool(json_get(declared, "strict"), false)) buffer_add_string(out, ",\"strict\":true");
    buffer_add_string(out, "}");
}

bool request_take_toolset(request *r, buffer *text, infer_error *error) {
    r->toolset = json_parse_buffer(text, error);
    return r->toolset && request_read_tools(&r->chat, r->toolset, error);
}

// ---- Prompts

static struct tm date_of_conversation(void *user, const json *messages) {
    return dates_find(user, messages, moment_now());
}

bool request_prompt_from_messages(token_prompt *p, const request *r, const service *s,
                                  infer_error *error) {
    prompt_options options = {
        .format = s->format,
        .model = s->model,
        .history_bytes = s->history_bytes,
        .template_bytes = s->template_bytes,
        .template_steps = s->template_steps,
        .is_only_counted = r->is_only_counted,
        .keeps_text = r->wants_prompt_text,
        .find_date = s->dates ? date_of_conversation : NULL,
        .user = s->dates,
    };
    return prompt_make(p, &r->chat, &options, error);
}

// The client has applied the template itself, so control tokens in the text count.
bool request_prompt_from_text(token_prompt *p, const request *r, const service *s,
                              infer_error *error) {
    const json *given = json_get(r->body, "prompt");
    int n_vocab = infer_model_describe(s->model)->n_vocab;
    p->skips_reasoning = true;
    if (json_is(given, JSON_ARRAY) && given->size == 1 && json_first(given)->type >= JSON_STRING)
        given = json_first(given);
    unsigned flags = INFER_TOKENIZE_BOS | INFER_TOKENIZE_SPECIAL;
    if (json_is(given, JSON_STRING) &&
        !tokens_add_text(&p->tokens, s->model, given->text, given->size, flags, error))
        return false;
    for (const json *id = json_first(given); id; id = json_next(id)) {
        int64_t number = given->type == JSON_ARRAY ? json_natural(id) : -1;
        if (number < 0 || number >= n_vocab)
            return BAD_REQUEST(
                error, "prompt must be one string, or one list of token ids below %d", n_vocab);
        if (!tokens_add(&p->tokens, &(infer_token){(infer_token)number}, 1, error)) return false;
    }
    return p->tokens.count || BAD_REQUEST(error, "prompt is missing or empty");
}
