// tensor_rules.c: tries the rules on the names that tensors have in GGUF files.
#include "cli/tensor_rules.h"

#include "chat/grammar/dfa.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

enum { MAX_LAYERS = 256, N_MATRICES = 3 };
typedef enum place { UNPLACED, ON_CPU, ON_GPU } place;

// llama.cpp's patterns are ECMAScript's and match anywhere in a name, as those of JSON schemas do.
static text_dfa *compile(const char *pattern, size_t size, infer_error *error) {
    nfa automaton = {0};
    dfa_costs costs = {0};
    text_dfa *regex = NULL;
    if (size && regex_compile(&automaton, pattern, size, NULL, NULL, NULL))
        regex = dfa_new(&automaton, 0, INT_MAX, &costs, NULL, NULL);
    nfa_free(&automaton);
    if (!regex)
        failure_set(error, INFER_ERROR_ARGUMENT,
                    "-ot cannot read the pattern '%.*s'; --n-cpu-moe N needs none", (int)size,
                    pattern);
    return regex;
}

static bool matches_name(const text_dfa *regex, const char *name) {
    int state = 0;
    for (const char *c = name; *c; c++) {
        int class_index = 0;
        while (regex->class_starts[class_index + 1] <= (uint32_t)*c) class_index++;
        state = dfa_move(regex, state, class_index);
    }
    return dfa_accepts(regex, state, (int)strlen(name));
}

static bool matches(const text_dfa *regex, int layer, const char *tensor) {
    char name[64];
    snprintf(name, sizeof name, "blk.%d.%s.weight", layer, tensor);
    return matches_name(regex, name);
}

// Places the experts that no earlier rule has. Returns whether infer can follow this rule.
static bool follow(const text_dfa *regex, place target, place places[MAX_LAYERS][N_MATRICES]) {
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
    const bool is_embedding = matches_name(regex, "token_embd.weight") ||
                              matches_name(regex, "per_layer_token_embd.weight");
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
        text_dfa *regex = compile(rule, (size_t)(equals - rule), error);
        if (!regex) return false;
        const bool is_on_cpu = strncasecmp(equals, "=CPU", 4) == 0;
        const bool is_followed = follow(regex, is_on_cpu ? ON_CPU : ON_GPU, places);
        heap_free(NULL, regex);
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

bool tensor_rules_check(const char *rules, infer_error *error) {
    int n_cpu_moe;
    return !rules || tensor_rules_count(rules, 0, &n_cpu_moe, error);
}
