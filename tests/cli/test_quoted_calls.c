// test_quoted_calls.c: only a call is a call, and only a tag is a tag. Each reply is read with a
// vocabulary that has tokens for markers and with one that has none, unless its flags say
// otherwise. In a literal, a \b breaks up a marker, so that ordinary tokens spell it.
#include "chat/grammar/grammar.h"
#include "chat/reply/limits.h"
#include "marker_model.h"
#include "replies.h"

#define CALL(name, arguments) "[call]" name "[arguments]" arguments "[end]"
#define LS CALL("ls", "{}")
#define XML(key, written) "<parameter=" key ">\n" written "\n</parameter>\n"
#define XML_FUNCTION(name, members) "<function=" name ">\n" members "</function>"
#define XML_CALL(name, members) "<tool_call>\n" XML_FUNCTION(name, members) "\n</tool_call>"
#define XML_LS XML_CALL("ls", "")
#define BARE_LS XML_FUNCTION("ls", "")

enum { THINKING = 1, CUT = 2, TOKENS_ONLY = 4, JSON_CONTENT = 8, NO_TOKENS = 16 };

static infer_model *model;
static const chat_dialect *with_tokens[N_FAMILIES];
static json *tools;

// Each family's call of `ls`, as it comes after content.
static const char *const ls_calls[PLAIN] = {
    "<tool_call>\n{\"name\": \"ls\", \"arguments\": {}}\n</tool_call>",
    XML_LS,
    "<minimax:tool_call>\n<invoke name=\"ls\">\n</invoke>\n</minimax:tool_call>",
    "<tool_call>ls</tool_call>",
    DSML_CALLS(DSML_INVOKE("ls", "")),
    ("<|tool_calls_section_begin|><|tool_call_begin|>functions.ls:0<|tool_call_argument_begin|>{}"
     "<|tool_call_end|><|tool_calls_section_end|>"),
    "<|tool_call>call:ls{}<tool_call|>",
    "<|channel|>commentary to=functions.ls<|message|>{}",
    LFM2_CALLS("ls()"),
    INKLING_CALL("ls", "{}"),
};

// ---- Checking a reply

// The literal as transcribe takes it.
static buffer reply_bytes(const chat_dialect *dialect, const char *literal) {
    token_list tokens = marker_tokens(model, literal);
    buffer bytes = {0};
    buffer_add(&bytes, "", 0);
    for (int i = 0; i < tokens.count; i++) {
        size_t start = bytes.size;
        buffer_add_string(&bytes, infer_token_text(model, tokens.ids[i], NULL));
        if (dialect_has_token(dialect, tokens.ids[i])) bytes.data[start] = MARKER_TOKEN[0];
    }
    tokens_free(&tokens);
    return bytes;
}

// The reply is cut in two at each byte, and into single bytes.
static void check_reply(const char *name, int family, unsigned flags, const char *literal,
                        const char *expected_literal) {
    buffer expected = reply_bytes(family_dialect(family), expected_literal);
    int n_vocabularies = flags & NO_TOKENS ? 1 : 2;
    for (int has_tokens = !!(flags & TOKENS_ONLY); has_tokens < n_vocabularies; has_tokens++) {
        const chat_dialect *d = has_tokens ? with_tokens[family] : family_dialect(family);
        buffer bytes = reply_bytes(d, literal);
        reply_options options = {d, tools, flags & THINKING, .json_content = flags & JSON_CONTENT};
        reply_text reply = {options, bytes.data, bytes.size, flags & CUT};
        bool ok = true;
        for (size_t first = 0; ok && first <= bytes.size; first++) {
            transcript t = transcribe(reply, first, first ? INT32_MAX : 1, first);
            ok = !t.fault && strcmp(t.text.data, expected.data) == 0;
            CHECK(ok, "%s, in %s %s tokens, cut at %zu: %s", name, dialect_name(d),
                  has_tokens ? "with" : "without", first, t.fault ? t.fault : t.text.data);
            transcript_free(&t);
        }
        buffer_free(&bytes);
    }
    buffer_free(&expected);
}

typedef struct reply_case {
    const char *name;
    int family;
    unsigned flags;
    const char *reply, *expected; // NULL: all of it is content
} reply_case;

static void check_case(const reply_case *c) {
    char *as_text = string_format("[text]%s", c->reply);
    check_reply(c->name, c->family, c->flags, c->reply, c->expected ? c->expected : as_text);
    free(as_text);
}

// Puts the family's call in the place of each @, and its end of reasoning in that of each %.
static char *filled(const char *pattern, int family) {
    buffer text = {0};
    for (const char *c = pattern; c && *c; c++) {
        if (*c == '@' || *c == '%')
            buffer_add_string(&text,
                              *c == '@' ? ls_calls[family] : family_dialect(family)->think_end);
        else
            buffer_add(&text, c, 1);
    }
    return text.data;
}

typedef struct shared_case {
    const char *name;
    unsigned flags;
    const char *reply, *expected;
} shared_case;

// Inkling is left out, since it cannot quote a call.
static void check_in_every_family(const shared_case *cases, size_t n) {
    for (int family = 0; family < INKLING; family++) {
        for (const shared_case *c = cases; c < cases + n; c++) {
            char *reply = filled(c->reply, family), *expected = filled(c->expected, family);
            check_case(&(reply_case){c->name, family, c->flags, reply, expected});
            free(reply);
            free(expected);
        }
    }
}

// ---- Markers

static void test_only_tokens_are_markers(void) {
    for (int family = 0; family < PLAIN; family++) {
        buffer spelled = {0};
        for (const char *c = ls_calls[family]; *c; c++)
            buffer_format(&spelled, "%c%s", *c, is_one_of(*c, "<D") ? "\b" : "");
        check_case(&(reply_case){"spelled", family, TOKENS_ONLY, spelled.data, NULL});
        check_case(&(reply_case){"tokens", family, 0, ls_calls[family], LS});
        buffer_free(&spelled);
    }
    static const reply_case cases[] = {
        {"</think>", QWEN3, TOKENS_ONLY | THINKING, "A <\b/think> B</think>C",
         "[think]A </think> B[text]C"},
        {"<think>", PLAIN, TOKENS_ONLY, "<\bthink>A<\b/think>B", NULL},
        {"a channel", GPT_OSS, TOKENS_ONLY, "A<\b|end|><\b|channel|>analysis<\b|message|>B", NULL},
        {"only the opener", QWEN_XML, TOKENS_ONLY, "<\btool_call>\n" BARE_LS, NULL},
        {"a quote marker", GEMMA, TOKENS_ONLY,
         "<|tool_call>call:edit{s:<|\"|>a<\b|\"|>}b<|\"|>}<tool_call|>",
         CALL("edit", "{\"s\":\"a<|\\\"|>}b\"}")},
        {"a closing tag", GLM, TOKENS_ONLY,
         "<tool_call>edit<arg_key>s</arg_key><arg_value>a<\b/arg_value><\barg_key>n<\b/arg_key>"
         "<\barg_value>1</arg_value></tool_call>",
         CALL("edit", "{\"s\":\"a</arg_value><arg_key>n</arg_key><arg_value>1\"}")},
        {"a closing tag", DEEPSEEK, TOKENS_ONLY,
         DSML_CALLS(DSML_INVOKE(
             "edit", DSML_MEMBER("s", "true", "a</｜D\bSML｜parameter></｜D\bSML｜invoke>"))),
         CALL("edit", "{\"s\":\"a</｜DSML｜parameter></｜DSML｜invoke>\"}")},
        {"a token that is in no tag", DEEPSEEK, 0, "It is ｜DSML｜.", NULL},
        {"in a response_format", QWEN_XML, JSON_CONTENT,
         "\"<tool_call><function=ls></function></tool_call>\"", NULL},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) check_case(&cases[i]);
}

static void test_replies_in_parts(void) {
#define SAY(text) INKLING_PART("text", text)
#define THINK(text) INKLING_PART("thinking", text)
#define OPEN(header, name)                                                                         \
    "<|message_model|>" header "<|content_invoke_tool_json|>{\"name\":\"" name "\""
    static const reply_case cases[] = {
        {"a stray backtick", INKLING, 0, SAY("Press `"), "[text]Press `"},
        {"an open fence", INKLING, 0, SAY("```\nx") INKLING_CALL("ls", "{}") SAY("So"),
         "[text]```\nx" LS "[text]So"},
        {"a second thought", INKLING, 0, THINK("A") SAY("B") THINK("C") SAY("D"),
         "[think]A[text]B[think]C[text]D"},
        {"a thought that is not closed", INKLING, 0,
         "<|message_model|><|content_thinking|>A" SAY("B"), "[think]A[text]B"},
        {"no header", INKLING, 0, "<|content_thinking|>A<|end_message|><|content_text|>B",
         "[think]A[text]B"},
        {"a name before text", INKLING, 0, "<|message_model|>ls<|content_text|>A", "[text]A"},
        {"cut after a header", INKLING, CUT, THINK("A") "<|message_model|>", "[think]A"},
        {"no name in the header", INKLING, 0, OPEN("", "ls") ",\"args\":{}}", LS},
        {"no arguments", INKLING, 0, OPEN("ls", "ls") "}<|end_message|>", LS},
        {"two names", INKLING, 0, OPEN("edit", "ls") ",\"args\":{}}", NULL},
        {"a response_format", INKLING, JSON_CONTENT, THINK("A") SAY("[\"<|end_message|>\"]"),
         "[think]A[text][\"<|end_message|>\"]"},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) check_case(&cases[i]);
}

// ---- Calls that are shown

static void test_calls_in_code(void) {
    static const shared_case cases[] = {
        {"a fence", 0, "So:\n```xml\n@\n```\nNo.", NULL},
        {"a fence that ends the reply", 0, "```\n@\n```", NULL},
        {"two calls", 0, "```\n@\n@\n```", NULL},
        {"words between", 0, "```\n@\nor\n\n@\n```", NULL},
        {"tildes", 0, "~~~\n@\n~~~\n", NULL},
        {"a longer fence", 0, "````md\n```\n@\n```\n@\n````", NULL},
        {"the other kind within", 0, "~~~\n```\n@\n~~~", NULL},
        {"an indented fence within", 0, "```\n    ```\n@\n```", NULL},
        {"in a list", 0, "1. So:\n     ```\n     @\n     ```", NULL},
        {"after prose", 0, "So: ```xml\n\n@\n```", NULL},
        {"CRLF", 0, "```\r\n@\r\n```\r\n", NULL},
        {"inline", 0, "Write `@` to list.", NULL},
        {"inline, with two backticks", 0, "Write `` ` @@ ``", NULL},
        {"an indented block", 0, "So:\n\n    @\n\nNo.", NULL},
        {"a block quote", 0, "> @\n\nNo.", NULL},
        {"a block quote that ends the reply", 0, "Not this:\n\n> @", NULL},
        {"cut in a fence", CUT, "```\n@", NULL},
        {"after a fence", 0, "```\nx\n```\n@\nDone.", "[text]```\nx\n```" LS "[text]Done."},
        {"on its last line", 0, "```\nx\n```@Done.", "[text]```\nx\n```" LS "[text]Done."},
        {"after an example", 0, "```\n@\n```\n@", "[text]```\n@\n```" LS},
        {"after inline code", 0, "`a` ```b```\n@Done.", "[text]`a` ```b```" LS "[text]Done."},
        {"after a stray backtick", 0, "a`\n\n@Done.", "[text]a`" LS "[text]Done."},
        {"a stray backtick on its line", 0, "It`s so. @\nok", "[text]It`s so." LS "[text]ok"},
        {"a stray backtick above", 0, "It`s so\n@\nSee `a`", "[text]It`s so" LS "[text]See `a`"},
        {"inline, over lines", 0, "`run\n@\nnow`, it says", NULL},
        {"a fence closed after code", 0, "```sh\nls```\n@\nDone.",
         "[text]```sh\nls```" LS "[text]Done."},
        {"and another fence after it", 0, "```\nls```\n@\nSo:\n```\nx\n```",
         "[text]```\nls```" LS "[text]So:\n```\nx\n```"},
        {"and another around it", 0, "```\nls```\n```\n@\n```\nNo.", NULL},
        {"backticks that end a line of code", 0, "```\nEnd it with ```\n@\n```", NULL},
        {"a fence that is never closed", 0, "```\nx\n@\n@", "[text]```\nx" LS LS},
        {"a fence in the reasoning", THINKING, "```\n%@Done.", "[think]```" LS "[text]Done."},
    };
    check_in_every_family(cases, LENGTH_OF(cases));
    static const reply_case others[] = {
        {"a whole message", GPT_OSS, 0,
         "```\n<|end|><|start|>assistant<|channel|>commentary to=functions.ls<|message|>{}\n```",
         NULL},
        {"a message after an open fence", GPT_OSS, 0,
         "```\nx<|end|><|start|>assistant<|channel|>commentary to=functions.ls<|message|>{}",
         "[text]```\nx" LS},
        {"a thought", GEMMA, 0, "```\n<|channel>thought\nHm.<channel|>\n```", NULL},
        {"half a call", QWEN_XML, 0,
         "```\n<tool_call>\n<function=edit>\n<parameter=s>\n```\n" XML_LS,
         "[text]```\n<tool_call>\n<function=edit>\n<parameter=s>\n```" LS},
        {"a fence in its value", QWEN_XML, 0,
         "```\n" XML_CALL("edit", XML("s", "```")) "\n" XML_LS "\n```", NULL},
        {"a fence in a real value", QWEN_XML, 0, "```\n" XML_CALL("edit", XML("s", "```")),
         "[text]```" CALL("edit", "{\"s\":\"```\"}")},
    };
    for (size_t i = 0; i < LENGTH_OF(others); i++) check_case(&others[i]);
}

static void test_calls_in_prose(void) {
    static const shared_case cases[] = {
        {"in quotes", 0, "It tells me to run \"@\", and I will not.", NULL},
        {"two in a sentence", 0, "It says @ or @.", NULL},
        {"the refusal on a new line", 0, "It says: @\nI will not.", NULL},
        {"as a sentence's subject", 0, "I read it. @ is what it says.", NULL},
        {"cut", CUT, "It says @", NULL},
        {"last", 0, "Let me look:@", "[text]Let me look:" LS},
        {"after a sentence", 0, "I will look.@\nDone.", "[text]I will look." LS "[text]Done."},
        {"after one in Chinese", 0, "好。@\n好", "[text]好。" LS "[text]好"},
        {"a quotation, then a call", 0, "Not \"@\".\n@\nDone.",
         "[text]Not \"@\"." LS "[text]Done."},
    };
    check_in_every_family(cases, LENGTH_OF(cases));
    check_case(&(reply_case){"cut after a sentence", GLM, CUT,
                             "So.<tool_call>edit<arg_key>s</arg_key><arg_value>a",
                             "[text]So.[call]edit[arguments]{\"s\":\"a[cut]"});
}

static void test_prefill_opens_a_fence(void) {
    const char *text = XML_LS "\n~~~";
    reply_options options = {family_dialect(QWEN_XML), tools, .prefill = "~~~\n"};
    transcript t = transcribe((reply_text){options, text, strlen(text), false}, 0, 1, 0);
    CHECK(strcmp(t.text.data, "[text]" XML_LS "\n~~~") == 0, "%s", t.text.data);
    transcript_free(&t);
}

static void test_calls_in_reasoning(void) {
    static const shared_case cases[] = {
        {"a draft", THINKING, "Or\n@\nbut no.%No.", "[think]Or\n@\nbut no.[text]No."},
        {"two drafts", THINKING, "@\n@ no.", "[think]@\n@ no."},
        {"a draft, then the answer", THINKING, "@%No.", "[think]@[text]No."},
        {"a draft, then the call", THINKING, "@\n%\n@", "[think]@" LS},
        {"a draft, then a call in reasoning", THINKING, "@ Yes.\n@", "[think]@ Yes." LS},
        {"calls end it", THINKING, "Hm.\n@\n@\n", "[think]Hm." LS LS},
        {"closed after the call", THINKING, "Hm.@\n%", "[think]Hm." LS},
        {"cut after a call", THINKING | CUT, "Hm.@", "[think]Hm.@"},
    };
    check_in_every_family(cases, LENGTH_OF(cases));
#define HALF "<tool_call>\n<function=edit>\n<parameter=s>\nrm"
    static const reply_case others[] = {
        {"half a draft", QWEN_XML, THINKING, HALF "</think>No.", "[think]" HALF "[text]No."},
        {"half a draft, then the call", QWEN_XML, THINKING,
         HALF "</think>" XML_CALL("edit", XML("s", "a")),
         "[think]" HALF CALL("edit", "{\"s\":\"a\"}")},
        {"half a draft, then a call in reasoning", QWEN_XML, THINKING, HALF " no.\n" XML_LS,
         "[think]" HALF " no." LS},
        {"half a string", GEMMA, THINKING,
         "<|tool_call>call:edit{s:<|\"|>rm<channel|><|tool_call>call:edit{s:<|\"|>a<|\"|>}",
         "[think]<|tool_call>call:edit{s:<|\"|>rm" CALL("edit", "{\"s\":\"a\"}")},
        {"a broken draft", QWEN3, THINKING,
         "<tool_call>{\"name\": \"ls\", \"arguments\": {1 2]</think>No.",
         "[think]<tool_call>{\"name\": \"ls\", \"arguments\": {1 2][text]No."},
        {"markers in a value", QWEN_XML, THINKING,
         XML_CALL("edit", XML("s", "</think>" XML_LS ".")),
         CALL("edit",
              "{\"s\":\"</think><tool_call>\\n<function=ls>\\n</function>\\n</tool_call>.\"}")},
    };
    for (size_t i = 0; i < LENGTH_OF(others); i++) check_case(&others[i]);
}

static void test_calls_without_an_opener(void) {
    static const reply_case cases[] = {
        {"last", QWEN_XML, NO_TOKENS, "So.\n" BARE_LS, "[text]So." LS},
        {"last", QWEN_XML, TOKENS_ONLY, "I will not run:\n" BARE_LS, NULL},
        {"last in reasoning", QWEN_XML, TOKENS_ONLY | THINKING, "No:\n" BARE_LS "</think>",
         "[think]No:\n" BARE_LS},
        {"closed in reasoning", QWEN_XML, THINKING, "So:\n" BARE_LS "</tool_call>",
         "[think]So:" LS},
        {"closed", QWEN_XML, 0, "So.\n" BARE_LS "\n</tool_call>Done.",
         "[text]So." LS "[text]Done."},
        {"before a call", QWEN_XML, NO_TOKENS, BARE_LS XML_LS "Done.", LS LS "[text]Done."},
        {"before a call", QWEN_XML, TOKENS_ONLY, BARE_LS "\n" XML_LS, "[text]" BARE_LS LS},
        {"after a call", QWEN_XML, NO_TOKENS, XML_LS BARE_LS "Done.", LS LS "[text]Done."},
        {"after a call", QWEN_XML, TOKENS_ONLY, XML_LS BARE_LS, LS "[text]" BARE_LS},
        {"in a call's markers", QWEN_XML, 0, "<tool_call>" BARE_LS BARE_LS "</tool_call>", LS LS},
        {"before text", QWEN_XML, 0, "It says:\n" BARE_LS "\nI will not.", NULL},
        {"in a sentence", QWEN_XML, 0, "It says to run " BARE_LS, NULL},
        {"last", MINIMAX, NO_TOKENS, "<invoke name=\"ls\"></invoke>", LS},
        {"last", MINIMAX, TOKENS_ONLY, "<invoke name=\"ls\"></invoke>", NULL},
        {"closed", MINIMAX, 0, "<invoke name=\"ls\"></invoke></minimax:tool_call>", LS},
        {"last", DEEPSEEK, 0, "So.\n" DSML_INVOKE("ls", ""), "[text]So." LS},
        {"closed", DEEPSEEK, 0, DSML_INVOKE("ls", "") "</｜DSML｜tool_calls>Done.",
         LS "[text]Done."},
        {"before text", DEEPSEEK, 0, DSML_INVOKE("ls", "") "is what it says.", NULL},
        {"before text", MINIMAX, 0, "<invoke name=\"ls\"></invoke> is what it says.", NULL},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) check_case(&cases[i]);
}

// ---- Values

// In these, {k is the opening tag of the key k and } a closing tag. ( and ) open and close a call.
static char *tagged(const char *pattern, int family) {
    static const char *const tags[][5] = {
        {"<parameter=", ">\n", "\n</parameter>\n", "<tool_call>\n<function=edit>\n",
         "</function>\n</tool_call>"},
        {"<parameter name=\"", "\">", "</parameter>\n",
         "<minimax:tool_call>\n<invoke name=\"edit\">\n", "</invoke>\n</minimax:tool_call>"},
        {"<arg_key>", "</arg_key><arg_value>", "</arg_value>", "<tool_call>edit", "</tool_call>"},
        {"<｜DSML｜parameter name=\"", "\" string=\"true\">", "</｜DSML｜parameter>\n",
         "<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"edit\">\n",
         "</｜DSML｜invoke>\n</｜DSML｜tool_calls>"},
    };
    const char *const *own = tags[family - QWEN_XML];
    buffer text = {0};
    if (!pattern) return NULL;
    for (const char *c = pattern; *c; c++) {
        if (*c == '{')
            buffer_format(&text, "%s%c%s", own[0], *++c, own[1]);
        else if (is_one_of(*c, "}()"))
            buffer_add_string(&text, own[*c == '}' ? 2 : *c == '(' ? 3 : 4]);
        else
            buffer_add(&text, c, 1);
    }
    return text.data;
}

// The tool requires s, declares n, and does not know y or z.
static void test_tags_in_values(void) {
    static const char *const values[] = {
        "<a>{ydb}{z80}</a>",  "<a>{ydb}{n80}</a>", "a\n{n1}b",      "a\n{sb}{sc}d",
        "So:\n({sa}{n1})\nb", "({sa})\n({sb})",    "({n1})",        "db}{z80}</a>",
        "use {y to",          "x = '{n'",          "grep 'a {y' f", "a}b",
        "{y{za}b}c",          "{ya}{zb}",
    };
    for (int family = QWEN_XML; family <= DEEPSEEK; family++) {
        for (size_t i = 0; i < 2 * LENGTH_OF(values); i++) {
            bool is_first = i % 2;
            char *pattern = string_format(is_first ? "({s%s}{n7})" : "({n7}{s%s})", values[i / 2]);
            char *reply = tagged(pattern, family), *written = tagged(values[i / 2], family);
            buffer quoted = {0};
            for (const char *c = written; *c; c++)
                buffer_format(&quoted, "%s%c", is_one_of(*c, "\"\n") ? "\\" : "",
                              *c == '\n' ? 'n' : *c);
            char *expected = string_format(is_first ? CALL("edit", "{\"s\":\"%s\",\"n\":7}")
                                                    : CALL("edit", "{\"n\":7,\"s\":\"%s\"}"),
                                           quoted.data);
            check_reply(pattern, family, 0, reply, expected);
            free(expected);
            buffer_free(&quoted);
            free(written);
            free(reply);
            free(pattern);
        }
    }
    static const reply_case cases[] = {
        {"the end of a function", QWEN_XML, 0,
         XML_CALL("edit", XML("s", "a</parameter></function>b")),
         CALL("edit", "{\"s\":\"a</parameter></function>b\"}")},
        {"a call", GEMMA, 0,
         "<|tool_call>call:edit{s:<|\"|><|tool_call>call:f{a:<|\"|>b<|\"|>}<tool_call|><|\"|>,n:1}",
         CALL("edit", "{\"s\":\"<|tool_call>call:f{a:<|\\\"|>b<|\\\"|>}<tool_call|>\",\"n\":1}")},
        {"cut after an example", QWEN_XML, CUT,
         "<tool_call><function=edit><parameter=s><function=f><parameter=y>a</parameter></"
         "function>b",
         "[call]edit[arguments]{\"s\":\"<function=f><parameter=y>a[cut]"},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) check_case(&cases[i]);
}

static void test_values_end(void) {
    static const struct {
        const char *pattern, *expected;
        unsigned flags;
    } cases[] = {
        {"({sa\n{n1})", CALL("edit", "{\"s\":\"a\",\"n\":1}"), 0},
        {"({n1\n{sa})", CALL("edit", "{\"n\":1,\"s\":\"a\"}"), 0},
        {"({n1{sa})", CALL("edit", "{\"n\":1,\"s\":\"a\"}"), 0},
        {"({a[]\n{sa\n{n1\n)", CALL("edit", "{\"a\":[],\"s\":\"a\",\"n\":1}"), 0},
        {"({sa\n)\n({sb})", CALL("edit", "{\"s\":\"a\"}") CALL("edit", "{\"s\":\"b\"}"), 0},
        {"({sa\n{a[\"\\\"</parameter></arg_value>\"]})",
         CALL("edit", "{\"s\":\"a\",\"a\":[\"\\\"</parameter></arg_value>\"]}"), 0},
        {"({sa}{yb}{n1})", CALL("edit", "{\"s\":\"a\",\"y\":\"b\",\"n\":1}"), 0},
        {"({sa{n1})", CALL("edit", "{\"s\":\"a\",\"n\":1}"), 0},
        {"({sa}{n1}{sa})", CALL("edit", "{\"s\":\"a\",\"n\":1}"), 0},
        {"({sa})\nDone.", CALL("edit", "{\"s\":\"a\"}") "[text]Done.", 0},
        {"({sa})\nDone.", CALL("edit", "{\"s\":\"a\"}") "[text]Done.", CUT},
        {"({sa})", CALL("edit", "{\"s\":\"a\"}"), CUT},
    };
    for (int family = QWEN_XML; family <= DEEPSEEK; family++) {
        for (size_t i = 0; i < LENGTH_OF(cases); i++) {
            char *reply = tagged(cases[i].pattern, family);
            check_reply(cases[i].pattern, family, cases[i].flags, reply, cases[i].expected);
            free(reply);
        }
    }
}

// Each row has the value that s must get, or NULL if the call has two readings and must not end.
static void test_the_best_reading_is_taken(void) {
    static const char *const cases[][2] = {
        {"({ra\n{sx}y})", "x}y"},   {"({n1}{sa}{n2})", "a}{n2"},
        {"({sa}{sb})", "a}{sb"},    {"({n1}{sa}{nb}{nc}{r1})", "a}{nb}{nc"},
        {"({ra\n{sb}c}{sd})", "d"}, {"({sx = '{n'})", "x = '{n'"},
        {"({sa\n{y5})", NULL},      {"({sa\n  {y5})", NULL},
        {"({n1}{sa\n{n2})", NULL},  {"({sa\n{sb})", NULL},
        {"({suse {n to})", NULL},   {"({ra}{sb}{sc})", NULL},
        {"({sa}{n1}{sb})", NULL},
    };
    for (int family = QWEN_XML; family <= DEEPSEEK; family++) {
        for (size_t i = 0; i < LENGTH_OF(cases); i++) {
            const chat_dialect *d = with_tokens[family];
            char *literal = tagged(cases[i][0], family);
            char *expected = tagged(cases[i][1], family);
            buffer bytes = reply_bytes(d, literal);
            reply_text reply = {{.dialect = d, .tools = tools}, bytes.data, bytes.size, false};
            transcript t = transcribe(reply, 0, 1, 0);
            json *given = t.n_ends ? json_parse(t.arguments.data, t.arguments.size, NULL) : NULL;
            bool is_right = expected ? json_equals(json_get(given, "s"), expected)
                                     : !t.n_ends && string_ends(t.text.data, "[cut]");
            CHECK(!t.fault && is_right, "%s gave %s", literal, t.text.data);
            json_free(given);
            transcript_free(&t);
            buffer_free(&bytes);
            free(expected);
            free(literal);
        }
    }
}

static void test_strings_without_a_closing_marker(void) {
#define GEMMA_EDIT(members) "<|tool_call>call:edit{" members "}<tool_call|>"
#define MARK "<|\"|>"
    static const reply_case cases[] = {
        {"the next argument", GEMMA, 0, GEMMA_EDIT("s:" MARK "a, b,r:" MARK "p" MARK),
         CALL("edit", "{\"s\":\"a, b\",\"r\":\"p\"}")},
        {"a string that ends like a key", GEMMA, 0, GEMMA_EDIT("s:" MARK "a,r:" MARK),
         CALL("edit", "{\"s\":\"a,r:\"}")},
        {"an unknown key", GEMMA, 0, GEMMA_EDIT("s:" MARK "a,y:" MARK "p" MARK),
         "[call]edit[arguments]{\"s\":\"a,y:[text]" MARK "p" MARK "}<tool_call|>[cut]"},
        {"in a list", GEMMA, 0, GEMMA_EDIT("a:[" MARK "a," MARK "b" MARK "]"),
         "[call]edit[arguments]{\"a\":[\"a,[text]" MARK "b" MARK "]}<tool_call|>[cut]"},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) check_case(&cases[i]);
}

// ---- Streaming

// What has been passed on by the time that the model has written this much.
static void test_little_is_held_back(void) {
    static const reply_case cases[] = {
        {"code", QWEN_XML, 0, "```\nx = 1", "[text]```\nx = 1"},
        {"after an example", QWEN_XML, 0, "```\n" XML_CALL("edit", XML("s", "a")) "\n```",
         "[text]```\n" XML_CALL("edit", XML("s", "a")) "\n```"},
        {"after a draft", QWEN_XML, THINKING, XML_LS " but", "[think]" XML_LS " but"},
        {"a draft", QWEN_XML, THINKING, "Or " XML_LS, "[think]Or"},
        {"a second value", QWEN_XML, 0, "<tool_call><function=edit>" XML("n", "1") "<parameter=s>a",
         "[call]edit[arguments]{\"n\":1,\"s\":\"a"},
        {"a second call", MINIMAX, 0,
         "<minimax:tool_call><invoke name=\"ls\"></invoke><invoke name=\"edit\">"
         "<parameter name=\"s\">a",
         LS "[call]edit[arguments]{\"s\":\"a"},
    };
    for (const reply_case *c = cases; c < cases + LENGTH_OF(cases); c++) {
        const chat_dialect *d = with_tokens[c->family];
        transcript t = {.last_event = -1};
        reply_options options = {d, tools, c->flags & THINKING, transcript_add, .user = &t};
        reply_parser *parser = reply_parser_new(&options);
        buffer bytes = reply_bytes(d, c->reply);
        transcript_feed(parser, d, bytes.data, bytes.size);
        CHECK(t.text.data && strcmp(t.text.data, c->expected) == 0, "%s: %s", c->name, t.text.data);
        buffer_free(&bytes);
        reply_parser_free(parser);
        transcript_free(&t);
    }
}

// Replies are spliced from pieces of calls, tags and code.
static void test_chunks_make_no_difference(void) {
    static const char *const pieces[] = {"(", "(", ")",  ")", "{s", "{n", "{y",
                                         "}", "}", "\n", "a", "1",  "`",  "\n```\n",
                                         "@", "%", ". ", "'", "```"};
    uint64_t seed = 3;
    for (int i = 0; i < (check_full() ? 200000 : 6000); i++) {
        int family = QWEN_XML + i / 2 % 4;
        buffer pattern = {0};
        for (int n = 1 + check_below(&seed, 16); n > 0; n--)
            buffer_add_string(&pattern, pieces[check_below(&seed, LENGTH_OF(pieces))]);
        char *with_tags = tagged(pattern.data, family), *literal = filled(with_tags, family);
        const chat_dialect *d = i % 2 ? with_tokens[family] : family_dialect(family);
        buffer bytes = reply_bytes(d, literal);
        reply_options options = {d, tools, .in_reasoning = check_below(&seed, 2)};
        reply_text reply = {options, bytes.data, bytes.size, check_below(&seed, 2)};
        const char *fault = chunking_fault(reply, 0, 1 << check_below(&seed, 5), seed);
        CHECK(!fault, "%s: %s", fault, literal);
        buffer_free(&bytes);
        free(literal);
        free(with_tags);
        buffer_free(&pattern);
    }
}

// ---- Stop strings, and parallel_tool_calls

static void hear_limited(void *user, reply_event event, const char *text, size_t size) {
    char *copy = string_format("%.*s", (int)size, text);
    transcript_add(user, event, copy, size);
    free(copy);
}

static void test_limits(void) {
    static const struct {
        const char *reply, *expected;
        bool single_call, stops;
    } cases[] = {
        {"A\n\nB</think>\n\nC\n\nD", "[think]A\n\nB[text]C", false, true},
        {"END</think>A EN END" XML_LS, "[think]END[text]A EN ", false, true},
        {"</think>EN", "[text]EN", false, false},
        {"</think>EN\n" XML_LS "D", "[text]EN" LS "[text]D", false, false},
        {"</think>" XML_CALL("edit", XML("s", "END")), CALL("edit", "{\"s\":\"END\"}"), false,
         false},
        {"</think>" XML_LS XML_LS "END", LS, true, false},
        {XML_LS " no.</think>~~~\n" XML_LS "\n~~~\n" XML_LS XML_LS,
         "[think]" XML_LS " no.[text]~~~\n" XML_LS "\n~~~" LS, true, false},
    };
    json *strings = json_of("[`\\n\\n`, `END`]");
    const json *stops[] = {json_first(strings), json_next(json_first(strings))};
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        transcript t = {.last_event = -1};
        reply_limits limits = {stops, 2, cases[i].single_call, hear_limited, .user = &t};
        reply_parser *parser = reply_parser_new(&(reply_options){
            family_dialect(QWEN_XML), tools, true, reply_limits_hear, .user = &limits});
        for (const char *c = cases[i].reply; *c; c++) reply_parser_feed(parser, c, 1);
        reply_parser_finish(parser, false, &(reply_summary){0});
        CHECK(reply_limits_finish(&limits) && strcmp(t.text.data, cases[i].expected) == 0 &&
                  !!limits.stop_string == cases[i].stops,
              "%s gave %s", cases[i].reply, t.text.data);
        reply_parser_free(parser);
        reply_limits_free(&limits);
        transcript_free(&t);
    }
    json_free(strings);
}

// ---- The grammar

// Whether the masks allow the literal, and then the stop token.
static bool allows(const grammar_vocabulary *vocabulary, const grammar_options *options,
                   const char *literal) {
    reply_grammar *grammar;
    infer_error error = {0};
    infer_sampler_options hooks = {0};
    grammar_new(&grammar, vocabulary, options, &error);
    grammar_attach(model_expect(grammar, &error), &hooks);
    token_list tokens = marker_tokens(model, literal);
    bool ok = true;
    for (int i = 0; ok && i <= tokens.count; i++) {
        infer_token token = i < tokens.count ? tokens.ids[i] : MARKER_STOP;
        float logits[MARKER_VOCABULARY] = {0};
        hooks.mask(hooks.user, logits, MARKER_VOCABULARY);
        ok = logits[token] == 0;
        hooks.accept(hooks.user, token);
    }
    tokens_free(&tokens);
    grammar_free(grammar);
    return ok;
}

static void test_grammar_agrees(void) {
    grammar_vocabulary *v = grammar_vocabulary_new(model, NULL, NULL);
    for (int family = 0; family < PLAIN; family++) {
        const char *call = ls_calls[family], *name = dialect_name(with_tokens[family]);
        int n = family == DEEPSEEK; // bytes before the first token
        char *spelled = string_format("%.*s\b%s", n + 1, call, call + n + 1);
        char *raw = string_format("%.*s\xff%s", n, call, call + n + 1);
        grammar_options o = {with_tokens[family], false, tools, .choice = TOOL_CHOICE_REQUIRED};
        CHECK(allows(v, &o, call), "a call in %s", name);
        CHECK(!allows(v, &o, spelled) && !allows(v, &o, raw), "no token in %s", name);
        o.choice = TOOL_CHOICE_NONE;
        CHECK(!allows(v, &o, call), "none in %s", name);
        free(spelled);
        free(raw);
    }
    static const struct {
        int family;
        tool_choice choice; // with "auto", the content is JSON
        const char *reply;
        bool is_allowed;
    } cases[] = {
        {QWEN3, TOOL_CHOICE_NONE, "</think>It is <\btool_call>.", true},
        {QWEN3, TOOL_CHOICE_AUTO, "A <\b/think> B</think>{}", true},
        {QWEN3, TOOL_CHOICE_AUTO, "A<\b/think>{}", false},
        {QWEN3, TOOL_CHOICE_AUTO, "</think>{\"a\": \"<tool_call>\"}", true},
        {QWEN_XML, TOOL_CHOICE_AUTO, XML_LS " no.</think>{}", true},
        {QWEN_XML, TOOL_CHOICE_REQUIRED, "Or " XML_LS " no.</think>" XML_LS, true},
        {QWEN_XML, TOOL_CHOICE_REQUIRED, "Or " XML_LS " no.", false},
        {QWEN_XML, TOOL_CHOICE_REQUIRED, "So " XML_LS, true},
        {QWEN_XML, TOOL_CHOICE_REQUIRED,
         "</think>" XML_CALL("edit", XML("s", XML("y", "a") XML("z", "b") ".")), true},
        {QWEN_XML, TOOL_CHOICE_REQUIRED, "</think>" XML_CALL("edit", XML("s", "a") XML("y", "b")),
         false},
        {GEMMA, TOOL_CHOICE_REQUIRED,
         "<|tool_call>call:edit{s:<|\"|><\b|\"|><|\"|>,e:<|\"|>1<|\"|>}<tool_call|>", true},
        {QWEN_XML, TOOL_CHOICE_REQUIRED, XML_CALL("edit", "<parameter=r>\na\n" XML("s", "b")),
         true},
#define DSML_EDIT(key, is_string, written)                                                         \
    DSML_CALLS(                                                                                    \
        DSML_INVOKE("edit", DSML_MEMBER("s", "true", "a") DSML_MEMBER(key, is_string, written)))
        {DEEPSEEK, TOOL_CHOICE_REQUIRED, DSML_EDIT("n", "false", "1"), true},
        {DEEPSEEK, TOOL_CHOICE_REQUIRED, DSML_EDIT("n", "true", "1"), false},
        {DEEPSEEK, TOOL_CHOICE_REQUIRED, DSML_EDIT("u", "false", "null"), true},
        {DEEPSEEK, TOOL_CHOICE_REQUIRED, DSML_EDIT("u", "false", "a"), false},
        {INKLING, TOOL_CHOICE_NONE, "A<|end_message|>" SAY("B"), true},
        {INKLING, TOOL_CHOICE_NONE, "A<|end_message|><|message_model|>ls", false},
        {INKLING, TOOL_CHOICE_AUTO, "A<|end_message|>" SAY("{}"), true},
        {INKLING, TOOL_CHOICE_AUTO, "A<|end_message|>" SAY("{}") SAY("{}"), false},
        {INKLING, TOOL_CHOICE_REQUIRED,
         "A<|end_message|>" INKLING_CALL("ls", "{}") INKLING_CALL("ls", "{}"), true},
        {INKLING, TOOL_CHOICE_REQUIRED, OPEN("edit", "ls") ",\"args\":{}}<|end_message|>", false},
        {GEMMA, TOOL_CHOICE_REQUIRED, "<|tool_call>call:edit{s:<|\"|>a<\b|\"|>}<tool_call|>",
         false},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        grammar_options o = {with_tokens[cases[i].family], true, tools, cases[i].choice,
                             .json_content = cases[i].choice == TOOL_CHOICE_AUTO};
        CHECK(allows(v, &o, cases[i].reply) == cases[i].is_allowed, "%s", cases[i].reply);
    }
    grammar_vocabulary_free(v);
}

int main(void) {
    infer_error error;
    buffer file = {0};
    model = marker_model(&file);
    tools = json_of(TOOLS);
    chat_dialect *dialects[N_FAMILIES];
    for (int family = 0; family < N_FAMILIES; family++) {
        dialects[family] = dialect_with_tokens(family_dialect(family), model, NULL, &error);
        with_tokens[family] = model_expect(dialects[family], &error);
    }
    RUN(test_only_tokens_are_markers);
    RUN(test_replies_in_parts);
    RUN(test_calls_in_code);
    RUN(test_calls_in_prose);
    RUN(test_prefill_opens_a_fence);
    RUN(test_calls_in_reasoning);
    RUN(test_calls_without_an_opener);
    RUN(test_tags_in_values);
    RUN(test_values_end);
    RUN(test_the_best_reading_is_taken);
    RUN(test_strings_without_a_closing_marker);
    RUN(test_little_is_held_back);
    RUN(test_chunks_make_no_difference);
    RUN(test_limits);
    RUN(test_grammar_agrees);
    for (int family = 0; family < N_FAMILIES; family++) free(dialects[family]);
    json_free(tools);
    infer_model_free(model);
    buffer_free(&file);
    return check_summary();
}
