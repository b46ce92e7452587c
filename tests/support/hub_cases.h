// hub_cases.h: publishes files on the mock hub, and fetches them with the real curl.
#ifndef HUB_CASES_H
#define HUB_CASES_H

#include "hub/hub.h"
#include "mock_hub.h"
#include "scratch.h"
#include "variants.h"

enum { FILE_BYTES = 200000, HEADER_READ_BYTES = 1 << 16 };

extern mock_hub *mock;
extern disk_path scratch, cache;
extern infer_error hub_error;
extern const char *obstacle; // why the mock cannot be used, or NULL
extern double seconds_waited;

void set_endpoint(int port);
void reset(void);
disk_path cached(const char *name);

// Lists the file with the hash that it has now.
void list_hash(int index);
int publish_bytes(const char *path, const void *bytes, size_t size);
int publish_file(const char *path, const char *source);

// Publishes a llama fixture, padded to FILE_BYTES with bytes that differ for each file. The model
// has rope_freqs, which a check of the header alone must not take for zeros.
int publish(const char *path);

// Publishes a model in three parts, and returns the index of the first.
int publish_split_model(const char *stem);
bool holds(const char *path, int index);
bool fetches(const char *spec, int index);
bool refuses(const char *spec, const char *message);

#define EXPECT(condition) CHECK(condition, "%s", hub_error.message)

#define RUN_ON_MOCK(test) (obstacle ? check_skip(obstacle) : (reset(), test()), check_finish(#test))

void hub_cases_begin(void);
int hub_cases_end(void);

#endif
