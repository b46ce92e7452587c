// hash.c: the checksum, SHA-256 (FIPS 180-4) and HMAC (RFC 2104). The last two are written for
// short messages, not for speed.
#include "base/hash.h"

// Mixing is a bijection in each argument, so a change to any one word changes the checksum.
static uint64_t hash_mix(uint64_t state, uint64_t word) {
    state = (state ^ word) * 0x9e3779b97f4a7c15;
    return state ^ state >> 29;
}

// Four independent chains of hash_mix hide the latency of its multiplication.
uint64_t hash_checksum(uint64_t seed, const void *data, size_t size) {
    uint64_t chains[4] = {1, 2, 3, 4}, words[4];
    const uint8_t *bytes = data;
    for (size_t at = 0; at < size; at += sizeof words) {
        if (size - at >= sizeof words) {
            memcpy(words, bytes + at, sizeof words);
        } else {
            memset(words, 0, sizeof words);
            memcpy(words, bytes + at, size - at);
        }
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++) chains[i] = hash_mix(chains[i], words[i]);
    }
    for (int i = 0; i < 4; i++) seed = hash_mix(seed, chains[i]);
    return hash_mix(seed, size);
}

enum { SHA256_BLOCK = 64 };

static uint32_t sha256_rotate(uint32_t x, int bits) { return x >> bits | x << (32 - bits); }

static void sha256_compress(uint32_t state[8], const uint8_t block[SHA256_BLOCK]) {
    // The fractions of the cube round_constants of the first 64 primes.
    static const uint32_t round_constants[64] = {
        0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4,
        0xab1c5ed5, 0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe,
        0x9bdc06a7, 0xc19bf174, 0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f,
        0x4a7484aa, 0x5cb0a9dc, 0x76f988da, 0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7,
        0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967, 0x27b70a85, 0x2e1b2138, 0x4d2c6dfc,
        0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85, 0xa2bfe8a1, 0xa81a664b,
        0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070, 0x19a4c116,
        0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
        0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7,
        0xc67178f2};
    uint32_t w[64], v[8];
    memcpy(w, block, SHA256_BLOCK);
    memcpy(v, state, sizeof v);
    for (int i = 0; i < 16; i++) w[i] = __builtin_bswap32(w[i]);
    for (int i = 16; i < 64; i++) {
        uint32_t far = w[i - 15], near = w[i - 2];
        w[i] = w[i - 16] + (sha256_rotate(far, 7) ^ sha256_rotate(far, 18) ^ far >> 3) + w[i - 7] +
               (sha256_rotate(near, 17) ^ sha256_rotate(near, 19) ^ near >> 10);
    }
    for (int i = 0; i < 64; i++) {
        uint32_t a = v[0], e = v[4];
        uint32_t choice = (e & v[5]) | (~e & v[6]), majority = (a & v[1]) | ((a | v[1]) & v[2]);
        uint32_t sum = v[7] + (sha256_rotate(e, 6) ^ sha256_rotate(e, 11) ^ sha256_rotate(e, 25)) +
                       choice + round_constants[i] + w[i];
        memmove(v + 1, v, 7 * sizeof *v);
        v[4] += sum;
        v[0] = sum + (sha256_rotate(a, 2) ^ sha256_rotate(a, 13) ^ sha256_rotate(a, 22)) + majority;
    }
    for (int i = 0; i < 8; i++) state[i] += v[i];
}

// Hashes the 64-byte block `first`, unless it is NULL, followed by `rest`.
static void sha256(uint8_t digest[SHA256_BYTES], const uint8_t *first, text rest) {
    // The fractions of the square round_constants of the first 8 primes.
    uint32_t state[8] = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                         0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
    uint64_t bits = __builtin_bswap64(8 * ((uint64_t)rest.size + (first ? SHA256_BLOCK : 0)));
    if (first) sha256_compress(state, first);
    while (rest.size >= SHA256_BLOCK) {
        sha256_compress(state, (const uint8_t *)rest.data);
        rest.data += SHA256_BLOCK;
        rest.size -= SHA256_BLOCK;
    }
    // The padding is a 1 bit, zeros, and the message's length in bits.
    uint8_t tail[2 * SHA256_BLOCK] = {0};
    size_t size = rest.size + 1 + sizeof bits <= SHA256_BLOCK ? SHA256_BLOCK : sizeof tail;
    memcpy(tail, rest.data, rest.size);
    tail[rest.size] = 0x80;
    memcpy(tail + size - sizeof bits, &bits, sizeof bits);
    for (size_t at = 0; at < size; at += SHA256_BLOCK) sha256_compress(state, tail + at);
    for (int i = 0; i < 8; i++) state[i] = __builtin_bswap32(state[i]);
    memcpy(digest, state, SHA256_BYTES);
}

void hash_hmac(uint8_t mac[SHA256_BYTES], text key, text message) {
    uint8_t padded[SHA256_BLOCK] = {0}, inner[SHA256_BYTES];
    if (key.size > SHA256_BLOCK)
        sha256(padded, NULL, key);
    else
        memcpy(padded, key.data, key.size);
    for (int i = 0; i < SHA256_BLOCK; i++) padded[i] ^= 0x36;
    sha256(inner, padded, message);
    for (int i = 0; i < SHA256_BLOCK; i++) padded[i] ^= 0x36 ^ 0x5c;
    sha256(mac, padded, (text){(const char *)inner, sizeof inner});
}
