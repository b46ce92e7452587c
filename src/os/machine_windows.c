// machine_windows.c: machine.h and the topology on Windows. A CPU's number is 64 times its
// processor group plus its bit there, so each word of an affinity is the mask of one group.
#include "base/hash.h"
#include "os/topology.h"
#include "os/win32.h"

#ifdef _WIN32
#include <ntsecapi.h>

// ---- CPUs

enum { MACHINE_MAX_GROUPS = MACHINE_MAX_CPUS / 64 };

static uint64_t machine_group_mask(int group) {
    const DWORD n_cpus = GetActiveProcessorCount((WORD)group);
    return n_cpus >= 64 ? UINT64_MAX : (UINT64_C(1) << n_cpus) - 1;
}

// A thread's mask lies in one group. If it has all of that group, nobody has confined it, and new
// threads may go to the other groups too.
affinity machine_affinity(void) {
    affinity set = {{0}};
    GROUP_AFFINITY own;
    if (GetThreadGroupAffinity(GetCurrentThread(), &own) && own.Group < MACHINE_MAX_GROUPS &&
        own.Mask && own.Mask != machine_group_mask(own.Group)) {
        set.words[own.Group] = own.Mask;
        return set;
    }
    const int n_groups = min_int(GetActiveProcessorGroupCount(), MACHINE_MAX_GROUPS);
    for (int group = 0; group < n_groups; group++) set.words[group] = machine_group_mask(group);
    return set;
}

int machine_current_cpu(void) {
    PROCESSOR_NUMBER current;
    GetCurrentProcessorNumberEx(&current);
    return 64 * current.Group + current.Number;
}

// Of a set that spans groups, the thread takes the part in the group where it is.
bool machine_pin(const affinity *cpus) {
    const int first = machine_current_cpu() / 64;
    for (int i = 0; i < MACHINE_MAX_GROUPS; i++) {
        const int group = (first + i) % MACHINE_MAX_GROUPS;
        const GROUP_AFFINITY wanted = {.Mask = cpus->words[group], .Group = (WORD)group};
        if (wanted.Mask) return SetThreadGroupAffinity(GetCurrentThread(), &wanted, NULL);
    }
    return false;
}

thread_times machine_thread_times(const char *root) {
    (void)root;
    return (thread_times){0, 0};
}

#ifdef __aarch64__
arm_features machine_arm_features(void) {
    return (arm_features){IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE), false};
}
#endif

typedef SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX machine_relation;

// The CPUs of `n` masks that the process may use.
static affinity topology_members(const topology *t, const GROUP_AFFINITY *masks, int n) {
    affinity set = {{0}};
    for (const GROUP_AFFINITY *m = masks; m < masks + n; m++)
        if (m->Group < MACHINE_MAX_GROUPS)
            set.words[m->Group] = m->Mask & t->allowed.words[m->Group];
    return set;
}

// A core, a socket or a cache is identified by its first CPU. A cache also ends with its group and
// its NUMA node. A core is small if some core has a higher efficiency class.
static void topology_add(topology *t, const machine_relation *r, int best_class) {
    const bool is_core = r->Relationship == RelationProcessorCore;
    const bool is_socket = r->Relationship == RelationProcessorPackage;
    const bool is_cache = r->Relationship == RelationCache && r->Cache.Level == 3;
    if (!is_core && !is_socket && !is_cache) return;
    const affinity members =
        is_cache ? topology_members(t, &r->Cache.GroupMask, 1)
                 : topology_members(t, r->Processor.GroupMask, r->Processor.GroupCount);
    for (int i = -1, first = -1; affinity_next(&members, &i);) {
        topology_cpu *c = &t->cpus[i];
        if (first < 0 || (is_cache && t->cpus[first].node != c->node)) first = i;
        if (is_core) c->core = (int16_t)first;
        if (is_core) c->is_small = r->Processor.EfficiencyClass < best_class;
        if (is_socket) c->socket = (int16_t)first;
        if (is_cache) c->cache = (int16_t)first;
    }
}

static void topology_add_all(topology *t, const char *records, DWORD size) {
    const machine_relation *r;
    int best_class = 0;
    for (DWORD at = 0; at < size; at += r->Size) {
        r = (const machine_relation *)(records + at);
        if (r->Relationship == RelationProcessorCore)
            best_class = max_int(best_class, r->Processor.EfficiencyClass);
    }
    for (DWORD at = 0; at < size; at += r->Size) {
        r = (const machine_relation *)(records + at);
        topology_add(t, r, best_class);
    }
}

void topology_describe_cpus(topology *t, const char *root) {
    (void)root;
    t->quota = INFINITY;
    for (int i = -1, first = -1; affinity_next(&t->allowed, &i);) {
        USHORT node = 0;
        GetNumaProcessorNodeEx(&(PROCESSOR_NUMBER){(WORD)(i / 64), (BYTE)(i % 64), 0}, &node);
        if (node >= MACHINE_MAX_CPUS) node = 0;
        if (first < 0 || first / 64 != i / 64 || t->cpus[first].node != node) first = i;
        t->cpus[i] =
            (topology_cpu){.core = (int16_t)i, .cache = (int16_t)first, .node = (int16_t)node};
    }
    DWORD size = 0;
    GetLogicalProcessorInformationEx(RelationAll, NULL, &size);
    void *records = VirtualAlloc(NULL, size, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
    if (!records) return;
    if (GetLogicalProcessorInformationEx(RelationAll, records, &size))
        topology_add_all(t, records, size);
    VirtualFree(records, 0, MEM_RELEASE);
}

// ---- Memory

uint64_t machine_host_id(const char *root) {
    (void)root;
    wchar_t name[512] = {0};
    GetComputerNameExW(ComputerNamePhysicalDnsFullyQualified, name, &(DWORD){COUNT_OF(name)});
    return hash_checksum(0, name, sizeof name);
}

// Windows never overcommits: an allocation is charged to the commit limit at once, even if its
// pages are never touched. What is left of that limit, or of a job object's, takes the cgroup's
// place.
void machine_measure_pools(memory_pool pools[N_POOLS], const char *root) {
    MEMORYSTATUSEX status = {.dwLength = sizeof status};
    GlobalMemoryStatusEx(&status);
    const uint64_t host = machine_host_id(root);
    pools[POOL_OF_PROCESS] = machine_pool(0, (double)status.ullAvailVirtual);
    pools[POOL_OF_CGROUP] = machine_pool(host + 1, (double)status.ullAvailPageFile);
    pools[POOL_OF_HOST] = machine_pool(host, (double)status.ullAvailPhys);
}

// Large pages need a privilege, and can never be paged out.
void machine_prefer_huge_pages(void *memory, size_t size) { (void)memory, (void)size; }

// A page goes to the NUMA node of the thread that first touches it.
void machine_prefer_node(void *memory, size_t size, int node_id) {
    (void)memory, (void)size, (void)node_id;
}

bool machine_random(void *to, size_t size, infer_error *err) {
    return RtlGenRandom(to, (ULONG)size) ||
           FAIL(err, INFER_ERROR_SYSTEM, "cannot get random bytes");
}

// ---- GPUs

// A GPU's driver installs the Vulkan loader.
bool machine_has_gpu(void) {
    const DWORD flags = LOAD_LIBRARY_AS_DATAFILE | LOAD_LIBRARY_SEARCH_SYSTEM32;
    HMODULE loader = LoadLibraryExW(L"vulkan-1.dll", NULL, flags);
    return loader && FreeLibrary(loader);
}

#ifdef INFER_VULKAN
#include <dxgi.h>

typedef HRESULT machine_make_factory(const GUID *kind, void **factory);

// DXGI gives the size of the GPU's own memory. Vulkan's budget says how much of it is free.
uint64_t machine_gpu_memory(const machine_gpu *which) {
    static const GUID factory_1 = {
        0x770aae78, 0xf26f, 0x4dba, {0xa8, 0x29, 0x25, 0x3c, 0x83, 0xd1, 0xb3, 0x87}};
    if (!which->luid) return 0;
    machine_make_factory *make =
        (machine_make_factory *)system_load_function("dxgi.dll", "CreateDXGIFactory1");
    IDXGIFactory1 *factory = NULL;
    if (!make || FAILED(make(&factory_1, (void **)&factory))) return 0;
    uint64_t bytes = 0;
    IDXGIAdapter *adapter = NULL;
    for (UINT i = 0; SUCCEEDED(factory->lpVtbl->EnumAdapters(factory, i, &adapter)); i++) {
        DXGI_ADAPTER_DESC found;
        if (SUCCEEDED(adapter->lpVtbl->GetDesc(adapter, &found)) &&
            memcmp(&found.AdapterLuid, which->luid, sizeof found.AdapterLuid) == 0)
            bytes = found.DedicatedVideoMemory;
        adapter->lpVtbl->Release(adapter);
    }
    factory->lpVtbl->Release(factory);
    return bytes;
}
#endif

#endif
