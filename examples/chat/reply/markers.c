// markers.c: matches a pattern against text of which more may come.
#include "chat/reply/markers.h"

const char *marker_choice_end(const char *pattern) {
    for (int depth = 0;; pattern++) {
        bool closes = *pattern == ')' || *pattern == ']';
        if (!depth && (closes || *pattern == ';')) return pattern;
        depth += (*pattern == '(' || *pattern == '[') - closes;
    }
}

char marker_byte(char written) {
    if (written >= *MARKER_OPEN_ROUND && written <= *MARKER_CLOSE_SQUARE)
        return "()[]"[written - *MARKER_OPEN_ROUND];
    return (char)(written == '@' ? ';' : written);
}

static bool is_name_byte(char c) { return c && !is_one_of(c, "<>\"\n" MARKER_TOKEN); }

bool marker_is_name(const char *text, size_t size) {
    for (size_t i = 0; i < size; i++)
        if (!is_name_byte(text[i])) return false;
    return size > 0 && size <= MARKER_MAX_RUN;
}

bool marker_is_word(const char *text, size_t size) {
    for (size_t i = 0; i < size; i++) {
        bool is_letter = (text[i] | 0x20) >= 'a' && (text[i] | 0x20) <= 'z';
        if (!is_letter && !is_one_of(text[i], DIGITS "_-.")) return false;
    }
    return size > 0 && size <= MARKER_MAX_RUN;
}

static marker_verdict ran_out(const marker_scan *scan) {
    return scan->is_final ? MARKER_ABSENT : MARKER_UNDECIDED;
}

static marker_verdict match_choices(marker_scan *scan, const char *pattern, const char *at) {
    do {
        marker_verdict verdict = marker_match(scan, pattern + 1, at);
        if (verdict != MARKER_ABSENT) return verdict;
        pattern = marker_choice_end(pattern + 1);
    } while (*pattern == ';');
    return MARKER_ABSENT;
}

// Takes the shortest name after which the rest matches.
static marker_verdict match_name(marker_scan *scan, const char *rest, const char *name) {
    for (const char *at = name; at < name + MARKER_MAX_RUN;) {
        if (at == scan->end) return ran_out(scan);
        if (!is_name_byte(*at)) break;
        marker_scan named = *scan;
        named.name = name;
        named.name_size = (size_t)(++at - name);
        marker_verdict verdict = marker_match(&named, rest, at);
        if (verdict == MARKER_ABSENT) continue;
        *scan = named;
        return verdict;
    }
    return MARKER_ABSENT;
}

static marker_verdict match_same_name(marker_scan *scan, const char *rest, const char *at) {
    for (size_t i = 0; i < scan->name_size; i++) {
        if (at == scan->end) return ran_out(scan);
        if (*at++ != scan->name[i]) return MARKER_ABSENT;
    }
    return marker_match(scan, rest, at);
}

marker_verdict marker_match(marker_scan *scan, const char *pattern, const char *at) {
    for (; *pattern; pattern++) {
        switch (*pattern) {
        case '(':
        case '[': return match_choices(scan, pattern, at);
        case ';':
            while (*pattern == ';') pattern = marker_choice_end(pattern + 1);
            break;
        case ')':
        case ']': break;
        case '*': return match_name(scan, pattern + 1, at);
        case '&': return match_same_name(scan, pattern + 1, at);
        case '^': {
            marker_verdict verdict = marker_match(scan, pattern + 1, at);
            scan->after = at;
            return verdict;
        }
        case '!':
            if (at < scan->end) return MARKER_ABSENT;
            if (!scan->is_final) return MARKER_UNDECIDED;
            break;
        case '~':
        case '$':
        case '#': {
            const char *set = *pattern == '~' ? WHITESPACE : *pattern == '$' ? "\n" : DIGITS;
            const char *start = at;
            while (at < scan->end && at - start < MARKER_MAX_RUN && is_one_of(*at, set)) at++;
            if (at == scan->end && !scan->is_final) return MARKER_UNDECIDED;
            if (at == start && *pattern == '#') return MARKER_ABSENT;
            break;
        }
        default:
            if (at == scan->end) return ran_out(scan);
            if (*at++ != marker_byte(*pattern)) return MARKER_ABSENT;
        }
    }
    scan->after = at;
    return MARKER_PRESENT;
}
