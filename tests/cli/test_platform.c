// test_platform.c: what examples/platform/ has written anew for Windows. The same cases pass on
// Linux, where the C library does the work.
#include "check.h"
#include "cli/key.h"
#include "platform/platform.h"
#include "scratch.h"

#include <errno.h>

static void test_patterns(void) {
    static const struct {
        const char *pattern, *text;
        bool matches;
    } cases[] = {
        {"*_norm.weight", "blk.0_norm._norm.weight", true},
        {"*_norm.weight", "blk.0.attn_norm.weights", false},
        {"*hc*_fn.*", "hc_fn.", true},
        {"q?_k_m", "q4_k_m", true},
        {"q?_k_m", "q_k_m", false},
        {"*q[4-6]*", "iq5_k", true},
        {"*q[4-6]*", "q8_0", false},
        {"ssm_[fg]_[a-bx]", "ssm_g_x", true},
        {"ssm_[fg]_[a-bx]", "ssm_g_-", false},
        {"*", "", true},
        {"?", "", false},
        {"", "a", false},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++)
        CHECK(platform_matches(cases[i].pattern, cases[i].text) == cases[i].matches, "%s and %s",
              cases[i].pattern, cases[i].text);
    CHECK(platform_contains("Keep-Alive, CLOSE", "close"), "another case, at the end");
    CHECK(!platform_contains("clos", "close"), "only a start");
}

static void test_widths(void) {
    static const struct {
        uint32_t code;
        int width;
    } cases[] = {{'a', 1},    {0xe9, 1},   {0x301, 0},  {0x436, 1},
                 {0x200d, 0}, {0x6f22, 2}, {0x1f600, 2}};
    if (platform_character_width(0xe9) < 0) {
        check_skip("there is no UTF-8 locale");
        return;
    }
    for (size_t i = 0; i < LENGTH_OF(cases); i++)
        CHECK(platform_character_width(cases[i].code) == cases[i].width, "U+%04X", cases[i].code);
}

static void test_dates(void) {
    time_t date = 0;
    CHECK(platform_parse_date("Sun, 06 Nov 1994 08:49:37 GMT", &date) && date == 784111777, "%lld",
          (long long)date);
    CHECK(!platform_parse_date("120", &date) && !platform_parse_date("", &date), "no date");
}

// The file is sparse where the file system allows it.
static void test_offsets_beyond_32_bits(void) {
    const uint64_t offset = (UINT64_C(1) << 32) + 5;
    const int fd = disk_open_temporary(0, NULL);
    REQUIRE(fd >= 0, "%s", strerror(errno));
    char bytes[4] = "";
    platform_status status;
    CHECK(write_at(fd, "abc", 3, offset) && read_at(fd, "it", offset, bytes, 3, NULL) &&
              strcmp(bytes, "abc") == 0,
          "%s", strerror(errno));
    CHECK(platform_describe_open(fd, &status) && (uint64_t)status.size == offset + 3, "its size");
    CHECK(platform_read_at(fd, bytes, 1, offset + 3) == 0, "its end");
    close(fd);
}

static void test_open_files(void) {
    const disk_path folder = scratch_make();
    const disk_path part = disk_join(folder.text, "part", "");
    const disk_path whole = disk_join(folder.text, "whole", "");
    scratch_write(part.text, "kept, ", 6);
    scratch_write(whole.text, "old", 3);
    const int fd = platform_open(part.text, O_RDWR | O_CREAT | O_APPEND);
    const int rival = platform_open(part.text, O_RDWR);
    CHECK(write_fully(fd, "added", 5) && platform_lock(fd, false), "%s", strerror(errno));
    CHECK(!platform_lock(rival, false) && errno == EWOULDBLOCK, "a second lock");
    close(fd);
    CHECK(platform_lock(rival, true), "a lock that was released");
    CHECK(platform_rename(part.text, whole.text), "%s", strerror(errno));
    close(rival);
    CHECK(scratch_holds(whole.text, "kept, added", 11), "the renamed file");
    CHECK(platform_open(whole.text, O_WRONLY | O_CREAT | O_EXCL) < 0 && errno == EEXIST, "O_EXCL");
    scratch_remove(folder.text);
}

static void test_stored_key(void) {
    static char variable[sizeof(disk_path) + 32];
    const disk_path folder = scratch_make();
    snprintf(variable, sizeof variable, "XDG_CONFIG_HOME=%s", folder.text);
    putenv(variable);
    buffer first = {0}, second = {0};
    CHECK(key_provide(&first, NULL) && key_provide(&second, NULL) && first.size == 32 &&
              strcmp(first.data, second.data) == 0,
          "the key lasts");
    buffer_free(&first);
    buffer_free(&second);
    scratch_remove(folder.text);
}

int main(void) {
    RUN(test_patterns);
    RUN(test_widths);
    RUN(test_dates);
    RUN(test_offsets_beyond_32_bits);
    RUN(test_open_files);
    RUN(test_stored_key);
    return check_summary();
}
