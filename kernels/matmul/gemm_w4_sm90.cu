// A persistent GEMM for 4-bit weights, dense or grouped by expert, for any M. Weights are dequantised in registers, so
// they are WGMMA's left operand, and the tokens are its N. A tile is 64 rows for each of CONSUMERS warpgroups, by TOKENS.
// The host also defines OUTPUTS, GATED, CHOICES, EXPERTS (0 if dense), STEP (inputs a stage), STAGES, and
// WGMMAS, which lists the instruction's widths from LEAST_WIDTH to TOKENS, WIDTH_STEP apart. An expert's tokens are
// divided evenly among its tiles, and each takes the narrowest that holds them. If SORTED, x has the rows of all
// experts' token tiles, end to end.

constexpr bool GATHERS = EXPERTS && !SORTED;
constexpr int HALF = 32 * CONSUMERS, TILE_OUTPUTS = GATED ? HALF : 2 * HALF;  // A gated tile's second half is its ups.
constexpr int OUTPUT_TILES = (OUTPUTS + TILE_OUTPUTS - 1) / TILE_OUTPUTS, ROWS = OUTPUTS * (1 + GATED);
constexpr int STEPS = (INPUTS + STEP - 1) / STEP, CHUNKS = STEP / 64, STEP_GROUPS = STEP / GROUP;
constexpr int TOKEN_TILES_TOGETHER = 1024 / TOKENS;  // Tiles in flight read as many bytes of x as of weights.

template <typename T> struct alignas(128) GroupBox {
  T values[STEP_GROUPS][HALF];
};

struct Shared {
  char x[STAGES][CHUNKS][TOKENS][128], words[STAGES][2][HALF][STEP / 2];
  GroupBox<scale_t> scales[STAGES][2];
  GroupBox<unsigned char> zeros[ZERO_POINTS ? STAGES : 1][2];
  Ring<STAGES, 4 * CONSUMERS> ring;
  ExpertTiles<TOKENS> experts;
};

struct Tile {
  int number = blockIdx.x - gridDim.x, expert = 0;
  int place, first_output, first, count;  // It has members `first` to `count` of the expert's pairs.
  int split, begin, end;                  // Split-K: its steps.
  int first_row;                          // In x, unless the tile gathers.

  // Returns whether this block has another tile. With experts, for a whole warp.
  INLINE bool advance(const Shared& shared, int tokens, u32 splits) {
    number += gridDim.x;
    const u32 own = number / splits;
    int first_tile, tiles;
    split = number % splits, begin = split * STEPS / splits, end = (split + 1) * STEPS / splits;
    if (EXPERTS) {
      expert = shared.experts.owner(own / OUTPUT_TILES, expert);
      if (expert == EXPERTS) return false;
      place = shared.experts.places[expert], count = shared.experts.counts[expert];
      tiles = (count + TOKENS - 1) / TOKENS, first_tile = shared.experts.ends[expert] - tiles;
    } else {
      const int all_tiles = (tokens + TOKENS - 1) / TOKENS;
      if (own >= all_tiles * OUTPUT_TILES) return false;
      place = 0, count = tokens, first_tile = own / OUTPUT_TILES / TOKEN_TILES_TOGETHER * TOKEN_TILES_TOGETHER;
      tiles = min(all_tiles - first_tile, TOKEN_TILES_TOGETHER);
    }
    const u32 within = own - first_tile * OUTPUT_TILES;
    const u32 each = EXPERTS ? u32(count + 8 * tiles - 1) / (8 * tiles) * 8 : TOKENS;
    first_output = within / tiles * TILE_OUTPUTS, first_row = first_tile * TOKENS + within % tiles * each;
    first = EXPERTS ? within % tiles * each : first_row, count = min(count, int(first + each));
    return true;
  }

  // The output's row for one of the tile's tokens, or -1.
  INLINE int pair(const int* pairs, int tokens, int token) const {
    return token >= TOKENS || first + token >= count ? -1 : EXPERTS ? pairs[expert * tokens + first + token] : first + token;
  }
  // The matrix's row for one of the tile's.
  INLINE int weight_row(int row) const { return first_output + row % TILE_OUTPUTS + row / TILE_OUTPUTS * OUTPUTS; }
};

struct Sources {
  const TensorMap &words, &scales, &zeros, &x_map;
  const char* x;
  const int* pairs;
};

// Past the last input, TMA brings zeros. Tokens that a tile lacks keep what they held, and their sums are not stored.
INLINE void load_tiles(Shared& shared, const Sources& from, int tokens, int splits, bool inputs) {
  const int token = threadIdx.x % 64 / 8, piece = threadIdx.x % 8;
  const u64 policy = !EXPERTS && tokens <= TOKENS ? READ_ONCE : READ_AGAIN;
  Tile tile;
  for (u32 turn = 0; tile.advance(shared, tokens, splits);) {
    int offsets[TOKENS / 8];  // Of this thread's tokens in x, in 16 bytes; negative for none.
    if (GATHERS && inputs) UNROLLED (int i = 0; i < TOKENS / 8; i++) {
      // The gate-up GEMM reads tokens; the down GEMM reads (token, choice) pairs.
      const int pair = tile.pair(from.pairs, tokens, token + 8 * i);
      offsets[i] = pair < 0 ? -1 : u32(pair) / (GATED && EXPERTS ? CHOICES : 1) * (INPUTS / 8);
      asm volatile("" : "+r"(offsets[i]));  // Or it would be worked out again for every step.
    }
    ROLLED (int step = tile.begin; step < tile.end; step++, turn++) {
      const int stage = turn % STAGES;
      Barrier& filled = shared.ring.claim(turn);
      if (EXPERTS && (SORTED || !inputs)) __syncwarp();  // No barrier waits for the idle lanes, which could miss a phase.
      if (!inputs && threadIdx.x == 0) {
        filled.arrive_expecting(sizeof(shared.words[0]) + 2 * STEP_GROUPS * HALF * (sizeof(scale_t) + ZERO_POINTS));
        UNROLLED (int half = 0; half < 2; half++) {
          const int row = tile.weight_row(half * HALF);
          copy_box(from.words, shared.words[stage][half], filled, step * (STEP / 2), row, tile.place, policy);
          copy_box(from.scales, &shared.scales[stage][half], filled, row, step * STEP_GROUPS, tile.place);
          if (ZERO_POINTS) copy_box(from.zeros, &shared.zeros[stage][half], filled, row, step * STEP_GROUPS, tile.place);
        }
      }
      if (!inputs) continue;
      if (!GATHERS) {
        if (threadIdx.x != 64) continue;
        filled.arrive_expecting(sizeof(shared.x[0]));
        UNROLLED (int chunk = 0; chunk < CHUNKS; chunk++)
          copy_box(from.x_map, shared.x[stage][chunk], filled, step * STEP + chunk * 64, tile.first_row, 0);
        continue;
      }
      const uint4* source = (const uint4*)from.x + step * (STEP / 8) + piece;
      char* targets = &shared.x[stage][0][token][(piece ^ token) * 16];
      UNROLLED (int i = 0; i < TOKENS / 8; i++) UNROLLED (int chunk = 0; chunk < CHUNKS; chunk++) {
        const bool inside = INPUTS % STEP == 0 || step * STEP + chunk * 64 + piece * 8 < INPUTS;
        if (offsets[i] >= 0) copy_16(targets + (chunk * TOKENS + 8 * i) * 128, source + offsets[i] + 8 * chunk, inside);
      }
      filled.arrive_after_copies();
    }
  }
  await_copies();
}

// The first of the tile's rows in either half of a warp's 16. A gate and its up meet in one lane.
INLINE int warp_row(int half) {
  const int warp = threadIdx.x / 32 - 4;
  return GATED ? half * HALF + 8 * warp : 16 * warp + 8 * half;
}

INLINE void dequantise(u32 (&weights)[16], Dequantiser (&rows)[2], const Shared& shared, int stage, int chunk) {
  const int lane = threadIdx.x % 32, at = (warp_row(lane / 8 % 2) + lane % 8) * (STEP / 2) + (2 * chunk + lane / 16) * 16;
  u32 words[4];
  read_matrices<false>(words, shared.words[stage][0][0] + (at ^ at / 128 % (STEP / 32) * 16));
  UNROLLED (int k = 0; k < 4; k++) UNROLLED (int half = 0; half < 2; half++) {
    const int input = 64 * chunk + 16 * k, box = warp_row(half) / HALF, row = warp_row(half) % HALF + lane / 4;
    if (input % GROUP == 0)
      rows[half].set(shared.scales[stage][box].values[input / GROUP][row],
                     ZERO_POINTS ? shared.zeros[stage][box].values[input / GROUP][row] : 8);
    UNROLLED (int i = 0; i < 2; i++) weights[4 * k + 2 * i + half] = rows[half](words[k / 2 * 2 + half], k % 2 * 2 + i);
  }
  UNROLLED (int i = 0; i < 16; i++) asm volatile("" : "+r"(weights[i]));  // Keeps all this ahead of the WGMMAs.
}

// A chunk of 64 inputs is dequantised while the tensor cores multiply the one before it.
template <int WIDTH> INLINE void sum_tile(float (&sums)[WIDTH / 2], Shared& shared, u32& turn, int steps) {
  constexpr bool DRAINS = TOKENS <= 64;  // Where memory is the limit, a stage is better freed at once.
  __builtin_assume(steps > 0);
  await_wgmma<0>(sums);
  u32 weights[2][16];
  ROLLED (int step = 0; step < steps; step++, turn++) {
    shared.ring.await(turn);
    if (GATHERS) publish_operands();
    Dequantiser rows[2];
    UNROLLED (int chunk = 0; chunk < CHUNKS; chunk++) {
      dequantise(weights[chunk % 2], rows, shared, turn % STAGES, chunk);
      const u64 x = describe_operand(shared.x[turn % STAGES][chunk]);
      begin_wgmma();
      UNROLLED (int k = 0; k < 4; k++) {
        const u32* left = weights[chunk % 2] + 4 * k;
#define WGMMA(N, OPERANDS, ...)                                                                           \
  if constexpr (N == WIDTH)                                                                               \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." OPERANDS_TYPES OPERANDS ", 1, 1, 1, 0;" \
                 : __VA_ARGS__                                                                            \
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(x + 2 * k));
        WGMMAS
      }
      commit_wgmma();
      asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
      if (!DRAINS && chunk == 0 && step > 0) shared.ring.release(turn - 1);
    }
    if (DRAINS) await_wgmma<0>(sums), shared.ring.release(turn);
  }
  if (!DRAINS) await_wgmma<0>(sums), shared.ring.release(turn - 1);
}

// Split-K: true in the last of the warps that share these rows, which then has their total, added in a fixed order.
INLINE bool reduce_splits(float (&sums)[TOKENS / 2], const Tile& tile, int splits, float4* scratch, int* arrivals) {
  const int owner = tile.number / splits * 4 * CONSUMERS + threadIdx.x / 32 - 4;
  float4* parts = scratch + u64(owner) * splits * (4 * TOKENS) + threadIdx.x % 32;
  UNROLLED (int j = 0; j < TOKENS / 8; j++)
    parts[tile.split * 4 * TOKENS + 32 * j] = {sums[4 * j], sums[4 * j + 1], sums[4 * j + 2], sums[4 * j + 3]};
  __syncwarp();
  int before = 0;
  if (threadIdx.x % 32 == 0)
    asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(arrivals + owner), "r"(splits - 1) : "memory");
  __syncwarp();
  if (__shfl_sync(WARP, before, 0) != splits - 1) return false;
  UNROLLED (int i = 0; i < TOKENS / 2; i++) sums[i] = 0;
  for (int split = 0; split < splits; split++) UNROLLED (int j = 0; j < TOKENS / 8; j++) {
    const float4 part = __ldcg(parts + split * 4 * TOKENS + 32 * j);
    sums[4 * j] += part.x, sums[4 * j + 1] += part.y, sums[4 * j + 2] += part.z, sums[4 * j + 3] += part.w;
  }
  return true;
}

// What a lane needs to store a tile, read before the tile's sums. Each store is of 8 outputs of one token.
template <int WIDTH> struct Epilogue {
  static constexpr int MATRICES = WIDTH / (GATED ? 8 : 4), STORES = (MATRICES + 3) / 4;  // Of 8 x 8 outputs.
  float factor[2];
  half_t bias[2];  // As stored: converting it would make the sums wait for the load.
  int pairs[STORES], output;

  INLINE Epilogue(const Tile& tile, const float* row_scales, const half_t* biases, const int* all_pairs, int tokens) {
    const int r = threadIdx.x % 32 / 4, c = threadIdx.x % 4;
    UNROLLED (int half = 0; half < 2; half++) {
      const int row = tile.place * ROWS + min(tile.weight_row(warp_row(half) + r), ROWS - 1);
      factor[half] = FP4 ? row_scales[row] : 1, bias[half] = BIASED ? biases[row] : 0;
    }
    output = tile.first_output + warp_row(GATED ? 0 : c % 2);
    UNROLLED (int i = 0; i < STORES; i++) pairs[i] = tile.pair(all_pairs, tokens, 8 * ((4 * i + c) / (2 - GATED)) + r);
  }

  INLINE void store(const float (&sums)[WIDTH / 2], half_t* out, int row_stride) const {
    const auto value = [&](int i) { return sums[i] * factor[i / 2 % 2] + to_float(bias[i / 2 % 2]); };
    const auto gated = [&](int i) { return ACTIVATION(value(i), value(i + 2)); };
    UNROLLED (int i = 0; i < STORES; i++) {
      u32 pieces[4] = {};
      UNROLLED (int m = 4 * i; m < 4 * i + 4 && m < MATRICES; m++) {
        const u32 by_output = GATED ? pack(gated(4 * m), gated(4 * m + 1)) : pack(value(2 * m), value(2 * m + 1));
        asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(pieces[m % 4]) : "r"(by_output));
      }
      const uint4 run = gather_run(pieces[0], pieces[1], pieces[2], pieces[3]);
      if (pairs[i] >= 0 && output < OUTPUTS) *(uint4*)(out + u64(pairs[i]) * row_stride + output) = run;
    }
  }
};

struct Results {
  const float* row_scales;
  const half_t* bias;
  const int* pairs;
  half_t* out;
  float4* scratch;
  int *arrivals, tokens, splits;
};

template <int WIDTH> INLINE void multiply_tile(Shared& shared, const Tile& tile, u32& turn, const Results& to) {
  if constexpr (WIDTH < TOKENS)
    if (__shfl_sync(WARP, tile.count - tile.first, 0) > WIDTH)
      return multiply_tile<WIDTH + WIDTH_STEP>(shared, tile, turn, to);
  const Epilogue<WIDTH> epilogue(tile, to.row_scales, to.bias, to.pairs, to.tokens);
  float sums[WIDTH / 2] = {};
  sum_tile<WIDTH>(sums, shared, turn, tile.end - tile.begin);
  if constexpr (WIDTH == TOKENS && !EXPERTS)
    if (to.scratch && !reduce_splits(sums, tile, to.splits, to.scratch, to.arrivals)) return;
  epilogue.store(sums, to.scratch ? to.out : to.out + tile.split * OUTPUTS, to.scratch ? OUTPUTS : to.splits * OUTPUTS);
}

// Tokens are gathered from `x`, or else read through `x_map`. Without `scratch`, split-K
// partial sums are left to the next op.
extern "C" __global__ __launch_bounds__(128 * (CONSUMERS + 1), 1) void gemm_w4_sm90(
    const __grid_constant__ TensorMap words, const __grid_constant__ TensorMap scales,
    const __grid_constant__ TensorMap zeros, const float* row_scales, const half_t* bias,
    const __grid_constant__ TensorMap x_map, const char* x, half_t* out, const int* counts, const int* pairs, const int* held, int tokens,
    int splits, float4* scratch, int* arrivals) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *(Shared*)memory;
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  let_next_kernel_start();
  if (threadIdx.x == 0) shared.ring.prepare(GATHERS ? 1 + 64 : 2);
  __syncthreads();
  if (EXPERTS) splits = 1, await_inputs(), shared.experts.list(counts, held);

  constexpr bool MOVES_REGISTERS = TOKENS > 64 && TOKENS * CONSUMERS > 256;
  if (__shfl_sync(WARP, threadIdx.x / 128, 0) == 0) {
    if (MOVES_REGISTERS) give_up_registers<56>();
    const Sources from = {words, scales, zeros, x_map, x, pairs};
    if (!EXPERTS && threadIdx.x == 64) prefetch_map(x_map), await_inputs();
    // The first warp copies weights, without waiting for earlier kernels if it can. The last two copy tokens.
    if (threadIdx.x < (EXPERTS ? 32 : 1)) load_tiles(shared, from, tokens, splits, false);
    if (threadIdx.x - 64 < (GATHERS ? 64 : EXPERTS ? 32 : 1)) load_tiles(shared, from, tokens, splits, true);
  } else {
    if (MOVES_REGISTERS) take_registers<CONSUMERS == 2 ? 224 : 152>();
    Tile tile;
    const Results to = {row_scales, bias, pairs, out, scratch, arrivals, tokens, splits};
    for (u32 turn = 0; tile.advance(shared, tokens, splits);) multiply_tile<LEAST_WIDTH>(shared, tile, turn, to);
  }
}
