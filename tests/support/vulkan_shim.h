// vulkan_shim.h: stands between the library and Vulkan, to count calls and to make them fail.
// It fills new memory with 0xFF, which is NaN as halves and as floats, so that reading it shows.
// Link with --wrap=driver_open,--wrap=dlopen.
#ifndef VULKAN_SHIM_H
#define VULKAN_SHIM_H

#include "vulkan/driver.h"

#ifdef INFER_VULKAN

typedef struct vulkan_shim {
    driver real;
    bool has_no_loader;
    bool is_dry;                 // shaders are neither compiled nor run
    bool poses_as_hardware;      // a software device says that it is an integrated GPU
    int dropped_shader;          // dispatches of the device's nth pipeline do nothing; 0: none
    bool drops_only_with_matrix; // and that only on a device with matrix units
    bool loses_device;           // at the next wait
    bool is_silent;              // about that: the work is dropped, and the wait succeeds
    int fail_from;               // from this call on, counted from 1, memory has run out; 0: never
    uint64_t largest_allocation; // 0: the device's own
    bool lacks_coherent_cache;   // memory is cached or coherent, and acts so; see vulkan_shim.c
    _Atomic int n_calls;         // that can fail
    _Atomic int n_live;          // objects
    _Atomic int n_compiled;      // pipelines
    int n_cached;                // allocations that were cached and not coherent
    int n_instances;             // that were made while no other was open
    uint64_t n_copied;           // bytes, in the copies that were recorded
    int n_recorded, n_submits, n_waits;
    uint64_t largest_allocated;
    VkPhysicalDeviceMemoryProperties2 memory; // of the last device that was made
} vulkan_shim;

extern vulkan_shim shim;

// The library's own driver_open, which the shim does not see.
bool real_driver_open(driver *v, infer_error *err) __asm__("__real_driver_open");

#endif

#endif
