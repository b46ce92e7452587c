// memory.h: the GPU's address space, and a workgroup's shared memory (LDS).
#ifndef RDNA_MEMORY_H
#define RDNA_MEMORY_H

#include "counts.h"
#include "races.h"

// A region is either a mapping that the driver made, or a Vulkan buffer that lies within one.
typedef struct region {
    struct region *next;
    uint64_t address, size;
    uint8_t *host;
    int number;         // of a buffer, from 1; 0: this is a mapping
    bool holds_buffers; // of a mapping: the program owns it, and not the driver
    bool is_mapped;     // of a buffer: the host can reach it
    shadow shadow;
    footprint footprint;
    const instruction **code; // what has been decoded at each word, or NULL
} region;

// The emulator's state is behind one lock, which each entry from the program takes.
void memory_lock(void);
void memory_unlock(void);

// The mapping takes over `host`, which is from mmap.
void memory_map(uint64_t address, uint64_t size, uint8_t *host);
void memory_unmap(uint64_t address);

// A new buffer is filled with poison.
region *memory_add_buffer(uint64_t address, uint64_t size);
void memory_remove(region *r);

// Returns the mapping that holds a range, which must exist.
region *memory_mapping(uint64_t address, uint64_t size);

// Returns memory for the command processor's own use, which is not checked or counted.
uint8_t *memory_raw(uint64_t address, uint64_t size);

// Forgets all decoded code, when the driver may put other code in its place.
void memory_forget_code(void);

// Says whether the driver's own work is running, which may write the driver's memory.
void memory_trust(bool is_driver);

// Checks and counts an access, and returns its memory, or NULL after a report if there is none.
uint8_t *memory_global(uint64_t address, uint64_t size, access_kind kind);

// Gives a new workgroup its shared memory, filled with poison.
void memory_open_shared(uint32_t size);
uint8_t *memory_shared(uint32_t *size);

// An address has 48 bits, and the driver extends their sign.
INLINE uint64_t memory_canonical(uint64_t address) { return address & low_bits(48); }

#endif
