// tensor_rules.c: tries the rules on the names that tensors have in GGUF files.
#include "cli/tensor_rules.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>

#if __has_include(<regex.h>)
#include <regex.h>

enum { MAX_LAYERS = 256, N_MATRICES = 3 };
typedef enum place { UNPLACED, ON_CPU, ON_GPU } place;

// Compiles a pattern. llama.cpp's are ECMAScript's, of which POSIX lacks \d and (?: ).
static bool compile(regex_t *regex, const char *pattern, size_t size, infer_error *error) {
    buffer posix = {0};
    for (size_t i = 0; i < size; i++) {
        if (string_starts(pattern + i, "\\d")) {
            buffer_add_string(&posix, "[0-9]");
            i++;
        } else {
            buffer_add(&posix, pattern + i, 1);
            if (string_starts(pattern + i, "(?:")) i += 2;
        }
    }
    const bool ok = !posix.failed && size && !strstr(posix.data, "(?") &&
                    regcomp(regex, posix.data, REG_EXTENDED | REG_NOSUB) == 0;
    buffer_free(&posix);
    return ok || BAD_REQUEST(error, "-ot cannot read the pattern '%.*s'; --n-cpu-moe N needs none",
                             (int)size, pattern);
}

static bool matches(const regex_t *regex, int layer, const char *tensor) {
    char name[64];
    snprintf(name, sizeof name, "blk.%d.%s.weight", layer, tensor);
    return regexec(regex, name, 0, NULL, 0) == 0;
}

// Places the experts that no earlier rule has. Returns whether infer can follow this rule.
static bool follow(const regex_t *regex, place target, place places[MAX_LAYERS][N_MATRICES]) {
    static const char *const matrices[] = {"ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"};
    bool has_experts = false, has_attention = false;
    for (int layer = 0; layer < MAX_LAYERS; layer++) {
        has_attention |= matches(regex, layer, "attn_output");
        for (int i = 0; i < N_MATRICES; i++) {
            if (!matches(regex, layer, matrices[i])) continue;
            has_experts = true;
            if (places[layer][i] == UNPLACED) places[layer][i] = target;
        }
    }
    // An embedding leaves the GPU by itself if room is short.
    const bool is_embedding = regexec(regex, "token_embd.weight", 0, NULL, 0) == 0 ||
                              regexec(regex, "per_layer_token_embd.weight", 0, NULL, 0) == 0;
    return target == ON_GPU || (!has_attention && (has_experts || is_embedding));
}

bool tensor_rules_count(const char *rules, int n_layers, int *n_cpu_moe, infer_error *error) {
    place places[MAX_LAYERS][N_MATRICES] = {0};
    for (const char *rule = rules, *end; *rule; rule = end + (*end != 0)) {
        const char *equals = strchr(rule, '=');
        if (!equals) return BAD_REQUEST(error, "-ot takes REGEX=CPU, not '%s'", rule);
        end = equals + strcspn(equals, ",;");
        if (strncasecmp(equals, "=RPC", 4) == 0)
            return BAD_REQUEST(error, "-ot cannot place tensors on a worker; use -ts");
        regex_t regex;
        if (!compile(&regex, rule, (size_t)(equals - rule), error)) return false;
        const bool is_on_cpu = strncasecmp(equals, "=CPU", 4) == 0;
        const bool is_followed = follow(&regex, is_on_cpu ? ON_CPU : ON_GPU, places);
        regfree(&regex);
        if (!is_followed)
            return BAD_REQUEST(error,
                               "-ot %.*s is not supported: only experts can be kept on the CPU by "
                               "name; -ngl N keeps whole layers there",
                               (int)(end - rule), rule);
    }
    int n_matrices = 0;
    for (int layer = 0; layer < n_layers && layer < MAX_LAYERS; layer++)
        for (int i = 0; i < N_MATRICES; i++) n_matrices += places[layer][i] == ON_CPU;
    *n_cpu_moe = (n_matrices + N_MATRICES - 1) / N_MATRICES;
    return true;
}
#else
bool tensor_rules_count(const char *rules, int n_layers, int *n_cpu_moe, infer_error *error) {
    (void)rules, (void)n_layers, (void)n_cpu_moe;
    return BAD_REQUEST(error, "-ot needs regular expressions, which this system lacks; use "
                              "--cpu-moe or --n-cpu-moe N");
}
#endif

bool tensor_rules_check(const char *rules, infer_error *error) {
    int n_cpu_moe;
    return !rules || tensor_rules_count(rules, 0, &n_cpu_moe, error);
}
