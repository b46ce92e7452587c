#include "replies.h"

char *with_quotes(const char *text) {
    char *copy = string_format("%s", text);
    if (!copy) abort();
    for (char *c = copy; (c = strchr(c, '`'));) *c = '"';
    return copy;
}

json *json_of(const char *literal) {
    char *text = with_quotes(literal);
    infer_error error;
    json *datum = json_parse(text, strlen(text), &error);
    if (!datum) printf("%s: %s\n", text, error.message), exit(1);
    free(text);
    return datum;
}

const chat_dialect *family_dialect(int family) {
    static const char *const signs[N_FAMILIES] = {"<tool_call>",
                                                  "<function=",
                                                  "<minimax:tool_call>",
                                                  "<arg_key>",
                                                  MARKER_DSML,
                                                  "<|tool_call_begin|>",
                                                  "<|tool_call>",
                                                  "<|channel|>",
                                                  "List of tools: ",
                                                  "<|content_invoke_tool_json|>",
                                                  NULL,
                                                  "<|start_header_id|>ipython"};
    return dialect_detect(signs[family]);
}

// ---- Transcripts, such as "[think]Hm.[text]Here.[call]ls[arguments]{}[end]"

static void transcript_expect(transcript *t, bool is_kept, const char *promise) {
    if (!is_kept && !t->fault) t->fault = promise;
}

static bool is_utf8(const char *text, size_t size) {
    static const uint32_t least[] = {0, 0x80, 0x800, 0x10000};
    for (const uint8_t *at = (const uint8_t *)text, *end = at + size; at < end;) {
        uint32_t code = *at++;
        if (code < 0x80) continue;
        int n = code >= 0xf0 ? 3 : code >= 0xe0 ? 2 : 1;
        if (code < 0xc0 || code >= 0xf8 || end - at < n) return false;
        code &= 0x3fU >> n;
        for (int i = 0; i < n; i++) {
            if (*at >> 6 != 2) return false;
            code = code << 6 | (*at++ & 0x3fU);
        }
        if (code < least[n] || code > 0x10ffff || code >> 11 == 0x1b) return false;
    }
    return true;
}

void transcript_add(void *user, reply_event event, const char *text, size_t size) {
    static const char *const labels[] = {"[think]", "[text]", "[call]", "[arguments]", "[end]"};
    transcript *t = user;
    bool is_in_call = t->last_event == REPLY_CALL_START || t->last_event == REPLY_ARGUMENTS;
    transcript_expect(t, !text[size] && is_utf8(text, size), "text is UTF-8, with a NUL");
    transcript_expect(t, !size == (event == REPLY_CALL_END), "only an end is empty");
    transcript_expect(t, event >= REPLY_ARGUMENTS ? is_in_call : true, "a call has a start");
    transcript_expect(t, event == REPLY_CALL_START ? !is_in_call : true, "a cut call is the last");
    if ((int)event != t->last_event) buffer_add_string(&t->text, labels[event]);
    buffer_add(&t->text, text, size);
    t->last_event = (int)event;
    if (event == REPLY_CALL_START) t->arguments.size = 0;
    if (event == REPLY_ARGUMENTS) buffer_add(&t->arguments, text, size);
    if (event != REPLY_CALL_END) return;
    json *object = json_parse(t->arguments.data, t->arguments.size, NULL);
    transcript_expect(t, json_is(object, JSON_OBJECT), "arguments are a JSON object");
    for (const json *member = json_first(object); member; member = json_next(member))
        if (strlen(member->key) == member->key_size)
            transcript_expect(t, json_get(object, member->key) == member, "no key is repeated");
    json_free(object);
    t->n_ends++;
}

void transcript_free(transcript *t) {
    buffer_free(&t->text);
    buffer_free(&t->arguments);
}

// The first character of the token that a MARKER_TOKEN byte at `at` begins.
static const char *first_character(const char *at, size_t size) {
    return size >= 3 && memcmp(at, "\xff\xbd\x9c", 3) == 0 ? "｜" : "<";
}

bool transcript_feed(reply_parser *parser, const chat_dialect *dialect, const char *bytes,
                     size_t size) {
    for (const char *marker; dialect->n_tokens && (marker = memchr(bytes, 0xff, size));) {
        size_t n = (size_t)(marker - bytes);
        const char *first = first_character(marker, size - n);
        if (!reply_parser_feed(parser, bytes, n) ||
            !reply_parser_feed_marker(parser, first, strlen(first)))
            return false;
        bytes += n + strlen(first);
        size -= n + strlen(first);
    }
    return reply_parser_feed(parser, bytes, size);
}

transcript transcribe(reply_text reply, size_t first, int most, uint64_t seed) {
    transcript t = {.last_event = -1};
    buffer_add(&t.text, "", 0);
    reply.options.hook = transcript_add;
    reply.options.user = &t;
    reply_parser *parser = reply_parser_new(&reply.options);
    for (size_t at = 0, n = first; at < reply.size; n = 1 + (size_t)check_below(&seed, most)) {
        if (n > reply.size - at) n = reply.size - at;
        for (size_t i = n > 2 ? n - 2 : 0; i < n; i++) { // a token's first character comes whole
            size_t end = i + strlen(first_character(reply.bytes + at + i, reply.size - at - i));
            if (end > n) n = end;
        }
        bool ok = transcript_feed(parser, reply.options.dialect, reply.bytes + at, n);
        transcript_expect(&t, ok, "no text fails");
        at += n;
    }
    reply_summary summary;
    transcript_expect(&t, reply_parser_finish(parser, reply.is_cut, &summary), "no end fails");
    transcript_expect(&t, summary.n_calls == t.n_ends, "the summary counts the calls");
    if (summary.has_cut_call) buffer_add_string(&t.text, "[cut]");
    reply_parser_free(parser);
    return t;
}

const char *chunking_fault(reply_text reply, size_t first, int most, uint64_t seed) {
    transcript whole = transcribe(reply, SIZE_MAX, 1, 0),
               cut = transcribe(reply, first, most, seed);
    bool is_same = whole.text.size == cut.text.size &&
                   memcmp(whole.text.data, cut.text.data, cut.text.size) == 0;
    transcript_expect(&whole, !cut.fault, cut.fault);
    transcript_expect(&whole, is_same, "chunks make no difference");
    transcript_free(&whole);
    transcript_free(&cut);
    return whole.fault;
}

// ---- A reply of each family, with reasoning, content and calls

const char *const sample_replies[N_FAMILIES] = {
    "<think>\nHm.\n</think>\n\nHere.\n<tool_call>\n{`name`: `edit`, `arguments`: {`s`: `é\\n`, "
    "`a`: [`x`], `b`: true}}\n</tool_call>\n<tool_call>\n{`name`: `ls`, `arguments`: {}}\n"
    "</tool_call>",
    "<think>\nHm.\n</think>\n\nHere.\n\n<tool_call>\n<function=edit>\n<parameter=s>\né\n\n"
    "</parameter>\n<parameter=a>\n[`x`]\n</parameter>\n<parameter=b>\nTrue\n</parameter>\n"
    "</function>\n</tool_call>\n<tool_call>\n<function=ls>\n</function>\n</tool_call>",
    "<think>\nHm.\n</think>\n\nHere.\n<minimax:tool_call>\n<invoke name=`edit`>\n<parameter "
    "name=`s`>é\n</parameter>\n<parameter name=`a`>[`x`]</parameter>\n<parameter name=`b`>true"
    "</parameter>\n</invoke>\n<invoke name=`ls`>\n</invoke>\n</minimax:tool_call>",
    "\n<think>Hm.</think>\nHere.\n<tool_call>edit\n<arg_key>s</arg_key>\n<arg_value>é\n"
    "</arg_value>\n<arg_key>a</arg_key><arg_value>[`x`]</arg_value><arg_key>b</arg_key>"
    "<arg_value>true</arg_value>\n</tool_call>\n<tool_call>ls</tool_call>",
    "<think>Hm.</think>Here.\n\n" DSML_CALLS(
        DSML_INVOKE("edit", DSML_MEMBER("s", "true", "é\n") DSML_MEMBER("a", "false", "[`x`]")
                                DSML_MEMBER("b", "false", "true")) DSML_INVOKE("ls", "\n")),
    "<think>Hm.</think>Here.<|tool_calls_section_begin|><|tool_call_begin|>functions.edit:0"
    "<|tool_call_argument_begin|>{`s`: `é\\n`, `a`: [`x`], `b`: true}<|tool_call_end|>"
    "<|tool_call_begin|>functions.ls:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
    "<|tool_calls_section_end|>",
    "<|channel>thought\nHm.\n<channel|>Here.<|tool_call>call:edit{s:<|`|>é\n<|`|>,a:[<|`|>x<|`|>],"
    "b:true}<tool_call|><|tool_call>call:ls{}<tool_call|>",
    "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>"
    "Here.<|end|><|start|>assistant to=functions.edit<|channel|>commentary json<|message|>"
    "{`s`: `é\\n`, `a`: [`x`], `b`: true}<|end|><|start|>assistant<|channel|>commentary "
    "to=functions.ls <|constrain|>json<|message|>{}",
    "<think>Hm.</think>Here." LFM2_CALLS("edit(s=`é\\n`, a=[`x`], b=True), ls()"),
    INKLING_PART("thinking", "Hm.") INKLING_PART("text", "Here.")
        INKLING_CALL("edit", "{`s`:`é\\n`,`a`:[`x`],`b`:true}") INKLING_CALL("ls", "{}"),
    "<think>\nHm.\n</think>\n\nHere.",
    "Here.\n<|python_tag|>{`name`: `edit`, `parameters`: {`s`: `é\\n`, `a`: [`x`], `b`: true}}; "
    "{`type`: `function`, `name`: `ls`, `parameters`: {}}",
};

// ---- Replies as the published templates write them

static void published_render(chat_prompt *prompt, const char *source, const json *tools,
                             bool has_reply) {
    json *messages = json_of(
        has_reply ? "[{`role`: `user`, `content`: `Hi`}, {`role`: `assistant`, `content`: ``,"
                    "`reasoning_content`: `Hm.`, `tool_calls`: [{`id`: `1`, `type`: `function`,"
                    "`function`: {`name`: `edit`, `arguments`: " PUBLISHED_ARGUMENTS "}}]}]"
                  : "[{`role`: `user`, `content`: `Hi`}]");
    infer_error error;
    jinja_template *parsed = jinja_parse(source, strlen(source), NULL, &error);
    template_input request = {messages, tools, .thinking = THINKING_ON,
                              .no_generation_prompt = has_reply};
    if (!parsed || !chat_render(prompt, parsed, NULL, &request, &error))
        printf("%s\n", error.message), exit(1);
    jinja_free(parsed);
    json_free(messages);
}

void published_run(const char *folder, published_test *test) {
    static const published_reply rows[] = {
        {"Qwen-Qwen3-0.6B", QWEN3, false, false, "<|im_end|>"},
        {"Qwen3-Coder", QWEN_XML, false, true, "<|im_end|>"},
        {"Qwen3.5-4B", QWEN_XML, true, false, "<|im_end|>"},
        {"MiniMax-M2", MINIMAX, true, false, "[e~["},
        {"GLM-4.6", GLM, false, false, "<|observation|>"},
        {"GLM-4.7-Flash", GLM, true, false, "<|observation|>"},
        {"Kimi-K2-Instruct", KIMI, false, true, "<|im_end|>"},
        {"Kimi-K2-Thinking", KIMI, false, false, "<|im_end|>"},
        {"moonshotai-Kimi-K2", KIMI, false, true, "<|im_end|>"},
        {"google-gemma-4-31B-it", GEMMA, false, false, "<|tool_response>"},
        {"google-gemma-4-31B-it-interleaved", GEMMA, false, false, "<turn|>"},
        {"openai-gpt-oss-120b", GPT_OSS, false, false, "<|call|>"},
    };
    json *tools = json_of("[{`type`: `function`, `function`: {`name`: `edit`, `description`: `E`,"
                          "`parameters`: {`type`: `object`, `properties`: {}}}}]");
    for (const published_reply *row = rows; row < rows + LENGTH_OF(rows); row++) {
        char path[1024];
        snprintf(path, sizeof path, "%s/%s.jinja", folder, row->name);
        size_t size;
        char *source = check_read_file(path, &size);
        CHECK(source, "%s is missing", path);
        if (!source) continue;
        chat_prompt before = {0}, after = {0};
        published_render(&before, source, tools, false);
        published_render(&after, source, tools, true);
        size_t n = 0;
        while (n < before.text.size && before.text.data[n] == after.text.data[n]) n++;
        char *reply = after.text.data + n, *stop = strstr(reply, row->stop);
        if (stop) *stop = '\0';
        test(row, source, &before.text, reply);
        chat_prompt_free(&before);
        chat_prompt_free(&after);
        free(source);
    }
    json_free(tools);
}
