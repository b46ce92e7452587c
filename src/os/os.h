// os.h: all that the library asks of the operating system, and the only header of this folder that
// other folders include.
//
// file.h reads models, and store.h writes files that appear whole or not at all. machine.h says how
// much memory and CPU time the process may take. topology.h reads which cores share a cache or a
// NUMA node, thread_layout.h decides from that how many threads run and where, and pool.h runs
// them. thread.h has the clock, a fair lock and a wakeup, and tcp.h is the workers' transport.
#ifndef INFER_OS_H
#define INFER_OS_H

#include "os/file.h"
#include "os/machine.h"
#include "os/pool.h"
#include "os/store.h"
#include "os/tcp.h"
#include "os/thread.h"
#include "os/thread_layout.h"
#include "os/topology.h"

#endif
