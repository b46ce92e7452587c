// synthetic_model.c: see synthetic_model.h.
#include "node/synthetic_model.h"

#include "base/hash.h"
#include "base/number.h"

enum { SYNTHETIC_KEYS = 48, SYNTHETIC_TENSORS = 4096, SYNTHETIC_NAME = 96, SYNTHETIC_ITEMS = 64 };
enum { SYNTHETIC_BLOCKS = 61, SYNTHETIC_BLOCK_BYTES = 256 }; // a matrix repeats these blocks

typedef struct synthetic_model {
    synthetic_shape shape;
    arena *arena;
    gguf gguf;
    network net;
    int n_invented;
    gguf_value values[SYNTHETIC_KEYS];
    char keys[SYNTHETIC_KEYS][SYNTHETIC_NAME], names[SYNTHETIC_TENSORS][SYNTHETIC_NAME];
    uint8_t items[SYNTHETIC_KEYS][SYNTHETIC_ITEMS * sizeof(int32_t)];
    gguf_tensor tensors[SYNTHETIC_TENSORS], any;
    file files[SYNTHETIC_TENSORS];

    const format *drawn; // the format of `blocks`
    uint8_t blocks[SYNTHETIC_BLOCKS][SYNTHETIC_BLOCK_BYTES];
} synthetic_model;

// With `dims`, makes the named tensor in that shape. Without, only answers whether it exists.
static const gguf_tensor *synthetic_invent(void *user, const char *name, const uint64_t *dims) {
    synthetic_model *s = user;
    if (!dims) {
        char word[SYNTHETIC_NAME];
        snprintf(word, sizeof word, " %s ",
                 strncmp(name, "blk.", 4) == 0 ? strchr(name + 4, '.') + 1 : name);
        bool exists = strstr(s->shape.optional, word) || strcmp(name, "token_embd.weight") == 0;
        return exists ? &s->any : NULL;
    }
    int at = s->n_invented, rule = 0;
    for (int i = 0; i < at; i++)
        if (strcmp(s->names[i], name) == 0) return &s->tensors[i];
    if (at == SYNTHETIC_TENSORS) return NULL;
    while (!strstr(name, s->shape.formats[rule].part)) rule++;
    bool is_exact = dims[1] == 1 || dims[0] < GROUP || strstr(name, "gate_inp") ||
                    strstr(name, ".bias") || strstr(name, "clip");
    const format_id usual = is_exact ? FORMAT_F32 : s->shape.formats[rule].id;
    const format *f = format_find(strstr(name, "tid2eid") ? FORMAT_I32 : usual);
    snprintf(s->names[at], SYNTHETIC_NAME, "%s", name);
    s->tensors[at] = (gguf_tensor){
        .name = text_of(s->names[at]),
        .format = f,
        .dims = {dims[0], dims[1], dims[2], 1},
        .file = &s->files[at],
        .size = format_bytes(f, (int)dims[0]) * dims[1] * dims[2],
    };
    s->n_invented++;
    s->gguf.n_tensors = s->n_invented;
    return &s->tensors[at];
}

static uint64_t synthetic_random(uint64_t *seed) {
    *seed = hash_checksum(1, seed, sizeof *seed);
    return *seed;
}

// Makes blocks of any format by rejection sampling: random bytes are drawn until the weights that
// they decode to have a realistic magnitude.
static void synthetic_draw_blocks(synthetic_model *s, const format *f) {
    uint64_t seed = f->id;
    for (int i = 0; i < SYNTHETIC_BLOCKS;) {
        for (int at = 0; at < f->block_bytes; at += 8)
            memcpy(s->blocks[i] + at, &(uint64_t){synthetic_random(&seed)}, 8);
        float values[SYNTHETIC_BLOCK_BYTES], mean_square = 0;
        format_to_floats(f, s->blocks[i], values, f->block_weights);
        for (int at = 0; at < f->block_weights; at++)
            mean_square += values[at] * values[at] / (float)f->block_weights;
        if (mean_square > 0.001F && mean_square < 0.01F) i++;
    }
    s->drawn = f;
}

static bool synthetic_fetch(void *user, const gguf_tensor *t, infer_error *err) {
    synthetic_model *s = user;
    file *f = &s->files[t - s->tensors];
    if (f->memory) return true;
    uint8_t *bytes = arena_reserve(s->arena, (size_t)t->size, 1, err);
    *f = (file){.name = t->name.data, .size = t->size, .memory = bytes};
    if (!bytes) return false;
    uint64_t seed = hash_checksum(0, t->name.data, t->name.size);
    bool is_decay = strstr(t->name.data, "ssm_a") && t->dims[1] == 1;
    bool is_norm = strstr(t->name.data, "norm") || strstr(t->name.data, "scale") ||
                   strstr(t->name.data, "sinks") || strstr(t->name.data, "clip") ||
                   strstr(t->name.data, "rope_freqs");
    if (t->format->id == FORMAT_I32) { // the experts of hash routing, some of them twice
        for (size_t at = 0; at < t->size; at += sizeof(uint32_t))
            memcpy(bytes + at, &(uint32_t){(uint32_t)(synthetic_random(&seed) % 8)},
                   sizeof(uint32_t));
        return true;
    }
    if (s->drawn != t->format) synthetic_draw_blocks(s, t->format);
    for (size_t at = 0, size = (size_t)t->format->block_bytes; at < t->size; at += size) {
        uint64_t random = synthetic_random(&seed);
        float value = (0.5F + (float)(random >> 40) * 0x1p-24F) * (is_decay ? -0.1F : 1);
        memcpy(bytes + at,
               is_decay || is_norm ? (void *)&value : s->blocks[random % SYNTHETIC_BLOCKS], size);
    }
    return true;
}

static gguf_value *synthetic_add_key(synthetic_model *s, const char *prefix, text key,
                                     uint32_t type, const void *item, size_t size) {
    int at = s->gguf.n_values++;
    snprintf(s->keys[at], SYNTHETIC_NAME, "%s.%.*s", prefix, TEXT_ARGS(key));
    memcpy(s->items[at], item, size);
    s->values[at] = (gguf_value){
        .name = text_of(s->keys[at]),
        .type = type,
        .count = 1,
        .items = {.data = s->items[at], .size = size},
    };
    return &s->values[at];
}

network *synthetic_new(const synthetic_shape *shape, arena *a, infer_error *err) {
    synthetic_model *s = arena_alloc(a, 1, sizeof *s, err);
    if (!s) return NULL;
    s->shape = *shape;
    s->arena = a;
    s->any.dims[0] = (uint64_t)shape->norm_size;
    s->any.dims[1] = (uint64_t)shape->n_vocab;
    s->gguf = (gguf){.values = s->values,
                     .tensors = s->tensors,
                     .n_tensors = SYNTHETIC_TENSORS,
                     .fetch = synthetic_fetch,
                     .invent = synthetic_invent,
                     .user = s};
    struct {
        uint64_t size;
        char letters[32];
    } name = {strlen(shape->architecture), ""};
    snprintf(name.letters, sizeof name.letters, "%s", shape->architecture);
    synthetic_add_key(s, "general", text_of("architecture"), GGUF_TYPE_STRING, &name, sizeof name);
    synthetic_add_key(s, shape->architecture, text_of("attention.layer_norm_rms_epsilon"),
                      GGUF_TYPE_F32, &(float){0.01F}, 4);
    char *at = (char *)shape->keys;
    for (at += strspn(at, " "); *at; at += strspn(at, " ")) {
        text key = {at, strcspn(at, "=")};
        int32_t items[SYNTHETIC_ITEMS];
        size_t n = 0;
        for (at += key.size; n == 0 || *at == ','; n++) items[n] = (int32_t)strtol(at + 1, &at, 10);
        gguf_value *v =
            synthetic_add_key(s, shape->architecture, key, GGUF_TYPE_I32, items, n * sizeof *items);
        v->count = n;
        v->is_array = n > 1;
    }
    if (!gguf_sort_values(&s->gguf, err) || !network_load(&s->net, &s->gguf, a, err)) return NULL;
    if (!network_set_cache(&s->net, shape->cache_types[0], shape->cache_types[1], err)) return NULL;
    return &s->net;
}
