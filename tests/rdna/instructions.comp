// instructions.comp: makes RADV use instructions that infer's shaders may not, so that the
// emulator's results can be compared with lavapipe's. Floats are small multiples of 1/4, which
// makes every result exact. Subgroup operations give 1 if they agree with a loop.
#version 460
#include "test_shader.glsl"
#extension GL_EXT_integer_dot_product : require
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_ballot : require
#extension GL_KHR_shader_subgroup_clustered : require
#extension GL_KHR_shader_subgroup_shuffle : require
#extension GL_KHR_shader_subgroup_shuffle_relative : require
#extension GL_KHR_shader_subgroup_vote : require

const uint PER_THREAD = N_WORDS / N_WORKGROUPS / THREADS;
const uint PRIMES[12] = uint[](2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37);

shared uint values[THREADS], sums[8];
shared uint16_t halves[2 * THREADS];
shared int8_t bytes[THREADS];

uint n_results = 0;

uint place_of(uint result) { return (workgroup * THREADS + thread) * PER_THREAD + result; }
void put(uint x) { words[place_of(n_results++)] = x; }
void put(int x) { put(uint(x)); }
void put(bool x) { put(uint(x)); }
void put(uint64_t x) { put(uint(x)), put(uint(x >> 32)); }
void put(float x) { put(x == 0 ? 0 : floatBitsToUint(x)); }
void put(u16vec2 x) { put(pack32(x)); }
void put(i16vec2 x) { put(pack32(x)); }
void put(f16vec2 x) { put(float(x.x)), put(float(x.y)); }

uint hash(uint x) {
    x = (x ^ x >> 15) * 0x2c1b3c6d;
    x = (x ^ x >> 12) * 0x297a2d39;
    return x ^ x >> 15;
}

float small(uint x) { return float(int(x % 32) - 16) / 4; }

void integers(uint a, uint b, uint c) {
    int i = int(a), j = int(b), k = int(c), signed_high, signed_low;
    uint high, low, carry;
    put(a + b + c), put(a - b), put(a * b), put(a / (b >> 20 | 1)), put(a % 1000), put(i / 7);
    put((a & 0xffffff) * (b & 0xffff) + c), put((i << 8 >> 8) * (j >> 16)), put(abs(i)), put(sign(i));
    umulExtended(a, b, high, low), put(high);
    imulExtended(i, j, signed_high, signed_low), put(signed_high);
    put(uaddCarry(a, b, carry)), put(carry), put(usubBorrow(a, b, carry)), put(carry);
    put(min(a, b)), put(max(max(a, b), c)), put(min(max(i, j), k)), put(clamp(i >> 24, -9, 30));
    put(a & ~b), put(a | ~b), put(~(a ^ b)), put(a ^ b ^ c), put((a & b) | (~a & c)), put((a << 3) + b);
    put(a << b % 32), put(a >> b % 32), put(i >> b % 32), put(a << 24 | b >> 8);
    put(bitfieldExtract(a, int(b % 16), int(c % 16))), put(bitfieldExtract(i, int(b % 16), int(c % 16)));
    put(bitfieldInsert(a, c, int(b % 16), int(c % 16))), put(bitfieldReverse(a)), put(bitCount(a));
    put(findLSB(a & b & 0xf0)), put(findMSB(a >> b % 32)), put(findMSB(i >> b % 32));
    put(a < b), put(i <= j), put(a % 4 != b % 4), put((a & 1 << 9) == 0), put(a > c ? b : 7);
    put(pack32(unpack8(a).wzxy)), put(PRIMES[a % 12]);
    put(dotPacked4x8EXT(a, b) + c), put(dotPacked4x8EXT(i, j)), put(dotPacked4x8EXT(j, c));
    put(dotPacked4x8AccSatEXT(j, int(c), int(a | 0x7fffc000))), put(dotPacked4x8AccSatEXT(a, b, ~(c >> 14)));
    uint64_t p = pack64(uvec2(a, b)), q = pack64(uvec2(c, a));
    put(p + q), put(p - q), put(p * q), put(p << c % 64), put(p >> c % 64);
    put(uint64_t(int64_t(p) >> c % 64)), put(p < q), put(int64_t(p) >= int64_t(q));
}

void floats(float x, float y, float z, uint a) {
    put(x + y), put(x - y), put(x * y + z), put(-abs(x) * y), put(2 * (x + z)), put(x * 1.75 + y);
    put(min(x, y)), put(max(max(x, y), z)), put(clamp(x * y, 0, 1)), put(clamp(x, -1.5, 2.5));
    put(floor(x)), put(ceil(x)), put(trunc(x)), put(roundEven(x)), put(fract(x)), put(sign(x));
    put(x < y), put(x >= y), put(x != y), put(!(x > z)), put(isnan(uintBitsToFloat(a | 0x7f000000)));
    put(isinf(uintBitsToFloat(a & 0xff800000 | 0x7f000000))), put(ldexp(x, int(a % 8) - 4));
    put(int(x)), put(uint(abs(y))), put(int(floor(z))), put(float(a >> 8 & 255)), put(float(int(a) >> 12));
    put(round(64 * exp2(floor(x)))), put(round(sqrt(x * x) * 4)), put(round(4 * log2(abs(y) + 0.5)));
    int exponent;
    put(frexp(x, exponent)), put(exponent);
    put(packHalf2x16(vec2(abs(x), y + 9))), put(unpackHalf2x16(a & 0xbfffbfff).y);
    put(packUnorm4x8(vec4(x, y, z, 1) * 0.3)), put(packSnorm2x16(vec2(x, y) * 0.3));
}

void sixteen_bits(uint a, uint b, uint c) {
    f16vec2 x = f16vec2(small(a), small(a >> 8)), y = f16vec2(small(b), small(b >> 8));
    f16vec2 z = f16vec2(small(c), small(c >> 8));
    put(x + y), put(x - y.yx), put(x * y.xx + z), put(-x * 0.5hf), put(x * f16vec2(3, -1.25) - z.yy);
    put(min(x, y)), put(max(x, -y)), put(clamp(x * y, 0.0hf, 1.0hf)), put(abs(x) + z), put(floor(x));
    put(float(x.y) * small(c) + float(y.x)), put(float(dot(x, y))), put(x.y < y.x), put(int(x.y));
    put(f16vec2(small(a) * small(b) + 1, float(x.x) * 3 + small(c))), put(x.x > z.y ? x : y.yx);
    put(unpackFloat2x16(a & 0x000f000f | 0x64006400) - 1032.0hf), put(f16vec2(unpack16(a & 0xff00ff)));
    u16vec2 p = unpack16(a), q = unpack16(b);
    i16vec2 i = i16vec2(p), j = i16vec2(q);
    put(p + q), put(p - q.yx), put(p * q + unpack16(c)), put(p << (q & 15us)), put(p >> 3us), put(i >> 5s);
    put(min(p, q)), put(max(i, j)), put(p.y < q.x), put(i.x > j.y), put(int(i.y) * int(j.x));
}

void memory(uint a) {
    const uint own = 2 * place_of(n_results++);
    shorts[own] = uint16_t(a >> 16);
    shorts[own + uint(a != 0)] = uint16_t(a);
    put(u16vec2(shorts[own + a % 2], shorts[own + a / 2 % 2])), put(int(int16_t(shorts[own + a / 4 % 2])));
    halves[thread] = uint16_t(a >> 16);
    halves[THREADS + thread] = uint16_t(a);
    bytes[thread] = int8_t(a >> 16);
    if (thread < sums.length()) sums[thread] = 0x80000000;
    barrier();
    put(u16vec2(halves[a % 256], halves[a / 256 % 256])), put(int(bytes[a % THREADS]));
    atomicAdd(sums[0], a), atomicMin(sums[1], a), atomicMax(sums[2], a), atomicXor(sums[3], a);
    atomicOr(sums[4 + a % 2], a & a >> 7 & a >> 13), atomicCompSwap(sums[6], thread == 77 ? 0x80000000 : 1, a);
    barrier();
    put(sums[thread % 8]);
    const uint word = place_of(n_results);
    put(a);
    put(atomicAdd(words[word], 5)), put(atomicMax(words[word], 1 << 31)), put(atomicAnd(words[word], ~a));
    put(atomicCompSwap(words[word], a % 2 << 31, 9)), put(atomicExchange(words[word], a));
}

// The threads of a subgroup are taken to be consecutive.
void subgroups(uint a) {
    const uint lane = gl_SubgroupInvocationID, size = gl_SubgroupSize, first = thread - lane;
    values[thread] = a;
    barrier();
    uint sum = 0, below = 0, most = 0, odd_sum = 0, of_four = 0, n_odd_below = 0, first_odd = size;
    float least = 100;
    uvec4 odd = uvec4(0);
    for (uint i = 0; i < size; i++) {
        const uint x = values[first + i];
        sum += x, below += i < lane ? x : 0, most = max(most, x), least = min(least, small(x));
        of_four |= i / 4 == lane / 4 ? x : 0;
        if (x % 2 == 0) continue;
        odd[i / 32] |= 1 << i % 32, odd_sum += x, n_odd_below += uint(i < lane), first_odd = min(first_odd, i);
    }
    put(subgroupAdd(a) == sum), put(subgroupMax(a) == most), put(subgroupMin(small(a)) == least);
    put(subgroupExclusiveAdd(a) == below), put(subgroupInclusiveAdd(a) == below + a);
    put(subgroupClusteredOr(a, 4) == of_four), put(subgroupAny(a % 2 == 1) == (first_odd < size));
    const uvec4 ballot = subgroupBallot(a % 2 == 1);
    put(ballot == odd), put(subgroupBallotExclusiveBitCount(ballot) == n_odd_below);
    put(subgroupBallotFindLSB(ballot) == first_odd || first_odd == size);
    put(subgroupShuffle(a, a % size) == values[first + a % size]);
    put(subgroupBroadcast(a, 3) == values[first + 3]);
    put(subgroupShuffleUp(a, 1) == values[max(thread, 1) - 1] || lane == 0);
    [[unroll]] for (uint mask = 1; mask < 64; mask *= 2)
        put(subgroupShuffleXor(a, mask % size) == values[thread ^ mask % size]);
    put(subgroupShuffleXor(a, 21 % size) == values[thread ^ 21 % size]);
    put(a % 2 == 0 || (subgroupAdd(a) == odd_sum && subgroupBroadcastFirst(lane) == first_odd));
}

// With a seed that a workgroup shares, RADV uses scalar instructions.
void arithmetic(uint seed) {
    const uint a = hash(seed + 1), b = hash(a), c = hash(b);
    integers(a, b, c);
    floats(small(a), small(b), small(c), hash(c));
    sixteen_bits(a, b, c);
}

void main() {
    if (pass == 0) {
        for (uint i = 0; i < PER_THREAD; i++) put(0);
        return;
    }
    const uint id = workgroup * THREADS + thread;
    arithmetic(id);
    arithmetic(workgroup);
    memory(hash(id + 1));
    subgroups(hash(id + 1));
}
