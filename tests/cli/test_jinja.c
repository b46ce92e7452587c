// test_jinja.c: the Jinja interpreter. The outputs in fixtures/jinja.json are jinja2's, which
// check_templates.sh confirms.
#include "chat/jinja/render.h"
#include "check.h"
#include "common/disk.h"

#include <pthread.h>
#include <string.h>

static json *fixture;

typedef struct outcome {
    char output[2048];
    char foreign[2048]; // the bytes of the output that are not the template's own
    infer_error error;
} outcome;

static outcome render(const char *source, size_t size, const jinja_limits *limits) {
    outcome o = {0};
    jinja_template *parsed = jinja_parse(source, size, NULL, &o.error);
    if (!parsed) return o;
    jinja j = jinja_begin(limits, &o.error);
    value variables = value_from_json(&j, json_get(fixture, "variables"));
    str output = jinja_render(&j, parsed, *variables.list);
    for (size_t i = 0, n = 0; !j.failed && i < output.size && i < sizeof o.output - 1; i++) {
        o.output[i] = output.data[i];
        if (output.origins[i] != ORIGIN_TEMPLATE) o.foreign[n++] = output.data[i];
    }
    jinja_end(&j);
    jinja_free(parsed);
    return o;
}

static outcome render_text(const char *source) { return render(source, strlen(source), NULL); }

static void test_as_jinja2(void) {
    for (const json *row = json_first(json_get(fixture, "cases")); row; row = json_next(row)) {
        const json *source = json_first(row);
        outcome o = render_text(source->text);
        CHECK(!o.error.code && json_equals(json_next(source), o.output), "%s\ngave %s%s\n not %s",
              source->text, o.output, o.error.message, json_next(source)->text);
    }
}

// d.A is "^".
static void test_origin(void) {
    static const char *const cases[][3] = {
        {"\xef\xbb\xbf<{{ 'a\\x62' }}{% raw %}c{% endraw %}", "<abc", ""},
        {"{% generation %}<{{ d.A }}{% endgeneration %}", "<^", "^"},
        {"{{ '<' + d.A ~ '>' }}", "<^>", "^"},
        {"{{ ('ab' + d.A + 'cd')[1:4] }}{{ ('a' + d.A)[::-1] }}{{ d.A[0] }}", "b^c^a^", "^^^"},
        {"{% macro f(x) %}<{{ x }}>{% endmacro %}{{ f(f(d.A)) }}", "<<^>>", "^"},
        {"{% set x %} a{{ d.A }} {% endset %}{{ x | trim | upper }}", "A^", "^"},
        {"{{ ('a,' + d.A).split(',') | join('-') }}", "a-^", "^"},
        {"{{ 'axb'.replace('x', d.A) }}{{ d.A.replace(d.A, 'c') }}", "a^bc", "^"},
        {"{{ '<{}>'.format(d.A) }}{{ '<%s>' % d.A }}{{ (d.A + '{}').format('a') }}", "<^><^>^a",
         "^^^"},
        {"{{ ['a', d.A] | tojson }}", "[\"a\", \"^\"]", "[\"\", \"^\"]"},
        {"{{ d | list | first }}{{ {'b': 0} | list | first }}", "bb", "b"},
        {"{{ ([d.A, 'a'] | tojson | from_json) | join }}", "^a", "^a"},
        {"{{ (d.A + 'a') * 2 }}{{ l[0] }}", "^a^a3", "^^3"},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        outcome o = render_text(cases[i][0]);
        CHECK(!strcmp(o.output, cases[i][1]) && !strcmp(o.foreign, cases[i][2]), "%s: %s, %s %s",
              cases[i][0], o.output, o.foreign, o.error.message);
    }
}

static void test_faults(void) {
    enum { SYNTAX = INFER_ERROR_FORMAT, LACKING = INFER_ERROR_UNSUPPORTED };
    enum { RUNNING = INFER_ERROR_ARGUMENT };
    static const struct {
        int code;
        const char *source, *message;
    } cases[] = {
        {LACKING, "a\r\n\n{% include 'x' %}", "line 3: the tag 'include' is not supported"},
        {LACKING, "{% if 0 %}\n{{ s | wordwrap\n}}{% endif %}", "line 2: the filter 'wordwrap'"},
        {LACKING, "{# \n #}{{ s is escaped }}", "line 2: the test 'escaped'"},
        {LACKING, "{{ '\n' }}{{ s.zfill(3) }}", "line 2: the method 'zfill'"},
        {LACKING, "{% for x in l recursive %}", "recursive loops"},
        {LACKING, "{{ range(*l) }}", "unpacking"},
        {LACKING, "{{ l | map('nope') }}", "the filter 'nope'"},
        {LACKING, "{{ s.find('a', 1) }}", "find takes only these arguments: sub"},
        {LACKING, "{{ '%5d' % 1 }}", "the format at '%5d'"},
        {LACKING, "{{ '{:>3}'.format(1) }}", "the format at '{:>3}'"},
        {LACKING, "{{ 2 ** 63 }}", "beyond 64 bits"},
        {LACKING, "{{ 9223372036854775808 }}", "beyond 64 bits"},
        {LACKING, "{{ (-9223372036854775807 - 1) // -1 }}", "beyond 64 bits"},
        {SYNTAX, "{% if 1 %}\n{% endfor %}", "line 2: expected endif, not 'endfor'"},
        {SYNTAX, "{% for x in l %}", "expected endfor, but the template ends"},
        {SYNTAX, "{% endif %}", "expected a statement, not 'endif'"},
        {SYNTAX, "{{ 1 + }}", "expected an expression, not '}}'"},
        {SYNTAX, "{{ l[] }}", "expected an expression, not ']'"},
        {SYNTAX, "{{ a ? b }}", "unexpected '?'"},
        {SYNTAX, "{{ 'a }}", "the string is not closed"},
        {SYNTAX, "{{ '\\ud800' }}", "names no character"},
        {SYNTAX, "{# a", "the comment is not closed"},
        {SYNTAX, "{% raw %}", "the raw block is not closed"},
        {SYNTAX, "{% for x in l %}{% macro f() %}{% break %}", "'break' is not in a loop"},
        {SYNTAX, "\ncaf\xe9", "not UTF-8 (line 2)"},
        {RUNNING, "\n\n{{ raise_exception('No ' ~ 1) }}", "line 3: No 1"},
        {RUNNING, "{{ d.nope.x }}", "'nope' is undefined"},
        {RUNNING, "{{ 'a' +\n u }}", "line 2: 'u' is undefined"},
        {RUNNING, "{{ nope() }}", "'nope' is undefined"},
        {RUNNING, "{{ 'a' + l }}", "cannot work out a string + a list"},
        {RUNNING, "{{ 1 < 'a' }}", "cannot put an integer and a string in order"},
        {RUNNING, "{{ 'a' in n }}", "cannot search none"},
        {RUNNING, "{% for x in 1 %}{% endfor %}", "cannot loop over an integer"},
        {RUNNING, "{% set a, b = l %}", "cannot unpack 3 values into 2 names"},
        {RUNNING, "{% set d.a = 1 %}", "cannot set an attribute of a dict"},
        {RUNNING, "{% macro f(a) %}{% endmacro %}{{ f(1, b=2) }}", "'f' has no parameter"},
        {RUNNING, "{{ s | from_json }}", "is not JSON"},
        {RUNNING, "{{ 1 % 0 }}", "division by zero"},
        {RUNNING, "{{ l[::0] }}", "a step of 0"},
        {RUNNING, "{{ [].pop() }}", "no such item"},
        {RUNNING, "{{ range(100001) }}", "at most 100000 items"},
        {RUNNING, "{{ range | tojson }}", "cannot print a function"},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        outcome o = render_text(cases[i].source);
        CHECK((int)o.error.code == cases[i].code && strstr(o.error.message, cases[i].message),
              "%s: %s", cases[i].source, o.error.message);
    }
}

// Each searches a list once for each of its 2,000 items, which would take millions of steps.
static void test_searches_take_linear_time(void) {
#define FOR_EACH_REST(search)                                                                      \
    "{% set all = range(2000) | map('string') | list %}{% set n = namespace(found=0) %}"           \
    "{% for i in range(2000) %}\n {%- set s = namespace(found=false) %}\n" search                  \
    "\n {%- set n.found = n.found + s.found %}{% endfor %}{{ n.found }}"
#define SEARCH_FOR(item)                                                                           \
    "{%- for x in all[i:] %}\n {%- if x == '" item "' %}\n {%- set s.found = true %}\n"            \
    " {%- endif %}\n {%- endfor %}"
    static const jinja_limits limits = {100, .steps = 400000, .text = 1000, .memory = 1 << 24};
    static const char *const cases[][2] = {
        {FOR_EACH_REST(SEARCH_FOR("none")), "0"},
        {FOR_EACH_REST(SEARCH_FOR("1000")), "1001"},
        {FOR_EACH_REST("{% for k in range(i) %}{% if not s.found %}{% set s.found = k == 1 %}"
                       "{% endif %}{% endfor %}"),
         "1998"},
        {FOR_EACH_REST("{% for k in range(i) %}{% if s.found %}{% elif k == 1 %}"
                       "{% set s.found = true %}{% endif %}{% endfor %}"),
         "1998"},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        outcome o = render(cases[i][0], strlen(cases[i][0]), &limits);
        CHECK(strcmp(o.output, cases[i][1]) == 0, "case %zu: %s%s", i, o.output, o.error.message);
    }
}

// A search may not rely on an earlier one whose items have changed since.
static void test_searches_see_changes(void) {
#define SEARCH_TWICE(item, change)                                                                 \
    "{% set it = " item " %}{% set all = [it] %}{% for i in [0, 1] %}"                             \
    "{% set s = namespace(found=0) %}"                                                             \
    "{% for x in all %}{% if x.on %}{% set s.found = 1 %}{% endif %}{% endfor %}"                  \
    "{{ s.found }}{% set " change " %}{% endfor %}"
    static const char *const sources[] = {
        SEARCH_TWICE("{'on': 0}", "_ = it.update(on=1)"),
        SEARCH_TWICE("namespace(on=0)", "it.on = 1"),
    };
    for (size_t i = 0; i < LENGTH_OF(sources); i++)
        CHECK(strcmp(render_text(sources[i]).output, "01") == 0, "%s", sources[i]);
}

static void test_limits(void) {
#define FOREVER(body)                                                                              \
    "{% set ns = namespace(x=[1]) %}{% for i in range(99999) %}{% for k in range(99999) %}" body   \
    "{% endfor %}{% endfor %}"
    static const jinja_limits limits = {100, .steps = 200000, .text = 1000, .memory = 1 << 20};
    static const char *const cases[][2] = {
        {FOREVER(""), "over 200000 steps"},
        {"{{ '' * 9223372036854775807 }}", "steps"},
        {FOREVER("a"), "writes over 1000 bytes"},
        {FOREVER("{% set ns.x = ns.x ~ ns.x %}"), "writes over"},
        {FOREVER("{% set ns.x = ns.x + ns.x %}"), "over 1048576 bytes of memory"},
        {FOREVER("{% set ns.x = [ns.x, ns.x] %}{% set y = ns.x == ns.x %}"), "steps"},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        outcome o = render(cases[i][0], strlen(cases[i][0]), &limits);
        CHECK(strstr(o.error.message, cases[i][1]), "%s: %s", cases[i][0], o.error.message);
    }
    CHECK(strstr(render("", JINJA_MAX_SOURCE + 1, NULL).error.message, "bytes long"), "the source");
    // Copying the text on each pass would take 10 GB.
    CHECK(!render_text("{% set ns = namespace(t='') %}{% for i in range(99999) %}"
                       "{% set ns.t = ns.t + 'a' %}{% endfor %}")
               .error.code,
          "a string grows in place");
}

static void *nest_without_end(void *unused) {
    static const char *const cases[][3] = {
        {"{{ ", "(", ""},
        {"{{ ", "-", ""},
        {"{{ ", "not ", ""},
        {"{{ ", "1 if 0 else ", ""},
        {"{{ ", "1 is eq [", ""},
        {"{% for ", "(", ""},
        {"", "{% if 1 %}", ""},
        {"{{ 1", " + 1", " }}"},
        {"{{ s", " | trim", " }}"},
        {"{% if 0 %}", "{% elif 0 %}", "{% endif %}"},
        {"{% macro f() %}{% for x in l %}{{ f() }}{% endfor %}{% endmacro %}{{ f() }}", "", ""},
        {"{% macro f(a=f()) %}{% endmacro %}{{ f() }}", "", ""},
        {"{{ l.append(l) }}{{ l }}", "", ""},
        {"{{ d.update(a=d) }}{{ d == d }}", "", ""},
        {"{{ s | map(", "'map', ", "'list') }}"},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        buffer source = {0};
        buffer_add_string(&source, cases[i][0]);
        for (int k = 0; k < 5000; k++) buffer_add_string(&source, cases[i][1]);
        buffer_add_string(&source, cases[i][2]);
        outcome o = render_text(source.data);
        CHECK(strstr(o.error.message, "nests over"), "case %zu: %s", i, o.error.message);
        buffer_free(&source);
    }
    return unused;
}

static void test_depth_fits_a_stack(void) {
    pthread_attr_t attributes;
    pthread_t thread;
    pthread_attr_init(&attributes);
    REQUIRE(!pthread_attr_setstacksize(&attributes, (size_t)4 << 20) &&
                !pthread_create(&thread, &attributes, nest_without_end, NULL),
            "a thread");
    pthread_join(thread, NULL);
    pthread_attr_destroy(&attributes);
}

// Running out at any point gives a message, and never a wrong output.
static void test_stopping_anywhere(void) {
    size_t stride = check_full() ? 1 : 7;
    for (const json *row = json_first(json_get(fixture, "cases")); row; row = json_next(row)) {
        const json *source = json_first(row);
        for (size_t size = 0; size < source->size; size += stride) {
            outcome o = render(source->text, size, NULL);
            CHECK(!o.error.code == !*o.error.message, "%.*s", (int)size, source->text);
        }
        for (size_t n = 0, n_done = 0; n_done < 2; n += stride) {
            const jinja_limits limits[] = {{100, n, 4096, 1 << 20}, {100, 1 << 20, 4096, 64 * n}};
            n_done = 0;
            for (size_t i = 0; i < LENGTH_OF(limits); i++) {
                outcome o = render(source->text, source->size, &limits[i]);
                n_done += !o.error.code;
                REQUIRE(o.error.code ? strstr(o.error.message, " over ") != NULL
                                     : json_equals(json_next(source), o.output),
                        "%s at %zu: %s", source->text, n, o.error.message);
            }
        }
    }
}

int main(void) {
    infer_error error;
    fixture = json_parse_file("tests/fixtures/jinja.json", &error);
    if (!fixture) return puts(error.message), 1;
    RUN(test_as_jinja2);
    RUN(test_origin);
    RUN(test_faults);
    RUN(test_searches_take_linear_time);
    RUN(test_searches_see_changes);
    RUN(test_limits);
    RUN(test_depth_fits_a_stack);
    RUN(test_stopping_anywhere);
    json_free(fixture);
    return check_summary();
}
