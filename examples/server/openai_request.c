// openai_request.c: reads the requests of OpenAI's chat and text completions.
#include "chat/prompt/message_json.h"
#include "server/request.h"

bool request_read_completion(request *r, const service *s, infer_error *error) {
    const json *body = r->body;
    return request_refuse_unsupported(body, error) && request_read_logprobs(r, error) &&
           request_read_bool(json_get(body, "stream_options"), "include_usage", &r->wants_usage,
                             error) &&
           request_read_output(&r->chat, body, &s->defaults, s->model, error);
}

bool request_read_chat(request *r, const service *s, infer_error *error) {
    const json *messages = json_get(r->body, "messages");
    bool opens_reply = true;
    if (!request_read_completion(r, s, error) ||
        !request_read_bool(r->body, "add_generation_prompt", &opens_reply, error))
        return false;
    r->chat.no_generation_prompt = !opens_reply;
    if (!json_is(messages, JSON_ARRAY) || !messages->size)
        return BAD_REQUEST(error, "messages must be a list of at least one message");
    return request_read_tools(&r->chat, r->body, error) &&
           request_read_thinking(&r->chat, r->body, error) &&
           messages_read_json(&r->messages, messages, error) &&
           (!opens_reply || request_take_prefill(r, error));
}
