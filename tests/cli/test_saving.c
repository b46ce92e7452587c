// test_saving.c: what becomes of conversations that the server could not save in a pause.
#include "check.h"
#include "common/util.h"
#include "scratch.h"
#include "server/scheduler.h"

#include <string.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct save_attempt {
    scheduler *scheduler;
    const char *folder;
    bool mends_folder;
    int n_warnings;
} save_attempt;

// Stops the scheduler at its first warning, before any other job.
static void on_log(void *user, infer_log_level level, const char *line) {
    save_attempt *t = user;
    t->n_warnings += level == INFER_LOG_WARNING && strstr(line, "not all saved");
    if (t->mends_folder) mkdir(t->folder, 0700);
    scheduler_stop(t->scheduler);
}

static void test_failed_save_in_a_pause(void) {
    static const struct {
        const char *name;
        bool mends_folder;
    } cases[] = {{"the fault stands", false}, {"the fault has passed", true}};
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        infer_error error = {0};
        disk_path folder = scratch_make();
        infer_model_options wanted = {.n_ctx = 512,
                                      .n_threads = 1,
                                      .device = "cpu",
                                      .prompt_cache_limit = 64 << 20,
                                      .prompt_folder = folder.text};
        infer_model *model = infer_model_load("models/bundled.gguf", &wanted, &error);
        REQUIRE(model, "%s", error.message);
        scratch_remove(folder.text);

        save_attempt t = {.folder = folder.text, .mends_folder = cases[i].mends_folder};
        scheduler_options options = {.saves_prompts = true, .log = on_log, .user = &t};
        t.scheduler = scheduler_new(model, &options, &error);
        infer_token prompt[300], reply[1];
        for (size_t at = 0; at < LENGTH_OF(prompt); at++) prompt[at] = 300 + (infer_token)at;
        job j = {.prompt = {.ids = prompt, .count = (int)LENGTH_OF(prompt)},
                 .n_max = 1,
                 .tokens = reply};
        j.news = eventfd(0, EFD_NONBLOCK);
        REQUIRE(t.scheduler && scheduler_submit(t.scheduler, &j, &error), "%s", error.message);

        bool is_saved = scheduler_run(t.scheduler, &error);
        CHECK(t.n_warnings == 1 && is_saved == cases[i].mends_folder, "%s: %d warnings, %s",
              cases[i].name, t.n_warnings, error.message);
        if (cases[i].mends_folder) {
            CHECK(rmdir(folder.text) != 0, "%s: the folder is empty", cases[i].name);
            scratch_remove(folder.text);
        }
        close(j.news);
        scheduler_free(t.scheduler);
        infer_model_free(model);
    }
}

int main(void) {
    RUN(test_failed_save_in_a_pause);
    return check_summary();
}
