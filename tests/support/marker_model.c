#include "marker_model.h"

// As in the published vocabularies, <function=...>, <invoke ...> and <parameter...> have none.
#define CONTROL_MARKERS                                                                            \
    "<|stop|> <|start|> <|end|> <|message|> <|channel|> <|constrain|> "                            \
    "<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> "                 \
    "<|tool_call_argument_begin|> <|tool_call_end|> <|message_model|> "                            \
    "<|content_thinking|> <|content_text|> <|content_invoke_tool_json|> <|end_message|> "          \
    "<|tool_call_start|> "
#define USER_DEFINED_MARKERS                                                                       \
    "<think> </think> <tool_call> </tool_call> <minimax:tool_call> </minimax:tool_call> "          \
    "<arg_key> </arg_key> <arg_value> </arg_value> <|channel> <channel|> <|tool_call> "            \
    "<tool_call|> <|\"|> ｜DSML｜"

enum { PUT_I32 = 5, PUT_F32 = 6, PUT_BOOL = 7, PUT_STRING = 8, PUT_ARRAY = 9 }; // GGUF's types

static void put_number(buffer *file, uint64_t number, size_t size) {
    buffer_add(file, &number, size);
}

static void put_string(buffer *file, const char *string) {
    put_number(file, strlen(string), 8);
    buffer_add_string(file, string);
}

static void put_key(buffer *file, const char *key, unsigned type) {
    put_string(file, key);
    put_number(file, type, 4);
}

static void put_array_key(buffer *file, const char *key, unsigned type) {
    put_key(file, key, PUT_ARRAY);
    put_number(file, type, 4);
    put_number(file, MARKER_VOCABULARY, 8);
}

static void put_tokens(buffer *file) {
    enum { CONTROL = 3, USER_DEFINED = 4, BYTE = 6 };
    int32_t types[MARKER_VOCABULARY];
    char names[] = CONTROL_MARKERS USER_DEFINED_MARKERS, byte[8], *rest = names;
    put_array_key(file, "tokenizer.ggml.tokens", PUT_STRING);
    for (int i = 0; i < MARKER_VOCABULARY; i++) {
        bool is_control = rest < names + strlen(CONTROL_MARKERS);
        types[i] = i < MARKER_STOP ? BYTE : is_control ? CONTROL : USER_DEFINED;
        snprintf(byte, sizeof byte, "<0x%02X>", i & 0xff);
        put_string(file, i < MARKER_STOP ? byte : strtok_r(rest, " ", &rest));
    }
    put_array_key(file, "tokenizer.ggml.token_type", PUT_I32);
    buffer_add(file, types, sizeof types);
    put_array_key(file, "tokenizer.ggml.scores", PUT_F32);
    buffer_add(file, (float[MARKER_VOCABULARY]){0}, MARKER_VOCABULARY * sizeof(float));
}

infer_model *marker_model(buffer *file) {
    buffer_add_string(file, "GGUF");
    put_number(file, 3, 4); // the version
    put_number(file, 0, 8); // tensors
    put_number(file, 7, 8); // keys
    put_key(file, "general.architecture", PUT_STRING);
    put_string(file, "llama");
    put_key(file, "tokenizer.ggml.model", PUT_STRING);
    put_string(file, "llama");
    put_key(file, "tokenizer.ggml.eos_token_id", PUT_I32);
    put_number(file, MARKER_STOP, 4);
    put_key(file, "tokenizer.ggml.add_space_prefix", PUT_BOOL);
    put_number(file, false, 1);
    put_tokens(file);
    while (file->size % 32) put_number(file, 0, 1);

    infer_error error;
    infer_bytes bytes = {file->data, file->size};
    infer_model_options options = {.scope = INFER_LOAD_VOCABULARY};
    return model_expect(infer_model_load_memory(&bytes, 1, &options, &error), &error);
}

token_list marker_tokens(const infer_model *model, const char *literal) {
    token_list tokens = {0};
    for (const char *at = literal; *at;) {
        size_t size = strcspn(at, "\b");
        if (!tokens_add_text(&tokens, model, at, size, INFER_TOKENIZE_SPECIAL, NULL)) abort();
        at += size + (at[size] == '\b');
    }
    return tokens;
}
