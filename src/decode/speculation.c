// speculation.c: chooses a drafter and a length for each step, to get the most tokens a second.
#include "engine/engine.h"

// ---- Lookup: what followed the longest earlier occurrence of the history's end

enum { LOOKUP_MAX_MATCH = 1 << (SPECULATION_CASES - 1), LOOKUP_GOOD_MATCH = 4 };

static bool lookup_propose(infer_session *s, guess *g, int n, infer_error *err) {
    const infer_token *t = s->tokens;
    int end = s->n_tokens, found = 0;
    (void)err;
    for (int at = end - 1; at > 0 && g->n_matched < LOOKUP_MAX_MATCH; at--) {
        int length = 0;
        while (length < min_int(at, LOOKUP_MAX_MATCH) && t[at - 1 - length] == t[end - 1 - length])
            length++;
        if (length <= g->n_matched) continue;
        g->n_matched = length;
        found = at;
    }
    for (; found > 0 && g->n < n; g->n++) g->tokens[g->n] = t[found + g->n % (end - found)];
    return true;
}

bool speculation_open(infer_model *m, bool may_use_weights, infer_error *err) {
    static const char names[][8] = {"auto",   "mtp",   "draft",
                                    "dflash", "ngram", "none"}; // by draft_kind
    static const char lists[][16] = {"ngram", "ngram, mtp", "ngram, draft", "ngram, dflash"};
    enum { AUTO, NGRAM = DRAFT_DFLASH + 1, NONE };
    const infer_model_options *o = &m->options;
    int type = AUTO;
    while (o->speculation && type <= NONE && strcmp(o->speculation, names[type]) != 0) type++;
    if (type > NONE)
        return FAIL(err, INFER_ERROR_ARGUMENT,
                    "speculation '%.40s' is not one of auto, none, ngram, mtp, draft, dflash",
                    o->speculation);
    m->speculation = (speculation){0};
    m->net.draft_inputs = (network_draft_inputs){.n_tentative = type == NONE ? 0 : INFER_MAX_DRAFT};
    if (type < NGRAM && may_use_weights && !drafter_open(m, (draft_kind)type, err)) return false;
    drafter *d = m->speculation.drafters;
    draft_kind kind = m->drafter ? m->drafter->net.draft.kind : DRAFT_NONE;
    if (type == AUTO || type == NGRAM)
        d[DRAFTER_LOOKUP] = (drafter){lookup_propose, .n_most = INFER_MAX_DRAFT};
    if (m->drafter)
        d[DRAFTER_NETWORK] = (drafter){drafter_propose, m->drafter->net.draft.n_most,
                                       .is_one_pass = kind == DRAFT_DFLASH};
    m->info.drafters = type == AUTO ? lists[kind] : type == NONE ? "" : names[type];
    return true;
}

// ---- How often guesses are right

// Lookup's cases are by the length of its match, and a network's by how far ahead it guesses.
static int speculation_case(const acceptance_stats *t, int source, int index) {
    int n_matched = t->guesses[source].n_matched + index;
    int wanted = source == DRAFTER_LOOKUP ? ilogb(max_int(n_matched, 1)) : index;
    return min_int(wanted, SPECULATION_CASES - 1);
}

// That guess `index` is right if those before it were. A few counts are taken as given.
static double speculation_chance(const acceptance_stats *t, int source, int index) {
    static const double of_lookup[SPECULATION_CASES] = {0.1, 0.25, 0.5, 0.7, 0.85, 0.9};
    int i = speculation_case(t, source, index);
    double given = source == DRAFTER_LOOKUP ? of_lookup[i]
                   : i > 0                  ? speculation_chance(t, source, i - 1)
                                            : 0.7;
    return (t->counts[source][i].right + 2 * given) / (t->counts[source][i].all + 2);
}

void speculation_score(acceptance_stats *t, infer_token token) {
    const float kept = 0.96F; // so the last 25 or so count
    for (int source = 0; source < N_DRAFTERS; source++) {
        guess *g = &t->guesses[source];
        if (g->n_right >= g->n) continue;
        int i = speculation_case(t, source, g->n_right);
        bool is_right = g->tokens[g->n_right++] == token;
        t->counts[source][i].right = kept * t->counts[source][i].right + (float)is_right;
        t->counts[source][i].all = kept * t->counts[source][i].all + 1;
        if (!is_right) g->n = 0;
        if (is_right && source == DRAFTER_NETWORK) t->was_right = true;
    }
}

// ---- What steps cost

// In steps of one row. More rows touch more experts.
static double speculation_expected_cost(const infer_model *m, int n_rows) {
    return 1 + (m->net.is_routed ? 0.22 : 0.08) * (n_rows - 1);
}

// A size that has not been timed goes by the largest below it that has.
static double speculation_cost(const infer_model *m, int n_rows) {
    const speculation *sp = &m->speculation;
    int timed = min_int(n_rows, SPECULATION_MAX_ROWS);
    while (timed > 0 && sp->factors[timed] == 0) timed--;
    return speculation_expected_cost(m, n_rows) * (timed > 0 ? sp->factors[timed] : 1);
}

static double speculation_ratio(double measured, double expected) {
    return fmin(fmax(measured / expected, 0.4), 2.5);
}

// The first step of a size may compile shaders, so it does not count. A size in constant use tells
// how all of them drift, as with a longer context. One that is rare tells of itself.
void speculation_time(infer_model *m, int n_rows, double seconds) {
    speculation *sp = &m->speculation;
    if (n_rows > SPECULATION_MAX_ROWS || seconds <= 0) return;
    double cost = speculation_cost(m, n_rows), *factor = &sp->factors[n_rows];
    unsigned last = sp->timed_at[n_rows];
    double rarity = *factor == 0 ? 1 : fmin((sp->n_rounds - last) / 16.0, 0.5);
    sp->timed_at[n_rows] = sp->n_rounds;
    if (last == 0) return;
    if (sp->seconds == 0) sp->seconds = seconds / cost;
    double ratio = speculation_ratio(seconds, sp->seconds * cost);
    *factor = cost / speculation_expected_cost(m, n_rows) * pow(ratio, rarity);
    sp->seconds *= pow(ratio, fmax(0.25 - rarity / 2, 0));
}

static double speculation_draft_cost(const speculation *sp, int source, int n) {
    const drafter *d = &sp->drafters[source];
    if (source == DRAFTER_LOOKUP || n == 0) return 0;
    return (d->seconds > 0 && sp->seconds > 0 ? d->seconds / sp->seconds : 0.15) *
           (d->is_one_pass ? 1 + 0.1 * n : n);
}

static bool speculation_propose(infer_session *s, int source, int n, infer_error *err) {
    speculation *sp = &s->model->speculation;
    drafter *d = &sp->drafters[source];
    double start = thread_seconds(), expected = speculation_draft_cost(sp, source, n) * sp->seconds;
    if (!d->propose(s, &s->record.guesses[source], n, err)) return false;
    if (expected == 0) return true;
    double trust = d->seconds > 0 ? 0.2 : 1;
    if (d->seconds == 0) d->seconds = 0.15 * sp->seconds;
    d->seconds *= pow(speculation_ratio(thread_seconds() - start, expected), trust);
    return true;
}

// ---- Choosing

// A step as far as it is planned.
typedef struct speculation_round {
    int n_rows;
    double n_tokens, draft_cost; // that are expected of it; in steps of one row
    int source, n_draft;         // of the last session
} speculation_round;

static int speculation_most(const infer_session *s, int source, int room) {
    const drafter *d = &s->model->speculation.drafters[source];
    return min_int(source == DRAFTER_LOOKUP ? s->record.guesses[source].n : d->n_most, room);
}

static speculation_round speculation_best(const infer_session *s, speculation_round before,
                                          int room) {
    const infer_model *m = s->model;
    speculation_round best = before;
    double best_rate = before.n_tokens / (speculation_cost(m, before.n_rows) + before.draft_cost);
    best.n_draft = 0;
    best.source =
        m->speculation.drafters[DRAFTER_NETWORK].propose ? DRAFTER_NETWORK : DRAFTER_LOOKUP;
    for (int source = 0; source < N_DRAFTERS; source++) {
        double chance = 1, n_tokens = before.n_tokens;
        for (int n = 1; n <= speculation_most(s, source, room); n++) {
            n_tokens += chance *= speculation_chance(&s->record, source, n - 1);
            speculation_round r = {
                before.n_rows + n, n_tokens,
                before.draft_cost + speculation_draft_cost(&m->speculation, source, n), source, n};
            double rate = n_tokens / (speculation_cost(m, r.n_rows) + r.draft_cost);
            if (rate <= best_rate) continue;
            best = r;
            best_rate = rate;
        }
    }
    return best;
}

// A few steps are plain, or have a draft that is one longer or shorter, lest a wrong figure stand.
static int speculation_vary(const infer_session *s, speculation_round r) {
    unsigned turn = s->model->speculation.n_rounds;
    if (turn <= 3 || turn % 64 == 8) return 0;
    if (turn % 32 == 15 && r.n_draft > 1) return r.n_draft - 1;
    return r.n_draft +
           (turn % 32 == 31 && speculation_chance(&s->record, r.source, r.n_draft) > 0.5);
}

static bool speculation_draft(infer_session *s, speculation_round *r, int room, infer_error *err) {
    const speculation *sp = &s->model->speculation;
    acceptance_stats *t = &s->record;
    const int fixed = s->model->options.n_draft;
    bool has_network = sp->drafters[DRAFTER_NETWORK].propose != NULL;
    memset(t->guesses, 0, sizeof t->guesses);
    if (sp->drafters[DRAFTER_LOOKUP].propose &&
        !speculation_propose(s, DRAFTER_LOOKUP, INFER_MAX_DRAFT, err))
        return false;
    if (fixed)
        r->source = has_network && t->guesses[DRAFTER_LOOKUP].n_matched < LOOKUP_GOOD_MATCH
                        ? DRAFTER_NETWORK
                        : DRAFTER_LOOKUP;
    else
        *r = speculation_best(s, *r, room);
    int n = min_int(fixed ? fixed : speculation_vary(s, *r), speculation_most(s, r->source, room));

    // A network that does not pay still guesses one token, for a hundredth of the time. While it is
    // right it guesses again at once, unless even that would not pay.
    double cost = speculation_draft_cost(sp, DRAFTER_NETWORK, 1);
    bool is_due =
        n == 0 && room > 0 && has_network &&
        (++t->n_idle > 100 * cost || (t->was_right && cost + speculation_cost(s->model, 2) <
                                                          1.6 * speculation_cost(s->model, 1)));
    if (is_due || (n > 0 && r->source == DRAFTER_NETWORK)) {
        t->n_idle = t->was_right = 0;
        if (!speculation_propose(s, DRAFTER_NETWORK, max_int(n, 1), err)) return false;
    }
    s->request.n_draft = min_int(n, t->guesses[r->source].n);
    memcpy(s->tokens + s->n_tokens, t->guesses[r->source].tokens,
           (size_t)s->request.n_draft * sizeof *s->tokens);
    return true;
}

// A step must start just before a snapshot's place, since that leaves recurrent state there.
static int speculation_room(const infer_session *s) {
    int n = reuse_rows_to_snapshot(s, INFER_MAX_DRAFT + 2);
    return min_int(n == 1 ? INFER_MAX_DRAFT : n - 2, s->n_ctx - s->n_tokens);
}

bool speculation_plan(infer_session *first, int n_rows, infer_error *err) {
    infer_model *m = first->model;
    speculation_round r = {.n_rows = n_rows};
    for (const infer_session *s = first; s; s = s->request.next)
        r.n_tokens += session_is_generating(s);
    int room = m->info.n_batch - (int)r.n_tokens;
    m->speculation.n_rounds++;
    for (infer_session *s = first; s && room > 0; room -= s->request.n_draft, s = s->request.next)
        if (session_is_generating(s) &&
            !speculation_draft(s, &r, min_int(room, speculation_room(s)), err))
            return false;
    return true;
}
