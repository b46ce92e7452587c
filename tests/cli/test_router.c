// test_router.c: the router's parts that need no process: finding models, their arguments, the name
// in a request, and who is evicted. tests/external/check_server_router.py runs the whole.
#include "check.h"
#include "cli/catalog.h"
#include "common/url.h"
#include "router/body_model.h"
#include "router/eviction.h"
#include "scratch.h"

#include <string.h>
#include <unistd.h>

static void test_name_in_a_body(void) {
    static const struct {
        const char *body, *name;
    } cases[] = {
        {"{\"model\":\"a\"}", "a"},
        {"\xef\xbb\xbf {\r\n \"n\" : 1 , \"model\" : \"a b\"\r\n}", "a b"},
        {"{\"model\":\"o\\/r:\\u00e9\"}", "o/r:\xc3\xa9"},
        {"{\"model\":\"a\",\"model\":\"b\"}", "b"},
        {"{\"tools\":[{\"model\":\"inner\"}],\"model\":\"a\",\"x\":{\"model\":\"inner\"}}", "a"},
        {"{\"prompt\":\"\\\",\\\"model\\\":\\\"quoted}\\\\\",\"model\":\"a\"}", "a"},
        {"{\"user\":\"model\",\"prompt\":\"b\"}", NULL},
        {"{\"model\":null,\"prompt\":\"b\"}", NULL},
        {"{\"model\":[\"a\"]}", NULL},
        {"{\"model\":\"a\\u0000b\"}", NULL},
        {"{\"model\":\"a", NULL},
        {"{\"model\":\"a\\", NULL},
        {"[\"model\",\"a\"]", NULL},
        {"", NULL},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        buffer name = {0};
        bool found = body_find_model(&name, cases[i].body, strlen(cases[i].body));
        CHECK(cases[i].name ? found && strcmp(name.data, cases[i].name) == 0 : !found, "%s",
              cases[i].body);
        buffer_free(&name);
    }
}

static void test_name_in_a_query(void) {
    static const struct {
        const char *query, *name;
    } cases[] = {
        {"model=a", "a"},         {"x=1&model=o%2Fr%3aq&y", "o/r:q"},
        {"model=a+b%2B", "a b+"}, {"model=%00%zz%4", "%00%zz%4"},
        {"model=", ""},           {"models=a&xmodel=b&model", NULL},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        buffer name = {0};
        bool found = url_query_value(&name, cases[i].query, "model");
        CHECK(cases[i].name ? found && strcmp(name.data, cases[i].name) == 0 : !found, "%s",
              cases[i].query);
        buffer_free(&name);
    }
}

// ---- Eviction

// The models a, b and c were last used in that order, and d is wanted.
static void test_eviction(void) {
    static const struct {
        const char *name;
        uint64_t bytes[4], gpu_bytes[4], max_models;
        const char *busy, *leaving;
    } cases[] = {
        {"an exact fit", {25, 25, 25, 25}, {0}, 4, "", ""},
        {"a byte too many", {25, 25, 25, 26}, {0}, 4, "", "a"},
        {"by count", {1, 1, 1, 1}, {0}, 2, "", "ab"},
        {"an idle one before a busy one", {30, 30, 30, 30}, {0}, 4, "a", "b"},
        {"a small one whose leaving would not help", {5, 60, 20, 60}, {0}, 4, "", "b"},
        {"all of the memory", {1, 1, 1, 100}, {0}, 4, "abc", "abc"},
        {"only those on the GPU", {1, 1, 1, 1}, {0, 60, 0, 60}, 4, "", "b"},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        routed_model *models = check_alloc(4, sizeof *models);
        for (int k = 0; k < 4; k++) {
            models[k].next = k < 3 ? &models[k + 1] : NULL;
            models[k].state = k < 3 ? MODEL_LOADED : MODEL_UNLOADED;
            models[k].last_admitted = k;
            models[k].n_users = strchr(cases[i].busy, 'a' + k) != NULL;
            models[k].need = (resources){{[HOST_BYTES] = cases[i].bytes[k],
                                          [MODEL_COUNT] = 1,
                                          [GPU_BYTES] = cases[i].gpu_bytes[k]}};
        }
        const resources capacity = {
            {[HOST_BYTES] = 100, [MODEL_COUNT] = cases[i].max_models, [GPU_BYTES] = 100}};
        eviction_choose(models, &models[3], &capacity);
        for (int k = 0; k < 4; k++)
            CHECK(models[k].is_leaving == (strchr(cases[i].leaving, 'a' + k) != NULL), "%s: %c",
                  cases[i].name, 'a' + k);
        free(models);
    }
}

// ---- The catalog. These tests run inside a scratch folder.

// Describes each model as "NAME: ARGUMENTS\n" or "NAME! FLAW\n", or gives the router's failure.
static buffer describe_catalog(const char *command_line) {
    char *words = strdup(command_line), *argv[32];
    int argc = 0;
    for (char *rest = words; rest;) argv[argc++] = strsep(&rest, " ");
    cli_options options;
    infer_error error;
    catalog c = {.options = &options};
    routed_model *models = NULL;
    buffer out = {0};
    bool ok = flags_parse(&options, FOR_SERVE, argc, argv, &error) && catalog_open(&c, &error) &&
              catalog_find_models(&c, &models, &error);
    buffer_add_string(&out, ok ? "" : error.message);
    for (const routed_model *m = models; m; m = m->next) {
        buffer_format(&out, "%s%s%s", m->name, m->flaw.code ? "! " : ":", m->flaw.message);
        for (size_t at = sizeof "infer serve"; !m->flaw.code && at < m->arguments.size;) {
            const char *argument = m->arguments.data + at;
            at += strlen(argument) + 1;
            if (strcmp(argument, "--alias") == 0)
                at += strlen(m->name) + 1;
            else
                buffer_format(&out, " %s", argument);
        }
        buffer_add_string(&out, "\n");
    }
    model_free_all(models);
    catalog_close(&c);
    flags_free(&options);
    free(words);
    return out;
}

static void test_folder(void) {
    static const char *const files[] = {
        "d/a.gguf",
        "d/.hidden.gguf",
        "d/Loud.GGUF",
        "d/half-00002-of-00003.gguf",
        "d/half-00003-of-00003.gguf",
        "d/notes.txt",
        "d/mmproj-a.gguf",
        "d/b.gguf.part",
        "d/s-00001-of-00002.gguf",
        "d/s-00002-of-00002.gguf",
        "d/one/x-00001-of-00002.gguf",
        "d/one/x-00002-of-00002.gguf",
        "d/one/mmproj-F16.gguf",
        "d/one/mtp-x.gguf",
        "d/two/q4.gguf",
        "d/two/q8.gguf",
    };
    REQUIRE(disk_make_folders("d/one", NULL) && disk_make_folders("d/two", NULL) &&
                disk_make_folders("d/empty.gguf", NULL),
            "the folders");
    for (size_t i = 0; i < LENGTH_OF(files); i++) scratch_write(files[i], "", 0);
    REQUIRE(symlink("unmounted/m.gguf", "d/link.gguf") == 0, "the link");
    buffer found = describe_catalog("--models-dir d");
    CHECK(strcmp(found.data, "Loud: --model d/Loud.GGUF\n"
                             "a: --model d/a.gguf\n"
                             "half: --model d/half-00002-of-00003.gguf\n"
                             "link: --model d/link.gguf\n"
                             "one: -md d/one/mtp-x.gguf --model d/one/x-00001-of-00002.gguf\n"
                             "s: --model d/s-00001-of-00002.gguf\n"
                             "two/q4: --model d/two/q4.gguf\n"
                             "two/q8: --model d/two/q8.gguf\n") == 0,
          "%s", found.data);
    buffer_free(&found);
}

static void test_presets(void) {
    static const struct {
        const char *preset, *flags, *expected;
    } cases[] = {
        {"version = 1\n[*]\nc = 8\ntemp = 1\ntop-k=2\n[a]\nmodel = x\nctx-size = 9\ntemperature = "
         "2",
         " --temp 3", "a: --top-k=2 --model=x --ctx-size=9 --temp 3\n"},
        {"[a]\nm = x\nmemory = 1G\nalias = b",
         " --memory 2G --port=1 --api-key k --models-max 1 -c 8 -a z",
         "a: --model=x --memory=1G -c 8\n"},
        {"[a] ; first\n# no\nm = my #1.gguf\nreasoning-budget-message = a=b#c ; why\n", "",
         "a: --model=my --reasoning-budget-message=a=b#c\n"},
        {"[*]\nignore-eos = on\n[a]\nm = x\nignore-eos = false\nmmap = 0\nLLAMA_ARG_CTX_SIZE = 8",
         "", "a: --model=x --no-mmap --ctx-size=8\n"},
        {"[a]\nm = x\nchat-template-file = t", " --chat-template chatml",
         "a: --model=x --chat-template chatml\n"},
        {"[*]\njinja = true\nfa = on\n[a]\nm = x\nngl = all", " -fa -c 8",
         "a: --jinja --model=x --gpu-layers=all -fa -c 8\n"},
        {"[a]\nm = x\nembeddings = true\npooling = cls", "",
         "a: --model=x --embedding --pooling=cls\n"},
        {"[a]\nm = \"my #1.gguf\" ; why\nc = '8'\nchat-template-kwargs = '{\"a\": 1}'", "",
         "a: --model=my #1.gguf --ctx-size=8 --chat-template-kwargs={\"a\": 1}\n"},
        {"[a]\nm = 'x\nreasoning-budget-message = \"So\" or \"so\" # why", "",
         "a: --model='x --reasoning-budget-message=\"So\" or \"so\"\n"},
        {"[a]\nm = x\nmmproj = y", "", "a! --mmproj"},
        {"[o/r:Q4_0]\n", "", "o/r:Q4_0: --hf-repo o/r:Q4_0 --offline\n"},
        {"[a]\nm = x\nctx = 8\n[b]\nm = y", "",
         "a! p.ini, line 3: unknown key 'ctx'\nb: --model=y\n"},
        {"[a]\nm = x\nmmap = perhaps", "", "a! p.ini, line 3: mmap takes true or false"},
        {"[a]\nm = x\nstop-timeout = soon", "", "a! p.ini, line 3: stop-timeout takes"},
        {"[a]\nm = x\nc = many", "", "a! --ctx-size "},
        {"[a]\nc = 8", "", "a! [a] has no model"},
        {"[*]\nctx = 8", "", "p.ini, line 2: unknown key"},
        {"[*]\nc = many", "", "p.ini: --ctx-size "},
        {"[*]\nm = x", "", "p.ini, line 2: m belongs in a model's own section"},
        {"[a]\nm = x\napi-key = k", "", "p.ini, line 3: --api-key guards the whole router"},
        {"[a]\nm = x\nhft = t", "", "p.ini, line 3: other users could see --hf-token"},
        {"[a]\nm = x", " -m y", "give one model with -m or -hf, or several"},
        {"[a\nm = x", "", "p.ini, line 1 is not"},
        {"[a]\nmmap", "", "p.ini, line 2 is not"},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        // The second form is the file as Notepad saves it.
        buffer forms[2] = {{0}, {0}};
        buffer_add_string(&forms[0], cases[i].preset);
        buffer_add_string(&forms[1], "\xef\xbb\xbf");
        for (const char *at = cases[i].preset; *at; at++)
            buffer_format(&forms[1], *at == '\n' ? "\r%c" : "%c", *at);
        char *line = string_format("--models-preset p.ini%s", cases[i].flags);
        for (int k = 0; k < 2; k++) {
            scratch_write("p.ini", forms[k].data, forms[k].size);
            buffer found = describe_catalog(line);
            CHECK(string_starts(found.data, cases[i].expected), "%s\ngave %s", cases[i].preset,
                  found.data);
            buffer_free(&found);
            buffer_free(&forms[k]);
        }
        free(line);
    }
}

int main(void) {
    const disk_path folder = scratch_make();
    if (chdir(folder.text) != 0) return EXIT_FAILURE;
    RUN(test_name_in_a_body);
    RUN(test_name_in_a_query);
    RUN(test_eviction);
    RUN(test_folder);
    RUN(test_presets);
    scratch_remove(folder.text);
    return check_summary();
}
