// hash.h: a fast checksum that detects accidental damage, and HMAC-SHA-256 for authentication.
#ifndef INFER_HASH_H
#define INFER_HASH_H

#include "base/base.h"

enum { SHA256_BYTES = 32 };

// To hash several pieces, pass each result as the next `seed`; the result then depends on where the
// pieces are cut. Weight caches store these values, so the function must never change.
INFER_PRIVATE uint64_t hash_checksum(uint64_t seed, const void *data, size_t size);

INFER_PRIVATE void hash_hmac(uint8_t mac[SHA256_BYTES], text key, text message);

#endif
