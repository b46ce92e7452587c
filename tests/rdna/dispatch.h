// dispatch.h: runs a grid of workgroups, and the command stream that asks for it.
#ifndef RDNA_DISPATCH_H
#define RDNA_DISPATCH_H

#include "number.h"

typedef struct dispatch {
    const char *name;
    bool is_driver; // one of RADV's own shaders, which copy and fill
    uint64_t code;
    int n_lanes;
    uint32_t mode; // of rounding and denormals
    uint32_t shared_bytes;
    uint32_t first[3], end[3];      // workgroups
    uint32_t size[3], last_size[3]; // threads in a workgroup, and in the last one along each axis
    // A wave's first scalar registers get the arguments, and then whichever of these it asks for.
    const uint32_t *arguments;
    uint32_t n_arguments;
    bool takes_workgroup[3], takes_wave_index;
} dispatch;

// dispatch.c
void dispatch_run(const dispatch *d);

// packets.c: runs an indirect buffer of PM4 packets.
void packets_run(uint64_t address, uint32_t n_words);

// loader.c: returns the name of the next dispatch that the program has submitted.
const char *loader_next_dispatch(void);

#endif
