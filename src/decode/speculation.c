// speculation.c: chooses a drafter and a draft length for each step, to get the most tokens a
// second. Costs are counted in steps of one row.
#include "decode/drafters.h"

// With a fixed draft length, lookup is preferred to the draft network from a match this long.
enum { SPECULATION_GOOD_MATCH = 4 };

// What a pass of the draft network is taken to cost until it has been timed.
#define SPECULATION_PASS_COST 0.15

// ---- The options

typedef struct speculation_type {
    char name[8];
    bool uses_lookup, uses_network;
    draft_kind kind; // of the network; DRAFT_NONE: whichever there is
} speculation_type;

static const speculation_type *speculation_find_type(const char *name, infer_error *err) {
    static const speculation_type types[] = {
        {"auto", true, true, DRAFT_NONE},    {"none", false, false, DRAFT_NONE},
        {"ngram", true, false, DRAFT_NONE},  {"mtp", false, true, DRAFT_MTP},
        {"draft", false, true, DRAFT_MODEL}, {"dflash", false, true, DRAFT_DFLASH},
    };
    for (int i = 0; i < COUNT_OF(types); i++)
        if (!name || strcmp(name, types[i].name) == 0) return &types[i];
    error_set(err, INFER_ERROR_ARGUMENT,
              "speculation '%.40s' is not one of auto, none, ngram, mtp, draft, dflash", name);
    return NULL;
}

bool speculator_open(speculator *sp, const infer_model_options *options, bool may_use_network,
                     network *target, const logger *log, arena *a, infer_error *err) {
    static const char with_lookup[][16] = {
        [DRAFT_NONE] = "ngram",
        [DRAFT_MTP] = "ngram, mtp",
        [DRAFT_MODEL] = "ngram, draft",
        [DRAFT_DFLASH] = "ngram, dflash",
    };
    *sp = (speculator){.names = "", .n_fixed = options->n_draft, .is_moe = target->is_routed};
    const speculation_type *type = speculation_find_type(options->speculation, err);
    if (!type) return false;
    const bool asks_for_network = type->kind || (type->uses_network && options->draft_path);
    if (asks_for_network && !WITH_DRAFT_NETWORKS)
        return FAIL_LEFT_OUT(err, "drafters with weights");
    bool drafts = type->uses_lookup || type->uses_network;
    target->draft_inputs = (network_draft_inputs){.n_tentative = drafts ? INFER_MAX_DRAFT : 0};
    if (WITH_DRAFT_NETWORKS && type->uses_network && may_use_network &&
        !draft_network_open(&sp->network, options, type->kind, target, log, a, err))
        return false;

    const draft_kind kind = sp->network ? sp->network->net.draft.kind : DRAFT_NONE;
    if (WITH_DRAFT_NETWORKS && sp->network) {
        sp->drafters[DRAFTER_NETWORK] = (drafter){.propose = drafting_propose,
                                                  .n_most = sp->network->net.draft.n_most,
                                                  .is_one_pass = kind == DRAFT_DFLASH};
        sp->names = type->name;
    }
    if (type->uses_lookup) {
        sp->drafters[DRAFTER_LOOKUP] =
            (drafter){.propose = lookup_propose, .n_most = INFER_MAX_DRAFT};
        sp->names = with_lookup[kind];
    }
    return true;
}

void speculator_close(speculator *sp) { draft_network_close(&sp->network); }

// ---- How often drafts are accepted

// Lookup's acceptance is counted by the logarithm of the length of its match, and the draft
// network's by how far ahead the token is.
static int speculation_case(const acceptance_stats *stats, int source, int index) {
    int n_matched = stats->drafts[source].n_matched + index;
    int wanted = source == DRAFTER_LOOKUP ? ilogb(max_int(n_matched, 1)) : index;
    return min_int(wanted, SPECULATION_CASES - 1);
}

// The chance that token `index` of a draft is accepted, if those before it were. A prior counts as
// two observations.
static double speculation_chance(const acceptance_stats *stats, int source, int index) {
    static const double lookup_priors[SPECULATION_CASES] = {0.1, 0.25, 0.5, 0.7, 0.85, 0.9};
    const int i = speculation_case(stats, source, index);
    double prior = 0.7;
    if (source == DRAFTER_LOOKUP)
        prior = lookup_priors[i];
    else if (i > 0)
        prior = speculation_chance(stats, source, i - 1);
    return (stats->counts[source][i].right + 2 * prior) / (stats->counts[source][i].all + 2);
}

void speculation_score(acceptance_stats *stats, infer_token token) {
    const float decay = 0.96F; // so the last 25 or so observations count
    for (int source = 0; source < N_DRAFTERS; source++) {
        token_draft *draft = &stats->drafts[source];
        if (draft->n_right >= draft->n) continue;
        const int i = speculation_case(stats, source, draft->n_right);
        const bool is_right = draft->tokens[draft->n_right] == token;
        stats->counts[source][i].right *= decay;
        stats->counts[source][i].all = decay * stats->counts[source][i].all + 1;
        if (!is_right) {
            draft->n = 0; // the rest followed a wrong token
            continue;
        }
        stats->counts[source][i].right += 1;
        draft->n_right++;
        if (source == DRAFTER_NETWORK) stats->was_right = true;
    }
}

// ---- What steps and drafts cost

// A further row costs more in an MoE model, since it reads further experts.
static double speculation_expected_cost(const speculator *sp, int n_rows) {
    return 1 + (sp->is_moe ? 0.22 : 0.08) * (n_rows - 1);
}

// A size that has not been timed takes the factor of the largest below it that has.
static double speculation_cost(const speculator *sp, int n_rows) {
    int timed = min_int(n_rows, SPECULATION_MAX_ROWS);
    while (timed > 0 && sp->factors[timed] == 0) timed--;
    return speculation_expected_cost(sp, n_rows) * (timed > 0 ? sp->factors[timed] : 1);
}

// The ratio is clamped, so that one disturbed timing cannot move an estimate far.
static double speculation_ratio(double measured, double expected) {
    return fmin(fmax(measured / expected, 0.4), 2.5);
}

// The first step of a size may compile shaders, so it does not count. A timing of a size that is in
// constant use mostly corrects `seconds`, which drifts for all sizes as the context grows. A timing
// of a rare size mostly corrects that size's own factor.
void speculation_time(speculator *sp, int n_rows, double seconds) {
    if (n_rows > SPECULATION_MAX_ROWS || seconds <= 0) return;
    const double cost = speculation_cost(sp, n_rows);
    const unsigned last = sp->timed_at[n_rows];
    const double rarity = sp->factors[n_rows] == 0 ? 1 : fmin((sp->n_steps - last) / 16.0, 0.5);
    sp->timed_at[n_rows] = sp->n_steps;
    if (last == 0) return;
    if (sp->seconds == 0) sp->seconds = seconds / cost;
    const double ratio = speculation_ratio(seconds, sp->seconds * cost);
    sp->factors[n_rows] = cost / speculation_expected_cost(sp, n_rows) * pow(ratio, rarity);
    sp->seconds *= pow(ratio, fmax(0.25 - rarity / 2, 0));
}

static double speculation_draft_cost(const speculator *sp, int source, int n) {
    const drafter *d = &sp->drafters[source];
    if (source == DRAFTER_LOOKUP || n == 0) return 0;
    bool is_timed = d->seconds > 0 && sp->seconds > 0;
    double pass = is_timed ? d->seconds / sp->seconds : SPECULATION_PASS_COST;
    return pass * (d->is_one_pass ? 1 + 0.1 * n : n);
}

// Runs a drafter, and times it.
static bool speculation_propose(speculator *sp, draft_session *ds, int n_tokens, int source, int n,
                                infer_error *err) {
    drafter *d = &sp->drafters[source];
    const double expected = speculation_draft_cost(sp, source, n) * sp->seconds;
    const double start = thread_seconds();
    if (!d->propose(sp->network, ds, n_tokens, &ds->stats.drafts[source], n, err)) return false;
    if (expected == 0) return true;
    const double trust = d->seconds > 0 ? 0.2 : 1;
    if (d->seconds == 0) d->seconds = SPECULATION_PASS_COST * sp->seconds;
    d->seconds *= pow(speculation_ratio(thread_seconds() - start, expected), trust);
    return true;
}

// ---- Choosing

typedef struct draft_choice {
    int source, n;
} draft_choice;

static bool speculation_has_network(const speculator *sp) {
    return WITH_DRAFT_NETWORKS && sp->drafters[DRAFTER_NETWORK].propose != NULL;
}

// Lookup has proposed already, since that costs nothing.
static int speculation_longest(const speculator *sp, const acceptance_stats *stats, int source) {
    return source == DRAFTER_LOOKUP ? stats->drafts[source].n : sp->drafters[source].n_most;
}

static double speculation_rate(const speculator *sp, speculation_step s) {
    return s.n_tokens / (speculation_cost(sp, s.n_rows) + s.draft_cost);
}

// The draft that gives the step its highest expected rate. It is added to the step.
static draft_choice speculation_choose(const speculator *sp, const acceptance_stats *stats,
                                       speculation_step *planned, int most) {
    const speculation_step before = *planned;
    draft_choice best = {speculation_has_network(sp) ? DRAFTER_NETWORK : DRAFTER_LOOKUP, 0};
    for (int source = 0; source < N_DRAFTERS; source++) {
        speculation_step with = before;
        double chance = 1;
        for (int n = 1; n <= min_int(speculation_longest(sp, stats, source), most); n++) {
            chance *= speculation_chance(stats, source, n - 1);
            with.n_rows++;
            with.n_tokens += chance;
            with.draft_cost = before.draft_cost + speculation_draft_cost(sp, source, n);
            if (speculation_rate(sp, with) <= speculation_rate(sp, *planned)) continue;
            *planned = with;
            best = (draft_choice){source, n};
        }
    }
    return best;
}

// A few steps have no draft, or one that is a token longer or shorter, so that those sizes are
// timed too and a wrong estimate does not stand.
static int speculation_explore(const speculator *sp, const acceptance_stats *stats,
                               draft_choice best) {
    if (sp->n_steps <= 3 || sp->n_steps % 64 == 8) return 0;
    if (sp->n_steps % 32 == 15 && best.n > 1) return best.n - 1;
    if (sp->n_steps % 32 == 31 && speculation_chance(stats, best.source, best.n) > 0.5)
        return best.n + 1;
    return best.n;
}

// A draft network that does not pay still proposes one token, unverified, for a hundredth of the
// time, so that its acceptance stays known. While it is right it proposes again at once, unless
// even a draft that is always right would not pay.
static bool speculation_should_test_network(const speculator *sp, acceptance_stats *stats) {
    const double cost = speculation_draft_cost(sp, DRAFTER_NETWORK, 1);
    stats->n_idle++;
    if (stats->n_idle > 100 * cost) return true;
    return stats->was_right && cost + speculation_cost(sp, 2) < 1.6 * speculation_cost(sp, 1);
}

speculation_step speculation_begin(speculator *sp, int n_rows, int n_decoding) {
    sp->n_steps++;
    return (speculation_step){.n_rows = n_rows, .n_tokens = n_decoding};
}

int speculation_draft(speculator *sp, speculation_step *planned, draft_session *ds, int n_tokens,
                      infer_token *draft, int most, infer_error *err) {
    acceptance_stats *stats = &ds->stats;
    speculation_discard(stats);
    if (sp->drafters[DRAFTER_LOOKUP].propose &&
        !speculation_propose(sp, ds, n_tokens, DRAFTER_LOOKUP, INFER_MAX_DRAFT, err))
        return -1;

    draft_choice chosen = {DRAFTER_LOOKUP, sp->n_fixed};
    if (!sp->n_fixed) {
        chosen = speculation_choose(sp, stats, planned, most);
        chosen.n = speculation_explore(sp, stats, chosen);
    } else if (speculation_has_network(sp) &&
               stats->drafts[DRAFTER_LOOKUP].n_matched < SPECULATION_GOOD_MATCH) {
        chosen.source = DRAFTER_NETWORK;
    }
    chosen.n = min_int(chosen.n, min_int(speculation_longest(sp, stats, chosen.source), most));

    bool runs_network = chosen.n > 0 ? chosen.source == DRAFTER_NETWORK
                                     : most > 0 && speculation_has_network(sp) &&
                                           speculation_should_test_network(sp, stats);
    if (runs_network) {
        stats->n_idle = 0;
        stats->was_right = false;
        if (!speculation_propose(sp, ds, n_tokens, DRAFTER_NETWORK, max_int(chosen.n, 1), err))
            return -1;
    }
    const int n = min_int(chosen.n, stats->drafts[chosen.source].n);
    memcpy(draft, stats->drafts[chosen.source].tokens, (size_t)n * sizeof *draft);
    return n;
}

#undef SPECULATION_PASS_COST
