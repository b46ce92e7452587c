// test_grammar.c: what the masks allow, on the bundled model's vocabulary.
#include "chat/grammar/grammar.h"
#include "models.h"
#include "replies.h"

#include <regex.h>

enum { N_VOCAB = 2048, MAX_STEPS = 20000 };

static infer_model *model;
static grammar_vocabulary *vocabulary;
static infer_token byte_tokens[256], stop_token, control_token;
static json *tools;

#define OBJECT(properties, rest) "{`type`: `object`, `properties`: {" properties "}" rest "}"
#define TREE                                                                                       \
    OBJECT("`v`: {`type`: `integer`}, `kids`: {`type`: `array`, `items`: {`$ref`: `#`}}",          \
           ", `required`: [`v`]")
#define PERSON                                                                                     \
    OBJECT("`name`: {`type`: `string`, `minLength`: 2, `maxLength`: 3}, `age`: {`type`: "          \
           "`integer`}, `pet`: {`enum`: [`cat`, `catfish`, `é\\``, null, 1, 12]}",                 \
           ", `required`: [`name`, `age`], `additionalProperties`: false")
#define OPEN OBJECT("`a`: {`type`: `null`}", ", `additionalProperties`: {`type`: `boolean`}")

static const char *const schemas[] = {
    TREE,
    PERSON,
    OPEN,
    "{`type`: `object`, `required`: [`a b`], `additionalProperties`: {`type`: `number`}}",
    OBJECT("`list`: {`type`: `array`, `minItems`: 2, `maxItems`: 4, `prefixItems`: [{`const`: "
           "{`k`: [`v`, 1]}}], `items`: {`type`: [`boolean`, `number`]}}",
           ", `required`: [`list`]"),
    OBJECT("`n`: {`type`: `integer`, `minimum`: -15, `exclusiveMaximum`: 120}, `x`: {`type`: "
           "`number`, `exclusiveMinimum`: 0.25, `maximum`: 0.5}, `id`: {`type`: `string`, "
           "`pattern`: `^[a-c]+(-[0-9]{2})*$`, `maxLength`: 7}",
           ", `required`: [`n`, `x`, `id`]"),
    "{`anyOf`: [" OBJECT("`kind`: {`const`: `a`}, `x`: {`type`: `integer`}",
                         ", `required`: [`kind`, `x`]") "," //
    OBJECT("`kind`: {`const`: `b`}, `y`: {`type`: `string`}", ", `required`: [`kind`]") "]}",
    OBJECT(
        "`never`: false, `loop`: {`$ref`: `#/$defs/loop`}, `none`: {`items`: false}",
        ", `$defs`: {`loop`: " OBJECT("`a`: {`$ref`: `#/$defs/loop`}", ", `required`: [`a`]") "}"),
};

// ---- A validator that shares nothing with the grammar

static bool is_equal(const json *a, const json *b) {
    if (!a || !b || a->type != b->type || a->size != b->size) return false;
    if (a->text) return memcmp(a->text, b->text, a->size) == 0;
    for (a = json_first(a), b = json_first(b); a; a = json_next(a), b = json_next(b))
        if (!is_equal(a, b) || (a->key && strcmp(a->key, b->key) != 0)) return false;
    return true;
}

static bool has_type(const json *datum, const json *type) {
    static const char *const names[] = {"null",   "boolean", "boolean", "number",
                                        "string", "array",   "object"};
    for (const json *one = json_first(type); one; one = json_next(one))
        if (has_type(datum, one)) return true;
    if (json_equals(type, "integer"))
        return datum->type == JSON_NUMBER && !strpbrk(datum->text, ".eE");
    return !type || json_equals(type, names[datum->type]);
}

static bool is_within(double n, const json *schema, const char *least, const char *most) {
    return n >= json_number(json_get(schema, least), 0) &&
           n <= json_number(json_get(schema, most), INFINITY);
}

static bool is_in_bounds(double n, const json *schema) {
    const json *above = json_get(schema, "exclusiveMinimum");
    const json *below = json_get(schema, "exclusiveMaximum");
    return n >= json_number(json_get(schema, "minimum"), -INFINITY) &&
           n <= json_number(json_get(schema, "maximum"), INFINITY) &&
           (!above || n > json_number(above, 0)) && (!below || n < json_number(below, 0));
}

static bool matches(const char *text, const char *pattern) {
    regex_t compiled;
    if (regcomp(&compiled, pattern, REG_EXTENDED | REG_NOSUB)) abort();
    bool is_found = regexec(&compiled, text, 0, NULL, 0) == 0;
    regfree(&compiled);
    return is_found;
}

static bool fits(const json *root, const json *schema, const json *datum, bool counts_characters) {
    const char *reference = json_string(json_get(schema, "$ref"), NULL);
    if (reference)
        schema =
            reference[1] ? json_get(json_get(root, "$defs"), strrchr(reference, '/') + 1) : root;
    if (!datum || !json_bool(schema, true) || !has_type(datum, json_get(schema, "type")))
        return false;
    const json *constant = json_get(schema, "const"), *option;
    if (constant) return is_equal(constant, datum);
    if ((option = json_first(json_get(schema, "enum")))) {
        while (option && !is_equal(option, datum)) option = json_next(option);
        return option;
    }
    if ((option = json_first(json_get(schema, "anyOf")))) {
        while (option && !fits(root, option, datum, counts_characters)) option = json_next(option);
        return option;
    }
    if (datum->type == JSON_NUMBER) return is_in_bounds(json_number(datum, 0), schema);
    const char *pattern = json_string(json_get(schema, "pattern"), NULL);
    if (pattern && datum->type == JSON_STRING && !matches(datum->text, pattern)) return false;
    if (datum->type == JSON_STRING && counts_characters) {
        int n = 0;
        for (size_t i = 0; i < datum->size; i++) n += (datum->text[i] & 0xc0) != 0x80;
        return is_within(n, schema, "minLength", "maxLength");
    }
    for (const json *key = json_first(json_get(schema, "required")); key; key = json_next(key))
        if (!json_get(datum, key->text)) return false;
    const json *first = json_first(json_get(schema, "prefixItems"));
    for (const json *item = json_first(datum); item; item = json_next(item)) {
        const json *own = item->key ? json_get(json_get(schema, "properties"), item->key) : first;
        if (!own) own = json_get(schema, item->key ? "additionalProperties" : "items");
        if (!fits(root, own, item, counts_characters)) return false;
        first = json_next(first);
    }
    return datum->type != JSON_ARRAY || is_within(datum->size, schema, "minItems", "maxItems");
}

// ---- Driving a grammar

typedef struct driver {
    reply_grammar *grammar;
    infer_sampler_options hooks;
    float logits[N_VOCAB];
} driver;

static void driver_open(driver *d, const grammar_options *options) {
    infer_error error = {0};
    grammar_new(&d->grammar, vocabulary, options, &error);
    grammar_attach(model_expect(d->grammar, &error), &d->hooks);
}

static void driver_mask(driver *d) {
    memset(d->logits, 0, sizeof d->logits);
    d->hooks.mask(d->hooks.user, d->logits, N_VOCAB);
}

static bool driver_take(driver *d, infer_token token) {
    driver_mask(d);
    if (d->logits[token] != 0) return false;
    d->hooks.accept(d->hooks.user, token);
    return true;
}

// Whether the text and then `last` are allowed, which must not depend on how it is tokenized.
static bool allows_then(const grammar_options *options, const char *literal, infer_token last) {
    char *text = with_quotes(literal);
    int size = (int)strlen(text);
    infer_token *tokens = check_alloc((size_t)size, sizeof *tokens);
    int n_tokens = infer_tokenize(model, text, (size_t)size, 0, tokens, size, NULL);
    bool verdicts[2];
    for (int by_byte = 0; by_byte < 2; by_byte++) {
        driver d;
        driver_open(&d, options);
        int i = 0, n = by_byte ? size : n_tokens;
        while (i < n && driver_take(&d, by_byte ? byte_tokens[(uint8_t)text[i]] : tokens[i])) i++;
        verdicts[by_byte] = i == n && driver_take(&d, last);
        grammar_free(d.grammar);
    }
    CHECK(verdicts[0] == verdicts[1], "%s", text);
    free(tokens);
    free(text);
    return verdicts[0];
}

static bool allows(const grammar_options *options, const char *literal) {
    return allows_then(options, literal, stop_token);
}

// ---- Random walks

// Markers and keys are too long to be met by chance, so a walk often tries to write one.
static const char *random_wish(const chat_dialect *d, uint64_t *seed) {
    const char *wishes[] = {d->think_end,
                            d->value_end,
                            d->call_signs[0],
                            d->call_signs[1],
                            d->quote,
                            "\"",
                            "}",
                            "]",
                            ",",
                            "</",
                            "\\ud83d",
                            "a b",
                            "\"a b\""};
    const char *wish = wishes[check_below(seed, LENGTH_OF(wishes))];
    return wish ? wish : "";
}

// Returns false at a dead end, or if the reply does not stop.
static bool walk(const grammar_options *options, buffer *text, uint64_t *seed) {
    driver d;
    driver_open(&d, options);
    buffer_add(text, "", 0);
    const char *wish = "";
    infer_token token = -1;
    for (int step = 0; step < MAX_STEPS && token != stop_token; step++) {
        driver_mask(&d);
        if (!*wish && check_below(seed, 2)) wish = random_wish(options->dialect, seed);
        token = *wish ? byte_tokens[(uint8_t)*wish++] : -1;
        if (token < 0 || d.logits[token] != 0) {
            infer_token allowed[N_VOCAB];
            int n = 0;
            for (infer_token t = 0; t < N_VOCAB; t++)
                if (d.logits[t] == 0) allowed[n++] = t;
            if (!n) break;
            bool stops = d.logits[stop_token] == 0 && check_below(seed, 16) == 0;
            token = stops ? stop_token : allowed[check_below(seed, n)];
            wish = "";
        }
        d.hooks.accept(d.hooks.user, token);
        size_t size;
        const char *bytes = infer_token_text(model, token, &size);
        if (infer_token_flags(model, token) & INFER_TOKEN_STOP)
            token = stop_token;
        else
            buffer_add(text, bytes, size);
    }
    grammar_free(d.grammar);
    return token == stop_token;
}

typedef struct judge {
    const grammar_options *options;
    const json *parameters; // of the open call
    buffer content, arguments;
    int n_misfits;
} judge;

static void judge_event(void *user, reply_event event, const char *text, size_t size) {
    judge *j = user;
    if (event == REPLY_CONTENT) buffer_add(&j->content, text, size);
    if (event == REPLY_ARGUMENTS) buffer_add(&j->arguments, text, size);
    if (event == REPLY_CALL_START) {
        const json *tool = json_first(j->options->tools);
        while (tool && !json_equals(json_get(json_get(tool, "function"), "name"), text))
            tool = json_next(tool);
        j->n_misfits +=
            !tool || (j->options->tool_name && strcmp(j->options->tool_name, text) != 0);
        j->parameters = json_get(json_get(tool, "function"), "parameters");
        j->arguments.size = 0;
    }
    if (event != REPLY_CALL_END) return;
    json *datum = json_parse(j->arguments.data, j->arguments.size, NULL);
    bool is_json = j->options->dialect->arguments == STYLE_JSON;
    j->n_misfits += !fits(j->parameters, j->parameters, datum, is_json);
    json_free(datum);
}

static void check_walk(const grammar_options *o, uint64_t *seed) {
    buffer text = {0};
    const char *name = dialect_name(o->dialect);
    bool has_stopped = walk(o, &text, seed);
    const char *tail = text.data + (text.size > 500 ? text.size - 500 : 0);
    CHECK(has_stopped, "%s: no way on from %s", name, tail);
    judge j = {.options = o};
    reply_parser *parser = reply_parser_new(&(reply_options){
        o->dialect, o->tools, o->in_reasoning, judge_event, &j, .json_content = o->json_content});
    reply_summary summary;
    reply_parser_feed(parser, text.data, text.size);
    reply_parser_finish(parser, false, &summary);
    int least = o->choice == TOOL_CHOICE_REQUIRED;
    int most = o->choice == TOOL_CHOICE_NONE ? 0 : o->single_call || o->tool_name ? 1 : INT32_MAX;
    CHECK(!summary.has_cut_call && summary.n_calls >= least && summary.n_calls <= most,
          "%s: %d calls in %s", name, summary.n_calls, tail);
    CHECK(!j.n_misfits, "%s: the arguments in %s", name, tail);
    if (least) CHECK(!j.content.size, "%s: content in %s", name, tail);
    if (o->json_content && !summary.n_calls) {
        json *datum = json_parse(j.content.data ? j.content.data : "", j.content.size, NULL);
        CHECK(o->schema ? fits(o->schema, o->schema, datum, true) : json_is(datum, JSON_OBJECT),
              "%s: %s", name, tail);
        json_free(datum);
    }
    reply_parser_free(parser);
    buffer_free(&j.content);
    buffer_free(&j.arguments);
    buffer_free(&text);
}

static void test_random_walks(void) {
    uint64_t seed = 1;
    for (int i = 0; i < (check_full() ? 6000 : 160); i++) {
        int family = i % N_FAMILIES, start = check_below(&seed, 3), mode = check_below(&seed, 8);
        const char *literal = schemas[check_below(&seed, LENGTH_OF(schemas))];
        char *declared = string_format("[" EDIT_TOOL "," TOOL("edit.all", "%s") "]", literal);
        json *own_tools = json_of(declared), *schema = json_of(literal);
        grammar_options o = {family_dialect(family), start == 0, own_tools,
                             .skips_reasoning = start == 1};
        if (family == PLAIN) mode %= 3;
        o.json_content = mode < 4;
        o.schema = mode ? schema : NULL;
        o.choice = mode == 2 ? TOOL_CHOICE_NONE : mode > 4 ? TOOL_CHOICE_REQUIRED : o.choice;
        if (mode == 4) o.choice = TOOL_CHOICE_NONE;
        o.single_call = mode == 3 || mode == 5;
        o.tool_name = mode == 6 ? "edit.all" : NULL;
        check_walk(&o, &seed);
        json_free(own_tools);
        json_free(schema);
        free(declared);
    }
}

// ---- What must be allowed, and what must not

static void test_content(void) {
    static const struct {
        const char *schema, *text;
        bool is_allowed;
    } cases[] = {
        {NULL, "{\n  `a`: [1, -0.5e+10, true, null, {}],\n  `é\\n`: `\\u00e9 😀`\n}", true},
        {NULL, "[]", false},
        {NULL, "{`a`: 1,}", false},
        {NULL, "{`a`: 01}", false},
        {NULL, "{`a`: `\n`}", false},
        {NULL, "{`a`: `\\ud83d`}", false},
        {NULL, "{`a`: `\xed\xa0\x80`}", false},
        {NULL, "{} and", false},
        {NULL, "{`a`: 1", false},
        {NULL, "{                                                  }", false},
        {PERSON, "{`name`: `Al`, `age`: 3}", true},
        {PERSON, "{`pet`: `cat`, `age`: 3, `name`: `é\\ud83d\\ude00x`}", true},
        {PERSON, "{`age`: 3, `pet`: 12, `name`: `Al`}", true},
        {PERSON, "{`name`: `Al`}", false},
        {PERSON, "{`name`: `A`, `age`: 3}", false},
        {PERSON, "{`name`: `Alan`, `age`: 3}", false},
        {PERSON, "{`name`: `Al`, `age`: 3.5}", false},
        {PERSON, "{`name`: `Al`, `age`: 3, `age`: 3}", false},
        {PERSON, "{`name`: `Al`, `age`: 3, `pet`: `catf`}", false},
        {PERSON, "{`name`: `Al`, `age`: 3, `x`: 1}", false},
        {OPEN, "{`ab`: true, `a`: null, ``: false, `名`: true}", true},
        {OPEN, "{`a`: true}", false},
        {OPEN, "{`\\u0061`: true}", false},
        {TREE, "{`kids`: [{`v`: 1, `kids`: []}, {`v`: 2}], `v`: 0}", true},
        {TREE, "{`v`: 0, `kids`: [{}]}", false},
        {"{`type`: `integer`}", "42", true},
        {"{`const`: `a`, `enum`: [`a`]}", "`a`", true},
        {"{`type`: `string`, `enum`: [`a`, 1]}", "1", false},
        {"{`type`: `string`, `nullable`: true, `format`: `date`}", "null", true},
        {"{`format`: `date`}", "`1969-07-20`", true},
        {"{`format`: `date`}", "`1969`", false},
        {"{`format`: `date`}", "`2000-02-29`", true},
        {"{`format`: `date`}", "`1900-02-29`", false},
        {"{`format`: `date`}", "`2025-04-31`", false},
        {"{`format`: `date-time`}", "`2024-02-29T23:59:59.5+05:30`", true},
        {"{`format`: `date-time`}", "`2024-02-29T24:00:00Z`", false},
        {"{`format`: `time`}", "`08:00:00Z`", true},
        {"{`format`: `uuid`}", "`123e4567-e89b-12d3-a456-426614174000`", true},
        {"{`format`: `uuid`}", "`123e4567`", false},
        {"{`format`: `email`}", "`anything`", true},
        {"{`items`: {`type`: `null`}, `minItems`: 1, `maxItems`: 2}", "[null, null]", true},
        {"{`items`: {`type`: `null`}, `minItems`: 1, `maxItems`: 2}", "[]", false},
        {"{`items`: {`type`: `null`}, `minItems`: 1, `maxItems`: 2}", "[null,null,null]", false},
        {"{`pattern`: `^é.\\`$`}", "`é😀\\``", true},
        {"{`pattern`: `^[^é]+$`}", "`aé`", false},
        {"{`pattern`: `b`, `maxLength`: 2}", "`ab`", true},
        {"{`pattern`: `b`, `maxLength`: 2}", "`aab`", false},
        {"{`pattern`: `b`}", "7", true},
        {"{`minimum`: 0, `exclusiveMinimum`: true}", "0", false},
        {"{`minimum`: 0}", "-0.5", false},
        {"{`type`: `integer`, `minimum`: 0.5, `maximum`: 1.5e0}", "1", true},
        {"{`maximum`: 9007199254740991}", "9007199254740991", true},
        {"{`maximum`: 9007199254740991}", "9007199254740992", false},
        {"{`minimum`: -1.7976931348623157e308}", "-12.5", true},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        json *schema = cases[i].schema ? json_of(cases[i].schema) : NULL;
        grammar_options o = {family_dialect(PLAIN), .json_content = true, schema, true};
        CHECK(allows(&o, cases[i].text) == cases[i].is_allowed, "%s", cases[i].text);
        json_free(schema);
    }
}

// Quarters are exact as doubles, so the validator's comparisons are too.
static void test_random_bounds(void) {
    uint64_t seed = 1;
    for (int i = 0; i < (check_full() ? 2000 : 24); i++) {
        int scale = i % 3 ? 20 : 2000, low = check_below(&seed, 2 * scale) - scale;
        int high = low + 8 + check_below(&seed, scale);
        char literal[128], text[32];
        snprintf(literal, sizeof literal, "{`type`: `%s`, `%s`: %g, `%s`: %g}",
                 i % 2 ? "integer" : "number",
                 check_below(&seed, 2) ? "minimum" : "exclusiveMinimum", low / 4.0,
                 check_below(&seed, 2) ? "maximum" : "exclusiveMaximum", high / 4.0);
        json *schema = json_of(literal);
        grammar_options o = {family_dialect(PLAIN), .json_content = true, schema, true};
        for (int k = 0; k < 18; k++) {
            int quarters = (k % 2 ? low : high) + k / 2 - 4;
            snprintf(text, sizeof text, "%g", quarters / 4.0);
            json *datum = json_of(text);
            CHECK(allows(&o, text) == fits(schema, schema, datum, true), "%s in %s", text, literal);
            json_free(datum);
        }
        check_walk(&o, &seed);
        json_free(schema);
    }
}

// Whole groups of tokens are allowed at once, which must agree with counting each one's letters.
static void test_room_in_a_string(void) {
    for (int room = 0; room <= 17; room++) {
        char literal[64];
        snprintf(literal, sizeof literal, "{`type`: `string`, `maxLength`: %d}", room);
        json *schema = json_of(literal);
        driver d;
        driver_open(&d,
                    &(grammar_options){family_dialect(PLAIN), .json_content = true, schema, true});
        CHECK(driver_take(&d, byte_tokens['"']), "the quote");
        driver_mask(&d);
        for (infer_token token = 0; token < N_VOCAB; token++) {
            size_t size;
            const char *text = infer_token_text(model, token, &size);
            if (size && strspn(text, " abcdefghijklmnopqrstuvwxyz") == size)
                CHECK((d.logits[token] == 0) == ((int)size <= room), "%s in %d", text, room);
        }
        grammar_free(d.grammar);
        json_free(schema);
    }
}

static void test_reasoning_is_free(void) {
    grammar_options o = {family_dialect(QWEN3), true, .json_content = true};
    CHECK(allows(&o, "Not { JSON </thin <tool_call>\n</think>\n\n{}"), "opened by the prompt");
    CHECK(!allows(&o, "Hm.") && !allows(&o, "</think>Hm.</think>{}"), "the content must come");
    CHECK(allows_then(&o, "Hm ", control_token), "a control token in reasoning");
    CHECK(!allows_then(&o, "</think>{`a`: `", control_token), "a control token in a string");
    o.in_reasoning = false;
    CHECK(allows(&o, "<think>\nHm.</think>{}") && allows(&o, "{}"), "opened by the model, or not");
    o.skips_reasoning = true;
    CHECK(!allows(&o, "<think>\nHm.</think>{}"), "switched off");
    o = (grammar_options){family_dialect(GPT_OSS), .json_content = true};
    CHECK(allows(&o, "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final"
                     "<|message|>{}"),
          "channels");
}

static void test_tool_choice(void) {
    for (int family = 0; family < GPT_OSS; family++) {
        const char *whole = sample_replies[family], *here = strstr(whole, "Here.");
        const char *name = dialect_name(family_dialect(family));
        char *calls = string_format("%.*s%s", (int)(here - whole), whole, here + strlen("Here."));
        char *prose = string_format("%.*sHere.", (int)(here - whole), whole);
        grammar_options o = {family_dialect(family), false, tools, .choice = TOOL_CHOICE_REQUIRED};
        CHECK(allows(&o, calls) && !allows(&o, prose), "required, in %s", name);
        o.single_call = true;
        CHECK(!allows(&o, calls), "one required, in %s", name);
        o.choice = TOOL_CHOICE_NONE;
        CHECK(!allows(&o, calls) && allows(&o, prose), "none, in %s", name);
        free(calls);
        free(prose);
    }
}

// The samples call `edit` and `ls`, between free text.
static void test_strict_tools(void) {
    static const struct {
        const char *limit;
        bool is_strict, is_allowed;
    } cases[] = {{"`maxItems`: 1", true, true},
                 {"`minItems`: 2", true, false},
                 {"`minItems`: 2", false, true}};
    for (int i = 0; i < PLAIN * (int)LENGTH_OF(cases); i++) {
        int family = i % PLAIN, k = i / PLAIN;
        char *literal = string_format(
            "[{`function`: {`name`: `edit`, `strict`: %s, `parameters`: " OBJECT(
                "`s`: {`type`: `string`}, `b`: {`type`: `boolean`}, `a`: {`type`: `array`, %s}",
                "") "}}, {`function`: {`name`: `ls`, `strict`: true}}]",
            cases[k].is_strict ? "true" : "false", cases[k].limit);
        json *declared = json_of(literal);
        grammar_options o = {family_dialect(family), .tools = declared};
        CHECK(allows(&o, sample_replies[family]) == cases[k].is_allowed, "case %d, in %s", k,
              dialect_name(o.dialect));
        json_free(declared);
        free(literal);
    }
}

// LFM2's later calls have no marker of their own.
static void test_strict_tools_in_a_list(void) {
    static const struct {
        const char *reply;
        bool is_allowed;
    } cases[] = {
        {LFM2_CALLS("set(n=1), ls(any=1), set(n=2), set(n=3)") "Done.", true},
        {LFM2_CALLS("ls(any=1), set(n=2)"), true},
        {LFM2_CALLS("ls(any=1), set(n=`2`)"), false},
        {LFM2_CALLS("set(n=1), set(m=2)"), false},
        {LFM2_CALLS("set(n=1), ls(), set()"), false},
        {"Try ls(), set(m) " LFM2_CALLS("ls()") " or ls(), set(m)", true},
    };
    json *declared = json_of("[{`function`: {`name`: `set`, `strict`: true, `parameters`: {`type`: "
                             "`object`, `required`: [`n`], `properties`: {`n`: {`type`: "
                             "`integer`}}}}}, {`function`: {`name`: `ls`}}]");
    const grammar_options o = {family_dialect(LFM2), .tools = declared};
    for (size_t i = 0; i < LENGTH_OF(cases); i++)
        CHECK(allows(&o, cases[i].reply) == cases[i].is_allowed, "%s", cases[i].reply);
    json_free(declared);
}

static void test_allowed_tools(void) {
    json *allowed = json_of("[" TOOL("ls", "null") "]");
    grammar_options o = {family_dialect(GLM), false, tools, .allowed_tools = allowed};
    CHECK(allows(&o, "Here.") && allows(&o, "Here.<tool_call>ls</tool_call>"), "what is allowed");
    const char *edit = "<tool_call>edit<arg_key>s</arg_key><arg_value>a</arg_value></tool_call>";
    CHECK(!allows(&o, edit), "another tool");
    o.choice = TOOL_CHOICE_REQUIRED;
    CHECK(allows(&o, "<tool_call>ls</tool_call>") && !allows(&o, edit), "required");
    json_free(allowed);
}

static void test_arguments_in_any_order(void) {
    static const char *const members[] = {"<arg_key>s</arg_key><arg_value> <b>\n</arg_value>",
                                          "<arg_key>n</arg_key><arg_value>1</arg_value>",
                                          "<arg_key>e</arg_key><arg_value>true</arg_value>"};
    grammar_options o = {family_dialect(GLM), true, tools, TOOL_CHOICE_REQUIRED,
                         .tool_name = "edit"};
    for (int i = 0; i < 27; i++) {
        int a = i % 3, b = i / 3 % 3, c = i / 9;
        char *text = string_format("Hm.<tool_call>edit%s%s%s</tool_call>", members[a], members[b],
                                   members[c]);
        CHECK(allows(&o, text) == (a != b && b != c && a != c), "%s", text);
        free(text);
    }
    CHECK(!allows(&o, "<tool_call>edit</tool_call>"), "a required argument is missing");
    CHECK(!allows(&o, "<tool_call>ls</tool_call>"), "another tool");
}

static void check_published(const published_reply *row, const char *source, const buffer *prompt,
                            const char *reply) {
    (void)prompt;
    grammar_options o = {dialect_detect(source), row->in_reasoning, tools, TOOL_CHOICE_REQUIRED,
                         .skips_reasoning = row->skips_reasoning};
    CHECK(allows(&o, reply), "required, in %s: %s", row->name, reply);
    o.tool_name = "ls";
    CHECK(!allows(&o, reply), "another tool, in %s", row->name);
    o = (grammar_options){o.dialect, o.in_reasoning, tools, .choice = TOOL_CHOICE_NONE};
    CHECK(!allows(&o, reply), "none, in %s", row->name);
}

// Each count of characters is a new state, so this fills the automaton many times over.
static void test_long_replies(void) {
    enum { LENGTH = 12000 };
    json *schema = json_of("{`items`: {`type`: `string`, `minLength`: 12000, `maxLength`: 12000}}");
    driver d;
    driver_open(&d, &(grammar_options){family_dialect(PLAIN), .json_content = true, schema, true});
    bool ok = driver_take(&d, byte_tokens['[']) && driver_take(&d, byte_tokens['"']);
    for (int i = 0; ok && i < LENGTH - 1; i++) d.hooks.accept(d.hooks.user, byte_tokens['a']);
    CHECK(ok && !driver_take(&d, byte_tokens['"']) && driver_take(&d, byte_tokens['a']), "short");
    CHECK(!driver_take(&d, byte_tokens['a']) && driver_take(&d, byte_tokens['"']), "full");
    CHECK(driver_take(&d, byte_tokens[']']) && driver_take(&d, stop_token), "the end");
    grammar_free(d.grammar);
    json_free(schema);
}

// As many keys and choices as a schema may have, and branches that stay in doubt at every level.
static void test_large_schemas(void) {
    buffer text = {0};
    buffer_add_string(&text, "{`properties`: {`z`: {`items`: {`enum`: [0");
    for (int i = 1; i < (check_full() ? 4096 : 512); i++)
        buffer_format(&text, ", `the name of the place %d`", i);
    buffer_add_string(&text, "]}}");
    for (int i = 1; i < 1024; i++) buffer_format(&text, ", `key %d`: {`type`: `null`}", i);
    buffer_add_string(&text, "}}");
    const char *cases[][2] = {
        {text.data, "{`key 1023`: null, `z`: [ `the name of the place 511`]}"},
        {"{`anyOf`: [{`items`: {`$ref`: `#`}}, {`items`: {`$ref`: `#`}, `maxItems`: 9}]}",
         "[[[[[[[[[[[[[[[[[],[]]]]]]]]]]]]]]]]]"},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        json *schema = json_of(cases[i][0]);
        grammar_options o = {family_dialect(PLAIN), .json_content = true, schema, true};
        CHECK(allows(&o, cases[i][1]), "%s", cases[i][1]);
        json_free(schema);
    }
    buffer_free(&text);
}

// A model that only ever nests must still be able to finish.
static void test_deep_nesting(void) {
    driver d;
    json *schema = json_of("{`type`: `array`}");
    driver_open(&d, &(grammar_options){family_dialect(PLAIN), .json_content = true, schema, true});
    int depth = 0;
    while (depth <= JSON_MAX_DEPTH && driver_take(&d, byte_tokens['['])) depth++;
    CHECK(depth == 64, "%d levels", depth);
    while (depth && driver_take(&d, byte_tokens[']'])) depth--;
    CHECK(!depth && driver_take(&d, stop_token), "%d levels are left", depth);
    grammar_free(d.grammar);
    json_free(schema);
}

// ---- Refusals

static void check_refused(grammar_options options, const char *expected) {
    reply_grammar *grammar;
    infer_error error = {0};
    bool ok = grammar_new(&grammar, vocabulary, &options, &error);
    CHECK(!ok && !grammar && error.code == INFER_ERROR_ARGUMENT && strstr(error.message, expected),
          "expected %s, but: %s", expected, error.message);
    grammar_free(grammar);
}

static void test_refused_schemas(void) {
    static const char *const cases[][2] = {
        {OBJECT("`a`: {`multipleOf`: 2}", ""), "response_format: the keyword \"multipleOf\""},
        {"{`pattern`: `(?i)a`}", "\"pattern\" cannot be enforced, since it has flags"},
        {"{`type`: `string`, `pattern`: `^aa$`, `maxLength`: 1}", "no value fits"},
        {"{`type`: `integer`, `minimum`: 1.25, `maximum`: 1.75}", "no value fits"},
        {"{`minimum`: `1`}", "\"minimum\""},
        {"{`$ref`: `#/$defs/a`, `$defs`: {`a`: {`not`: {}}}}", "\"not\""},
        {"{`$ref`: `other.json`}", "other.json"},
        {"{`allOf`: [{}, {}]}", "\"allOf\""},
        {"{`anyOf`: [{}], `required`: [`a`]}", "\"required\" beside \"anyOf\""},
        {"{`enum`: [`abc`], `maxLength`: 1}", "\"maxLength\" beside \"enum\""},
        {"{`enum`: [`a`], `const`: `b`}", "\"const\" beside \"enum\""},
        {"{`type`: `text`}", "\"type\""},
        {"{`minItems`: -1}", "\"minItems\""},
        {"{`properties`: {`a\\u0000`: {}}}", "NUL"},
        {OBJECT("`a`: 1", ""), "\"a\""},
        {OBJECT("`a`: {`enum`: []}", ""), "no value fits \"a\""},
        {"{`required`: [`a`], `additionalProperties`: false}", "\"a\" is required"},
        {OBJECT("`a`: {`$ref`: `#`}", ", `required`: [`a`]"), "64 levels"},
        {"{`$ref`: `#`}", "no value fits"},
        {"false", "no value fits"},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        json *schema = json_of(cases[i][0]);
        check_refused((grammar_options){family_dialect(QWEN3), .json_content = true, schema, false},
                      cases[i][1]);
        json_free(schema);
    }
}

static void test_refused_tools(void) {
    static const char *const cases[][2] = {
        {"[]", "there are no tools"},
        {"[{`type`: `web_search`}]", "there are no tools"},
        {"[" TOOL("a>b", "{}") "]", "\"a>b\""},
        {"[" TOOL("f", "{`type`: `string`}") "]", "the tool \"f\""},
    };
    grammar_options o = {family_dialect(QWEN_XML), .choice = TOOL_CHOICE_REQUIRED};
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        json *declared = json_of(cases[i][0]);
        o.tools = declared;
        check_refused(o, cases[i][1]);
        json_free(declared);
    }
    o.tools = tools;
    o.tool_name = "rm";
    check_refused(o, "no tool named \"rm\"");
    o.dialect = family_dialect(PLAIN);
    check_refused(o, "template");
}

// Agents send these with every request, so they must not be refused.
static void test_lenient_tools(void) {
    json *declared = json_of("[" TOOL("f", OBJECT("`n`: {`type`: `integer`, `minimum`: 1}, `d`: "
                                                  "{`$ref`: `other.json`}, `t`: {`type`: `text`}",
                                                  "")) "," TOOL("g", "null") "]");
    grammar_options o = {family_dialect(GEMMA), false, declared, .choice = TOOL_CHOICE_REQUIRED};
    CHECK(allows(&o, "<|tool_call>call:f{n:2,d:[],t:1}<tool_call|>"), "unknown keywords");
    CHECK(allows(&o, "<|tool_call>call:g{}<tool_call|>"), "no parameters");
    reply_grammar *grammar;
    o.choice = TOOL_CHOICE_AUTO;
    CHECK(grammar_new(&grammar, vocabulary, &o, NULL) && !grammar, "nothing to enforce");
    json_free(declared);
}

// ---- With a model that knows only fairy tales

static void test_sampling(void) {
    json *schema = json_of(OBJECT("`hero`: {`type`: `string`, `maxLength`: 20}, `is_king`: "
                                  "{`type`: `boolean`}",
                                  ", `required`: [`hero`, `is_king`]"));
    driver d = {.hooks = {.temperature = 0.8F, .top_k = 40, .seed = 3}};
    driver_open(&d, &(grammar_options){family_dialect(PLAIN), .json_content = true, schema, true});
    infer_error error;
    infer_sampler *sampler = model_expect(infer_sampler_new(model, &d.hooks, &error), &error);
    infer_session *session = model_session(model);
    CHECK(infer_step(&(infer_span){session, &byte_tokens['A'], .n_tokens = 1}, 1, &error), "%s",
          error.message);
    buffer text = {0};
    buffer_add(&text, "", 0);
    for (infer_token token; (token = infer_session_generate(session, sampler, &error)) >= 0 &&
                            !(infer_token_flags(model, token) & INFER_TOKEN_STOP);)
        buffer_add_string(&text, infer_token_text(model, token, NULL));
    json *datum = json_parse(text.data, text.size, NULL);
    CHECK(fits(schema, schema, datum, true), "%s", text.data);
    json_free(datum);
    buffer_free(&text);
    infer_session_free(session);
    infer_sampler_free(sampler);
    grammar_free(d.grammar);
    json_free(schema);
}

static void run_own_tests(void) {
    RUN(test_random_walks);
    RUN(test_content);
    RUN(test_random_bounds);
    RUN(test_room_in_a_string);
    RUN(test_reasoning_is_free);
    RUN(test_tool_choice);
    RUN(test_strict_tools);
    RUN(test_strict_tools_in_a_list);
    RUN(test_allowed_tools);
    RUN(test_arguments_in_any_order);
    RUN(test_long_replies);
    RUN(test_large_schemas);
    RUN(test_deep_nesting);
    RUN(test_refused_schemas);
    RUN(test_refused_tools);
    RUN(test_lenient_tools);
    RUN(test_sampling);
}

// With a folder of published templates as its argument, the program checks only those.
int main(int argc, char **argv) {
    infer_error error;
    model = model_open("models/bundled.gguf", (infer_model_options){.n_threads = 1});
    if (infer_model_describe(model)->n_vocab != N_VOCAB) abort();
    vocabulary = model_expect(grammar_vocabulary_new(model, NULL, &error), &error);
    for (infer_token token = 0; token < N_VOCAB; token++) {
        size_t size;
        const char *text = infer_token_text(model, token, &size);
        if (size == 1) byte_tokens[(uint8_t)*text] = token;
        if (strcmp(text, "<|im_end|>") == 0) stop_token = token;
        if (strcmp(text, "<|im_start|>") == 0) control_token = token;
    }
    tools = json_of(TOOLS);
    if (argc > 1) {
        published_run(argv[1], check_published);
        check_finish("published templates");
    } else {
        run_own_tests();
    }
    json_free(tools);
    grammar_vocabulary_free(vocabulary);
    infer_model_free(model);
    return check_summary();
}
