// faults.comp: variant 0 shares memory in sound ways, and each other variant has one fault.
// check_rdna.sh reads their numbers from here.
#version 460
#include "test_shader.glsl"

const uint SOUND = 0;
const uint SHARED_READ_AFTER_WRITE = 1;
const uint SHARED_WRITE_AFTER_READ = 2;
const uint SHARED_TWO_WRITES = 3;
const uint SHARED_READ_OF_ATOMIC = 4;
const uint SHARED_UNWRITTEN = 5;
const uint SHARED_OVERRUN = 6;
const uint GLOBAL_TWO_WORKGROUPS = 7;
const uint GLOBAL_TWO_WAVES = 8;
const uint GLOBAL_UNCOUNTED = 9;
const uint READ_PAST_THE_END = 10;
const uint WRITE_BEFORE_THE_START = 11;
const uint WAVES_END_EARLY = 12;
const uint TWO_BARRIERS = 13;
const uint USES_DOUBLES = 14;

// The parts of the buffer, in words. Word 0 gets a copy of the last, which is never written.
const uint SUM = 1, COUNTER = 2, INTERLEAVED = 1024, OWN = 2048, HANDED_ON = 4096;

layout(buffer_reference, buffer_reference_align = 4) coherent buffer Coherent { uint at[]; };

shared uint tile[THREADS + 1], total;

void barrier_unless(uint fault) {
    if (VARIANT != fault) barrier();
}

uint use_shared_memory() {
    tile[thread] = thread;
    if (thread == 0) total = 0;
    barrier_unless(SHARED_READ_AFTER_WRITE);
    uint x = tile[THREADS - 1 - thread + uint(VARIANT == SHARED_UNWRITTEN)];
    barrier_unless(SHARED_WRITE_AFTER_READ);
    tile[VARIANT == SHARED_TWO_WRITES ? thread % 64 : VARIANT == SHARED_OVERRUN ? 64 * thread : thread] = x;
    barrier();
    atomicAdd(total, tile[thread % 64]);
    barrier_unless(SHARED_READ_OF_ATOMIC);
    return total;
}

void use_barriers(uint x) {
    if (VARIANT == WAVES_END_EARLY && thread >= 64) return;
    if (VARIANT == TWO_BARRIERS && thread >= 64) {
        barrier();
        words[OWN + workgroup * THREADS + thread] = x;
    } else {
        words[OWN + workgroup * THREADS + thread] = x + 1;
        barrier();
    }
}

// Neighbouring workgroups write the two halves of a word, and waves read each other's words.
void use_global_memory(uint x) {
    shorts[2 * INTERLEAVED + thread * N_WORKGROUPS + (VARIANT == GLOBAL_TWO_WORKGROUPS ? 0 : workgroup)] = uint16_t(x);
    words[OWN + workgroup * THREADS + thread] = x;
    memoryBarrierBuffer();
    barrier_unless(GLOBAL_TWO_WAVES);
    words[HANDED_ON + workgroup * THREADS + thread] = words[OWN + workgroup * THREADS + THREADS - 1 - thread];
    barrier();
    if (thread + workgroup == 0) {
        words[0] = words[N_WORDS - 1 + uint(VARIANT == READ_PAST_THE_END)];
        Words(address - (VARIANT == WRITE_BEFORE_THE_START ? 12 : 0)).at[COUNTER] = 0;
    }
    if (VARIANT == USES_DOUBLES) words[HANDED_ON + workgroup * THREADS + thread] = uint(sqrt(double(x)));
}

// The workgroup that finishes last reads the others' results.
void sum_in_the_last_workgroup() {
    if (thread != 0) return;
    Coherent(address).at[OWN + workgroup * THREADS] = words[HANDED_ON + (workgroup + 1) % N_WORKGROUPS * THREADS];
    memoryBarrierBuffer();
    uint place = VARIANT == GLOBAL_UNCOUNTED ? workgroup : atomicAdd(Coherent(address).at[COUNTER], 1);
    if (place != N_WORKGROUPS - 1) return;
    memoryBarrierBuffer();
    uint sum = 0;
    for (uint i = 0; i < N_WORKGROUPS; i++) sum += Coherent(address).at[OWN + i * THREADS];
    words[SUM] = sum;
}

void main() {
    if (pass == 1) {
        sum_in_the_last_workgroup();
        return;
    }
    uint x = use_shared_memory();
    use_global_memory(x);
    use_barriers(x);
}
