// protocol.c: which frames are well formed, and the proof of the key.
#include "cluster/protocol.h"

#include "model/manifest.h"

#define PROTOCOL_EXACTLY(type) sizeof(type), sizeof(type)

// The receiver of a step, of rows, state, sums or logits knows their size exactly, and checks it
// before reading them.
static const struct {
    char name[12];
    uint32_t min, max;
} protocol_frames[N_FRAME_TYPES] = {
    {"HEARTBEAT", 0, 0},
    {"HELLO", 2 * sizeof(uint32_t), PROTOCOL_MAX_HELLO},
    {"PROOF", SHA256_BYTES, SHA256_BYTES},
    {"ERROR", sizeof(uint32_t), sizeof(infer_error) - 1},
    {"DONE", 0, 0},
    {"PING", 0, PROTOCOL_CHUNK},
    {"MODEL", sizeof(wire_model), sizeof(wire_model) + MANIFEST_MAX_BYTES},
    {"OFFER", PROTOCOL_EXACTLY(wire_offer)},
    {"LOAD", PROTOCOL_EXACTLY(wire_load)},
    {"WANT", PROTOCOL_EXACTLY(uint32_t)},
    {"WEIGHTS", 1, PROTOCOL_CHUNK},
    {"PROGRESS", PROTOCOL_EXACTLY(wire_progress)},
    {"OPEN", PROTOCOL_EXACTLY(wire_open)},
    {"CLOSE", PROTOCOL_EXACTLY(int32_t)},
    {"STEP", sizeof(wire_step) + sizeof(step_span), UINT32_MAX},
    {"ROWS", 0, UINT32_MAX},
    {"TRANSFER", PROTOCOL_EXACTLY(state_transfer)},
    {"STATE", 1, UINT32_MAX},
    {"CALIBRATE", PROTOCOL_EXACTLY(calibration_request)},
    {"SPEED", PROTOCOL_EXACTLY(node_speed)},
    {"RENDEZVOUS", PROTOCOL_EXACTLY(wire_rendezvous)},
    {"SUM", sizeof(wire_sum), UINT32_MAX},
    {"LOGITS", sizeof(float), UINT32_MAX},
    {"CHECK", PROTOCOL_EXACTLY(wire_check)},
    {"CHECKSUM", PROTOCOL_EXACTLY(uint64_t)},
    {"CHOICE", PROTOCOL_EXACTLY(wire_choice)},
};

#undef PROTOCOL_EXACTLY

size_t protocol_state_bytes(const plan *p, const bool *blocks) {
    const state_transfer page = {.kind = TRANSFER_PAGE, .end = PROTOCOL_MAX_PAGE};
    const state_transfer snapshot = {.kind = TRANSFER_LIVE,
                                     .end = p->net->window - 1 + attention_window_slack(0)};
    size_t most = 0;
    for (block_range one = {0, 1}; one.first < p->net->n_blocks; one.first = one.end++)
        if (blocks[one.first])
            most = max_u64(
                most, max_u64(transfer_bytes(&page, p, one), transfer_bytes(&snapshot, p, one)));
    return most;
}

bool protocol_check(frame f, infer_error *err) {
    if (f.type >= N_FRAME_TYPES)
        return FAIL(err, INFER_ERROR_NETWORK, "it does not speak infer's protocol");
    return (f.size >= protocol_frames[f.type].min && f.size <= protocol_frames[f.type].max) ||
           protocol_unexpected(f, err);
}

bool protocol_unexpected(frame f, infer_error *err) {
    return FAIL(err, INFER_ERROR_NETWORK,
                "it broke the protocol with a %s frame of %" PRIu32 " bytes",
                protocol_frames[f.type].name, f.size);
}

bool protocol_make_hello(wire_hello *hello, const char *key, infer_error *err) {
    *hello = (wire_hello){PROTOCOL_MAGIC, PROTOCOL_VERSION, .has_key = *key != 0};
    return machine_random(hello->nonce, sizeof hello->nonce, err);
}

bool protocol_read_hello(wire_hello *hello, const void *payload, size_t size, infer_error *err) {
    *hello = (wire_hello){0};
    memcpy(hello, payload, min_u64(size, sizeof *hello));
    if (hello->magic != PROTOCOL_MAGIC)
        return FAIL(err, INFER_ERROR_NETWORK, "it does not speak infer's protocol");
    if (hello->version != PROTOCOL_VERSION)
        return FAIL(err, INFER_ERROR_UNSUPPORTED,
                    "it speaks protocol version %" PRIu32 ", and this machine version %d; "
                    "run the same release on both",
                    hello->version, PROTOCOL_VERSION);
    return size == sizeof *hello || protocol_unexpected((frame){(uint32_t)size, FRAME_HELLO}, err);
}

// The side is signed too, so that a proof cannot be sent back as the answer.
void protocol_prove(uint8_t proof[SHA256_BYTES], const handshake *h, const char *key,
                    bool by_worker) {
    char message[1 + sizeof *h] = {by_worker ? 'W' : 'H'};
    memcpy(message + 1, h, sizeof *h);
    hash_hmac(proof, text_of(key), (text){message, sizeof message});
}

bool protocol_verify(const uint8_t proof[SHA256_BYTES], const handshake *h, const char *key,
                     bool by_worker, infer_error *err) {
    uint8_t expected[SHA256_BYTES];
    volatile uint8_t difference = 0; // no early exit, whose time would tell how much was right
    protocol_prove(expected, h, key, by_worker);
    for (int i = 0; i < SHA256_BYTES; i++) difference |= proof[i] ^ expected[i];
    return difference == 0 ||
           FAIL(err, INFER_ERROR_AUTHENTICATION, "the two machines have different keys");
}
