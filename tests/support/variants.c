#include "variants.h"

uint8_t *variant_put(uint8_t *to, uint64_t value, size_t size) {
    return (uint8_t *)memcpy(to, &value, size) + size;
}

uint8_t *variant_put_text(uint8_t *to, const char *letters) {
    to = variant_put(to, strlen(letters), 8);
    while (*letters) *to++ = (uint8_t)*letters++;
    return to;
}

// 7 is an integer, 0.5 a float, [101] an array of digits and {10,-1} one of integers. Anything else
// is a string.
static uint8_t *variant_put_value(uint8_t *to, const char *value) {
    if (*value == '[') {
        size_t n = strlen(value) - 2;
        to = variant_put(variant_put(variant_put(to, GGUF_TYPE_ARRAY, 4), VARIANT_U8, 4), n, 8);
        for (size_t i = 1; i <= n; i++) *to++ = (uint8_t)(value[i] - '0');
        return to;
    }
    if (*value == '{') {
        uint8_t *count = variant_put(variant_put(to, GGUF_TYPE_ARRAY, 4), VARIANT_I32, 4);
        uint64_t n = 0;
        to = count + 8;
        for (char *at = (char *)value; *at != '}'; n++)
            to = variant_put(to, (uint64_t)strtol(at + 1, &at, 10), 4);
        variant_put(count, n, 8);
        return to;
    }
    if (*value > '9') return variant_put_text(variant_put(to, VARIANT_STRING, 4), value);
    if (!strchr(value, '.'))
        return variant_put(variant_put(to, VARIANT_U32, 4), strtoull(value, NULL, 10), 4);
    return (uint8_t *)memcpy(variant_put(to, VARIANT_F32, 4), &(float){strtof(value, NULL)}, 4) + 4;
}

gguf variant_tables(infer_bytes model, arena *a) {
    gguf g;
    if (!gguf_open(&g, &(gguf_source){.parts = &model, .n_parts = 1}, a, NULL)) abort();
    gguf_close(&g);
    return g;
}

infer_bytes variant_of(const char *name, const char *edits) {
    char path[128], list[512], key[128], *rest = NULL;
    size_t size = 0;
    snprintf(path, sizeof path, FIXTURES "models/%s.gguf", name);
    uint8_t *old = check_read_file(path, &size), *data = check_alloc(size + VARIANT_ROOM, 1);
    if (!old) abort();
    // The architecture is the first key of every fixture.
    const uint8_t *arch = old + VARIANT_HEADER + 8 + strlen("general.architecture") + 4;
    uint8_t *at = data + VARIANT_HEADER, *end = at + VARIANT_ROOM, n_keys = old[VARIANT_KEY_COUNT];
    memcpy(data, old, VARIANT_HEADER);
    snprintf(list, sizeof list, "%s", edits);
    for (char *edit = list; (edit = strtok_r(edit, " ", &rest)); edit = NULL) {
        int length = (int)strcspn(edit, "=");
        snprintf(key, sizeof key, "%.*s%.*s", *edit == '.' ? *arch : 0, arch + 8, length, edit);
        uint8_t *value = variant_put_text(at, key);
        uint8_t *found = memmem(old, size, at, (size_t)(value - at));
        if (found) found[8] = '_';
        if (!found && !edit[length + 1]) abort();
        if (!edit[length + 1]) continue;
        at = variant_put_value(value, edit + length + 1);
        n_keys++;
    }
    at = variant_put(variant_put_text(at, "padding"), VARIANT_STRING, 4);
    variant_put(at, (uint64_t)(end - at - 8), 8);
    data[VARIANT_KEY_COUNT] = n_keys + 1;
    memcpy(end, old + VARIANT_HEADER, size - VARIANT_HEADER);
    free(old);
    return (infer_bytes){data, size + VARIANT_ROOM};
}

void variant_set(infer_bytes model, const char *tensor, size_t index, float value) {
    arena a = {0};
    const gguf g = variant_tables(model, &a);
    const gguf_tensor *t = gguf_find_tensor(&g, tensor);
    if (!t || t->format->id != FORMAT_F32) abort();
    memcpy((uint8_t *)model.data + t->offset + index * sizeof value, &value, sizeof value);
    arena_free(&a);
}

// Where a tensor's entry starts in the header.
static size_t variant_find_entry(infer_bytes model, const gguf_tensor *t) {
    uint8_t entry[128];
    memcpy(variant_put(entry, t->name.size, 8), t->name.data, t->name.size);
    const uint8_t *found = memmem(model.data, model.size, entry, 8 + t->name.size);
    if (!found) abort();
    return (size_t)(found - (const uint8_t *)model.data);
}

infer_bytes variant_with_tensors(infer_bytes model, const gguf_tensor *tensors, int n) {
    enum { ALIGNMENT = 32, MOST_ENTRY_BYTES = 160 };
    arena a = {0};
    const gguf g = variant_tables(model, &a);
    size_t keys_end = model.size, size = 0;
    for (int i = 0; i < g.n_tensors; i++)
        keys_end = min_u64(keys_end, variant_find_entry(model, &g.tensors[i]));
    arena_free(&a);

    for (int i = 0; i < n; i++) size += MOST_ENTRY_BYTES + ALIGNMENT + tensors[i].size;
    uint8_t *data = check_alloc(keys_end + ALIGNMENT + size, 1), *at = data + keys_end;
    memcpy(data, model.data, keys_end);
    variant_put(data + VARIANT_TENSOR_COUNT, (uint64_t)n, 8);
    uint64_t offset = 0;
    for (const gguf_tensor *t = tensors; t < tensors + n; t++) {
        at = variant_put(at, t->name.size, 8);
        at = (uint8_t *)memcpy(at, t->name.data, t->name.size) + t->name.size;
        at = variant_put(at, GGUF_MAX_DIMS, 4);
        for (int i = 0; i < GGUF_MAX_DIMS; i++) at = variant_put(at, t->dims[i], 8);
        at = variant_put(variant_put(at, t->format->id, 4), offset, 8);
        offset += (t->size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    }
    for (const gguf_tensor *t = tensors; t < tensors + n; t++) {
        at += -(size_t)(at - data) % ALIGNMENT;
        at = (uint8_t *)memcpy(at, (const uint8_t *)model.data + t->offset, t->size) + t->size;
    }
    return (infer_bytes){data, (size_t)(at - data)};
}

float *variant_logits(infer_bytes bytes, infer_model_options o, int n_tokens, infer_error *error) {
    infer_token tokens[FIXTURE_MAX_TOKENS];
    o.n_ctx = FIXTURE_MAX_TOKENS;
    if (!o.n_threads) o.n_threads = 1;
    infer_model *model = infer_model_load_memory(&bytes, 1, &o, error);
    if (!model) return NULL;
    model_random_tokens(model, &(uint64_t){1}, tokens, n_tokens);
    float *logits = model_logits(model, tokens, n_tokens);
    infer_model_free(model);
    return logits;
}

size_t variant_logit_count(int n_tokens) { return (size_t)n_tokens * 301; }
