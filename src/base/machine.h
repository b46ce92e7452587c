// machine.h: what the operating system allows this process.
#ifndef INFER_MACHINE_H
#define INFER_MACHINE_H

#include "base/base.h"

// Fills all of `info` but the kernel tier. /proc and /sys are read under `root`: "" but in tests.
INFER_PRIVATE void machine_probe(infer_machine_info *info, const char *root);

// Asks for huge pages, which spare the TLB when weights and caches are streamed.
INFER_PRIVATE void machine_prefer_huge_pages(void *memory, size_t size);

#endif
