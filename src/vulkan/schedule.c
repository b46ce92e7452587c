// schedule.c: derives barriers from what dispatches read and write, and bounds each submit.
#include "vulkan/schedule.h"

#ifdef INFER_VULKAN

uint64_t schedule_access(gpu_scheduler *s, gpu_access access) {
    s->pending[s->n_pending++] = access;
    if (access.buffer == GPU_STATE) return 0;
    uint64_t offset = (uint64_t)access.first;
    if (access.buffer == (gpu_buffer)BUFFER_RESIDUAL)
        offset += (uint64_t)s->first_row * s->places->layout.strides[BUFFER_RESIDUAL];
    const bool is_compact = gpu_is_compact(&s->places->layout, access.buffer, s->n_rows) ||
                            (access.buffer == GPU_SCRATCH && !schedule_is_few(s));
    return s->places->buffers[access.buffer] +
           offset * (is_compact ? sizeof(uint16_t) : sizeof(float));
}

static bool schedule_conflict(gpu_access a, gpu_access b) {
    return a.buffer == b.buffer && a.first < b.end && b.first < a.end && (a.writes || b.writes);
}

// Whether the next dispatch must wait for those since the last barrier.
static bool schedule_resolve(gpu_scheduler *s) {
    bool waits = s->n_pending > COUNT_OF(s->pending) - GPU_MAX_ACCESSES;
    for (int i = 0; i < s->n_earlier; i++)
        for (int j = s->n_earlier; j < s->n_pending; j++)
            waits |= schedule_conflict(s->pending[i], s->pending[j]);
    if (waits) {
        s->n_pending -= s->n_earlier;
        memmove(s->pending, s->pending + s->n_earlier, (size_t)s->n_pending * sizeof *s->pending);
    }
    s->n_earlier = s->n_pending;
    return waits;
}

// amdgpu resets a GPU whose submit takes 2 s. A load of 1 takes under a second on the slowest GPU
// that we expect: 0.1 TFLOP/s, or 0.8 with matrix units, and 20 GB/s.
double schedule_load(const gpu_scheduler *s, double multiply_adds, double bytes) {
    return multiply_adds / (s->adapter->has_matrix ? 4e11 : 5e10) + bytes / 16e9;
}

// Emits a dispatch. One whose load is over 1 is cut along its longest axis, and the pieces are cut
// again if they are still too long.
static void schedule_pieces(gpu_scheduler *s, gpu_dispatch d) {
    int axis = d.count[2] > d.count[1] ? 2 : 1;
    if (d.load > d.count[axis] && d.count[0] > d.count[axis]) axis = 0;
    const uint32_t total = d.count[axis];
    if (d.load <= 1 || total == 1) {
        d.starts_submit = s->load > 0 && s->load + d.load > 1;
        s->load = d.load + (d.starts_submit ? 0 : s->load);
        s->emit(s->user, &d);
        return;
    }
    const double load_of_one = d.load / total;
    const uint32_t most = (uint32_t)fmax(1 / load_of_one, 1);
    for (; d.first[axis] < total; d.first[axis] += most, d.needs_barrier = false) {
        d.count[axis] = (uint32_t)min_u64(most, total - d.first[axis]);
        d.load = fmin(load_of_one * d.count[axis], fmax(load_of_one, 1));
        schedule_pieces(s, d);
    }
}

void schedule_dispatch(gpu_scheduler *s, gpu_dispatch d) {
    d.op = s->op;
    d.needs_barrier = schedule_resolve(s);
    schedule_pieces(s, d);
}

#endif
