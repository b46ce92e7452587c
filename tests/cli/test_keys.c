// test_keys.c: key files as people write them.
#include "check.h"
#include "cli/api_keys.h"
#include "cli/key.h"
#include "scratch.h"

#include <string.h>

static void test_files(void) {
    static const struct {
        const char *name, *content;
        const char *keys; // NULL: it holds none
    } cases[] = {
        {"no final newline", "one\ntwo", "one\ntwo"},
        {"a BOM, CRLF and blanks", "\xef\xbb\xbf one\t\r\n\r\ntwo \r\n", "one\ntwo"},
        {"comments", "# keys, by owner\none\n  # revoked\n#two\n; a\n// b\n", "one"},
        {"a comment after a BOM", "\xef\xbb\xbf# keys\none\n", "one"},
        {"files that were joined", "one\n\xef\xbb\xbf# more\ntwo\n", "one\ntwo"},
        {"a comment after a key", "one # laptop\ntwo\t#phone\n", "one\ntwo"},
        {"signs inside a key", "a#b;c//d\n", "a#b;c//d"},
        {"a comma or a space inside a key", "a,b\nopen sesame\n", "a,b\nopen sesame"},
        {"spaces from a web page", "\xc2\xa0one\xe2\x80\x8b\n\xc2\xa0# two\n", "one"},
        {"only comments", "# the key goes here\n", NULL},
        {"only blanks", " \r\n\n", NULL},
        {"nothing", "", NULL},
    };
    disk_path folder = scratch_make(), path = disk_join(folder.text, "key", "");
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        buffer keys = {0};
        infer_error error = {0};
        scratch_write(path.text, cases[i].content, strlen(cases[i].content));
        bool ok = key_read(&keys, path.text, &error);
        CHECK(cases[i].keys ? ok && strcmp(keys.data, cases[i].keys) == 0
                            : !ok && strstr(error.message, "holds no key"),
              "%s: %s", cases[i].name, ok ? keys.data : error.message);
        buffer_free(&keys);
    }
    scratch_remove(folder.text);
}

static void test_comments_after_api_keys(void) {
    static const char *const cases[][2] = {
        {"k1 # alice\n", "k1"},
        {"k1 ; alice\r\nk2\t;bob", "k1\nk2"},
        {"k1 // alice ; admin\n", "k1"},
        {"a;b//c#d\n", "a;b//c#d"},
    };
    disk_path folder = scratch_make(), path = disk_join(folder.text, "keys", "");
    unsetenv("LLAMA_API_KEY");
    setenv("LLAMA_ARG_API_KEY_FILE", path.text, 1);
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        buffer keys = {0};
        scratch_write(path.text, cases[i][0], strlen(cases[i][0]));
        bool ok = api_keys_read(&keys, &(cli_options){0}, NULL);
        CHECK(ok && strcmp(keys.data, cases[i][1]) == 0, "%s", cases[i][0]);
        buffer_free(&keys);
    }
    scratch_remove(folder.text);
}

int main(void) {
    RUN(test_files);
    RUN(test_comments_after_api_keys);
    return check_summary();
}
