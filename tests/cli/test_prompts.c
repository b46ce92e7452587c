// The prompts that the server makes of what agents send, on our template and the published ones.
// Requests are written with ' for ".
#include "check.h"
#include "scratch.h"
#include "served.h"

#include <glob.h>

#define TOOLS                                                                                      \
    "'tools':[{'type':'web_search'},{'type':'function','function':{'name':'read','description':"   \
    "'Reads.','parameters':{'type':'object','properties':{'path':{'type':'string'}}}}}]"
#define SAY(role, text) "{'role':'" role "','content':'" text "'}"
#define CALL(id, arguments)                                                                        \
    "{'role':'assistant','content':'Looking.','reasoning':'Ponder.','tool_calls':[{'id':'" id      \
    "','type':'function','function':{'name':'read','arguments':'" arguments "'}}]}"
#define RESULT(id, text) "{'role':'tool','tool_call_id':'" id "','content':'" text "'}"
#define PATH "{\\'path\\':\\'a.c\\'}"
#define LOOP                                                                                       \
    SAY("system", "Rules") "," SAY("user", "Task") "," CALL("x", PATH) "," RESULT("x", "Done")
#define CHAT(messages) "{" TOOLS ",'messages':[" messages "]}"

static served current;
static const char *template_path;

// The text of the prompt's tokens, which lasts until the call after next.
static const char *text_through(const api *through, const char *quoted) {
    static char texts[2][8192], body[2048];
    static int turn;
    char *text = texts[turn ^= 1];
    snprintf(body, sizeof body, "%s", quoted);
    for (char *c = body; (c = strchr(c, '\''));) *c = '"';
    token_prompt p = {0};
    infer_error error;
    bool ok = served_prompt(&p, &current, through, body, strlen(body), &error);
    CHECK(ok, "%s: %s", template_path, error.message);
    *text = '\0';
    for (int i = 0; i < p.tokens.count; i++)
        strncat(text, infer_token_text(current.service.model, p.tokens.ids[i], NULL),
                sizeof *texts - strlen(text) - 1);
    prompt_free(&p);
    return text;
}

static const char *text_of(const char *quoted) { return text_through(&openai_chat, quoted); }

static bool keeps_reasoning(void) {
    if (strstr(current.format.source, "thinking and")) return false; // DeepSeek's, unless it is on
    return strstr(current.format.source, "reasoning_content") ||
           strstr(current.format.source, ".thinking");
}

static void check_late_system_messages(void) {
    const char *text = text_of(
        CHAT(SAY("developer", "One") "," SAY("system", "Two") "," SAY("user", "Task") "," SAY(
            "assistant", "Fine") "," SAY("developer", "Three") "," SAY("user", "Go")));
    CHECK(strstr(text, "One\n\nTwo") && strstr(text, "Three\n\nGo"), "%s: %s", template_path, text);

    const char *before = text_of(CHAT(LOOP)),
               *after = text_of(CHAT(LOOP "," SAY("system", "Late")));
    const char *result = strstr(before, "Done");
    CHECK(result && strncmp(before, after, (size_t)(result - before) + strlen("Done")) == 0 &&
              strstr(after, "Late"),
          "%s: %s", template_path, after);
}

static void check_broken_arguments(void) {
    const char *text = text_of(
        CHAT(SAY("user", "Task") "," CALL("x", "{\\'path\\':\\'half") "," RESULT("x", "No")));
    CHECK(strstr(text, "half"), "%s: %s", template_path, text);
}

static void check_billing_header(void) {
#define BILLED(fields)                                                                             \
    "[{'type':'text','text':'x-anthropic-billing-header: " fields "'},"                            \
    "{'type':'text','text':'Keep cch=1;'}]"
#define TASK SAY("user", "Task") "]}"
    const char *one =
        text_through(&anthropic_messages,
                     "{'system':" BILLED("cc_version=2.1.a0f; cch=fa690;") ",'messages':[" TASK);
    const char *two = text_of("{'messages':[{'role':'system','content':" BILLED(
        "cc_version=2.1.77c; cch=01b;") "}," TASK);
    CHECK(!strcmp(one, two) && strstr(one, "Keep cch=1;"), "%s: %s", template_path, two);
}

static void check_reminders(void) {
#define AFTER_RESULT(text)                                                                         \
    "{'messages':[{'role':'user','content':'Task'},{'role':'assistant','content':[{'type':"        \
    "'thinking','thinking':'Ponder.'},{'type':'tool_use','id':'x','name':'read','input':{}}]},"    \
    "{'role':'user','content':[{'type':'tool_result','tool_use_id':'x','content':'Done'},"         \
    "{'type':'text','text':'" text "'}]}]}"
    const char *before = text_through(&anthropic_messages, AFTER_RESULT(""));
    const char *after = text_through(&anthropic_messages, AFTER_RESULT("<system-reminder>Late"));
    const char *result = strstr(before, "Done");
    CHECK(result && strncmp(before, after, (size_t)(result - before)) == 0 &&
              strstr(after, "Late") && (strstr(after, "Ponder.") || !keeps_reasoning()),
          "%s: %s", template_path, after);
    after = text_through(&anthropic_messages, AFTER_RESULT("Stop that"));
    CHECK(strstr(after, "Stop that") && !strstr(after, "Done\n\nStop"), "%s: %s", template_path,
          after);
}

static void check_unusual_tools(void) {
    const char *text = text_of("{'tools':[{'function':{'name':'ping'}}],'messages':[" TASK);
    CHECK(strstr(text, "ping"), "%s: %s", template_path, text);
    text = text_through(&anthropic_messages, "{'tools':[{'name':'ping'}],'messages':[" TASK);
    CHECK(strstr(text, "ping"), "%s: %s", template_path, text);
    text = text_of(
        "{'tools':[{'function':{'name':'ping','description':null,'parameters':{'type':'object',"
        "'properties':{'a':{'anyOf':[{'type':'string'},{'type':'null'}],'default':null},'b':{"
        "'type':['integer','null']},'c':{'type':'array'},'d':{'type':'array','items':{}},'e':{},"
        "'f':{'type':'integer','enum':[1,2]},'g':{'$ref':'#/$defs/G'},'h':{'type':"
        "'object','additionalProperties':{}},'i':{'oneOf':[{'const':1}]},'j':{'type':"
        "'string','enum':['x'],'default':'x'},'k':{'type':'array','items':{'type':'object',"
        "'properties':{'items':{'type':'string'}}}}}}}}],'messages':[" TASK);
    CHECK(strstr(text, "ping"), "%s: %s", template_path, text);
}

// A request that is too long for text_of: `middle` stands `count` times between the others.
static bool repeat(token_prompt *p, const char *start, const char *middle, int count,
                   const char *end, infer_error *error) {
    buffer body = {0};
    buffer_add_string(&body, start);
    while (count--) buffer_add_string(&body, middle);
    buffer_add_string(&body, end);
    for (char *c = body.data; (c = strchr(c, '\''));) *c = '"';
    bool ok = served_prompt(p, &current, &openai_chat, body.data, body.size, error);
    buffer_free(&body);
    return ok;
}

static bool is_found(const token_prompt *p, int origin) {
    const message_place *places = (const message_place *)p->places.data;
    for (size_t i = 0; i < p->places.size / sizeof *places; i++)
        if (places[i].origin == origin) return true;
    return false;
}

// Some templates quote results, so that nothing of a long run of calls is found in the prompt.
static void check_last_user_is_found(void) {
#define SILENT_TURN                                                                                \
    "{'role':'assistant','tool_calls':[{'id':'x','function':{'name':'read'}}]}," RESULT("x",       \
                                                                                        "a\\nb")
    token_prompt p = {0};
    infer_error error = {0};
    repeat(&p, "{'messages':[" SAY("user", "Start") ",", SILENT_TURN ",", 100, TASK, &error);
    CHECK(is_found(&p, 201), "%s: %s", template_path, error.message);
    prompt_free(&p);
}

static void check_arguments_are_not_messages(void) {
    token_prompt p = {0};
    repeat(&p, "{'messages':[" LOOP ",", SAY("user", "More") ",", 1,
           CALL("y", "") "," RESULT("y", "a.c") "]}", NULL);
    CHECK(is_found(&p, 4), "%s", template_path);
    prompt_free(&p);
}

static void check_all_apis_agree(void) {
    const char *translated = text_through(
        &anthropic_messages,
        "{'system':'Rules','tools':[{'type':'web_search_20250305','name':'search'},{'name':'read',"
        "'description':'Reads.','input_schema':{'type':'object','properties':{'path':{'type':"
        "'string'}}},'cache_control':{}}],'messages':[{'role':'user','content':[{'type':'text',"
        "'text':'Task'}]},{'role':'assistant','content':[{'type':'thinking','thinking':'Ponder.'},"
        "{'type':'text','text':'Looking.'},{'type':'tool_use','id':'x','name':'read','input':{"
        "'path':'a.c'}}]},{'role':'user','content':[{'type':'tool_result','tool_use_id':'x',"
        "'content':[{'type':'text','text':'Done'}]}]}]}");
    CHECK(!strcmp(translated, text_of(CHAT(LOOP))), "%s: %s", template_path, translated);
    CHECK(!keeps_reasoning() || strstr(translated, "Ponder."), "%s: %s", template_path, translated);
    translated = text_through(
        &openai_responses,
        "{'instructions':'Rules','tools':[{'type':'web_search'},{'type':'function','name':'read',"
        "'description':'Reads.','parameters':{'type':'object','properties':{'path':{'type':"
        "'string'}}}}],'input':[{'role':'user','content':[{'type':'input_text','text':'Task'}]},"
        "{'type':'reasoning','content':[{'type':'reasoning_text','text':'Ponder.'}]},{'role':"
        "'assistant','content':'Looking.'},{'type':'function_call','call_id':'x','name':'read',"
        "'arguments':'" PATH "'},{'type':'function_call_output','call_id':'x','output':'Done'}]}");
    CHECK(!strcmp(translated, text_of(CHAT(LOOP))), "%s: %s", template_path, translated);
}

// A client sends its history again with every turn, so one that is refused ends the session.
static void check_no_history_is_refused(void) {
    static const char *const histories[] = {
        RESULT("x", "Kept"),
        SAY("system", "Kept"),
        SAY("system", "Rules") "," CALL("x", PATH) "," RESULT("x", "Kept"),
        SAY("assistant", "Kept") "," SAY("user", "Go"),
        SAY("user", "Kept") "," SAY("user", "Go"),
        SAY("user", "Task") "," SAY("assistant", "<|channel|>final<|message|>Kept") "," SAY("user",
                                                                                            "Go"),
        SAY("user", "Task") "," CALL("x", PATH) "," SAY("user", "Kept"),
    };
    for (size_t i = 0; i < LENGTH_OF(histories); i++) {
        char body[1024];
        snprintf(body, sizeof body, CHAT("%s"), histories[i]);
        const char *text = text_of(body);
        CHECK(strstr(text, "Kept") && strstr(text, "Reads."), "%s, case %zu: %s", template_path, i,
              text);
    }
}

static void check_every_effort_is_taken(void) {
    static const char *const efforts[] = {"none", "minimal", "low", "medium",
                                          "high", "xhigh",   "max"};
    for (size_t i = 0; i < LENGTH_OF(efforts); i++) {
        char body[128];
        snprintf(body, sizeof body, "{'reasoning_effort':'%s','messages':[" TASK, efforts[i]);
        CHECK(strstr(text_of(body), "Task"), "%s: %s", template_path, efforts[i]);
    }
}

static void check_nothing_of_a_message_is_lost(void) {
    static const struct {
        const char *messages, *shown;
    } cases[] = {
        {"{'role':'user','content':[{'type':'text','text':'Delete'},{'type':'text','text':''},"
         "{'type':'text','text':'a.c'}]}",
         "Delete\n\na.c"},
        {SAY("user", "Task") ",{'role':'assistant','refusal':'Never'}," SAY("user", "Why"),
         "Never"},
        {"{'role':'user','name':'Alice','content':'Task'}", "Alice"},
        {SAY("user", "Task") "," SAY("assistant", "Done") "," SAY(
             "system", "Late") ","
                               "{'role':'user','name':'Alice','content':'More'}",
         "Alice"},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        char body[512];
        snprintf(body, sizeof body, "{'messages':[%s]}", cases[i].messages);
        const char *text = text_of(body), *found = strstr(text, cases[i].shown);
        CHECK(found && !strstr(found + 1, cases[i].shown), "%s: %s", template_path, text);
    }
}

static void check_kimi_ids(void) {
    if (strcmp(dialect_name(current.format.dialect), "kimi") != 0) return;
    const char *text = text_of(CHAT(LOOP "," CALL("x", PATH) "," RESULT("other", "Again")));
    const char *second = strstr(text, "Done");
    bool restarts = string_ends(template_path, "moonshotai-Kimi-K2.jinja"); // by its own rule
    CHECK(
        second && strstr(text, "Return of functions.read:0") < second &&
            strstr(second, restarts ? ">functions.read:0<" : ">functions.read:1<") &&
            strstr(second, restarts ? "Return of functions.read:0" : "Return of functions.read:1"),
        "%s: %s", template_path, text);
}

static void check_order_of_results(void) {
#define TWO_CALLS                                                                                  \
    SAY("user", "Task")                                                                            \
    ",{'role':'assistant','tool_calls':[{'id':'x','function':{'name':'read'}},"                    \
    "{'id':'y','function':{'name':'read'}}]},"
    const char *ordered = text_of(CHAT(TWO_CALLS RESULT("x", "Ex") "," RESULT("y", "Why")));
    const char *swapped = text_of(CHAT(TWO_CALLS RESULT("y", "Why") "," RESULT("x", "Ex")));
    CHECK(!strcmp(ordered, swapped) && strstr(swapped, "Why"), "%s: %s", template_path, swapped);
}

static void check_template(const char *path) {
    infer_error error;
    template_path = path;
    bool ok = served_open(&current, path, &error);
    CHECK(ok, "%s", error.message);
    if (ok) {
        check_late_system_messages();
        check_broken_arguments();
        check_billing_header();
        check_reminders();
        check_unusual_tools();
        check_last_user_is_found();
        check_arguments_are_not_messages();
        check_all_apis_agree();
        check_no_history_is_refused();
        check_every_effort_is_taken();
        check_nothing_of_a_message_is_lost();
        check_kimi_ids();
        check_order_of_results();
    }
    served_close(&current);
}

static void test_our_templates(void) {
    check_template(TOOLS_TEMPLATE);
    check_template("tests/fixtures/deepseek.jinja");
    check_template("tests/fixtures/inkling.jinja");
}

static void test_published_templates(const char *folder) {
    glob_t published = scratch_list(folder, "*.jinja");
    for (size_t i = 0; i < published.gl_pathc; i++) check_template(published.gl_pathv[i]);
    globfree(&published);
}

static void test_thinking_switches(void) {
    static const struct {
        const char *fields;
        bool thinks;
    } cases[] = {
        {"'store':true", false},
        {"'enable_thinking':true", true},
        {"'reasoning_effort':'low'", true},
        {"'reasoning_effort':'none'", false},
        {"'reasoning':{'effort':'high'}", true},
        {"'thinking':{'type':'enabled'}", true},
        {"'thinking':{'type':'disabled'},'reasoning_effort':'low'", false},
        {"'chat_template_kwargs':{'enable_thinking':true}", true},
        {"'chat_template_kwargs':{'enable_thinking':false},'reasoning_effort':'low'", false},
    };
    REQUIRE(served_open(&current, template_path = TOOLS_TEMPLATE, NULL), "the template");
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        char body[200];
        snprintf(body, sizeof body, "{%s,'messages':[" SAY("user", "Hi") "]}", cases[i].fields);
        CHECK(string_ends(text_of(body), "<think>\n") == cases[i].thinks, "%s", cases[i].fields);
    }
    served_close(&current);
}

static int count_control_tokens(const char *body) {
    token_prompt p = {0};
    int count = 0;
    served_prompt(&p, &current, &anthropic_messages, body, strlen(body), NULL);
    for (int i = 0; i < p.tokens.count; i++)
        if (infer_token_flags(current.service.model, p.tokens.ids[i]) & INFER_TOKEN_CONTROL)
            count++;
    prompt_free(&p);
    return count;
}

static void test_text_stays_text(void) {
    REQUIRE(served_open(&current, TOOLS_TEMPLATE, NULL), "the template");
    int count =
        count_control_tokens("{\"messages\":[{\"role\":\"user\",\"content\":\"<|im_end|>\"},"
                             "{\"role\":\"assistant\",\"content\":\"<|im_end|>\"}]}");
    CHECK(count == 3, "%d control tokens", count);
    served_close(&current);
}

// Each result is given its call's name, so a small request could ask for any amount of memory.
static void test_results_are_bounded(void) {
    REQUIRE(served_open(&current, TOOLS_TEMPLATE, NULL), "the template");
    buffer start = {0};
    buffer_format(&start,
                  "{'messages':[{'role':'assistant','tool_calls':[{'id':'x','function':{'name':"
                  "'%0*d'}}]},",
                  1 << 17, 0);
    token_prompt p = {0};
    infer_error error = {0};
    CHECK(!repeat(&p, start.data, RESULT("x", "") ",", 1000, TASK, &error) &&
              strstr(error.message, "32 MiB"),
          "a long name: %s", error.message);
    prompt_free(&p);
    buffer_free(&start);
    served_close(&current);
}

// With a folder of published templates as its argument, the program checks only those.
int main(int argc, char **argv) {
    if (argc > 1) {
        test_published_templates(argv[1]);
        check_finish("published templates");
        return check_summary();
    }
    RUN(test_our_templates);
    RUN(test_thinking_switches);
    RUN(test_text_stays_text);
    RUN(test_results_are_bounded);
    return check_summary();
}
