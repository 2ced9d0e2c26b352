// Hopper's instructions, as functions. NVRTC has no headers, so types are plain words and floats.
// The host defines TYPE as "bf16" or "f16".

typedef unsigned int u32;
typedef unsigned long long u64;
typedef unsigned short half_t;  // A 16-bit float of either kind.
struct alignas(64) TensorMap {
  char opaque[128];
};

#define INLINE __device__ __forceinline__
#define UNROLLED _Pragma("unroll") for
#define ROLLED _Pragma("unroll 1") for
#define INFINITE __int_as_float(0x7f800000)
constexpr u32 WARP = 0xffffffff;

INLINE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

INLINE u32 pack(float low, float high) {
  u32 pair;
  asm("cvt.rn." TYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE void unpack(u32 pair, float* two) {
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32." TYPE " %0, low; cvt.f32." TYPE " %1, high; }"
      : "=f"(two[0]), "=f"(two[1])
      : "r"(pair));
}

// FP8 becomes float16 in one instruction a pair, and bfloat16 in three. So where the host sets UPCASTS, the operands of
// MMAs are float16 whatever TYPE is.
#if UPCASTS
#define OPERAND_TYPE "f16"
#else
#define OPERAND_TYPE TYPE
#endif
#define OPERANDS_TYPES OPERAND_TYPE "." OPERAND_TYPE

INLINE u32 pack_operand(float low, float high) {
  u32 pair;
  asm("cvt.rn." OPERAND_TYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE void unpack_operand(u32 pair, float* two) {
  asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32." OPERAND_TYPE " %0, a; cvt.f32." OPERAND_TYPE " %1, b; }"
      : "=f"(two[0]), "=f"(two[1])
      : "r"(pair));
}

INLINE u32 as_operand(u32 pair) {
  if (OPERAND_TYPE[0] == TYPE[0]) return pair;
  float two[2];
  return unpack(pair, two), pack_operand(two[0], two[1]);
}

// Four E4M3 values to two pairs of float16.
INLINE uint2 upcast(u32 four) {
  uint2 pairs;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(four));
  return pairs;
}
INLINE uint4 upcast(uint2 eight) {
  const uint2 low = upcast(eight.x), high = upcast(eight.y);
  return {low.x, low.y, high.x, high.y};
}

INLINE float power_of_two(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

// The activations of a gated MLP. The host defines ACTIVATION as one of them.
INLINE float times_sigmoid(float x, float logit) { return __fdividef(x, 1 + power_of_two(-1.44269504f * logit)); }
INLINE float silu(float x, float up) { return times_sigmoid(x, x) * up; }
INLINE float gelu_tanh(float x, float up) { return times_sigmoid(x, 1.5957691216f * (x + 0.044715f * x * x * x)) * up; }
INLINE float clamped_swiglu(float x, float up) {
  x = fminf(x, 7);
  return times_sigmoid(x, 1.702f * x) * (fminf(fmaxf(up, -7), 7) + 1);
}

// Over the four lanes that hold one row of an accumulator.
INLINE float row_maximum(float value) {
  value = fmaxf(value, __shfl_xor_sync(WARP, value, 1));
  return fmaxf(value, __shfl_xor_sync(WARP, value, 2));
}
INLINE float row_sum(float value) {
  value += __shfl_xor_sync(WARP, value, 1);
  return value + __shfl_xor_sync(WARP, value, 2);
}

// The two halves of launcher.py's await_inputs, whose rules hold here too.
INLINE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
INLINE void await_inputs() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

template <int COUNT> INLINE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT> INLINE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// WGMMA and TMA then see what threads have written to shared memory.
INLINE void publish_operands() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

struct Barrier {
  u64 state;

  INLINE void expect_arrivals(int count) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(count));
  }
  INLINE void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }
  INLINE void arrive_in(u32 block_of_cluster) {
    asm volatile(
        "{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [at]; }" ::"r"(
            shared_address(this)),
        "r"(block_of_cluster)
        : "memory");
  }
  INLINE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  INLINE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // Until the phase of this parity has completed.
  INLINE void wait(u32 parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again; }" ::"r"(
            shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// The barriers of DEPTH buffers that a producer fills and READERS warps read. Turns count from 0.
template <int DEPTH, int READERS = 8> struct Ring {
  Barrier filled[DEPTH], emptied[DEPTH];

  INLINE void prepare(int producers = 1, int blocks = 1) {
    for (int stage = 0; stage < DEPTH; stage++) {
      filled[stage].expect_arrivals(producers);
      emptied[stage].expect_arrivals(READERS * blocks);
    }
    publish_operands();
  }
  INLINE Barrier& claim(u32 turn) {
    emptied[turn % DEPTH].wait((turn / DEPTH + 1) % 2);
    return filled[turn % DEPTH];
  }
  INLINE void await(u32 turn) { filled[turn % DEPTH].wait(turn / DEPTH % 2); }
  INLINE void release(u32 turn) {
    if (threadIdx.x % 32 == 0) emptied[turn % DEPTH].arrive();
  }
  // For buffers that both blocks of a cluster fill.
  INLINE void release_in_pair(u32 turn) {
    if (threadIdx.x % 32 < 2) emptied[turn % DEPTH].arrive_in(threadIdx.x % 32);
  }
};

INLINE void meet_cluster() {
  asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
}

INLINE void copy_4(void* target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(target)), "l"(source) : "memory");
}
INLINE void copy_16(void* target, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(target)), "l"(source) : "memory");
}
// Or zeros, with no branch and without reading the source.
INLINE void copy_16(void* target, const void* source, bool inside) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)), "l"(source),
               "r"(inside ? 16 : 0)
               : "memory");
}
INLINE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

enum Eviction : u64 { READ_AGAIN = 0x1000000000000000, READ_ONCE = 0x12f0000000000000 };  // L2's policies.

// TMA: one box of a three-dimensional tensor. What lies outside the tensor arrives as zeros.
INLINE void copy_box(const TensorMap& map, void* target, Barrier& barrier, int column, int row, int plane,
                     u64 policy = READ_AGAIN) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(shared_address(target)),
      "l"(&map), "r"(shared_address(&barrier)), "r"(column), "r"(row), "r"(plane), "l"(policy)
      : "memory");
}

// TMA multicast: to the same place and barrier in both blocks of a cluster.
INLINE void copy_box_to_pair(const TensorMap& map, void* target, Barrier& barrier, int column, int row, int plane) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(shared_address(target)),
      "l"(&map), "r"(shared_address(&barrier)), "r"(column), "r"(row), "r"(plane), "h"(half_t(0b11))
      : "memory");
}

INLINE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// Into L2 alone, which is safe before await_inputs.
INLINE void prefetch_box(const TensorMap& map, int column, int row, int plane) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(column), "r"(row),
               "r"(plane));
}

// Four matrices of 8 x 8 16-bit values. Lane 8 m + r gives the address of row r of matrix m.
template <bool TRANSPOSED> INLINE void read_matrices(u32* pairs, const void* row) {
#define READ(FORM)                                                                        \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" FORM ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])           \
               : "r"(shared_address(row))                                                 \
               : "memory")
  if (TRANSPOSED)
    READ(".trans");
  else
    READ("");
}

// An operand in shared memory, in swizzled rows of 128 bytes. Add a byte offset divided by 16 to move within it.
// `next_columns` is the distance to the following 128 bytes of a row, which only a transposed operand needs.
INLINE u64 describe_operand(const void* tile, u32 next_columns = 16) {
  return 1ull << 62 | u64(1024 / 16) << 32 | u64(next_columns / 16) << 16 | (shared_address(tile) & 0x3ffff) / 16;
}

INLINE void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Until at most PENDING committed groups still run. `sums` are then ready; naming them keeps their uses below this.
template <int PENDING, int COUNT> INLINE void await_wgmma(float (&sums)[COUNT]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
  UNROLLED (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(sums[i])::"memory");
}

#define SUMS_4(at) "+f"(sums[at]), "+f"(sums[at + 1]), "+f"(sums[at + 2]), "+f"(sums[at + 3])
#define SUMS_16(at) SUMS_4(at), SUMS_4(at + 4), SUMS_4(at + 8), SUMS_4(at + 12)
#define SUMS_64 SUMS_16(0), SUMS_16(16), SUMS_16(32), SUMS_16(48)
#define FIRST_64_OPERANDS                                                                                          \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, " \
  "%24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, " \
  "%46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

// sums[64 x 128] (+)= left[64 x 16] right[16 x 128], by a warpgroup. Lane 4 r + c of warp w holds, in
// sums[4 j + 2 h + i], row 16 w + 8 h + r and column 8 j + 2 c + i; `left` is laid out alike, in packed pairs.
template <bool TRANSPOSED> INLINE void multiply(float (&sums)[64], const u32* left, u64 right, bool adding) {
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %69, 0; wgmma.mma_async.sync.aligned.m64n128k16.f32." OPERANDS_TYPES
               " {" FIRST_64_OPERANDS "}, {%64, %65, %66, %67}, %68, add, 1, 1, %70; }"
               : SUMS_64
               : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "r"(int(adding)),
                 "n"(int(TRANSPOSED)));
}

// sums[16 x 8] += left[16 x 16] right[16 x 8], by one warp, laid out as for `multiply`.
INLINE void multiply_in_warp(float* sums, uint4 left, uint2 right) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." OPERANDS_TYPES
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : SUMS_4(0)
      : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right.x), "r"(right.y));
}

// sums[64 x 64] = left[64 x 64 RUNS] times the transpose of right[64 x 64 RUNS]. Both lie in runs of 64 columns.
template <int RUNS> INLINE void score_tile(float (&sums)[32], const void* left, const void* right) {
  const u64 first = describe_operand(left), second = describe_operand(right);
  begin_wgmma();
  UNROLLED (int k = 0; k < 4 * RUNS; k++) {
    const int offset = (k / 4 * 64 * 128 + k % 4 * 32) / 16;
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %34, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32." OPERANDS_TYPES
                 " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, "
                 "%21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, %32, %33, add, 1, 1, 0, 0; }"
                 : SUMS_16(0), SUMS_16(16)
                 : "l"(first + offset), "l"(second + offset), "r"(int(k > 0)));
  }
  commit_wgmma();
}

// sums[64 x 128 PAIRS] += weights[64 x 64] values[64 x 128 PAIRS], which lie in runs of 64 columns.
template <int PAIRS> INLINE void mix_tile(float (&sums)[PAIRS][64], const u32 (&weights)[16], const void* values) {
  const u64 right = describe_operand(values, 64 * 128);
  begin_wgmma();
  UNROLLED (int i = 0; i < 4 * PAIRS; i++)
    multiply<true>(sums[i % PAIRS], weights + i / PAIRS * 4, right + (i % PAIRS * 128 + i / PAIRS * 16) * 128 / 16,
                   true);
  commit_wgmma();
}

// Gives each of four neighbouring lanes 16 contiguous bytes: before, lane c has piece c of four runs; after, run c.
INLINE uint4 gather_run(u32 a, u32 b, u32 c, u32 d) {
  const bool odd = threadIdx.x & 1, upper = threadIdx.x & 2;
  u32 first = __shfl_xor_sync(WARP, odd ? a : b, 1), second = __shfl_xor_sync(WARP, odd ? c : d, 1);
  if (odd)
    a = first, c = second;
  else
    b = first, d = second;
  first = __shfl_xor_sync(WARP, upper ? a : c, 2), second = __shfl_xor_sync(WARP, upper ? b : d, 2);
  if (upper)
    a = first, b = second;
  else
    c = first, d = second;
  return {a, b, c, d};
}

// One of a lane's two rows of `multiply`'s sums, times `factor`, as COLUMNS 16-bit values. All lanes must call it.
template <int COLUMNS = 128>
INLINE void store_row(half_t* target, const float* sums, int half, float factor, bool wanted) {
  UNROLLED (int run = 0; run < (COLUMNS + 31) / 32; run++) {
    u32 pairs[4];
    UNROLLED (int j = 0; j < 4; j++) {
      const int at = 16 * run + 4 * j + 2 * half;
      pairs[j] = pack(sums[at] * factor, sums[at + 1] * factor);
    }
    const uint4 values = gather_run(pairs[0], pairs[1], pairs[2], pairs[3]);
    const int piece = 4 * run + threadIdx.x % 4;
    if (wanted && 8 * piece < COLUMNS) ((uint4*)target)[piece] = values;
  }
}

INLINE int sum_up_to_lane(int value) {
  UNROLLED (int step = 1; step < 32; step *= 2) {
    const int below = __shfl_up_sync(WARP, value, step);
    if (threadIdx.x % 32 >= step) value += below;
  }
  return value;
}

// A row's reference score is raised only when a score exceeds it by this much, in base 2. Most tiles then need no
// rescaling, and weights of up to 2^8 lose nothing in either 16-bit type.
constexpr float SLACK = 8;

struct Softmax {
  float peak[2] = {-1e30f, -1e30f}, total[2] = {0, 0}, decay[2];
  bool decays;

  // Turns scores into weights in place.
  template <int COUNT> INLINE void weigh(float (&scores)[COUNT], float scale) {
    float highest[2];
    UNROLLED (int half = 0; half < 2; half++) {
      float& most = highest[half] = scores[2 * half];
      UNROLLED (int j = 0; j < COUNT / 4; j++)
        most = fmaxf(most, fmaxf(scores[4 * j + 2 * half], scores[4 * j + 2 * half + 1]));
      most = row_maximum(most) * scale;
    }
    const bool rises[2] = {highest[0] > peak[0] + SLACK, highest[1] > peak[1] + SLACK};
    decays = __any_sync(WARP, rises[0] || rises[1]);
    UNROLLED (int half = 0; half < 2; half++) {
      const float reference = rises[half] ? highest[half] : peak[half];
      decay[half] = power_of_two(peak[half] - reference), peak[half] = reference;
      total[half] *= decay[half];
    }
    UNROLLED (int i = 0; i < COUNT; i++)
      total[i / 2 % 2] += scores[i] = power_of_two(scores[i] * scale - peak[i / 2 % 2]);
  }
};

// Ping-pong: two warpgroups take turns at the tensor cores.
INLINE void await_turn(int group) { asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory"); }
INLINE void pass_turn(int group) { asm volatile("bar.arrive %0, 256;" ::"r"(2 - group) : "memory"); }

// Of one of a lane's two rows of scores, all but the first `visible`.
template <int COUNT> INLINE void hide_keys(float (&scores)[COUNT], int half, int visible) {
  UNROLLED (int i = 0; i < COUNT / 2; i++) {
    if (i / 2 * 8 + i % 2 + int(threadIdx.x % 4) * 2 >= visible) scores[i / 2 * 4 + 2 * half + i % 2] = -INFINITE;
  }
}
