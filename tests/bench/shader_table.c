// shader_table [WORDS]: compiles the pipelines that real models use, and judges the code that one
// of Mesa's drivers makes of them. tools/shader_table.sh provides the driver. A line of the table
// is the worst of the pipelines that differ only in their sizes; with WORDS, each pipeline whose
// name holds them has a line, and no other is compiled.
#include "real_shapes.h"
#include "vulkan/driver.h"

#ifdef INFER_VULKAN

// These are worst when high and, from LOADS on, when low.
enum { REGISTERS, SHARED, INSTRUCTIONS, SPILLS, SCRATCH, LOADS, DOTS, MATRICES, N_FIGURES };
enum { MOST_PIPELINES = 4096, NAME_SIZE = 128, N_ROW_COUNTS = 7 };

typedef struct entry {
    char name[NAME_SIZE]; // its kind, a comma and its sizes
    gpu_variant variant;
    bool has_matrix;
    uint64_t figures[N_FIGURES];
} entry;

typedef struct statistic {
    const char *name;
    int figure;
} statistic;

typedef struct compiler {
    const char *mark; // in its device's name
    statistic statistics[7];
    bool is_radv;
    const char *(*find_fault)(const entry *e); // NULL: it only has to compile
} compiler;

typedef struct table {
    const compiler *compiler;
    gpu_adapter adapter; // whose tuning and shared memory decide the pipelines
    const char *words;
    bool has_matrix; // of the schedule that is being read
    entry entries[MOST_PIPELINES];
    int n_entries;
} table;

// ---- Which pipelines there are

static bool multiplies_tiles(const gpu_variant *v) {
    return v->shader == SHADER_gemm || v->shader == SHADER_attend;
}

static void name_entry(entry *e) {
#define SHADER_NAME(name) #name,
    static const char *shaders[] = {GPU_PLAIN_SHADERS(SHADER_NAME) GPU_TILE_SHADERS(SHADER_NAME)};
    static const char *modes[] = {"store",  "add",     "expand", "partials",
                                  "halves", "squares", "by mean"};
    const gpu_variant *v = &e->variant;
    int n = sprintf(e->name, "%s%s", shaders[v->shader],
                    multiplies_tiles(v) && !e->has_matrix ? " (no matrix)" : "");
    for (int i = 0; i < GPU_MAX_FORMATS && v->formats[i] != GPU_NO_FORMAT; i++)
        n += sprintf(e->name + n, " %s", format_find(v->formats[i])->name);
    n += sprintf(e->name + n, ", %s %ux%u size %u norm %u gate %u", modes[v->mode], v->tokens,
                 v->outputs, v->size, v->norm, v->gate);
    if (v->n_heads) sprintf(e->name + n, " heads %u/%u", v->n_heads, v->n_kv_heads);
}

static void collect(void *user, const gpu_dispatch *d) {
    table *t = user;
    entry e = {.variant = d->variant, .has_matrix = t->has_matrix && multiplies_tiles(&d->variant)};
    name_entry(&e);
    for (const entry *old = t->entries; old < t->entries + t->n_entries; old++)
        if (!strcmp(old->name, e.name) &&
            !memcmp((const uint8_t *)&old->variant, (const uint8_t *)&e.variant, sizeof e.variant))
            return;
    if (t->n_entries == MOST_PIPELINES) abort();
    if (!t->words || strstr(e.name, t->words)) t->entries[t->n_entries++] = e;
}

static void collect_shape(table *t, const synthetic_shape *shape, int n_counts) {
    static const int row_counts[N_ROW_COUNTS] = {8, 2048, 1, 24, 48, 2, 4};
    paper_gpu *g = paper_gpu_new(shape, 32768, 2048);
    g->adapter = t->adapter;
    for (int i = 0; i < 2 * n_counts; i++) {
        gpu_pass pass = {.n_rows = row_counts[i / 2], .n_spans = 1, .depth = 32768};
        pass.n_outputs = pass.n_rows > GPU_LM_HEAD_ROWS ? 1 : pass.n_rows;
        t->has_matrix = i % 2;
        paper_gpu_run(g, t->has_matrix, pass, collect, t);
    }
    paper_gpu_free(g);
}

// Each model in its own mix of formats, then a routed and a dense one in each format alone. The
// spread has two mixes, at the row counts that take the most registers.
static void collect_all(table *t) {
#define FORMAT_OF(name, ...) FORMAT_##name,
    static const format_id formats[] = {ALL_FORMATS(FORMAT_OF)};
    for (int model = 0; model < N_REAL_SHAPES; model++) {
        synthetic_shape shape = *real_shapes[model];
        bool is_swept = model == QWEN_35B_A3B || model == LLAMA_8B;
        if (check_full() || is_swept) collect_shape(t, &shape, check_full() ? N_ROW_COUNTS : 3);
        for (int i = 0; i < COUNT_OF(formats) && is_swept && check_full(); i++) {
            shape.formats[0].part = "";
            shape.formats[0].id = formats[i];
            collect_shape(t, &shape, 3);
        }
    }
}

// ---- What the driver makes of them

static uint64_t count_words(const char *code, const char *word) {
    uint64_t n = 0;
    for (; (code = strstr(code, word)); code++) n++;
    return n;
}

#define FIND(v, name) ((PFN_##name)(v)->find((v)->instance, #name))

static bool read_statistics(const driver *v, const VkPipelineExecutableInfoKHR *info,
                            const compiler *c, entry *e) {
    VkPipelineExecutableStatisticKHR all[64];
    uint32_t n = COUNT_OF(all);
    for (uint32_t i = 0; i < n; i++)
        all[i] = (VkPipelineExecutableStatisticKHR){
            .sType = VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_STATISTIC_KHR};
    if (FIND(v, vkGetPipelineExecutableStatisticsKHR)(v->handle, info, &n, all)) return false;
    for (const statistic *wanted = c->statistics; wanted->name; wanted++) {
        uint32_t i = 0;
        while (i < n && strcmp(all[i].name, wanted->name) != 0) i++;
        if (i == n) return false;
        e->figures[wanted->figure] += all[i].value.u64;
    }
    return true;
}

// The last form of the code is its assembly. Its instructions go by their older names where the
// driver has no disassembler for the chip.
static bool read_code(const driver *v, const VkPipelineExecutableInfoKHR *info, entry *e) {
    enum { CODE_BYTES = 16 << 20 };
    VkPipelineExecutableInternalRepresentationKHR forms[3];
    uint32_t n = COUNT_OF(forms);
    char *code = check_alloc(CODE_BYTES, 1);
    for (uint32_t i = 0; i < n; i++)
        forms[i] = (VkPipelineExecutableInternalRepresentationKHR){
            VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_INTERNAL_REPRESENTATION_KHR,
            .dataSize = CODE_BYTES, .pData = code};
    bool ok =
        !FIND(v, vkGetPipelineExecutableInternalRepresentationsKHR)(v->handle, info, &n, forms);
    e->figures[LOADS] =
        count_words(code, "global_load_b128") + count_words(code, "global_load_dwordx4");
    e->figures[DOTS] = count_words(code, "v_dot4");
    e->figures[MATRICES] = count_words(code, "v_wmma");
    ok = ok && strstr(code, "s_endpgm");
    free(code);
    return ok;
}

static bool compile(table *t, bool has_matrix, infer_error *err) {
    gpu_adapter adapter;
    driver v = {.keeps_statistics = true};
    arena a = {0};
    bool ok = gpu_find(&adapter, has_matrix ? "vulkan" : "vulkan:no-matrix", &(logger){0}, err) &&
              driver_open(&v, err) && driver_start(&v, &adapter, err);
    for (entry *e = t->entries; ok && e < t->entries + t->n_entries; e++) {
        if (e->has_matrix != has_matrix) continue;
        const VkPipelineExecutableInfoKHR info = {
            VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_INFO_KHR, NULL,
            driver_find_pipeline(&v, &e->variant, &a, err), 0};
        ok = info.pipeline &&
             ((read_statistics(&v, &info, t->compiler, e) &&
               (!t->compiler->is_radv || read_code(&v, &info, e))) ||
              FAIL(err, INFER_ERROR_UNSUPPORTED, "%s does not describe its code as expected",
                   adapter.description));
    }
    driver_close(&v);
    arena_free(&a);
    return ok;
}

// ---- The verdict

static bool gpu_is_matvec(gpu_shader shader) {
    return shader == SHADER_matvec || shader == SHADER_experts || shader == SHADER_combine;
}

static const char *find_radv_fault(const entry *e) {
    bool is_quantized = false;
    for (int i = 0; i < GPU_MAX_FORMATS && e->variant.formats[i] != GPU_NO_FORMAT; i++)
        is_quantized |= format_find(e->variant.formats[i])->code_bits > 0;
    bool is_matvec = gpu_is_matvec(e->variant.shader);
    if (e->figures[SPILLS]) return "spills";
    if (e->figures[SCRATCH]) return "uses scratch";
    if (is_matvec && !e->figures[LOADS]) return "has no 128-bit load";
    if (is_matvec && is_quantized && !e->figures[DOTS]) return "has no v_dot4";
    return e->has_matrix && !e->figures[MATRICES] ? "has no v_wmma" : NULL;
}

// The large tiles of GEMM and attention do not fit Intel's registers.
static const char *find_anv_fault(const entry *e) {
    return gpu_is_matvec(e->variant.shader) && e->figures[SPILLS] ? "spills" : NULL;
}

static const compiler compilers[] = {
    {"RADV",
     {{"VGPRs", REGISTERS},
      {"LDS size", SHARED},
      {"Instructions", INSTRUCTIONS},
      {"Spilled VGPRs", SPILLS},
      {"Spilled SGPRs", SPILLS},
      {"Scratch size", SCRATCH}},
     true,
     find_radv_fault},
    {"Intel",
     {{"Max live registers", REGISTERS},
      {"Workgroup Memory Size", SHARED},
      {"Instructions", INSTRUCTIONS},
      {"Spills", SPILLS},
      {"Scratch Memory Size", SCRATCH}},
     false,
     find_anv_fault},
    {"NVK",
     {{"Number of GPRs", REGISTERS},
      {"Instruction count", INSTRUCTIONS},
      {"Spills to memory", SPILLS},
      {"SLM size", SCRATCH}},
     false,
     NULL},
};

static bool find_compiler(table *t, const gpu_adapter *adapter, infer_error *err) {
    for (int i = 0; i < COUNT_OF(compilers); i++)
        if (strstr(adapter->description, compilers[i].mark)) t->compiler = &compilers[i];
    if (!t->compiler)
        return FAIL(err, INFER_ERROR_UNSUPPORTED, "%s has no known driver", adapter->description);
    return adapter->has_matrix || !t->compiler->is_radv ||
           FAIL(err, INFER_ERROR_UNSUPPORTED, "%s has no matrix units", adapter->description);
}

static void drop_matrix_entries(table *t) {
    int n_kept = 0;
    for (int i = 0; i < t->n_entries; i++)
        if (!t->entries[i].has_matrix) t->entries[n_kept++] = t->entries[i];
    t->n_entries = n_kept;
}

static bool gives_figure(const compiler *c, int figure) {
    for (const statistic *s = c->statistics; s->name; s++)
        if (s->figure == figure) return true;
    return figure >= LOADS && c->is_radv;
}

static void print_table(const table *t) {
    static const char *headings[N_FIGURES] = {"regs",    "shared",  "instrs", "spills",
                                              "scratch", "load128", "v_dot4", "v_wmma"};
    int width = t->words ? 80 : 28;
    printf("%-*s   count", width, "shader");
    for (int i = 0; i < N_FIGURES; i++)
        if (gives_figure(t->compiler, i)) printf(" %7s", headings[i]);
    putchar('\n');
    for (const entry *e = t->entries, *end = e + t->n_entries; e < end;) {
        entry worst = *e;
        size_t size = t->words ? strlen(e->name) : strcspn(e->name, ",");
        int n = 0;
        for (; e < end && strncmp(e->name, worst.name, size + 1) == 0; e++, n++)
            for (int i = 0; i < N_FIGURES; i++)
                worst.figures[i] = (i < LOADS ? max_u64 : min_u64)(worst.figures[i], e->figures[i]);
        printf("%-*.*s %7d", width, (int)size, worst.name, n);
        for (int i = 0; i < N_FIGURES; i++)
            if (gives_figure(t->compiler, i)) printf(" %7d", (int)worst.figures[i]);
        putchar('\n');
    }
}

static int by_name(const void *a, const void *b) {
    return strcmp(((const entry *)a)->name, ((const entry *)b)->name);
}

int main(int argc, char **argv) {
    static table t;
    infer_error err;
    t.words = argc > 1 && *argv[1] ? argv[1] : NULL;
    bool ok =
        gpu_find(&t.adapter, "vulkan", &(logger){0}, &err) && find_compiler(&t, &t.adapter, &err);
    if (ok) collect_all(&t);
    qsort(t.entries, (size_t)t.n_entries, sizeof *t.entries, by_name);
    if (!t.adapter.has_matrix) drop_matrix_entries(&t);
    if (!ok || !compile(&t, false, &err) || !compile(&t, true, &err)) {
        printf("FAILED: %s\n", err.message);
        return 1;
    }
    printf("%s: %d pipelines\n", t.adapter.description, t.n_entries);
    print_table(&t);
    int n_faults = 0;
    for (const entry *e = t.entries; e < t.entries + t.n_entries; e++) {
        const char *fault = t.compiler->find_fault ? t.compiler->find_fault(e) : NULL;
        if (fault) printf("FAILED: %s: %s\n", e->name, fault);
        n_faults += fault != NULL;
    }
    return n_faults > 0 || t.n_entries == 0;
}

#else

int main(void) {
    puts("FAILED: this build has no Vulkan");
    return 1;
}

#endif
