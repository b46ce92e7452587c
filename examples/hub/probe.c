// probe.c: the library is shown a stand-in for each remote file: a sparse mapping of the file's
// size, which starts with its header. So there is no second list of what runs.
#include "hub/probe.h"

#include "convert/metadata.h"
#include "hub/layout.h"
#include "platform/platform.h"

#include <stdlib.h>
#include <string.h>

enum { FIRST_READ_BYTES = 1 << 16, READ_GROWTH = 4 };

// Planning checks the values of a few short vectors, such as rope_freqs, and would refuse zeros.
// These bytes are an ordinary positive number in each type of float.
enum { FILLER = 0x3f, FILLER_BYTES = 4096 };

static const infer_model_options plan_options = {
    .scope = INFER_LOAD_PLAN, .n_threads = 1, .device = "cpu", .speculation = "none"};

// Frees the model. What this machine lacks, such as memory, is not held against the file.
static verdict judge_load(infer_model *model, const infer_error *error) {
    bool runs = model || error->code == INFER_ERROR_MEMORY || error->code == INFER_ERROR_SYSTEM;
    infer_model_free(model);
    return runs ? VERDICT_RUNS : VERDICT_REFUSED;
}

verdict probe_file(const char *path, infer_error *error) {
    return judge_load(infer_model_load(path, &plan_options, error), error);
}

// ---- Reading a header

static bool collect(void *user, const void *bytes, size_t size, infer_error *error) {
    buffer *start = user;
    buffer_add(start, bytes, size);
    return !start->failed || FAILURE_MEMORY(error);
}

// Shown this key alone, the library calls an unknown architecture unsupported, and a known one
// incomplete. That spares the megabytes of vocabulary that follow the key.
static bool check_architecture(infer_bytes key, infer_error *error) {
    buffer file = {0};
    buffer_add_string(&file, "GGUF");
    metadata_put_u32(&file, 3); // the version
    metadata_put_u64(&file, 0); // tensors
    metadata_put_u64(&file, 1); // keys
    buffer_add(&file, key.data, key.size);
    error->code = INFER_OK;
    if (!file.failed)
        infer_model_free(
            infer_model_load_memory(&(infer_bytes){file.data, file.size}, 1, &plan_options, error));
    buffer_free(&file);
    return error->code != INFER_ERROR_UNSUPPORTED;
}

// A header does not state its size, so this reads ever more of the file until it has all of it.
static verdict read_header(remote *r, const listed_file *file, buffer *start, layout *l,
                           infer_error *error) {
    for (uint64_t size = FIRST_READ_BYTES;; size *= READ_GROWTH) {
        remote_report(r, "reading the header of", file->path, start->size, 0);
        if (!remote_read(r, file, start->size, size, collect, start, error)) return VERDICT_FAILED;
        buffer_free(&l->vectors);
        *l = layout_find(start, file->size);
        if (l->vectors.failed) {
            failure_set(error, INFER_ERROR_MEMORY, "out of memory");
            return VERDICT_FAILED;
        }
        if (l->architecture.size && !check_architecture(l->architecture, error))
            return VERDICT_REFUSED;
        if (!l->needs_more) return VERDICT_RUNS;
    }
}

// ---- Stand-ins

static bool fill_stand_in(char *mapping, uint64_t file_size, const buffer *start, const layout *l) {
    const uint64_t *offsets = (const uint64_t *)l->vectors.data;
    for (size_t i = 0; i < l->vectors.size / sizeof *offsets; i++) {
        uint64_t at = l->data_start + offsets[i];
        if (at >= file_size) continue;
        if (!platform_make_writable(mapping + at, FILLER_BYTES)) return false;
        memset(mapping + at, FILLER, FILLER_BYTES);
    }
    if (!platform_make_writable(mapping, start->size)) return false;
    if (start->size) memcpy(mapping, start->data, start->size);
    return true;
}

static void unmap_stand_in(infer_bytes stand_in) {
    if (stand_in.data) platform_unmap(stand_in.data, stand_in.size + FILLER_BYTES);
}

// Its data is NULL if the address space has no room for it.
static infer_bytes map_stand_in(uint64_t file_size, const buffer *start, const layout *l) {
    char *mapping = platform_map_zeros(file_size + FILLER_BYTES);
    if (!mapping) return (infer_bytes){0};
    infer_bytes stand_in = {mapping, file_size};
    if (fill_stand_in(mapping, file_size, start, l)) return stand_in;
    unmap_stand_in(stand_in);
    return (infer_bytes){0};
}

static verdict judge_parts(remote *r, const listing *parts, infer_bytes *stand_ins,
                           infer_error *error) {
    for (size_t i = 0; i < parts->count; i++) {
        buffer start = {0};
        layout l = {0};
        verdict v = read_header(r, &parts->files[i], &start, &l, error);
        if (v == VERDICT_RUNS) stand_ins[i] = map_stand_in(parts->files[i].size, &start, &l);
        buffer_free(&l.vectors);
        buffer_free(&start);
        if (!stand_ins[i].data) return v; // a lack of room, too, is not held against the file
    }
    return judge_load(infer_model_load_memory(stand_ins, (int)parts->count, &plan_options, error),
                      error);
}

// The library's messages begin with "model in memory" or "part 2 in memory".
static void name_file(const char *path, infer_error *error) {
    static const char place[] = " in memory: ";
    const infer_error cause = *error;
    const char *found = strstr(cause.message, place);
    failure_set(error, cause.code, "%s: %s", path, found ? found + strlen(place) : cause.message);
}

verdict probe_remote(remote *r, const listing *parts, infer_error *error) {
    infer_bytes *stand_ins = calloc(parts->count, sizeof *stand_ins);
    if (!stand_ins) {
        failure_set(error, INFER_ERROR_MEMORY, "out of memory");
        return VERDICT_FAILED;
    }
    verdict v = judge_parts(r, parts, stand_ins, error);
    if (v == VERDICT_REFUSED) name_file(parts->files[0].path, error);
    for (size_t i = 0; i < parts->count; i++) unmap_stand_in(stand_ins[i]);
    free(stand_ins);
    return v;
}
