// request.c: reads and checks the fields of OpenAI's requests, and those that llama.cpp adds.
#include "server/request.h"

#include "common/schema.h"
#include "server/refusal.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

const json *request_field(const json *object, const char *key) {
    const json *found = json_get(object, key);
    return json_is(found, JSON_NULL) ? NULL : found;
}

// ---- Single fields. Each leaves its result alone if the field is absent.

static bool read_bool(const json *object, const char *key, bool *result, infer_error *error) {
    const json *given = request_field(object, key);
    *result = json_bool(given, *result);
    return !given || given->type <= JSON_TRUE ||
           BAD_REQUEST(error, "%s must be true or false", key);
}

static bool read_real(const json *object, const char *key, double min, double max, float *result,
                      infer_error *error) {
    const json *given = request_field(object, key);
    double number = json_number(given, NAN);
    if (number >= min && number <= max) *result = (float)number;
    return !given || (number >= min && number <= max) ||
           BAD_REQUEST(error, "%s must be a number from %g to %g", key, min, max);
}

// Clients are set up with limits beyond any context, so there is no greatest value.
static bool read_count(const json *object, const char *key, int *result, infer_error *error) {
    const json *given = request_field(object, key);
    double number = json_number(given, NAN);
    bool ok = number >= -1 && number == floor(number);
    if (ok) *result = (int)fmin(number, INT_MAX);
    return !given || ok || BAD_REQUEST(error, "%s must be a whole number, -1 or more", key);
}

// ---- What both kinds of request have

// Each of these would change the answer, unless it is false, empty or at its harmless value.
static bool refuse_unsupported(const json *body, infer_error *error) {
    static const struct {
        const char *key;
        double harmless;
    } fields[] = {
        {"n", 1},
        {"best_of", 1},
        {"logprobs", NAN},
        {"top_logprobs", 0},
        {"n_probs", 0},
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
        const json *given = request_field(body, fields[i].key);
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

static bool read_stops(request *r, infer_error *error) {
    const json *given = request_field(r->body, "stop");
    bool is_list = json_is(given, JSON_ARRAY);
    for (const json *stop = is_list ? json_first(given) : given; stop;
         stop = is_list ? json_next(stop) : NULL) {
        if (stop->type != JSON_STRING || stop->size > MAX_STOP_SIZE || r->n_stops == MAX_STOPS)
            return BAD_REQUEST(error, "stop must be up to %d strings, each of up to %d bytes",
                               MAX_STOPS, MAX_STOP_SIZE);
        if (stop->size) r->stops[r->n_stops++] = stop;
    }
    return true;
}

static void add_bias(request *r, infer_token token, float bias) {
    buffer_add(&r->biases, &(infer_logit_bias){token, bias}, sizeof(infer_logit_bias));
}

static bool read_biases(request *r, const service *s, infer_error *error) {
    int n_vocab = infer_model_describe(s->model)->n_vocab;
    const json *given = request_field(r->body, "logit_bias");
    bool ignores_stops = s->ignores_stop_tokens;
    if (!read_bool(r->body, "ignore_eos", &ignores_stops, error)) return false;
    bool ok = !given || given->type == JSON_OBJECT || (given->type == JSON_ARRAY && !given->size);
    buffer_add(&r->biases, s->sampling.biases,
               (size_t)s->sampling.n_biases * sizeof(infer_logit_bias));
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
        if (infer_token_flags(s->model, token) & INFER_TOKEN_STOP) add_bias(r, token, -INFINITY);
    r->sampling.biases = (const infer_logit_bias *)r->biases.data;
    r->sampling.n_biases = (int)(r->biases.size / sizeof(infer_logit_bias));
    return !r->biases.failed || FAILURE_MEMORY(error);
}

static bool read_seed(request *r, const service *s, infer_error *error) {
    const json *given = request_field(r->body, "seed");
    if (given && (given->type != JSON_NUMBER || strpbrk(given->text, ".eE")))
        return BAD_REQUEST(error, "seed must be a whole number");
    if (given && strcmp(given->text, "-1") != 0)
        r->sampling.seed = strtoull(given->text, NULL, 10);
    else if (given || !s->has_seed)
        r->sampling.seed = random_bits();
    return true;
}

static bool read_sampling(request *r, const service *s, infer_error *error) {
    const json *body = r->body;
    infer_sampler_options *o = &r->sampling;
    *o = s->sampling;
    bool ok = read_real(body, "temperature", 0, 1000, &o->temperature, error) &&
              read_count(body, "top_k", &o->top_k, error) &&
              read_real(body, "top_p", 0, 1, &o->top_p, error) &&
              read_real(body, "min_p", 0, 1, &o->min_p, error) &&
              read_real(body, "repetition_penalty", 0.001, 1000, &o->repeat_penalty, error) &&
              read_real(body, "repeat_penalty", 0.001, 1000, &o->repeat_penalty, error) &&
              read_real(body, "presence_penalty", -1000, 1000, &o->presence_penalty, error) &&
              read_real(body, "frequency_penalty", -1000, 1000, &o->frequency_penalty, error) &&
              read_count(body, "repeat_last_n", &o->penalty_window, error) &&
              read_seed(r, s, error) && read_biases(r, s, error);
    sampling_take_zeros(o);
    return ok;
}

static bool read_limit(request *r, const service *s, infer_error *error) {
    int limit = -1;
    if (!read_count(r->body, "n_predict", &limit, error) ||
        !read_count(r->body, "max_tokens", &limit, error) ||
        !read_count(r->body, "max_completion_tokens", &limit, error))
        return false;
    r->max_tokens = limit < 0 ? INT_MAX : limit;
    if (s->max_tokens > 0 && s->max_tokens < r->max_tokens) r->max_tokens = s->max_tokens;
    return limit || BAD_REQUEST(error, "max_tokens must be at least 1");
}

static bool read_response_format(request *r, infer_error *error) {
    const json *given = request_field(r->body, "response_format"), *type = json_get(given, "type");
    if (!given || json_equals(type, "text")) return true;
    r->rules.json_content = true;
    bool has_schema = json_equals(type, "json_schema");
    r->rules.schema = request_field(has_schema ? json_get(given, "json_schema") : given, "schema");
    return json_equals(type, "json_object") || (has_schema && r->rules.schema) ||
           BAD_REQUEST(error, "response_format must be of type text or json_object, or of type "
                              "json_schema with json_schema.schema");
}

bool request_read_completion(request *r, json *body, const service *s, infer_error *error) {
    r->body = body;
    return refuse_unsupported(body, error) && read_bool(body, "stream", &r->is_streamed, error) &&
           read_bool(json_get(body, "stream_options"), "include_usage", &r->wants_usage, error) &&
           read_stops(r, error) && read_limit(r, s, error) && read_sampling(r, s, error) &&
           read_response_format(r, error);
}

// ---- Chat

static bool read_tools(request *r, infer_error *error) {
    const json *choice = request_field(r->body, "tool_choice");
    bool is_parallel = true;
    r->tools = request_field(r->body, "tools");
    if (r->tools && r->tools->type != JSON_ARRAY) return BAD_REQUEST(error, "tools must be a list");
    for (const json *tool = json_first(r->tools); tool; tool = json_next(tool)) {
        if (!tool_name(tool) &&
            !strcmp(json_string(json_get(tool, "type"), "function"), "function"))
            return BAD_REQUEST(error, "each of tools needs a function with a name");
        if (tool_name(tool)) r->rules.tools = r->tools;
    }
    if (!read_bool(r->body, "parallel_tool_calls", &is_parallel, error)) return false;
    r->rules.single_call = !is_parallel;
    r->rules.tool_name = json_string(json_get(json_get(choice, "function"), "name"), NULL);
    if (json_equals(choice, "none"))
        r->rules.choice = TOOL_CHOICE_NONE;
    else if (json_equals(choice, "required") || r->rules.tool_name)
        r->rules.choice = TOOL_CHOICE_REQUIRED;
    else if (choice && !json_equals(choice, "auto"))
        return BAD_REQUEST(error, "tool_choice must be auto, none, required or a named function");
    return true;
}

// Each client has its own switch. One in chat_template_kwargs has the last word.
static bool read_thinking(request *r, const service *s, infer_error *error) {
    const json *type = json_get(json_get(r->body, "thinking"), "type");
    const json *enable = request_field(r->body, "enable_thinking");
    const char *effort = json_string(json_get(json_get(r->body, "reasoning"), "effort"), NULL);
    effort = json_string(json_get(r->body, "reasoning_effort"), effort);
    bool is_on = type ? !json_equals(type, "disabled") : effort && strcmp(effort, "none") != 0;
    if (!read_bool(r->body, "enable_thinking", &is_on, error)) return false;
    r->thinking = !type && !enable && !effort ? s->thinking : is_on ? THINKING_ON : THINKING_OFF;
    r->effort = effort && strcmp(effort, "none") != 0 ? effort : NULL;
    r->kwargs = request_field(r->body, "chat_template_kwargs");
    return !r->kwargs || r->kwargs->type == JSON_OBJECT ||
           BAD_REQUEST(error, "chat_template_kwargs must be an object");
}

bool request_read_chat(request *r, json *body, const service *s, infer_error *error) {
    if (!request_read_completion(r, body, s, error)) return false;
    r->messages = json_get(body, "messages");
    if (!json_is(r->messages, JSON_ARRAY) || !r->messages->size)
        return BAD_REQUEST(error, "messages must be a list of at least one message");
    return read_tools(r, error) && read_thinking(r, s, error);
}

void request_free(request *r) {
    json_free(r->body);
    buffer_free(&r->origins);
    buffer_free(&r->biases);
}
