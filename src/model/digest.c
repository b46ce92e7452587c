// digest.c: see digest.h. Stored records hold the digest, so its definition must never change.
#include "model/digest.h"

#include "base/hash.h"

enum { DIGEST_PIECE = 64 << 10 };

static uint64_t digest_compute(const weight_digest *d) {
    const gguf *g = d->gguf;
    uint8_t buffer[DIGEST_PIECE];
    uint64_t sum = 0;
    for (const gguf_tensor *t = g->tensors; t < g->tensors + g->n_tensors; t++) {
        for (uint64_t at = 0; at < t->size; at += DIGEST_PIECE) {
            size_t size = (size_t)min_u64(t->size - at, DIGEST_PIECE);
            if (d->is_stopping) return 0;
            const uint8_t *piece = buffer;
            if (!t->file->is_open)
                piece = t->file->memory + t->offset + at;
            else if (!file_read(t->file, buffer, t->offset + at, size, NULL))
                return 0;
            sum = hash_checksum(sum, piece, size);
        }
    }
    for (const file *f = g->files; f < g->files + g->n_files; f++)
        if (file_may_have_changed(f)) return 0;
    return max_u64(sum, 1);
}

static void *digest_run(void *argument) {
    weight_digest *d = argument;
    d->value = digest_compute(d); // nobody reads the value before joining this thread
    return NULL;
}

void digest_open(weight_digest *d, const gguf *g) {
    *d =
        (weight_digest){.gguf = g, .revision = gguf_revision(g), .lock = PTHREAD_MUTEX_INITIALIZER};
}

void digest_close(weight_digest *d) {
    if (!d->gguf) return;
    d->is_stopping = true;
    if (d->has_thread) pthread_join(d->thread, NULL);
    pthread_mutex_destroy(&d->lock);
}

void digest_adopt(weight_digest *d, uint64_t revision, uint64_t value) {
    pthread_mutex_lock(&d->lock);
    if (!d->has_thread && value && revision && revision == d->revision) {
        d->value = value;
        d->is_known = true;
    }
    pthread_mutex_unlock(&d->lock);
}

void digest_start(weight_digest *d) {
    pthread_mutex_lock(&d->lock);
    if (!d->is_known && !d->has_thread)
        d->has_thread = thread_start(&d->thread, digest_run, d, NULL);
    pthread_mutex_unlock(&d->lock);
}

uint64_t digest_get(weight_digest *d) {
    pthread_mutex_lock(&d->lock);
    if (d->has_thread)
        pthread_join(d->thread, NULL);
    else if (!d->is_known)
        d->value = digest_compute(d);
    d->has_thread = false;
    d->is_known = true;
    uint64_t value = d->value;
    pthread_mutex_unlock(&d->lock);
    return value;
}
