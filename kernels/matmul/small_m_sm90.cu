// A dense GEMM for small M, which is bound by reading the weights. A block takes ROWS rows of them, for all tokens and
// for one of PARTS split-K ranges, whose partial sums the next op adds up. A GATED block has gates, then their ups.
// With more tiles than SMs, it takes up to ROUNDS of them in a row, and PARTS is 1.
// The host also defines INPUTS, OUTPUTS, FP8 (scaled in blocks of 128 x 128), TOKENS, GROUPS, and the pipelines' depths.
//
// One producer warp copies weights, starting while earlier kernels still run. Another copies the tokens, which GROUPS
// consumer warpgroups share.

constexpr int STEP_INPUTS = FP8 ? 128 : 64, STEPS = INPUTS / STEP_INPUTS;
constexpr int TILE_OUTPUTS = GATED ? ROWS / 2 : ROWS, TILES = OUTPUTS / TILE_OUTPUTS;
constexpr int SLABS = TOKENS / 64 / GROUPS;                   // A group's runs of 64 tokens.
constexpr int AT_ONCE = FP8 && ROWS > 128 ? ROWS / 2 : ROWS;  // Rows in one instruction.
constexpr int REGISTERS = SLABS * ROWS / 2 + FP8 * AT_ONCE / 2 + 24;

struct Shared {
  char weights[WEIGHT_STAGES][ROWS][128], inputs[INPUT_STAGES][TOKENS][128];
  float input_scales[INPUT_STAGES][FP8 ? TOKENS : 1], weight_scales[FP8 ? (STEPS / PARTS + 1) * ROUNDS : 1][ROWS / 32];
  Ring<WEIGHT_STAGES, 4 * GROUPS> weight_ring;
  Ring<INPUT_STAGES, 4 * GROUPS> input_ring;
};

struct Share {
  static constexpr int BLOCKS = (TILES + ROUNDS - 1) / ROUNDS;  // Of one part.
  int first_tile = blockIdx.x % BLOCKS * ROUNDS, part = blockIdx.x / BLOCKS;
  int first_step = part * STEPS / PARTS, steps = (part + 1) * STEPS / PARTS - first_step;
  int turns = ROUNDS == 1 ? steps : min(ROUNDS, TILES - first_tile) * STEPS;  // The steps of all its tiles.

  INLINE int tile(int turn) const { return ROUNDS == 1 ? first_tile : first_tile + turn / STEPS; }
  INLINE int step(int turn) const { return ROUNDS == 1 ? first_step + turn : turn % STEPS; }
  INLINE int weight_row(int turn, int row) const {
    return tile(turn) * TILE_OUTPUTS + row % TILE_OUTPUTS + row / TILE_OUTPUTS * OUTPUTS;
  }
};

INLINE void copy_weights(Shared& shared, const Share& share, const TensorMap& weights) {
  ROLLED (int turn = 0; turn < share.turns; turn++) {
    Barrier& filled = shared.weight_ring.claim(turn);
    filled.arrive_expecting(sizeof(shared.weights[0]));
    UNROLLED (int row = 0; row < ROWS; row += ROWS / 2) {
      copy_box(weights, shared.weights[turn % WEIGHT_STAGES][row], filled, share.step(turn) * STEP_INPUTS,
               share.weight_row(turn, row), 0, READ_ONCE);
    }
  }
}

INLINE void copy_inputs(Shared& shared, const Share& share, const TensorMap& x, const float* x_scales, int tokens) {
  const int lane = threadIdx.x % 32;
  if (!FP8 && lane > 0) return;  // No barrier would wait for the others, so they could miss a phase.
  prefetch_map(x);
  await_inputs();
  ROLLED (int turn = 0; turn < share.turns; turn++) {
    const int stage = turn % INPUT_STAGES;
    Barrier& filled = shared.input_ring.claim(turn);
    if (lane == 0) {
      filled.arrive_expecting(sizeof(shared.inputs[0]));
      copy_box(x, shared.inputs[stage], filled, share.step(turn) * STEP_INPUTS, 0, 0);
    }
    if (!FP8) continue;
    UNROLLED (int token = lane; token - lane < TOKENS; token += 32) {
      if (token < tokens)
        copy_4(&shared.input_scales[stage][token], x_scales + share.step(turn) * tokens + token);
    }
    filled.arrive_after_copies();
  }
  await_copies();
}

INLINE void release(Shared& shared, int turn) { shared.weight_ring.release(turn), shared.input_ring.release(turn); }

#define LIST_48                                                                                                       \
  "%3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, " \
  "%27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, "    \
  "%49, %50"
#define LIST_64 LIST_48 ", %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66"
#define LIST_96                                                                                            \
  LIST_64                                                                                                  \
  ", %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, " \
  "%87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98"
#if FP8
#define WGMMA(WIDTH, LIST) "m64n" WIDTH "k32.f32.e4m3.e4m3 {" LIST "}, %0, %1, add, 1, 1"
#else
#define WGMMA(WIDTH, LIST) "m64n" WIDTH "k16.f32." TYPE "." TYPE " {" LIST "}, %0, %1, add, 1, 1, 0, 0"
#endif
// The descriptors pass for outputs, so that their numbers do not depend on the width.
#define MULTIPLY(WIDTH, LIST, ...)                                                                                  \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %2, 0; wgmma.mma_async.sync.aligned." WGMMA(WIDTH, LIST) "; }" \
               : "+l"(left), "+l"(right), "+r"(adding), __VA_ARGS__)

// sums[64 x AT_ONCE] (+)= one step's tokens times its rows of weights, laid out as for `multiply`.
template <int COUNT> INLINE void multiply_step(float (&sums)[COUNT], const void* tokens, const void* rows, bool adds) {
  UNROLLED (int k = 0; k < 4; k++) {
    u64 left = describe_operand(tokens) + 2 * k, right = describe_operand(rows) + 2 * k;
    int adding = adds || k > 0;
    if constexpr (COUNT == 48) MULTIPLY("96", LIST_48, SUMS_16(0), SUMS_16(16), SUMS_16(32));
    if constexpr (COUNT == 64) MULTIPLY("128", LIST_64, SUMS_64);
    if constexpr (COUNT == 96) MULTIPLY("192", LIST_96, SUMS_64, SUMS_16(64), SUMS_16(80));
  }
}

INLINE void add_16_bit(float (&sums)[SLABS][ROWS / 2], Shared& shared, int turn, int first_token) {
  begin_wgmma();
  UNROLLED (int slab = 0; slab < SLABS; slab++) {
    multiply_step(sums[slab], shared.inputs[turn % INPUT_STAGES][first_token + 64 * slab],
                  shared.weights[turn % WEIGHT_STAGES], true);
  }
  commit_wgmma();
  UNROLLED (int slab = 0; slab < SLABS; slab++) await_wgmma<0>(sums[slab]);
  release(shared, turn);
}

// FP8 tensor cores accumulate with few bits, so each step's result is scaled into a float32 total of its own.
INLINE void add_fp8(float (&sums)[SLABS][ROWS / 2], Shared& shared, int turn, int first_token, int own_token) {
  UNROLLED (int i = 0; i < SLABS * ROWS / AT_ONCE; i++) {
    const int slab = i % SLABS, row = i / SLABS * AT_ONCE, stage = turn % INPUT_STAGES;
    constexpr int RUN = ROWS == 128 && !GATED ? 128 : 32;  // Rows that surely share a scale.
    float product[AT_ONCE / 2];
    begin_wgmma();
    multiply_step(product, shared.inputs[stage][first_token + 64 * slab], shared.weights[turn % WEIGHT_STAGES][row],
                  false);
    commit_wgmma();
    const float* scales = &shared.input_scales[stage][own_token + 64 * slab];
    const float token_scales[2] = {scales[0], scales[8]};
    await_wgmma<0>(product);
    if (i + 1 == SLABS * ROWS / AT_ONCE) __syncwarp(), release(shared, turn);
    UNROLLED (int j = 0; j < AT_ONCE / 2; j++) {
      const float scale = shared.weight_scales[turn][(row + 2 * j) / RUN];
      sums[slab][row / 2 + j] += product[j] * (token_scales[j / 2 % 2] * scale);
    }
  }
}

extern "C" __global__ __launch_bounds__(128 * (GROUPS + 1), 1) void small_m_sm90(const __grid_constant__ TensorMap weights,
                                                                         const __grid_constant__ TensorMap x,
                                                                         const float* scales, const float* x_scales,
                                                                         half_t* out, int tokens) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *(Shared*)memory;
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  let_next_kernel_start();
  const Share share;
  if (share.part >= PARTS) return;
  if (threadIdx.x == 0) shared.weight_ring.prepare(), shared.input_ring.prepare(FP8 ? 1 + 32 : 1);
  __syncthreads();

  // Where they are enough, registers are left as they are: the kernels before and after then fit beside this one.
  constexpr bool NEEDS_MORE = REGISTERS * (GROUPS + 1) > 512;
  const int group = __shfl_sync(WARP, threadIdx.x / 128, 0) - 1;
  if (group < 0) {
    if (NEEDS_MORE) give_up_registers<GROUPS == 2 ? 40 : 32>();
    if (threadIdx.x == 0) copy_weights(shared, share, weights);
    if (threadIdx.x / 32 == 1) copy_inputs(shared, share, x, x_scales, tokens);
  } else {
    if (NEEDS_MORE) take_registers<GROUPS == 2 ? 232 : 160>();
    if (FP8) {
      constexpr int RUNS = ROWS / 32;
      for (int i = threadIdx.x - 128; i < share.turns * RUNS; i += 128 * GROUPS)
        shared.weight_scales[i / RUNS][i % RUNS] =
            scales[share.weight_row(i / RUNS, i % RUNS * 32) / 128 * STEPS + share.step(i / RUNS)];
      asm volatile("bar.sync 1, %0;" ::"n"(128 * GROUPS) : "memory");
    }
    const int first_token = group * SLABS * 64;
    const int own_token = first_token + threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
    ROLLED (int first = 0; ROUNDS == 1 ? first == 0 : first < share.turns; first += STEPS) {
      float sums[SLABS][ROWS / 2] = {};
      ROLLED (int turn = first; turn < first + share.steps; turn++) {
        shared.weight_ring.await(turn), shared.input_ring.await(turn);
        if constexpr (FP8)
          add_fp8(sums, shared, turn, first_token, own_token);
        else
          add_16_bit(sums, shared, turn, first_token);
      }
      UNROLLED (int slab = 0; slab < SLABS; slab++) {
        if (GATED)
          UNROLLED (int i = 0; i < ROWS / 4; i++) sums[slab][i] = ACTIVATION(sums[slab][i], sums[slab][i + ROWS / 4]);
        UNROLLED (int half = 0; half < 2; half++) {
          const int token = own_token + 64 * slab + 8 * half;
          half_t* target = out + (u64(token) * PARTS + share.part) * OUTPUTS + share.tile(first) * TILE_OUTPUTS;
          store_row<TILE_OUTPUTS>(target, sums[slab], half, 1, token < tokens);
        }
      }
    }
  }
}
