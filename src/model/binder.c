// binder.c: see binder.h.
#include "model/binder.h"

enum { BINDER_NAME = 96 };

void bind_require(binder *b, bool condition, infer_status code, const char *pattern, ...) {
    if (condition || b->failed) return;
    char message[sizeof b->err->message];
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(message, sizeof message, pattern, arguments);
    va_end(arguments);
    error_set(b->err, code, "%s", message);
    b->failed = true;
}

void *bind_alloc(binder *b, size_t count, size_t size) {
    if (b->failed) return NULL;
    void *memory = arena_alloc(b->arena, count, size, b->err);
    b->failed = !memory;
    return memory;
}

int bind_state_slot(binder *b) {
    bind_require(b, b->net->n_state_slots < NETWORK_MAX_BLOCKS, INFER_ERROR_UNSUPPORTED,
                 "the model has more than %d KV caches and recurrent states", NETWORK_MAX_BLOCKS);
    return b->failed ? 0 : b->net->n_state_slots++;
}

int bind_history_slot(binder *b) {
    b->net->is_recurrent = true;
    return bind_state_slot(b);
}

// ---- Keys

const gguf_value *bind_key(const binder *b, const char *key) {
    char name[BINDER_NAME];
    snprintf(name, sizeof name, "%s.%s", b->architecture, key);
    return gguf_find(b->gguf, name);
}

static double bind_number(binder *b, const char *key, gguf_kind kind, double min, double max,
                          double fallback) {
    const gguf_value *v = bind_key(b, key);
    bind_require(b, v || fallback != BIND_REQUIRED, INFER_ERROR_FORMAT, "key %s.%s is missing",
                 b->architecture, key);
    if (b->failed) return min;
    if (!v) return fallback;
    uint64_t index = v->is_array ? (uint64_t)b->layer : 0;
    bind_require(b, gguf_is(v, kind) && index < v->count, INFER_ERROR_FORMAT, "%.*s must be %s%s",
                 TEXT_ARGS(v->name), kind == GGUF_INTEGER ? "an integer" : "a number",
                 b->layer < 0 ? "" : ", or one for each layer");
    double value = b->failed ? min : gguf_number_at(v, index);
    bind_require(b, value >= min && value <= max, INFER_ERROR_FORMAT,
                 "%.*s is %.10g; it must be from %.10g to %.10g", TEXT_ARGS(v->name), value, min,
                 max);
    return b->failed ? min : value;
}

int bind_int(binder *b, const char *key, int min, int max, int fallback) {
    return (int)bind_number(b, key, GGUF_INTEGER, min, max, fallback);
}

double bind_real(binder *b, const char *key, double fallback) {
    return bind_number(b, key, GGUF_NUMBER, 0, 1e30, fallback);
}

double bind_real_within(binder *b, const char *key, double min, double max) {
    return bind_number(b, key, GGUF_NUMBER, min, max, BIND_REQUIRED);
}

const char *bind_string(binder *b, const char *key, const char *fallback) {
    char name[BINDER_NAME];
    snprintf(name, sizeof name, "%s.%s", b->architecture, key);
    const char *value = fallback;
    if (!b->failed) b->failed = !gguf_get_string(b->gguf, name, &value, b->err);
    return value;
}

void bind_require_keys(binder *b, const char *keys) {
    if (!keys || b->gguf->invent) return; // a synthetic model has only the keys that set its shapes
    while (*keys) {
        char key[BINDER_NAME / 2];
        int length = (int)strcspn(keys, " ");
        snprintf(key, sizeof key, "%.*s", length, keys);
        bind_require(b, bind_key(b, key), INFER_ERROR_FORMAT, "key %s.%s is missing",
                     b->architecture, key);
        keys += length;
        keys += strspn(keys, " ");
    }
}

// ---- Tensors

tensor_name bind_name(const char *pattern, ...) {
    tensor_name name;
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(name.letters, sizeof name.letters, pattern, arguments);
    va_end(arguments);
    return name;
}

static const gguf_tensor *bind_lookup(const binder *b, const char *name, const char *suffix,
                                      const uint64_t *dims, char *full_name) {
    if (b->layer < 0)
        snprintf(full_name, BINDER_NAME, "%s%s", name, suffix);
    else
        snprintf(full_name, BINDER_NAME, "blk.%d.%s%s", b->layer, name, suffix);
    const gguf *g = b->gguf;
    return g->invent ? g->invent(g->user, full_name, dims) : gguf_find_tensor(g, full_name);
}

const gguf_tensor *bind_find(const binder *b, const char *name) {
    char full_name[BINDER_NAME];
    return bind_lookup(b, name, ".weight", NULL, full_name);
}

bool bind_any_layer_has(const binder *b, const char *name) {
    binder any = *b;
    for (any.layer = 0; any.layer <= b->net->n_layers; any.layer++)
        if (bind_find(&any, name)) return true;
    return false;
}

static const gguf_tensor *bind_tensor(binder *b, const char *name, const char *suffix, int n0,
                                      int n1, int n2) {
    char full_name[BINDER_NAME];
    const uint64_t dims[GGUF_MAX_DIMS] = {(uint64_t)n0, (uint64_t)n1, (uint64_t)n2, 1};
    const gguf_tensor *t = bind_lookup(b, name, suffix, dims, full_name);
    bind_require(b, t, INFER_ERROR_FORMAT, "tensor %s is missing", full_name);
    if (!t) return NULL;
    // Some files store a matrix for each attention head as one tall matrix, and some give a
    // convolution's taps a middle dimension of 1.
    const uint64_t spread[GGUF_MAX_DIMS] = {dims[0], 1, dims[1] * dims[2], 1};
    const uint64_t folded[GGUF_MAX_DIMS] = {dims[0], dims[1] * dims[2], 1, 1};
    bind_require(
        b,
        memcmp(t->dims, dims, sizeof dims) == 0 || memcmp(t->dims, folded, sizeof dims) == 0 ||
            (n0 == CONV_TAPS && memcmp(t->dims, spread, sizeof dims) == 0),
        INFER_ERROR_FORMAT,
        "tensor %s is [%d, %d, %d, %d], but the metadata makes it [%d, %d, %d, 1]", full_name,
        (int)t->dims[0], (int)t->dims[1], (int)t->dims[2], (int)t->dims[3], n0, n1, n2);
    b->tensor_used[t - b->gguf->tensors] = true;
    return b->failed ? NULL : t;
}

// Adds a weight to the last block, unless an earlier pass of a loop has it.
static const weight *bind_weight(binder *b, weight w, bool holds_integers) {
    if (!w.tensor) return NULL;
    bind_require(b, (w.tensor->format->id == FORMAT_I32) == holds_integers, INFER_ERROR_UNSUPPORTED,
                 "tensor %.*s is %s, but must hold %s", TEXT_ARGS(w.tensor->name),
                 w.tensor->format->name, holds_integers ? "integers" : "weights");
    if (b->failed) return NULL;
    const weight *end = b->net->weights + b->net->n_weights;
    for (const weight *old = b->net->weights; b->is_revisiting && old < end; old++)
        if (old->tensor == w.tensor && old->rows.first == w.rows.first) return old;
    w.format = w.tensor->format;
    w.id = b->net->n_weights++;
    w.block = b->net->n_blocks - 1;
    b->net->weights[w.id] = w;
    return &b->net->weights[w.id];
}

static weight bind_describe_vector(const gguf_tensor *t, row_view rows, int size, int n_experts) {
    return (weight){.role = WEIGHT_VECTOR,
                    .tensor = t,
                    .rows = rows,
                    .n_in = 1,
                    .n_out = size,
                    .n_experts = n_experts};
}

static const weight *bind_floats(binder *b, weight w) {
    if (!w.tensor) return NULL;
    bind_require(b, w.tensor->format->code_bits == 0, INFER_ERROR_UNSUPPORTED,
                 "tensor %.*s is %s, but must hold floats", TEXT_ARGS(w.tensor->name),
                 w.tensor->format->name);
    return bind_weight(b, w, false);
}

static const weight *bind_elements(binder *b, const gguf_tensor *t, row_view rows, int size,
                                   int n_experts) {
    return bind_floats(b, bind_describe_vector(t, rows, size, n_experts));
}

const weight *bind_vector_part(binder *b, const char *name, int size, int first, int n) {
    return bind_elements(b, bind_tensor(b, name, "", size, 1, 1), (row_view){first, n, n}, n, 1);
}

const weight *bind_vector(binder *b, const char *name, int size) {
    return bind_vector_part(b, name, size, 0, size);
}

void bind_ignore(binder *b, const char *prefix) {
    char start[BINDER_NAME];
    size_t size = (size_t)snprintf(start, sizeof start, "blk.%d.%s", b->layer, prefix);
    for (int i = 0; i < b->gguf->n_tensors; i++) {
        text name = b->gguf->tensors[i].name;
        b->tensor_used[i] |= name.size > size && memcmp(name.data, start, size) == 0;
    }
}

const weight *bind_scaled(binder *b, const weight *matrix, float factor) {
    float *scale = matrix ? bind_alloc(b, 1, sizeof *scale) : NULL;
    if (!scale) return NULL;
    *scale = matrix->scales ? factor * matrix->scales[0] : factor;
    b->net->weights[matrix->id].scales = scale;
    return matrix;
}

const weight *bind_transposed(binder *b, const weight *matrix) {
    if (!matrix) return NULL;
    weight *w = &b->net->weights[matrix->id];
    const weight stored = *w;
    bind_require(b, !w->bias, INFER_ERROR_UNSUPPORTED, "tensor %.*s may not have a bias",
                 TEXT_ARGS(w->tensor->name));
    w->n_in = stored.n_out;
    w->n_out = stored.n_in;
    w->format = format_find(FORMAT_F16);
    w->is_transposed = true;
    return w;
}

const weight *bind_column(binder *b, const char *name, int n_in, int n_rows, int column) {
    const gguf_tensor *t = bind_tensor(b, name, ".weight", n_in, n_rows, 1);
    return bind_elements(b, t, (row_view){column, 1, n_in}, n_rows, 1);
}

const weight *bind_table(binder *b, const char *name, int n_in, int n_rows, int first, int n) {
    const gguf_tensor *t = bind_tensor(b, name, ".weight", n_in, n_rows, 1);
    const int size = n * n_in;
    return bind_weight(b, bind_describe_vector(t, (row_view){first * n_in, size, size}, size, 1),
                       false);
}

const weight *bind_columns(binder *b, const char *name, int n_in, int n_rows, row_view rows) {
    weight w =
        bind_describe_vector(bind_tensor(b, name, ".weight", n_in, n_rows, 1), rows, n_rows, n_in);
    w.is_transposed = true;
    return bind_floats(b, w);
}

const weight *bind_integers(binder *b, const char *name, int n_in, int n_rows) {
    const gguf_tensor *t = bind_tensor(b, name, ".weight", n_in, n_rows, 1);
    const int size = n_in * n_rows;
    return bind_weight(b, bind_describe_vector(t, (row_view){0, size, size}, size, 1), true);
}

short_conv bind_conv(binder *b, const char *name, int width) {
    short_conv c = {.n_taps = CONV_TAPS, .dilation = 1, .scale = 1};
    c.state_slot = bind_history_slot(b);
    for (int i = 0; i < CONV_TAPS; i++) c.taps[i] = bind_column(b, name, CONV_TAPS, width, i);
    return c;
}

// Both tensors go by side, and then by tap, from the current token's.
short_conv bind_span_conv(binder *b, const char *stem, int side) {
    enum { N_SIDES = 2, N_TAPS = 2, HEAD_UNIT = 16 };
    const int width = b->net->n_embd;
    const int head_size = bind_int(b, "conv_group_size", 1, width, BIND_REQUIRED);
    bind_int(b, "conv_kernel_size", N_TAPS, N_TAPS, BIND_REQUIRED);
    bind_require(b, head_size % HEAD_UNIT == 0 && width % head_size == 0, INFER_ERROR_UNSUPPORTED,
                 "conv_group_size is %d; it must be a multiple of %d that divides %d", head_size,
                 HEAD_UNIT, width);
    short_conv c = {.n_taps = N_TAPS, .dilation = 1, .scale = 1, .is_within_span = true};
    const gguf_tensor *base =
        bind_tensor(b, bind_name("%s_conv_base", stem).letters, "", width, N_TAPS, N_SIDES);
    for (int back = 0; back < N_TAPS; back++) {
        const row_view tap = {(side * N_TAPS + back) * width, width, width};
        c.taps[N_TAPS - 1 - back] = bind_elements(b, base, tap, width, 1);
    }
    const int n = N_TAPS * (width / head_size);
    c.dynamic = bind_rows(b, bind_name("%s_conv_proj", stem).letters, width, N_SIDES * n, 1,
                          (row_view){side * n, n, n}, n);
    return c;
}

// Finds a tensor that may go with the layer's matrix, such as its bias. Fails unless the previous
// layer that has this matrix agrees; with `like`, only a matrix in the format of `like` counts.
static const gguf_tensor *bind_find_companion(binder *b, const char *name, const char *suffix,
                                              const gguf_tensor *like) {
    char ours[BINDER_NAME], theirs[BINDER_NAME];
    const gguf_tensor *found = bind_lookup(b, name, suffix, NULL, ours);
    binder earlier = *b;
    for (earlier.layer--; earlier.layer >= 0; earlier.layer--) {
        const gguf_tensor *matrix = bind_find(&earlier, name);
        if (!matrix || (like && matrix->format != like->format)) continue;
        bind_require(b, !found == !bind_lookup(&earlier, name, suffix, NULL, theirs),
                     INFER_ERROR_FORMAT, "tensor %s is missing, though the file has %s",
                     found ? theirs : ours, found ? ours : theirs);
        break;
    }
    return found;
}

// Reads a short tensor now, into an array with room for `size` values. Returns NULL on failure.
static float *bind_read(binder *b, const gguf_tensor *t, int size) {
    if (!t) return NULL;
    uint8_t *bytes = bind_alloc(b, (size_t)t->size, 1);
    float *values = bind_alloc(b, (size_t)size, sizeof *values);
    if (!bytes || !values) return NULL;
    if (!gguf_fetch(b->gguf, t, b->err) ||
        !file_read(t->file, bytes, t->offset, (size_t)t->size, b->err)) {
        b->failed = true;
        return NULL;
    }
    format_to_floats(t->format, bytes, values, (int)t->dims[0]);
    return values;
}

// Reads the factors of a matrix's products, as NVFP4 files have: one in all, or one for each
// expert. Layers that were left in another format have none. An input_scale is for rounding
// activations to 4 bits, which no device here does. The embedding and the router take neither.
static const float *bind_scales(binder *b, const char *name, int n_experts) {
    if (strcmp(name, "token_embd") == 0 || strcmp(name, "ffn_gate_inp") == 0) return NULL;
    char full_name[BINDER_NAME];
    const gguf_tensor *t = bind_lookup(b, name, ".input_scale", NULL, full_name);
    if (t) b->tensor_used[t - b->gguf->tensors] = true;
    t = bind_find_companion(b, name, ".scale", bind_find(b, name));
    if (!t) return NULL;
    const int n = t->dims[0] == 1 ? 1 : n_experts;
    float *scales = bind_read(b, bind_tensor(b, name, ".scale", n, 1, 1), n_experts);
    for (int i = n; scales && i < n_experts; i++) scales[i] = scales[0];
    return scales;
}

// A synthetic model is exempt: it has the biases that its shape lists.
void bind_require_biases(binder *b, const weight *const *group, int n, bool is_needed) {
    if (b->failed || b->gguf->invent) return;
    for (int i = 0; i < n; i++) is_needed |= group[i] && group[i]->bias;
    for (int i = 0; i < n; i++) {
        const weight *w = group[i];
        if (!w || w->bias) continue;
        text stem = {w->tensor->name.data, w->tensor->name.size - strlen(".weight")};
        bind_require(b, !is_needed, INFER_ERROR_FORMAT, "tensor %.*s.bias is missing",
                     TEXT_ARGS(stem));
    }
}

const weight *bind_rows(binder *b, const char *name, int n_in, int n_rows, int n_experts,
                        row_view rows, int n_out) {
    weight matrix = {.role = WEIGHT_MATRIX,
                     .tensor = bind_tensor(b, name, ".weight", n_in, n_rows, n_experts),
                     .rows = rows,
                     .n_in = n_in,
                     .n_out = n_out,
                     .n_experts = n_experts};
    matrix.scales = bind_scales(b, name, n_experts);
    if (bind_find_companion(b, name, ".bias", NULL))
        matrix.bias = bind_elements(b, bind_tensor(b, name, ".bias", n_rows, n_experts, 1), rows,
                                    n_out, n_experts);
    return bind_weight(b, matrix, false);
}

const weight *bind_experts(binder *b, const char *name, int n_in, int n_out, int n_experts) {
    return bind_rows(b, name, n_in, n_out, n_experts, (row_view){0, n_out, n_out}, n_out);
}

const weight *bind_matrix(binder *b, const char *name, int n_in, int n_out) {
    return bind_experts(b, name, n_in, n_out, 1);
}

const float *bind_values(binder *b, const char *name, int size) {
    return bind_read(b, bind_tensor(b, name, ".weight", size, 1, 1), size);
}
