// test_gaps.c: the server's prompts under templates that drop things. Each template is the same
// small one with a fault, after those of published templates.
#include "check.h"
#include "served.h"

#include <string.h>

// ---- Templates

#define TOOLS "{% for t in tools or [] %}{{ t.function | tojson }}{% endfor %}"
#define EACH(body) "{% for m in messages %}" body "{% endfor %}"
#define TURN(body) "[{{ m.role }}]" body ";"
#define TEXT "{{ m.content }}"
#define CALL "<call>{{ c.function.name }}{{ c.function.arguments | tojson }}</call>"
#define CALLS "{% for c in m.tool_calls or [] %}" CALL "{% endfor %}"
#define OPEN "{{ '[assistant]' if add_generation_prompt }}"
#define UNLESS(test, body) "{% if not (" test ") %}" body "{% endif %}"
#define RAISE_IF(test) "{{ raise_exception('no') if " test " }}"
#define WITH_TURNS(body) TOOLS EACH(body) OPEN
#define WHOLE WITH_TURNS(TURN(TEXT CALLS))

// As Gemma 4's: results stand in the model's turn, which text beside a call follows and closes.
#define INLINE_RESULTS                                                                             \
    "{% set ns = namespace(role='', in_calls=false) %}" TOOLS "{% for m in messages %}"            \
    "{% if m.role == 'tool' %}{{ '<result>' + m.content if ns.in_calls }}{% else %}"               \
    "{{ '[' + m.role + ']' if m.role != 'assistant' or ns.role != 'assistant' }}" CALLS TEXT       \
    "{{ ';' if m.content or not m.tool_calls }}"                                                   \
    "{% set ns.role = m.role %}{% set ns.in_calls = m.tool_calls %}{% endif %}{% endfor %}"        \
    "{{ '[assistant]' if add_generation_prompt and not ns.in_calls }}"

// As gpt-oss's: one call to a message, and never text beside it.
#define CHANNELS                                                                                   \
    TOOLS                                                                                          \
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.tool_calls %}"                            \
    " to={{ m.tool_calls[0].function.name }}{{ m.tool_calls[0].function.arguments | tojson }}"     \
    "{% else %}<|channel|>final<|message|>{{ m.content }}{% endif %}<|end|>{% endfor %}"           \
    "{{ '<|start|>assistant' if add_generation_prompt }}"

// It has a notation of its own for schemas, which knows a few keywords and mistakes names for them.
#define NOTATION                                                                                   \
    "{% macro show(s) %}{{ s.type }}{{ '?' if s.nullable }}{{ ' ' ~ s.description if "             \
    "s.description }}"                                                                             \
    "{% if s.properties %}({% for k, v in s.properties | items if k != 'description' %}"           \
    "{{ k }}:{{ show(v) }},{% endfor %}){% endif %}{% endmacro %}"                                 \
    "{% for t in tools or [] %}{{ t.function.name + ' ' + t.function.description }}|"              \
    "{{ show(t.function.parameters) if t.function.parameters }}{% endfor %}" EACH(                 \
        TURN(TEXT CALLS)) OPEN

// ---- Requests, in which ' stands for "

#define SAY(role, text) "{'role':'" role "','content':'" text "'}"
#define USER SAY("user", "U")
#define USE(id, value) "{'id':'" id "','function':{'name':'f','arguments':{'k':'" value "'}}}"
#define ASK(text, calls) "{'role':'assistant','content':'" text "','tool_calls':[" calls "]}"
#define RESULT(id) "{'role':'tool','tool_call_id':'" id "','content':'R" id "'}"
#define MESSAGES(list) "'messages':[" list "]"
#define ONE_CALL(text) USER "," ASK(text, USE("1", "a")) "," RESULT("1")
#define TWO_CALLS(text)                                                                            \
    USER "," ASK(text, USE("1", "a") "," USE("2", "b")) "," RESULT("2") "," RESULT("1")
#define TOOL(fields)                                                                               \
    "'tools':[{'type':'function','function':{'name':'f'" fields "}}]," MESSAGES(USER)
#define SCHEMA(fields) TOOL(",'description':'D','parameters':{'type':'object'," fields "}")

#define SHOWN_A "<call>f{'k': 'a'}</call>"
#define SHOWN_B "<call>f{'k': 'b'}</call>"
#define WRITTEN_A "<tool_call>\n{'name': 'f', 'arguments': {'k': 'a'}}\n</tool_call>"
#define MORE " More of its parameters` JSON Schema: "
#define END "[user]U;[assistant]"

typedef struct row {
    const char *name, *source, *fields;
    const char *expected; // with ' for ", and ` for '
} row;

static infer_model *model; // its <think> is a user-defined token

static void use_real_quotes(char *text) {
    for (; *text; text++) *text = (char)(*text == '\'' ? '"' : *text == '`' ? '\'' : *text);
}

static bool make_prompt(token_prompt *p, const char *source, const api *through, const char *fields,
                        infer_error *error) {
    served s = {.service = {model, .format = &s.format}};
    char *text = string_format("{%s}", fields);
    use_real_quotes(text);
    bool ok = chat_format_open(&s.format, source, NULL, model, NULL, error) &&
              served_prompt(p, &s, through, text, strlen(text), error);
    free(text);
    chat_format_close(&s.format);
    return ok;
}

static void check_rows(const row *rows, size_t count, const api *through) {
    for (const row *r = rows; r < rows + count; r++) {
        token_prompt p = {0};
        infer_error error = {0};
        buffer text = {0};
        char *expected = string_format("%s", r->expected);
        use_real_quotes(expected);
        make_prompt(&p, r->source, through, r->fields, &error);
        buffer_add_string(&text, error.message);
        for (int i = 0; i < p.tokens.count; i++)
            buffer_add_string(&text, infer_token_text(model, p.tokens.ids[i], NULL));
        CHECK(strcmp(text.data, expected) == 0, "%s:\n%s", r->name, text.data);
        free(expected);
        buffer_free(&text);
        prompt_free(&p);
    }
}

static void test_calls_and_results(void) {
    static const row rows[] = {
        {"nothing is dropped", WHOLE, MESSAGES(TWO_CALLS("T")),
         "[user]U;[assistant]T" SHOWN_A SHOWN_B ";[tool]R1;[tool]R2;[assistant]"},
        {"past calls", WITH_TURNS(TURN(TEXT)), MESSAGES(ONE_CALL("T")),
         "[user]U;[assistant]T\n" WRITTEN_A ";[tool]R1;[assistant]"},
        {"past calls, in the template's notation", "{# <function= #}" WITH_TURNS(TURN(TEXT)),
         MESSAGES(ONE_CALL("")),
         "[user]U;[assistant]<tool_call>\n<function=f>\n<parameter=k>\na\n</parameter>\n"
         "</function>\n</tool_call>;[tool]R1;[assistant]"},
        {"past calls, as Python", "{# List of tools: #}" WITH_TURNS(TURN(TEXT)),
         MESSAGES(USER "," ASK("", "{'id':'1','function':{'name':'f','arguments':{'k':'a\\\\','n':["
                                   "1]}}}") "," RESULT("1")),
         "[user]U;[assistant]<|tool_call_start|>[f(k='a\\\\', "
         "n=[1])]<|tool_call_end|>;[tool]R1;[assistant]"},
        {"a second call", WITH_TURNS(RAISE_IF("m.tool_calls | length > 1") TURN(TEXT CALLS)),
         MESSAGES(TWO_CALLS("T")),
         "[user]U;[assistant]T" SHOWN_A ";[tool]R1;[assistant]" SHOWN_B ";[tool]R2;[assistant]"},
        {"text beside calls", WITH_TURNS(TURN(UNLESS("m.tool_calls", TEXT) CALLS)),
         MESSAGES(TWO_CALLS("S") "," ONE_CALL("<call>T")),
         "[user]U;[assistant]S" SHOWN_A SHOWN_B ";[tool]R1;[tool]R2;"
         "[user]U;[assistant]<call>T" SHOWN_A ";[tool]R1;[assistant]"},
        {"text and a second call, in channels", CHANNELS, MESSAGES(TWO_CALLS("T")),
         "<|start|>user<|channel|>final<|message|>U<|end|>"
         "<|start|>assistant<|channel|>commentary<|message|>T<|end|>"
         "<|start|>assistant to=f{'k': 'a'}<|end|><|start|>tool<|channel|>final<|message|>R1<|end|>"
         "<|start|>assistant to=f{'k': 'b'}<|end|><|start|>tool<|channel|>final<|message|>R2<|end|>"
         "<|start|>assistant"},
        {"results", WITH_TURNS(UNLESS("m.role == 'tool'", TURN(TEXT CALLS))),
         MESSAGES(TWO_CALLS("") "," USER),
         "[user]U;[assistant]" SHOWN_A SHOWN_B ";[user]<tool_response>\nR1\n</tool_response>\n"
         "<tool_response>\nR2\n</tool_response>\n\nU;[assistant]"},
        {"a result too many", INLINE_RESULTS, MESSAGES(ONE_CALL("") "," RESULT("2")),
         "[user]U;[assistant]" SHOWN_A
         "<result>R1[user]<tool_response>\nR2\n</tool_response>;[assistant]"},
        {"a result without a call", INLINE_RESULTS,
         MESSAGES(USER "," SAY("assistant", "T") "," RESULT("1")),
         "[user]U;[assistant]T;[user]<tool_response>\nR1\n</tool_response>;[assistant]"},
    };
    check_rows(rows, LENGTH_OF(rows), &openai_chat);
}

static void test_the_last_turn_is_open(void) {
    static const row rows[] = {
        {"text beside a call", INLINE_RESULTS, MESSAGES(ONE_CALL("T")),
         "[user]U;[assistant]T" SHOWN_A "<result>R1"},
        {"a call without a result", INLINE_RESULTS, MESSAGES(USER "," ASK("", USE("1", "a"))),
         "[user]U;[assistant]" SHOWN_A "<result>"},
        {"two replies in a row", INLINE_RESULTS,
         MESSAGES(USER "," SAY("assistant", "T") "," ASK("", USE("1", "a")) "," RESULT("1")),
         "[user]U;[assistant]T" SHOWN_A "<result>R1"},
        {"no generation prompt", EACH(TURN(TEXT)), MESSAGES(USER), END},
    };
    check_rows(rows, LENGTH_OF(rows), &openai_chat);
}

static void test_system_text_and_tools(void) {
#define LISTING                                                                                    \
    "# Tools\n\nThese functions are at your disposal:\n<tools>\n"                                  \
    "{'type': 'function', 'function': {'name': 'f'}}\n</tools>\n\nTo call one, write:\n"           \
    "<tool_call>\n{'name': 'NAME', 'arguments': {'PARAMETER': 'VALUE'}}\n</tool_call>"
    static const row rows[] = {
        {"developer", WITH_TURNS(UNLESS("m.role == 'developer'", TURN(TEXT CALLS))),
         MESSAGES(SAY("developer", "S") "," USER), "[system]S;" END},
        {"system", WITH_TURNS(UNLESS("m.role == 'system'", TURN(TEXT CALLS))),
         MESSAGES(SAY("system", "S") "," USER), "[user]S\n\nU;[assistant]"},
        {"system, refused", WITH_TURNS(RAISE_IF("m.role == 'system'") TURN(TEXT CALLS)),
         MESSAGES(SAY("system", "S")), "[user]S;[assistant]"},
        {"no user", RAISE_IF("messages[0].role == 'assistant'") WHOLE,
         MESSAGES(SAY("assistant", "T") "," USER), "[user]Continue.;[assistant]T;" END},
        {"two users in a row",
         WITH_TURNS(RAISE_IF("not loop.first and m.role == messages[loop.index0 - 1].role")
                        TURN(TEXT CALLS)),
         MESSAGES(SAY("user", "T") "," USER), "[user]T\n\nU;[assistant]"},
        {"only a result, where roles alternate",
         WITH_TURNS(RAISE_IF("m.role != ('user' if loop.index is odd else 'assistant')")
                        TURN(TEXT CALLS)),
         MESSAGES(SAY("system", "S") "," RESULT("1")),
         "[user]S\n<tool_response>\nR1\n</tool_response>;[assistant]"},
        {"no tools", "{% for t in tools %}{{ t | tojson }}{% endfor %}" EACH(TURN(TEXT CALLS)) OPEN,
         MESSAGES(USER), END},
        {"tools, after some words",
         "{# <tool_call> #}" UNLESS("messages[0].content == 'S'", TOOLS) EACH(TURN(TEXT CALLS))
             OPEN,
         "'tools':[{'type':'function','function':{'name':'f'}}]," MESSAGES(
             SAY("system", "S") "," USER),
         "[system]S\n\n" LISTING ";" END},
        {"tools", EACH(TURN(TEXT)) OPEN, TOOL(""), "[system]" LISTING ";" END},
        {"tools and system", EACH(UNLESS("m.role == 'system'", TURN(TEXT))) OPEN, TOOL(""),
         "[user]" LISTING "\n\nU;[assistant]"},
    };
    check_rows(rows, LENGTH_OF(rows), &openai_chat);
}

static void test_schemas(void) {
#define DEFINED "'$defs':{'T':{'type':'object','properties':{'a':{'type':'string'}}}},"
#define NESTED "'$defs':{'T':{'type':'object','properties':{'a':{'$ref':'#/$defs/T'}}}}"
    static const row rows[] = {
        {"shown whole", WHOLE, SCHEMA("'properties':{'p':{'$ref':'#'}}"),
         "{'name': 'f', 'description': 'D', 'parameters': {'type': 'object', 'properties': "
         "{'p': {'$ref': '#'}}}}" END},
        {"no description", NOTATION, TOOL(""), "f |" END},
        {"all is known", NOTATION,
         SCHEMA("'additionalProperties':false,'properties':{'p':{'type':'string'}}"),
         "f D|object(p:string,)" END},
        {"$ref", NOTATION, SCHEMA(DEFINED "'properties':{'p':{'$ref':'#/$defs/T'}}"),
         "f D|object(p:object(a:string,),)" END},
        {"optional $ref", NOTATION,
         SCHEMA(DEFINED "'properties':{'p':{'anyOf':[{'$ref':'#/$defs/T'},{'type':'null'}]}}"),
         "f D|object(p:object?(a:string,),)" END},
        {"anyOf", NOTATION,
         SCHEMA(DEFINED "'properties':{'p':{'anyOf':[{'$ref':'#/$defs/T'},{'const':1}]}}"),
         "f D" MORE "{'properties':{'p':{'anyOf':[{'type':'object','properties':"
         "{'a':{'type':'string'}}},{'const':1}]}}}|object(p:,)" END},
        {"recursion", NOTATION, SCHEMA(NESTED ",'properties':{'p':{'$ref':'#/$defs/T'}}"),
         "f D" MORE "{'properties':{'p':{'properties':{'a':{'$ref':'#/$defs/T'}}}}," NESTED
         "}|object(p:object(a:,),)" END},
        {"two descriptions", NOTATION,
         SCHEMA("'$defs':{'T':{'description':'A'}},"
                "'properties':{'p':{'$ref':'#/$defs/T','description':'B'}}"),
         "f D" MORE "{'properties':{'p':{'description':'A'}}}|object(p: B,)" END},
        {"a keyword as a name", NOTATION,
         SCHEMA("'properties':{'description':{'type':'string'},'type':{'type':'string'}}"),
         "f D" MORE "{'properties':{'description':{'type':'string'}}}|object(type:string,)" END},
        {"other keywords", NOTATION,
         SCHEMA("'properties':{'p':{'type':'array','items':{'enum':[1]},'maxItems':2}}"),
         "f D" MORE
         "{'properties':{'p':{'items':{'enum':[1]},'maxItems':2}}}|object(p:array,)" END},
    };
    check_rows(rows, LENGTH_OF(rows), &openai_chat);
}

static void test_failed_results(void) {
#define FAILED(flag)                                                                               \
    MESSAGES("{'role':'user','content':[{'type':'tool_result','content':'R','is_error':" flag "}]" \
             "}")
    static const row rows[] = {
        {"failed", WHOLE, FAILED("true"), "[tool]Error: R;[assistant]"},
        {"succeeded", WHOLE, FAILED("false"), "[tool]R;[assistant]"},
    };
    check_rows(rows, LENGTH_OF(rows), &anthropic_messages);
}

static void test_parts_that_are_not_text(void) {
#define PARTS(role, list) "{'role':'" role "','content':[" list "]}"
#define IN_RESULT(list) PARTS("user", "{'type':'tool_result','content':[" list "]}")
#define IMAGE "{'type':'image'}"
#define NOTE(type) "[A part of type " type " was left out here: this model reads only text.]"
#define DOCUMENT(source) "{'type':'document','title':'T','source':{" source "}}"
#define REFERENCE "{'type':'tool_reference','tool_name':'f'}"
    static const row rows[] = {
        {"in a result", WHOLE, MESSAGES(IN_RESULT(IMAGE)), "[tool]" NOTE("image") ";[assistant]"},
        {"in an earlier turn", WHOLE,
         MESSAGES(PARTS("user", IMAGE) "," PARTS("assistant", "{'type':'<think>'}") "," USER),
         "[user]" NOTE("image") ";[assistant]" NOTE("unknown") ";" END},
        {"in a message after a result", WHOLE,
         MESSAGES(IN_RESULT("{'type':'text','text':'R'}") "," PARTS(
             "user", "{'type':'text','text':'U'}," IMAGE)),
         "[tool]R;[user]U\n\n" NOTE("image") ";[assistant]"},
        {"in the newest message", WHOLE, MESSAGES(PARTS("user", IMAGE)),
         "messages[0].content has a part of type image, and this model reads only text"},
        {"text", WHOLE, MESSAGES(PARTS("user", DOCUMENT("'type':'text','data':'D'"))),
         "[user]T\n\nD;[assistant]"},
        {"text in base64", WHOLE,
         MESSAGES(PARTS("user", DOCUMENT("'media_type':'text/plain','data':'YWI='"))),
         "[user]T\n\nab;[assistant]"},
        {"a PDF", WHOLE,
         MESSAGES(IN_RESULT(DOCUMENT("'media_type':'application/pdf','data':'YWI='"))),
         "[tool]" NOTE("document") ";[assistant]"},
        {"a deferred tool", WHOLE,
         "'tools':[{'name':'f','input_schema':{},'defer_loading':true},{'name':'g','input_schema':{"
         "}}]," MESSAGES(IN_RESULT(REFERENCE "," REFERENCE)),
         "{'name': 'g', 'parameters': {}}[tool]The tool f can be called now. Its definition: "
         "{'name':'f','parameters':{}}\n\n"
         "The tool f can be called now.;[assistant]"},
    };
    check_rows(rows, LENGTH_OF(rows), &anthropic_messages);
}

static void test_efforts(void) {
#define PICKY                                                                                      \
    RAISE_IF("(reasoning_effort or 'low') not in ['low', 'medium', 'xhigh', 'deep']")              \
    "{{ reasoning_effort or '' }}" WHOLE
#define EFFORT(level) "'output_config':{'effort':'" level "'}," MESSAGES(USER)
    static const row rows[] = {
        {"one that it takes", PICKY, EFFORT("medium"), "medium" END},
        {"between two", PICKY, EFFORT("high"), "xhigh" END},
        {"above all", PICKY, EFFORT("max"), "xhigh" END},
        {"below all", PICKY, EFFORT("minimal"), "low" END},
        {"its own word", PICKY, EFFORT("deep"), "deep" END},
        {"an unknown word", PICKY, EFFORT("utmost"), END},
    };
    check_rows(rows, LENGTH_OF(rows), &anthropic_messages);
}

static void test_what_a_dialect_asks_for(void) {
#define OF(sign) "{# " sign " #}{{ reasoning_effort or '' }}"
#define GLM OF("<arg_key>") WHOLE
#define INKLING OF("<|content_invoke_tool_json|>") TOOLS EACH(TURN("{{ m.name or '' }}" TEXT CALLS))
#define ASKS(fields) fields "," MESSAGES(USER)
    static const row rows[] = {
        {"a level between two", GLM, ASKS("'reasoning_effort':'medium'"), "high" END},
        {"no thinking", GLM, ASKS("'reasoning_effort':'none'"), "low" END},
        {"no thinking", INKLING, ASKS("'thinking':{'type':'disabled'}"), "none[user]U;"},
        {"by a variable", INKLING, ASKS("'chat_template_kwargs':{'enable_thinking':false}"),
         "none[user]U;"},
        {"no generation prompt", INKLING, MESSAGES(USER), "[user]U;"},
        {"a header as one", INKLING "<|message_model|>", MESSAGES(USER), "[user]U;"},
        {"a reply's name", INKLING,
         MESSAGES(USER ",{'role':'assistant','name':'N','content':'A'}," USER),
         "[user]U;[assistant]A;[user]U;"},
    };
    check_rows(rows, LENGTH_OF(rows), &openai_chat);
}

static void test_replies_that_quote_tags(void) {
#define SPLITS WITH_TURNS(TURN("{{ m.content.split('</think>')[-1] }}" CALLS))
    static const row rows[] = {
        {"a quotation", SPLITS, MESSAGES(SAY("assistant", "Write </think> last") "," USER),
         "[assistant]Write </think> last;" END},
        {"reasoning", SPLITS, MESSAGES(SAY("assistant", "<think>Hmm</think>T") "," USER),
         "[assistant]T;" END},
    };
    check_rows(rows, LENGTH_OF(rows), &openai_chat);
}

static void test_amended_text_makes_no_tags(void) {
    static const char source[] = "{# <think> #}" EACH(UNLESS("m.role == 'tool'", TURN(TEXT))) OPEN;
    static const struct {
        const char *fields;
        int n_tags;
    } cases[] = {
        {MESSAGES(USER "," ASK("So <think>", USE("1", "a"))), 0},
        {MESSAGES(USER "," ASK("", USE("1", "<think>"))), 0},
        {MESSAGES(USER "," SAY("assistant", "Write <think> first") "," USER), 0},
        {MESSAGES(USER "," SAY("assistant", "<think>Is <think> one?") "," USER), 1},
        {MESSAGES(USER "," SAY("tool", "<think>")), 0},
        {TOOL(",'description':'<think>'"), 0},
    };
    infer_token tag;
    REQUIRE(infer_tokenize(model, "<think>", strlen("<think>"), 0, &tag, 1, NULL) == 1,
            "one token");
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        token_prompt p = {0};
        int n_tags = 0;
        CHECK(make_prompt(&p, source, &openai_chat, cases[i].fields, NULL), "case %zu", i);
        for (int k = 0; k < p.tokens.count; k++) n_tags += p.tokens.ids[k] == tag;
        CHECK(n_tags == cases[i].n_tags, "case %zu: %d tags", i, n_tags);
        prompt_free(&p);
    }
    token_prompt p = {0};
    CHECK(!make_prompt(&p, source, &openai_chat,
                       MESSAGES("{'role':'user','content':[{'type':'markup','text':'<think>'}]}"),
                       NULL),
          "a client cannot send markup");
    prompt_free(&p);
}

int main(void) {
    infer_error error;
    infer_model_options options = {.scope = INFER_LOAD_VOCABULARY};
    model = infer_model_load("tests/fixtures/models/qwen3.gguf", &options, &error);
    if (!model) return puts(error.message), 1;
    RUN(test_calls_and_results);
    RUN(test_the_last_turn_is_open);
    RUN(test_system_text_and_tools);
    RUN(test_schemas);
    RUN(test_failed_results);
    RUN(test_parts_that_are_not_text);
    RUN(test_efforts);
    RUN(test_what_a_dialect_asks_for);
    RUN(test_replies_that_quote_tags);
    RUN(test_amended_text_makes_no_tags);
    infer_model_free(model);
    return check_summary();
}
