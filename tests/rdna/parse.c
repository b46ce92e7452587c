// parse.c: reads a line of LLVM's assembly, such as
//   v_add_f32_e64_dpp v1, -|v2|, s3 clamp row_shr:1 row_mask:0xf bank_mask:0xf
#include "decode.h"
#include "report.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

static bool is(const char *word, const char *name) { return strcmp(word, name) == 0; }

// Cuts the next word from the line. Brackets may hold spaces and commas. Returns NULL at the end.
static char *next_word(char **line) {
    char *word = *line + strspn(*line, " ,\t"), *end = word;
    for (int depth = 0; *end && (depth > 0 || !strchr(" ,\t", *end)); end++)
        depth += (*end == '[' || *end == '(') - (*end == ']' || *end == ')');
    *line = *end ? end + 1 : end;
    *end = '\0';
    return *word ? word : NULL;
}

static void blank_comments(char *line) {
    for (char *start, *end; (start = strstr(line, "/*")) && (end = strstr(start, "*/"));)
        memset(start, ' ', (size_t)(end + 2 - start));
}

// Drops the parts of a name that tell its encoding.
static void parse_name(instruction *in, char *word) {
    static const char *const encodings[] = {"_dpp", "_e32", "_e64"};
    for (size_t i = 0; i < LENGTH_OF(encodings); i++) {
        char *suffix = strstr(word, encodings[i]);
        if (suffix) *suffix = '\0';
    }
    if (starts_with(word, "v_dual_"))
        snprintf(in->name, sizeof in->name, "v_%s", word + strlen("v_dual_"));
    else
        snprintf(in->name, sizeof in->name, "%s", word);
}

// ---- Operands

static bool parse_special(operand *o, const char *word) {
    static const struct {
        const char *name;
        operand_kind kind;
        uint16_t index;
        uint8_t n_words;
    } specials[] = {
        {"vcc", SGPR, VCC, 2},   {"vcc_lo", SGPR, VCC, 1},   {"vcc_hi", SGPR, VCC + 1, 1},
        {"exec", SGPR, EXEC, 2}, {"exec_lo", SGPR, EXEC, 1}, {"exec_hi", SGPR, EXEC + 1, 1},
        {"m0", SGPR, M0, 1},     {"src_scc", SCC, 0, 1},     {"null", CONSTANT, DISCARDED, 1},
        {"off", OFF, 0, 0},
    };
    for (size_t i = 0; i < LENGTH_OF(specials); i++) {
        if (!is(word, specials[i].name)) continue;
        o->kind = specials[i].kind;
        o->index = specials[i].index;
        o->n_words = specials[i].n_words;
        return true;
    }
    return false;
}

// Reads s3, v3, v3.h or v[4:7].
static bool parse_register(operand *o, const char *word) {
    if ((word[0] != 's' && word[0] != 'v') || (word[1] != '[' && !isdigit(word[1]))) return false;
    char *end;
    long first = strtol(word + 1 + (word[1] == '['), &end, 10);
    long last = *end == ':' ? strtol(end + 1, NULL, 10) : first;
    o->kind = word[0] == 's' ? SGPR : VGPR;
    o->index = (uint16_t)first;
    o->n_words = (uint8_t)(last - first + 1);
    o->is_high = is(end, ".h");
    return true;
}

static bool parse_constant(operand *o, const char *word) {
    if (!isdigit(word[word[0] == '-'])) return false;
    o->is_float = strchr(word, '.') != NULL;
    o->value = o->is_float ? bits_of(strtof(word, NULL)) : strtoull(word, NULL, 0);
    return true;
}

static bool parse_operand(operand *o, char *word) {
    *o = (operand){.kind = CONSTANT, .n_words = 1};
    if (starts_with(word, "neg(")) {
        o->negated = true;
        word += strlen("neg(");
        word[strcspn(word, ")")] = '\0';
    } else if (word[0] == '-' && !isdigit(word[1])) {
        o->negated = true;
        word++;
    }
    if (word[0] == '|') {
        o->absolute = true;
        word++;
        word[strcspn(word, "|")] = '\0';
    }
    return parse_special(o, word) || parse_register(o, word) || parse_constant(o, word);
}

// ---- Modifiers

enum { NO_LANE = -1, NOT_A_PATTERN = -2 };

// Returns the lane of a row that `lane` reads. A list has one digit for each item: [1,0,3,2].
static int find_source_lane(const char *key, const char *value, int lane) {
    int n = (int)strtol(value, NULL, 0);
    if (is(key, "quad_perm")) return lane / 4 * 4 + value[1 + 2 * (lane % 4)] - '0';
    if (is(key, "dpp8")) return lane / 8 * 8 + value[1 + 2 * (lane % 8)] - '0';
    if (is(key, "row_shl")) return lane + n < ROW_LANES ? lane + n : NO_LANE;
    if (is(key, "row_shr")) return lane >= n ? lane - n : NO_LANE;
    if (is(key, "row_ror")) return (lane + ROW_LANES - n) % ROW_LANES;
    if (is(key, "row_mirror")) return lane ^ 15;
    if (is(key, "row_half_mirror")) return lane ^ 7;
    if (is(key, "row_xmask")) return lane ^ n;
    return is(key, "row_share") ? n : NOT_A_PATTERN;
}

static bool parse_dpp(dpp *d, const char *key, const char *value) {
    if (find_source_lane(key, value, 0) == NOT_A_PATTERN) return false;
    *d = (dpp){.is_used = true, .reads_zero = is(key, "dpp8"), .rows = 15, .banks = 15};
    for (int lane = 0; lane < ROW_LANES; lane++)
        d->from[lane] = (int8_t)find_source_lane(key, value, lane);
    return true;
}

// Cache policies change no result. The families read the others from the encoding, since LLVM
// leaves out their defaults.
static bool is_ignored(const char *key) {
    static const char *const keys[] = {"glc",    "slc",       "dlc",    "offen",
                                       "op_sel", "op_sel_hi", "neg_lo", "neg_hi"};
    for (size_t i = 0; i < LENGTH_OF(keys); i++)
        if (is(key, keys[i])) return true;
    return false;
}

static void parse_modifier(instruction *in, char *key) {
    char *value = key + strcspn(key, ":");
    if (*value) *value++ = '\0';
    int32_t n = (int32_t)strtol(value, NULL, 0);
    if (is(key, "offset") || is(key, "offset0"))
        in->offsets[0] = n;
    else if (is(key, "offset1"))
        in->offsets[1] = n;
    else if (is(key, "clamp"))
        in->clamps = true;
    else if (is(key, "mul"))
        in->scale = (float)n;
    else if (is(key, "div"))
        in->scale = 1 / (float)n;
    else if (is(key, "row_mask"))
        in->dpp.rows = (uint8_t)n;
    else if (is(key, "bank_mask"))
        in->dpp.banks = (uint8_t)n;
    else if (is(key, "bound_ctrl"))
        in->dpp.reads_zero = true;
    else if (is(key, "fi"))
        in->dpp.reads_inactive = n;
    else if (!is_ignored(key) && !parse_dpp(&in->dpp, key, value))
        fatal("unknown instruction modifier %s: %s", key, in->text);
}

void parse(instruction *in, char *line) {
    blank_comments(line);
    char *word = next_word(&line);
    if (!word) fatal("unknown instruction %08x", in->words[0]);
    parse_name(in, word);
    // The SOPP encoding, of branches and waits, has only a 16-bit constant, in many notations.
    if (in->words[0] >> 23 == 0x17f) return;
    while ((word = next_word(&line))) {
        operand o;
        if (!parse_operand(&o, word))
            parse_modifier(in, word);
        else if (in->n_operands < MOST_OPERANDS)
            in->operands[in->n_operands++] = o;
        else
            fatal("unknown instruction, with too many operands: %s", in->text);
    }
}
