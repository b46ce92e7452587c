// request.c: reads and checks the fields of a request that are not its messages.
#include "chat/prompt/request.h"

#include "chat/prompt/sampling.h"
#include "common/schema.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

chat_request chat_request_begin(const request_defaults *defaults, const heap_hooks *heap) {
    return (chat_request){
        .thinking = defaults->thinking,
        .budget = defaults->budget,
        .sampling = defaults->sampling,
        .biases.heap = heap,
        .max_tokens = defaults->max_tokens > 0 ? defaults->max_tokens : INT_MAX,
    };
}

void chat_request_free(chat_request *r) { buffer_free(&r->biases); }

// ---- Single fields. Each leaves its result alone if the field is absent.

bool request_read_bool(const json *body, const char *key, bool *result, infer_error *error) {
    const json *given = json_field(body, key);
    *result = json_bool(given, *result);
    return !given || given->type <= JSON_TRUE ||
           BAD_REQUEST(error, "%s must be true or false", key);
}

static bool read_real(const json *object, const char *key, double min, double max, float *result,
                      infer_error *error) {
    const json *given = json_field(object, key);
    double number = json_number(given, NAN);
    if (number >= min && number <= max) *result = (float)number;
    return !given || (number >= min && number <= max) ||
           BAD_REQUEST(error, "%s must be a number from %g to %g", key, min, max);
}

// Clients are set up with limits beyond any context, so there is no greatest value.
static bool read_count(const json *object, const char *key, int *result, infer_error *error) {
    const json *given = json_field(object, key);
    double number = json_number(given, NAN);
    bool ok = number >= -1 && number == floor(number);
    if (ok) *result = (int)fmin(number, INT_MAX);
    return !given || ok || BAD_REQUEST(error, "%s must be a whole number, -1 or more", key);
}

// ---- Sampling

static void add_bias(chat_request *r, infer_token token, float bias) {
    buffer_add(&r->biases, &(infer_logit_bias){token, bias}, sizeof(infer_logit_bias));
}

static bool read_biases(chat_request *r, const json *body, const request_defaults *defaults,
                        const infer_model *model, infer_error *error) {
    int n_vocab = infer_model_describe(model)->n_vocab;
    const json *given = json_field(body, "logit_bias");
    bool ignores_stops = defaults->ignores_stop_tokens;
    if (!request_read_bool(body, "ignore_eos", &ignores_stops, error)) return false;
    bool ok = !given || given->type == JSON_OBJECT || (given->type == JSON_ARRAY && !given->size);
    buffer_add(&r->biases, defaults->sampling.biases,
               (size_t)defaults->sampling.n_biases * sizeof(infer_logit_bias));
    for (const json *item = json_first(given); ok && item; item = json_next(item)) {
        char *end;
        long token = strtol(item->key, &end, 10);
        double bias = item->type == JSON_FALSE ? -INFINITY : json_number(item, NAN);
        ok = end != item->key && !*end && token >= 0 && token < n_vocab && bias <= 1000;
        if (ok) add_bias(r, (infer_token)token, bias < -1000 ? -INFINITY : (float)bias);
    }
    if (!ok)
        return BAD_REQUEST(error, "logit_bias must map token ids below %d to numbers up to 1000",
                           n_vocab);
    for (infer_token token = 0; ignores_stops && token < n_vocab; token++)
        if (infer_token_flags(model, token) & INFER_TOKEN_STOP) add_bias(r, token, -INFINITY);
    r->sampling.biases = (const infer_logit_bias *)r->biases.data;
    r->sampling.n_biases = (int)(r->biases.size / sizeof(infer_logit_bias));
    return !r->biases.failed || FAILURE_MEMORY(error);
}

// Standard C has no random source, so a seed is made of the time and of an address, which differs
// between requests and between processes.
static uint64_t fresh_seed(const chat_request *r) {
    struct timespec now = {0};
    timespec_get(&now, TIME_UTC);
    const uint64_t nanoseconds = (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
    return (nanoseconds * 0x9e3779b97f4a7c15 ^ (uintptr_t)r) * 0xbf58476d1ce4e5b9;
}

static bool read_seed(chat_request *r, const json *body, const request_defaults *defaults,
                      infer_error *error) {
    const json *given = json_field(body, "seed");
    if (given && (given->type != JSON_NUMBER || strpbrk(given->text, ".eE")))
        return BAD_REQUEST(error, "seed must be a whole number");
    if (given && strcmp(given->text, "-1") != 0)
        r->sampling.seed = strtoull(given->text, NULL, 10);
    else if (given || !defaults->has_seed)
        r->sampling.seed = fresh_seed(r);
    return true;
}

bool request_read_sampling(chat_request *r, const json *body, const request_defaults *defaults,
                           const infer_model *model, infer_error *error) {
    infer_sampler_options *o = &r->sampling;
    bool ok = read_real(body, "temperature", 0, 1000, &o->temperature, error) &&
              read_count(body, "top_k", &o->top_k, error) &&
              read_real(body, "top_p", 0, 1, &o->top_p, error) &&
              read_real(body, "min_p", 0, 1, &o->min_p, error) &&
              read_real(body, "repetition_penalty", 0.001, 1000, &o->repeat_penalty, error) &&
              read_real(body, "repeat_penalty", 0.001, 1000, &o->repeat_penalty, error) &&
              read_real(body, "presence_penalty", -1000, 1000, &o->presence_penalty, error) &&
              read_real(body, "frequency_penalty", -1000, 1000, &o->frequency_penalty, error) &&
              read_count(body, "repeat_last_n", &o->penalty_window, error) &&
              read_seed(r, body, defaults, error) && read_biases(r, body, defaults, model, error);
    sampling_take_zeros(o);
    return ok;
}

// ---- The end of a reply, and its form

bool request_read_stops(chat_request *r, const json *body, const char *key, infer_error *error) {
    const json *given = json_field(body, key);
    bool is_list = json_is(given, JSON_ARRAY);
    for (const json *stop = is_list ? json_first(given) : given; stop;
         stop = is_list ? json_next(stop) : NULL) {
        if (stop->type != JSON_STRING || stop->size > MAX_STOP_SIZE || r->n_stops == MAX_STOPS)
            return BAD_REQUEST(error, "%s must be up to %d strings, each of up to %d bytes", key,
                               MAX_STOPS, MAX_STOP_SIZE);
        if (stop->size) r->stops[r->n_stops++] = stop;
    }
    return true;
}

bool request_read_limit(chat_request *r, const json *body, const char *const *keys, int least,
                        infer_error *error) {
    for (; *keys; keys++) {
        int limit = -1;
        if (json_field(body, *keys) && !read_count(body, *keys, &limit, error)) return false;
        if (limit < 0) continue; // no limit, unless a later key has one
        if (limit < r->max_tokens) r->max_tokens = limit;
        return limit >= least || BAD_REQUEST(error, "%s must be at least %d", *keys, least);
    }
    return true;
}

bool request_read_format(chat_request *r, const json *format, const json *holder, const char *field,
                         infer_error *error) {
    const json *type = json_get(format, "type");
    if (!format || json_equals(type, "text")) return true;
    r->rules.json_content = true;
    r->rules.schema = json_field(holder, "schema");
    return json_equals(type, "json_object") ||
           (json_equals(type, "json_schema") && r->rules.schema) ||
           BAD_REQUEST(
               error,
               "%s must be of type text or json_object, or of type json_schema with a schema",
               field);
}

bool request_read_output(chat_request *r, const json *body, const request_defaults *defaults,
                         const infer_model *model, infer_error *error) {
    static const char *const limits[] = {"max_completion_tokens", "max_tokens", "n_predict", NULL};
    const json *format = json_field(body, "response_format"), *holder = format;
    if (json_equals(json_get(format, "type"), "json_schema"))
        holder = json_get(format, "json_schema");
    return request_read_stops(r, body, "stop", error) &&
           request_read_limit(r, body, limits, 1, error) &&
           request_read_sampling(r, body, defaults, model, error) &&
           request_read_format(r, format, holder, "response_format", error);
}

// ---- Tools

static bool read_tool_choice(grammar_options *rules, const json *choice, infer_error *error) {
    if (json_equals(json_get(choice, "type"), "allowed_tools")) {
        const json *allowed = json_get(choice, "allowed_tools");
        rules->allowed_tools = json_get(allowed, "tools");
        if (!json_is(rules->allowed_tools, JSON_ARRAY))
            return BAD_REQUEST(error, "tool_choice must have a list of the allowed tools");
        choice = json_field(allowed, "mode");
    }
    rules->tool_name = json_string(tool_name(choice), NULL);
    if (json_equals(choice, "none"))
        rules->choice = TOOL_CHOICE_NONE;
    else if (json_equals(choice, "required") || rules->tool_name)
        rules->choice = TOOL_CHOICE_REQUIRED;
    else if (choice && !json_equals(choice, "auto"))
        return BAD_REQUEST(
            error, "tool_choice must be auto, none, required, a named function or allowed_tools");
    return true;
}

bool request_read_tools(chat_request *r, const json *body, infer_error *error) {
    r->tools = json_field(body, "tools");
    if (r->tools && r->tools->type != JSON_ARRAY) return BAD_REQUEST(error, "tools must be a list");
    for (const json *tool = json_first(r->tools); tool; tool = json_next(tool)) {
        if (!tool_name(tool) &&
            !strcmp(json_string(json_get(tool, "type"), "function"), "function"))
            return BAD_REQUEST(error, "each of tools needs a function with a name");
        if (tool_name(tool)) r->rules.tools = r->tools;
    }
    bool is_parallel = true;
    if (!request_read_bool(body, "parallel_tool_calls", &is_parallel, error)) return false;
    r->rules.single_call = !is_parallel;
    return read_tool_choice(&r->rules, json_field(body, "tool_choice"), error);
}

// ---- Thinking

chat_thinking budget_thinking(reasoning_budget budget, chat_thinking asked) {
    return budget.is_set && !budget.n_tokens ? THINKING_OFF : asked;
}

static bool read_budget(reasoning_budget *budget, const json *body, infer_error *error) {
    int n_tokens = -1;
    if (!read_count(json_get(body, "reasoning"), "max_tokens", &n_tokens, error) ||
        !read_count(json_get(body, "thinking"), "budget_tokens", &n_tokens, error) ||
        !read_count(body, "reasoning_budget", &n_tokens, error))
        return false;
    if (n_tokens >= 0 && (!budget->is_set || n_tokens < budget->n_tokens)) {
        budget->is_set = true;
        budget->n_tokens = n_tokens;
    }
    const json *message = json_field(body, "reasoning_budget_message");
    budget->message = json_string(message, budget->message);
    return !message || (message->type == JSON_STRING && message->size <= MAX_STOP_SIZE) ||
           BAD_REQUEST(error, "reasoning_budget_message must be a string of up to %d bytes",
                       MAX_STOP_SIZE);
}

// Each client has its own switch. One in chat_template_kwargs has the last word. OpenAI's effort
// switches thinking on, and Anthropic's, in output_config, does not.
bool request_read_thinking(chat_request *r, const json *body, infer_error *error) {
    const json *type = json_get(json_get(body, "thinking"), "type");
    const char *effort = json_string(json_get(json_get(body, "reasoning"), "effort"), NULL);
    const json *given = json_field(body, "reasoning_effort");
    if (given && given->type != JSON_STRING)
        return BAD_REQUEST(error, "reasoning_effort must be a string");
    effort = json_string(given, effort);
    bool is_switched = type || effort || json_field(body, "enable_thinking");
    bool is_on = type ? !json_equals(type, "disabled") : effort && strcmp(effort, "none") != 0;
    if (!request_read_bool(body, "enable_thinking", &is_on, error) ||
        !read_budget(&r->budget, body, error))
        return false;
    if (is_switched) r->thinking = is_on ? THINKING_ON : THINKING_OFF;
    r->thinking = budget_thinking(r->budget, r->thinking);

    if (!effort) effort = json_string(json_get(json_get(body, "output_config"), "effort"), NULL);
    r->effort = effort && strcmp(effort, "none") != 0 ? effort : NULL;
    r->kwargs = json_field(body, "chat_template_kwargs");
    return !r->kwargs || r->kwargs->type == JSON_OBJECT ||
           BAD_REQUEST(error, "chat_template_kwargs must be an object");
}
