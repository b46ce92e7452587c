// hash.h: a quick checksum against accidents, and HMAC-SHA-256 against adversaries.
#ifndef INFER_HASH_H
#define INFER_HASH_H

#include "base/base.h"

enum { SHA256_BYTES = 32 };

// Chain calls by passing each result on as `seed`; where the pieces are cut then matters.
// Weight caches store these values, so the function must never change.
INFER_PRIVATE uint64_t hash_checksum(uint64_t seed, const void *data, size_t size);

INFER_PRIVATE void hash_hmac(uint8_t mac[SHA256_BYTES], text key, text message);

#endif
