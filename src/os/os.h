// os.h: all that the library asks of the operating system, and the only header of this folder that
// other folders include.
//
// file.h reads models, and store.h writes files that appear whole or not at all. machine.h says how
// much memory and CPU time the process may take. topology.h reads which cores share a cache or a
// NUMA node, thread_layout.h decides from that how many threads run and where, and pool.h runs
// them. thread.h has the clock, a fair lock and a wakeup, and tcp.h is the workers' transport.
//
// All that differs between operating systems is in this folder. system.h and socket.h have the
// calls that the rest is written with. A file whose name ends in _posix, _linux, _macos or _windows
// is empty on other systems.
#ifndef INFER_OS_H
#define INFER_OS_H

#include "os/file.h"
#include "os/machine.h"
#include "os/pool.h"
#include "os/store.h"
#include "os/system.h"
#include "os/tcp.h"
#include "os/thread.h"
#include "os/thread_layout.h"
#include "os/topology.h"

#endif
