// Saved sessions under libFuzzer. Checksums are put right first, or little else would be reached.
// Whatever is loaded or refused, the session must go on working.
#include "engine/engine.h"
#include "fuzz_corpus.h"
#include "models.h"

#include <sys/mman.h>
#include <unistd.h>

static const char *const paths[] = {HYBRID_MODEL, FIXTURES "models/gpt-oss.gguf", DENSE_MODEL};
static infer_session *sessions[COUNT_OF(paths)];
static int descriptor;
static char path[64];

int LLVMFuzzerInitialize(const int *argc, char ***argv) {
    const infer_token tokens[] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10};
    disk_path folder = scratch_make(), saved = disk_join(folder.text, "session", "");
    for (int i = 0; i < COUNT_OF(paths); i++) {
        sessions[i] = model_session(model_open(
            paths[i], (infer_model_options){.n_ctx = 300, .n_threads = 1, .device = "cpu"}));
        if (infer_session_sync(sessions[i], tokens, COUNT_OF(tokens), NULL) < 0 ||
            !infer_session_save(sessions[i], saved.text, NULL))
            abort();
        size_t size = 0;
        void *seed = check_read_file(saved.text, &size);
        corpus_add(*argc, *argv, (size_t)i, seed, size);
        free(seed);
    }
    scratch_remove(folder.text);
    descriptor = memfd_create("session", 0);
    snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
    return 0;
}

// Writes each record that is whole with its right checksum, and the rest as it is.
static void write_mended(const uint8_t *data, size_t size, uint64_t model) {
    const file f = {"", size, .memory = data};
    store_writer w = {.descriptor = descriptor};
    size_t at = 0;
    if (ftruncate(descriptor, 0) != 0 || lseek(descriptor, 0, SEEK_SET) != 0) abort();
    for (state_record m; at < size && record_read_header(&m.header, &f, at, model, NULL);
         at += record_file_bytes(&m.header)) {
        m.tokens =
            memcpy(check_alloc(record_token_bytes(&m.header), 1),
                   data + at + record_header_bytes(&m.header), record_token_bytes(&m.header));
        m.bytes =
            (uint8_t *)data + at + record_header_bytes(&m.header) + record_token_bytes(&m.header);
        record_write(&m, &w);
        free(m.tokens);
    }
    store_append(&w, data + at, size - at);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    record_header first = {0};
    memcpy(&first, data, min_u64(size, sizeof first));
    infer_session *s = sessions[0];
    for (int i = 1; i < COUNT_OF(paths); i++)
        if (sessions[i]->model->records.model == first.model) s = sessions[i];
    write_mended(data, size, s->model->records.model);
    infer_error error = {0};
    bool loaded = infer_session_restore(s, path, &error);
    if (loaded == (error.code != INFER_OK)) abort();
    if (loaded && s->cursor.n_tokens > 0 && s->cursor.n_tokens < 20 &&
        !infer_session_logits(s, NULL))
        abort();
    return 0;
}
