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
    {"CHOICE", PROTOCOL_EXACTLY(split_history)},
};

#undef PROTOCOL_EXACTLY

wire_offer protocol_make_offer(const node_resources *resources) {
    wire_offer offer = {.n_threads = (uint32_t)resources->n_threads, .gpu = resources->gpu};
    if (resources->has_file) offer.flags |= OFFER_HAS_FILE;
    if (resources->maps_file) offer.flags |= OFFER_MAPS_FILE;
    memcpy(offer.pools, resources->pools, sizeof offer.pools);
    memcpy(offer.isa, resources->isa, sizeof offer.isa);
    return offer;
}

node_resources protocol_read_resources(const wire_offer *offer) {
    node_resources resources = {
        .gpu = offer->gpu,
        .n_threads = (int)offer->n_threads,
        .has_file = offer->flags & OFFER_HAS_FILE,
        .maps_file = offer->flags & OFFER_MAPS_FILE,
    };
    memcpy(resources.pools, offer->pools, sizeof resources.pools);
    memcpy(resources.isa, offer->isa, sizeof resources.isa);
    return resources;
}

layer_history protocol_read_layers(const wire_load *load) {
    if (load->n_machines > MAX_NODES || load->first_layer > NETWORK_MAX_LAYERS ||
        load->n_layers > NETWORK_MAX_LAYERS)
        return (layer_history){0};
    return (layer_history){
        .n_nodes = (int)load->n_machines,
        .first_layer = (int)load->first_layer,
        .n_layers = (int)load->n_layers,
        .pace = load->pace,
    };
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

// The sender's role is signed too, which prevents a reflection attack.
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
