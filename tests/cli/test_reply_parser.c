// test_reply_parser.c: from the replies of each family to reasoning, content and calls.
#include "replies.h"

#define CALL(name, arguments) "[call]" name "[arguments]" arguments "[end]"
#define EDIT(arguments) CALL("edit", arguments)
#define JSON_CALL(arguments)                                                                       \
    "<tool_call>\n{`name`: `edit`, `arguments`: " arguments "}\n</tool_call>"
#define XML_CALL(members) "<tool_call>\n<function=edit>\n" members "</function>\n</tool_call>"
#define XML(key, written) "<parameter=" key ">\n" written "\n</parameter>\n"
#define KIMI_CALL                                                                                  \
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.ls:12"                               \
    "<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>"
#define REPLACEMENT "\xef\xbf\xbd"

enum { THINKING = 1, CUT = 2, NO_TOOLS = 4 };

static json *tools;

static reply_text reply_of(int family, unsigned flags, const char *bytes, size_t size) {
    reply_options options = {family_dialect(family), flags & NO_TOOLS ? NULL : tools,
                             .in_reasoning = flags & THINKING};
    return (reply_text){options, bytes, size, flags & CUT};
}

// The reply is also cut in two at each byte, and into single bytes.
static void check_reply(const char *name, int family, unsigned flags, const char *literal,
                        const char *expected_literal) {
    char *text = with_quotes(literal), *expected = with_quotes(expected_literal);
    reply_text reply = reply_of(family, flags, text, strlen(text));
    for (size_t first = 0; first <= reply.size; first++) {
        transcript t = transcribe(reply, first, first ? INT32_MAX : 1, first);
        bool ok = !t.fault && strcmp(t.text.data, expected) == 0;
        CHECK(ok, "%s, in %s, cut at %zu: %s", name, dialect_name(reply.options.dialect), first,
              t.fault ? t.fault : t.text.data);
        transcript_free(&t);
        if (!ok) break;
    }
    free(text);
    free(expected);
}

typedef struct reply_case {
    const char *name;
    int family;
    unsigned flags;
    const char *reply, *expected;
} reply_case;

static void check_cases(const reply_case *cases, size_t n) {
    for (const reply_case *c = cases; c < cases + n; c++)
        check_reply(c->name, c->family, c->flags, c->reply, c->expected);
}

static void test_families(void) {
    for (int family = 0; family < PLAIN; family++)
        check_reply("the sample", family, 0, sample_replies[family],
                    "[think]Hm.[text]Here." EDIT("{`s`:`é\\n`,`a`:[`x`],`b`:true}")
                        CALL("ls", "{}"));
    check_reply("the sample", PLAIN, 0, sample_replies[PLAIN], "[think]Hm.[text]Here.");
}

static void test_reasoning_and_content(void) {
    static const reply_case cases[] = {
        {"opened by the prompt", MINIMAX, THINKING,
         "Hm.\n</think>\n\n<minimax:tool_call>\n<invoke name=`ls`>\n</invoke>\n"
         "</minimax:tool_call>",
         "[think]Hm." CALL("ls", "{}")},
        {"opened twice", QWEN_XML, THINKING, "<think>\nHm.</think>Yes", "[think]Hm.[text]Yes"},
        {"empty", QWEN3, 0, "<think>\n\n</think>\n\nYes", "[text]Yes"},
        {"only closed", GLM, 0, "</think>Yes", "[text]Yes"},
        {"never closed", QWEN3, THINKING | CUT, "Hm </thi", "[think]Hm </thi"},
        {"a call ends it", QWEN_XML, THINKING, "Hm.\n" XML_CALL(XML("s", "a")),
         "[think]Hm." EDIT("{`s`:`a`}")},
        {"a call ends it", KIMI, 0, "<think>Hm." KIMI_CALL, "[think]Hm." CALL("ls", "{}")},
        {"closed after the call", KIMI, THINKING, KIMI_CALL "</think>", CALL("ls", "{}")},
        {"an example in it", GLM, THINKING, "<tool_call>f</tool_call></think>No",
         "[think]<tool_call>f</tool_call>[text]No"},
        {"tags in content", QWEN3, 0, "Use <think> and </think>.",
         "[text]Use <think> and </think>."},
        {"blanks stay", QWEN3, THINKING, "</think>\n\n    code \n", "[text]    code \n"},
        {"a marker in prose", QWEN3, 0, "a <tool_call> b <", "[text]a <tool_call> b <"},
        {"no tools", KIMI, NO_TOOLS, KIMI_CALL, "[text]" KIMI_CALL},
        {"no form of call", PLAIN, 0, JSON_CALL("{}"), "[text]" JSON_CALL("{}")},
        {"the final channel", GPT_OSS, 0,
         "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>No",
         "[think]Hm.[text]No"},
        {"constrained content", GPT_OSS, 0, "<|channel|>final <|constrain|>json<|message|>{}",
         "[text]{}"},
        {"a second thought", GEMMA, 0, "A<|channel>thought\nHm.<channel|>B",
         "[text]A[think]Hm.[text]B"},
        {"a garbled opening", GEMMA, 0, "<|channel><|channel>thought\nHm.<channel|>B",
         "[think]Hm.[text]B"},
        {"bad bytes", PLAIN, 0, "\xff\xc3(\xed\xa0😀\xe2\x82",
         "[text]" REPLACEMENT REPLACEMENT "(" REPLACEMENT REPLACEMENT "😀" REPLACEMENT},
        {"half a character at the limit", PLAIN, CUT, "a\xe2\x82", "[text]a"},
    };
    check_cases(cases, LENGTH_OF(cases));
}

// Its calls have no marker, so only a tool's name tells one from an answer in JSON.
static void test_llama3(void) {
    static const reply_case cases[] = {
        {"a call", LLAMA3, 0, "{`name`: `edit`, `parameters`: {`s`: `a`}}", EDIT("{`s`:`a`}")},
        {"with its tag and type", LLAMA3, 0,
         "<|python_tag|>{`type`: `function`, `name`: `ls`, `parameters`: {}}", CALL("ls", "{}")},
        {"two calls", LLAMA3, 0,
         "{`name`: `ls`, `parameters`: {}}; {`name`: `ls`, `arguments`: {}}",
         CALL("ls", "{}") CALL("ls", "{}")},
        {"an answer", LLAMA3, 0, "{`name`: `Al`, `parameters`: {}}",
         "[text]{`name`: `Al`, `parameters`: {}}"},
        {"other JSON", LLAMA3, 0, "{`name`: `ls`, `age`: 3}", "[text]{`name`: `ls`, `age`: 3}"},
    };
    check_cases(cases, LENGTH_OF(cases));
}

static void test_calls_in_python(void) {
    static const reply_case cases[] = {
        {"literals", LFM2, 0, LFM2_CALLS("edit(s='it\\'s', n=-3, u=None, o={'k': [False]},)"),
         EDIT("{`s`:`it's`,`n`:-3,`u`:null,`o`:{`k`:[false]}}")},
        {"a number last", LFM2, 0, LFM2_CALLS("edit(n = 3), ls( ),"),
         EDIT("{`n`:3}") CALL("ls", "{}")},
        {"code in a string", LFM2, 0, LFM2_CALLS("edit(s='print('a')\nf(d['b'])')"),
         EDIT("{`s`:`print('a')\\nf(d['b'])`}")},
        {"three quotes", LFM2, 0, LFM2_CALLS("edit(s='''a', b''', u='')"),
         EDIT("{`s`:`a', b`,`u`:``}")},
        {"no list", LFM2, 0, "<|tool_call_start|>edit(s=`a`)<|tool_call_end|>", EDIT("{`s`:`a`}")},
        {"text after it", LFM2, 0, LFM2_CALLS("ls()") "Done, ls() ran.",
         CALL("ls", "{}") "[text]Done, ls() ran."},
        {"no marker", LFM2, 0, "[ls(), ls()]", "[text][ls(), ls()]"},
        {"an expression", LFM2, 0, LFM2_CALLS("edit(n=(1))"),
         "[call]edit[arguments]{`n`:[text](1))]<|tool_call_end|>[cut]"},
        {"no keyword", LFM2, 0, LFM2_CALLS("edit(3)"),
         "[call]edit[arguments]{[text])]<|tool_call_end|>[cut]"},
    };
    check_cases(cases, LENGTH_OF(cases));
}

static void test_straying_calls(void) {
    static const reply_case cases[] = {
        {"no <tool_call>", QWEN_XML, 0, "<function=ls>\n</function>\n</tool_call>",
         CALL("ls", "{}")},
        {"JSON for XML", QWEN_XML, 0, JSON_CALL("{`s`: `a`}"), EDIT("{`s`:`a`}")},
        {"no </parameter>", QWEN_XML, 0, XML_CALL("<parameter=s>\na\n"), EDIT("{`s`:`a`}")},
        {"no </function>", QWEN_XML, 0, "<function=edit>\n" XML("s", "a"), EDIT("{`s`:`a`}")},
        {"an unknown tool", GLM, 0, "<tool_call>rm</tool_call>", CALL("rm", "{}")},
        {"text after it", QWEN3, 0, JSON_CALL("{}") "\nDone.", EDIT("{}") "[text]Done."},
        {"no arguments", QWEN3, 0, "<tool_call>{`name`: `ls`}</tool_call>", CALL("ls", "{}")},
        {"a bare id", KIMI, 0, "<|tool_call_begin|>ls<|tool_call_argument_begin|>{}",
         CALL("ls", "{}")},
        {"a wrong opener", QWEN_XML, 0, "<parameter=edit>\n" XML("s", "a") "</function>",
         EDIT("{`s`:`a`}")},
        {"no <arg_value>", GLM, 0, "<tool_call>edit<arg_key>s</arg_key>a b</arg_value></tool_call>",
         EDIT("{`s`:`a b`}")},
        {"</arg_key> twice", GLM, 0,
         "<tool_call>edit<arg_key>s</arg_key></arg_key><arg_value>a</arg_value></tool_call>",
         EDIT("{`s`:`a`}")},
        {"the channel twice", GPT_OSS, 0,
         "<|channel|>commentary to=functions.ls<|channel|>commentary "
         "<|constrain|>json<|message|>{}",
         CALL("ls", "{}")},
        {"underscores in the id", KIMI, 0,
         "<|tool_call_begin|>functions_ls_1<|tool_call_argument_begin|>{}", CALL("ls", "{}")},
        {"a name that ends in digits", KIMI, 0,
         "<|tool_call_begin|>functions.ls_1<|tool_call_argument_begin|>{}", CALL("ls_1", "{}")},
        {"keyword arguments", GEMMA, 0, "<|tool_call>call:edit{n:1,s=`a=b`}<tool_call|>",
         EDIT("{`n`:1,`s`:`a=b`}")},
        {"a name with colons", GEMMA, 0, "<|tool_call>call:a:b{}<tool_call|>", CALL("a:b", "{}")},
        {"Python", QWEN3, 0, JSON_CALL("{'s': 'it\\'s `a`', 'b': True, 'u': None, 'a': [1,],}"),
         EDIT("{`s`:`it's \\`a\\``,`b`:true,`u`:null,`a`:[1]}")},
        {"no escapes", QWEN3, 0, JSON_CALL("{`s`: `a\n\\d `b` c`}"),
         EDIT("{`s`:`a\\n\\\\d \\`b\\` c`}")},
        {"nested", GEMMA, 0, "<|tool_call>call:edit{o:{<|`|>k<|`|>:[{a b:-1.5}]}}<tool_call|>",
         EDIT("{`o`:{`k`:[{`a b`:-1.5}]}}")},
        {"broken", QWEN3, 0, JSON_CALL("{`n`: 1 `b`}"),
         "[call]edit[arguments]{`n`:1[text]`b`}}\n</tool_call>[cut]"},
        {"cut in a string", QWEN_XML, CUT, "<tool_call><function=edit>\n<parameter=s>\nab\n</para",
         "[call]edit[arguments]{`s`:`ab[cut]"},
        {"cut in a key", QWEN_XML, CUT, "<tool_call><function=edit>\n<parameter=s",
         "[call]edit[arguments]{[cut]"},
        {"cut in the last marker", QWEN3, CUT, "<tool_call>{`name`:`ls`,`arguments`:{}}</tool",
         CALL("ls", "{}")},
        {"stopped in a string", GEMMA, 0, "<|tool_call>call:edit{s:<|`|>ab",
         "[call]edit[arguments]{`s`:`ab[cut]"},
    };
    check_cases(cases, LENGTH_OF(cases));
}

static void test_order_of_arguments(void) {
    static const reply_case cases[] = {
        {"required first", QWEN_XML, 0, XML_CALL(XML("s", "1") XML("n", "1")),
         EDIT("{`s`:`1`,`n`:1}")},
        {"required last", QWEN_XML, 0, XML_CALL(XML("n", "1") XML("s", "1")),
         EDIT("{`n`:1,`s`:`1`}")},
        {"repeated", QWEN_XML, 0, XML_CALL(XML("s", "a") XML("s", "a") XML("n", "1")),
         EDIT("{`s`:`a`,`n`:1}")},
        {"a list repeated", QWEN_XML, 0, XML_CALL(XML("a", "[{`k`: 2}]") XML("a", "[{`k`: 2}]")),
         EDIT("{`a`:[{`k`:2}]}")},
        {"repeated", QWEN3, 0, JSON_CALL("{`s`: `a`, `\\u0073`: {`k`: 1, `k`: 2}, `n`: 1, `n`: 2}"),
         EDIT("{`s`:`a`,`n`:1}")},
        {"repeated within a value", GEMMA, 0,
         "<|tool_call>call:edit{o:{k:1,k:[2],o:{k:3}},k:4}<tool_call|>",
         EDIT("{`o`:{`k`:1,`o`:{`k`:3}},`k`:4}")},
        {"once in each call", QWEN_XML, 0, XML_CALL(XML("s", "a")) XML_CALL(XML("s", "b")),
         EDIT("{`s`:`a`}") EDIT("{`s`:`b`}")},
    };
    check_cases(cases, LENGTH_OF(cases));
}

// A call of `edit` with one member. The value is as the family writes a string.
static char *call_with(int family, const char *key, const char *written) {
    switch (family) {
    case QWEN_XML: return string_format(XML_CALL(XML("%s", "%s")), key, written);
    case MINIMAX:
        return string_format("<minimax:tool_call>\n<invoke name=`edit`>\n<parameter name=`%s`>%s"
                             "</parameter>\n</invoke>\n</minimax:tool_call>",
                             key, written);
    case GLM:
        return string_format(
            "<tool_call>edit<arg_key>%s</arg_key><arg_value>%s</arg_value></tool_call>", key,
            written);
    case DEEPSEEK:
        return string_format(DSML_CALLS(DSML_INVOKE("edit", DSML_MEMBER("%s", "true", "%s"))), key,
                             written);
    case INKLING: return string_format(INKLING_CALL("edit", "{`%s`:%s}"), key, written);
    case LFM2: return string_format(LFM2_CALLS("edit(%s=%s)"), key, written);
    case GEMMA:
        return string_format("<|tool_call>call:edit{%s:<|`|>%s<|`|>}<tool_call|>", key, written);
    case KIMI:
        return string_format("<|tool_call_begin|>functions.edit:0<|tool_call_argument_begin|>"
                             "{`%s`: %s}<|tool_call_end|>",
                             key, written);
    case GPT_OSS:
        return string_format(" to=functions.edit<|channel|>commentary json<|message|>{`%s`: %s}",
                             key, written);
    default: return string_format(JSON_CALL("{`%s`: %s}"), key, written);
    }
}

static void test_types_follow_the_schema(void) {
    static const char *const cases[][3] = {
        {"s", "12", "`12`"},
        {"s", "true", "`true`"},
        {"s", "null", "`null`"},
        {"s", "{`a`: [1]}", "`{\\`a\\`: [1]}`"},
        {"s", "`a`", "`\\`a\\``"},
        {"r", "7", "`7`"},
        {"e", "true", "`true`"},
        {"n", " 12 ", "12"},
        {"n", "twelve", "`twelve`"},
        {"x", "-1.50e3", "-1.50e3"},
        {"b", "False", "false"},
        {"a", "['x', `]`]", "[`x`,`]`]"},
        {"o", "{`k`: {`s`: `</parameter>`}}", "{`k`:{`s`:`</parameter>`}}"},
        {"u", "null", "null"},
        {"u", "nullify", "`nullify`"},
        {"u", "5", "`5`"},
        {"v", "[1, 2]", "[1, 2]"},
        {"v", "[link](x)", "`[link](x)`"},
        {"unknown", "5", "5"},
        {"unknown", "5 a", "`5 a`"},
    };
    for (int family = QWEN_XML; family <= GLM; family++) {
        for (size_t i = 0; i < LENGTH_OF(cases); i++) {
            char *reply = call_with(family, cases[i][0], cases[i][1]);
            char *expected = string_format(EDIT("{`%s`:%s}"), cases[i][0], cases[i][2]);
            check_reply(cases[i][1], family, 0, reply, expected);
            free(reply);
            free(expected);
        }
    }
}

static void test_types_that_a_tag_states(void) {
#define WORDS "Forty letters and blanks make this line. "
    static const char *const cases[][4] = {
        {"u", "true", "null", "`null`"},
        {"u", "false", "null", "null"},
        {"v", "true", "[1]", "`[1]`"},
        {"v", "false", "[1]", "[1]"},
        {"unknown", "true", "5", "`5`"},
        {"unknown", "false", "5", "5"},
        {"unknown", "false", "five", "`five`"},
        {"n", "true", "12", "12"},
        {"s", "false", "{`a`: 1}", "`{\\`a\\`: 1}`"},
        {"s", "false", "null", "null"},
        {"s", "false", "`" WORDS WORDS WORDS WORDS "`", "`" WORDS WORDS WORDS WORDS "`"},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        const char *const *c = cases[i];
        char *reply = string_format(DSML_CALLS(DSML_INVOKE("edit", DSML_MEMBER("%s", "%s", "%s"))),
                                    c[0], c[1], c[2]);
        char *expected = string_format(EDIT("{`%s`:%s}"), c[0], c[3]);
        check_reply(c[2], DEEPSEEK, 0, reply, expected);
        free(reply);
        free(expected);
    }
    check_reply(
        "none stated", DEEPSEEK, 0,
        DSML_CALLS(DSML_INVOKE("edit", "<｜DSML｜parameter name=`n`>1</｜DSML｜parameter>")),
        EDIT("{`n`:1}"));
}

static void check_string_arrives(int family, const buffer *string, uint64_t seed) {
    buffer quoted = {0};
    json_write_string(&quoted, string->data, string->size);
    bool is_json = family_dialect(family)->arguments == STYLE_JSON || family == LFM2;
    char *literal = call_with(family, "s", is_json ? quoted.data : string->data);
    char *text = with_quotes(literal);
    transcript t = transcribe(reply_of(family, 0, text, strlen(text)), 0, 9, seed);
    json *arguments = t.n_ends == 1 ? json_parse(t.arguments.data, t.arguments.size, NULL) : NULL;
    CHECK(!t.fault && json_equals(json_get(arguments, "s"), string->data), "%s gave %s", text,
          t.text.data);
    json_free(arguments);
    transcript_free(&t);
    buffer_free(&quoted);
    free(literal);
    free(text);
}

// Even a closing tag is text, unless what may follow a value follows it.
static void test_strings_arrive_byte_for_byte(void) {
    static const char *const pieces[] = {" ",
                                         "    ",
                                         "\t",
                                         "\n",
                                         "\r\n",
                                         "\\",
                                         "\\n",
                                         "\\u00e9",
                                         "\"",
                                         "'",
                                         ",",
                                         "}",
                                         "{",
                                         "1",
                                         "é😀",
                                         "\x01\x7f",
                                         "&lt;",
                                         "<",
                                         "<|",
                                         "</para",
                                         "<think>",
                                         "</think>",
                                         "<tool_call>",
                                         "</tool_call>",
                                         "<|end|>",
                                         "</function>",
                                         "</parameter>.",
                                         "</arg_value>.",
                                         "a<parameter=z>",
                                         "\xef\xbb\xbf"};
    uint64_t seed = 1;
    for (int i = 0; i < (check_full() ? 70000 : 3500); i++) {
        buffer string = {0};
        buffer_add(&string, "", 0);
        for (int n = check_below(&seed, 7); n > 0; n--)
            buffer_add_string(&string, pieces[check_below(&seed, LENGTH_OF(pieces))]);
        check_string_arrives(i % PLAIN, &string, seed);
        buffer_free(&string);
    }
}

// Writing a file can take minutes, so it must not wait for the end of the call.
static void test_arguments_stream(void) {
    for (int family = 0; family < PLAIN; family++) {
        bool is_json = family_dialect(family)->arguments == STYLE_JSON || family == LFM2;
        char *literal = call_with(family, "s", is_json ? "`[1] line@`" : "[1] line@");
        char *text = with_quotes(literal);
        transcript t = {.last_event = -1};
        reply_options options = {family_dialect(family), tools, .hook = transcript_add, &t};
        reply_parser *parser = reply_parser_new(&options);
        reply_parser_feed(parser, text, strcspn(text, "@"));
        CHECK(t.text.data && strcmp(t.text.data, "[call]edit[arguments]{\"s\":\"[1] line") == 0,
              "%s", text);
        reply_parser_free(parser);
        transcript_free(&t);
        free(literal);
        free(text);
    }
}

// Replies are spliced from parts of the sample, long runs and random bytes.
static void test_chunks_make_no_difference(void) {
    uint64_t seed = 2;
    for (int i = 0; i < (check_full() ? 200000 : 4000); i++) {
        int family = i % N_FAMILIES;
        char *sample = with_quotes(sample_replies[family]);
        int size = (int)strlen(sample), at = 0;
        buffer text = {0};
        for (int n_parts = 1 + check_below(&seed, 5); n_parts > 0; n_parts--) {
            int n = check_below(&seed, size - at + 1), kind = check_below(&seed, 8);
            buffer_add(&text, sample + at, (size_t)n);
            at = kind < 3 ? check_below(&seed, size) : at + n;
            if (kind == 3) buffer_add(&text, &(char){(char)check_random(&seed)}, 1);
            char filler = " \n1a["[check_below(&seed, 5)];
            for (n = kind == 4 ? MARKER_MAX_RUN - 3 + check_below(&seed, 6) : 0; n > 0; n--)
                buffer_add(&text, &filler, 1);
        }
        if (check_below(&seed, 2)) buffer_add_string(&text, sample + at);
        unsigned flags = (unsigned)check_below(&seed, NO_TOOLS);
        const char *fault = chunking_fault(reply_of(family, flags, text.data, text.size), 0,
                                           1 << check_below(&seed, 6), seed);
        CHECK(!fault, "%s: %s", fault, text.data);
        buffer_free(&text);
        free(sample);
    }
}

static void test_prompt_endings(void) {
    static const struct {
        int family;
        bool in_reasoning, skips_reasoning;
        const char *source, *prompt;
    } cases[] = {
        {QWEN_XML, true, false, "</think>", "assistant\n<think>\n"},
        {QWEN3, false, true, "</think>", "assistant\n<think>\n\n</think>\n\n"},
        {QWEN3, false, false, "</think>", "<think><|im_end|>\n<|im_start|>assistant\n"},
        {GLM, false, true, "</think>", "<|assistant|></think>"},
        {GEMMA, false, true, "<channel|>", "model\n<|channel>thought\n<channel|>"},
        {GEMMA, true, false, "<channel|>", "model\n<|channel>thought\n"},
        {DEEPSEEK, true, false, "</think>", "<｜Assistant｜><think>"},
        {DEEPSEEK, false, true, "</think>", "<｜Assistant｜></think>"},
        {INKLING, false, false, "<|end_message|>", "Hi<|end_message|>"},
        {PLAIN, false, true, NULL, ""},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        const chat_dialect *d = family_dialect(cases[i].family);
        const char *prompt = cases[i].prompt;
        CHECK(dialect_starts_in_reasoning(d, prompt, strlen(prompt)) == cases[i].in_reasoning, "%s",
              prompt);
        CHECK(dialect_skips_reasoning(d, cases[i].source, prompt, strlen(prompt)) ==
                  cases[i].skips_reasoning,
              "%s", prompt);
    }
    CHECK(strcmp(dialect_name(dialect_detect(CHATML_TEMPLATE)), "plain") == 0, "ChatML");
}

static void check_published(const published_reply *row, const char *source, const buffer *prompt,
                            const char *reply) {
    static const char *const names[] = {"qwen3", "qwen-xml", "minimax", "glm",  "deepseek",
                                        "kimi",  "gemma4",   "gpt-oss", "lfm2", "inkling"};
    const chat_dialect *d = dialect_detect(source);
    CHECK(strcmp(dialect_name(d), names[row->family]) == 0, "%s", row->name);
    CHECK(dialect_starts_in_reasoning(d, prompt->data, prompt->size) == row->in_reasoning, "%s",
          row->name);
    CHECK(dialect_skips_reasoning(d, source, prompt->data, prompt->size) == row->skips_reasoning,
          "%s", row->name);
    check_reply(row->name, row->family, row->in_reasoning ? THINKING : 0, reply,
                strstr(reply, "Hm.") ? "[think]Hm." EDIT(PUBLISHED_ARGUMENTS)
                                     : EDIT(PUBLISHED_ARGUMENTS));
}

static void run_own_tests(void) {
    RUN(test_families);
    RUN(test_reasoning_and_content);
    RUN(test_llama3);
    RUN(test_calls_in_python);
    RUN(test_straying_calls);
    RUN(test_order_of_arguments);
    RUN(test_types_follow_the_schema);
    RUN(test_types_that_a_tag_states);
    RUN(test_strings_arrive_byte_for_byte);
    RUN(test_arguments_stream);
    RUN(test_chunks_make_no_difference);
    RUN(test_prompt_endings);
}

// With a folder of published templates as its argument, the program checks only those.
int main(int argc, char **argv) {
    tools = json_of(TOOLS);
    if (argc > 1) {
        published_run(argv[1], check_published);
        check_finish("published templates");
    } else {
        run_own_tests();
    }
    json_free(tools);
    return check_summary();
}
