// A persistent GEMM, as gemm.py's, in tiles of 128 tokens x 256 rows of weights: 256 outputs, or the gates and ups of 128.
// The host defines INPUTS, OUTPUTS, GATED, FP8 (scaled in blocks of 128 x 128), ROUND_UP, CHOICES, COUNT_STRIDE,
// EXPERTS, which is 0 for a dense GEMM, and PAIRED. A gated FP8 GEMM quantises its outputs.
//
// A producer warpgroup copies tokens and weights, running ahead into the next tile. Two consumers take 64 tokens each.
// PAIRED blocks have the same weights and neighbouring tokens, and each copies half of the weights for both. In a large
// GEMM that is faster because it takes less power.

constexpr int TOKENS = 128, STAGES = 4, ROW_BYTES = INPUTS * (FP8 ? 1 : 2), STEPS = ROW_BYTES / 128;
constexpr int OUTPUT_TILES = GATED ? (OUTPUTS + 127) / 128 : OUTPUTS / 256;
constexpr int TAIL = OUTPUTS % 128;  // The outputs of a last, narrower tile. Only 16-bit gated experts may have one.
constexpr int STEP_INPUTS = FP8 ? 128 : 64, LOADERS = EXPERTS ? 128 : FP8 ? 32 : 1;
constexpr bool STREAM_K = !EXPERTS && !PAIRED && STEPS > 1;
constexpr int TOKEN_TILES_TOGETHER = 16;  // Dense tiles in flight cover a square of the output, which keeps L2 warm.

struct Shared {
  char weights[STAGES][2][128][128], inputs[STAGES][TOKENS][128];
  float input_scales[STAGES][TOKENS], weight_scales[STAGES][2];
  Ring<STAGES> ring;
  ExpertTiles<TOKENS> experts;
};

// Stream-K: where the last wave would leave half of the blocks idle, two blocks share each of its `streamed` tiles.
// One does the first half before its own tiles, and the other carries on from those sums after its own.
struct Tile {
  int streamed, number, expert = 0;
  int place, output_tile, first, count;  // It has members `first` onwards of the expert's `count` pairs.
  int begin, end;                        // Its steps.

  INLINE Tile(int streamed) : streamed(STREAM_K ? streamed : 0) {
    number = blockIdx.x < this->streamed ? blockIdx.x - gridDim.x : blockIdx.x;
  }

  // Returns whether this block has a tile left. For a whole warp.
  INLINE bool find(const Shared& shared, int tokens) {
    int first_tile, tiles, own = number;
    begin = 0, end = STEPS;
    if (EXPERTS) {
      expert = shared.experts.owner(number / OUTPUT_TILES, expert);
      if (expert == EXPERTS) return false;
      place = shared.experts.places[expert], count = shared.experts.counts[expert];
      tiles = (count + TOKENS - 1) / TOKENS, first_tile = shared.experts.ends[expert] - tiles;
    } else {
      const int all_tiles = ((tokens + TOKENS - 1) / TOKENS + PAIRED) & ~PAIRED;  // A pair's second may be empty.
      const int whole = all_tiles * OUTPUT_TILES - streamed;
      if (STREAM_K && number < 0) {
        own = whole + blockIdx.x, end = STEPS / 2;
      } else if (number >= whole) {
        own = number - streamed, begin = STEPS / 2;
        if (own < whole || own >= whole + streamed) return false;
      }
      place = 0, count = tokens, first_tile = own / OUTPUT_TILES / TOKEN_TILES_TOGETHER * TOKEN_TILES_TOGETHER;
      tiles = min(all_tiles - first_tile, TOKEN_TILES_TOGETHER);
    }
    const u32 within = own - first_tile * OUTPUT_TILES;
    output_tile = within / tiles, first = ((EXPERTS ? 0 : first_tile) + within % tiles) * TOKENS;
    number += gridDim.x;
    return true;
  }

  // The output's row for one of the tile's, or -1.
  INLINE int pair(const int* pairs, int tokens, int row) const {
    return first + row >= count ? -1 : EXPERTS ? pairs[expert * tokens + first + row] : first + row;
  }
  // Of either half of the weights, in blocks of 128 rows.
  INLINE int block(int half) const { return GATED ? half * OUTPUT_TILES + output_tile : 2 * output_tile + half; }
  INLINE int weight_row(int half) const { return TAIL ? half * OUTPUTS + 128 * output_tile : 128 * block(half); }
};

INLINE void copy_weights(Shared& shared, const TensorMap& weights, const Tile& tile, int step, int stage) {
  Barrier& filled = shared.ring.filled[stage];
  filled.arrive_expecting(sizeof(shared.weights[0]));
  if (const int half = blockIdx.x % 2; PAIRED) {
    copy_box_to_pair(weights, shared.weights[stage][half], filled, step * STEP_INPUTS, 128 * tile.block(half), 0);
  } else {
    UNROLLED (int half = 0; half < 2; half++)
      copy_box(weights, shared.weights[stage][half], filled, step * STEP_INPUTS, tile.weight_row(half), tile.place);
  }
}

// For the first LOADERS threads. Rows with no token keep what they held, which reaches only sums that are not stored.
INLINE void load_tiles(Shared& shared, const TensorMap& weights, const float* scales, const TensorMap& x_map,
                       const char* x, const float* x_scales, const int* pairs, int tokens, int streamed, u32 early) {
  // The experts' gate-up GEMM reads tokens; the down GEMM reads (token, choice) pairs.
  constexpr int PAIRS_A_ROW = GATED ? CHOICES : 1, SCALES = FP8 ? TOKENS / LOADERS : 0;
  const int x_rows = tokens * (CHOICES / PAIRS_A_ROW), row = threadIdx.x / 8, piece = threadIdx.x % 8;
  Tile tile(streamed);
  for (u32 turn = 0; tile.find(shared, tokens);) {
    int x_row[8], scaled_row[4];
    UNROLLED (int i = 0; i < 8; i++) x_row[i] = EXPERTS ? tile.pair(pairs, tokens, row + 16 * i) : -1;
    UNROLLED (int i = 0; i < SCALES; i++) scaled_row[i] = tile.pair(pairs, tokens, threadIdx.x + LOADERS * i);
    const float* block_scales = scales + (tile.place * 2 * OUTPUT_TILES + tile.block(threadIdx.x % 2)) * STEPS;
    ROLLED (int step = tile.begin; step < tile.end; step++, turn++) {
      const int stage = turn % STAGES;
      Barrier& filled = shared.ring.claim(turn);
      if (threadIdx.x == 0 && turn >= early) copy_weights(shared, weights, tile, step, stage);
      if (threadIdx.x == 0 && !EXPERTS) {
        filled.arrive_expecting(sizeof(shared.inputs[0]));
        copy_box(x_map, shared.inputs[stage], filled, step * STEP_INPUTS, tile.first, 0);
      }
      UNROLLED (int i = 0; i < 8; i++) {
        const char* source = x + u64(u32(x_row[i]) / PAIRS_A_ROW) * ROW_BYTES + step * 128 + piece * 16;
        if (x_row[i] >= 0) copy_16(&shared.inputs[stage][row + 16 * i][(piece ^ row % 8) * 16], source);
      }
      UNROLLED (int i = 0; i < SCALES; i++) {
        const float* source = x_scales + step * x_rows + scaled_row[i] / PAIRS_A_ROW;
        if (scaled_row[i] >= 0) copy_4(&shared.input_scales[stage][threadIdx.x + LOADERS * i], source);
      }
      if (FP8 && threadIdx.x < 2) copy_4(&shared.weight_scales[stage][threadIdx.x], block_scales + step);
      if (LOADERS > 1) filled.arrive_after_copies();
    }
  }
  await_copies();
}

// Returns the group's tokens as an operand.
INLINE u64 await_stage(Shared& shared, u32 turn, int group) {
  shared.ring.await(turn);
  if (EXPERTS) publish_operands();
  return describe_operand(shared.inputs[turn % STAGES][64 * group]);
}

INLINE void release(Shared& shared, u32 turn) {
  __syncwarp();
  PAIRED ? shared.ring.release_in_pair(turn) : shared.ring.release(turn);
}

// sums[64 x 128] (+)= left[64 x 32] times the transpose of right[128 x 32], laid out as for `multiply`.
INLINE void multiply_fp8(float (&sums)[64], u64 left, u64 right, bool adding) {
  asm volatile(
      "{ .reg .pred add; setp.ne.b32 add, %66, 0; wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 "
      "{" FIRST_64_OPERANDS "}, %64, %65, add, 1, 1; }"
      : SUMS_64
      : "l"(left), "l"(right), "r"(int(adding)));
}

// Likewise for 16 columns of 16-bit values, and both halves of the weights at once.
INLINE void add_16_bit(float (&sums)[128], u64 left, u64 right) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n256k16.f32." TYPE "." TYPE " {" FIRST_64_OPERANDS
      ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127}, %128, %129, 1, 1, 1, 0, 0;"
      : SUMS_64, SUMS_16(64), SUMS_16(80), SUMS_16(96), SUMS_16(112)
      : "l"(left), "l"(right));
}

// FP8 tensor cores accumulate with few bits, so each step's result is scaled into a float32 total of its own.
INLINE void sum_fp8(float (&sums)[2][64], Shared& shared, u32& turn, int steps, int group, int row) {
  ROLLED (int step = 0; step < steps; step++, turn++) {
    const int stage = turn % STAGES;
    const u64 left = await_stage(shared, turn, group);
    UNROLLED (int half = 0; half < 2; half++) {
      float part[64];
      const u64 right = describe_operand(shared.weights[stage][half]);
      begin_wgmma();
      UNROLLED (int k = 0; k < 4; k++) multiply_fp8(part, left + 2 * k, right + 2 * k, k > 0);
      commit_wgmma();
      const float scale = shared.weight_scales[stage][half];
      const float factors[2] = {shared.input_scales[stage][row] * scale, shared.input_scales[stage][row + 8] * scale};
      await_wgmma<0>(part);
      if (half == 1) release(shared, turn);
      UNROLLED (int i = 0; i < 64; i++) sums[half][i] += part[i] * factors[i / 2 % 2];
    }
  }
}

// Each step's WGMMAs are queued before the last one's have ended.
INLINE void sum_16_bit(float (&sums)[128], Shared& shared, u32& turn, int steps, int group) {
  // Without both of these, the assembler waits after every instruction.
  __builtin_assume(steps > 0);
  await_wgmma<0>(sums);
  ROLLED (int step = 0; step < steps; step++, turn++) {
    const u64 left = await_stage(shared, turn, group), right = describe_operand(shared.weights[turn % STAGES]);
    begin_wgmma();
    UNROLLED (int k = 0; k < 4; k++) add_16_bit(sums, left + 2 * k, right + 2 * k);
    commit_wgmma();
    asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
    if (step > 0) release(shared, turn - 1);
  }
  await_wgmma<0>(sums);
  release(shared, turn - 1);
}

// A warp's stream-K partial sums, passed between two blocks in 16 bits. The flag is set only in between.
struct Partial {
  uint4* values;
  u32* flag;

  INLINE Partial(uint4* all_values, u32* flags, int tile) {
    const int warp = 8 * tile + threadIdx.x / 32 - 4;
    values = all_values + warp * 16 * 32 + threadIdx.x % 32, flag = flags + warp;
  }
  INLINE void give(const float (&sums)[2][64]) const {
    UNROLLED (int i = 0; i < 16; i++) {
      const float* own = sums[i / 8] + i % 8 * 8;
      values[32 * i] = {pack(own[0], own[1]), pack(own[2], own[3]), pack(own[4], own[5]), pack(own[6], own[7])};
    }
    __syncwarp();
    if (threadIdx.x % 32 == 0) asm volatile("st.release.gpu.u32 [%0], 1;" ::"l"(flag) : "memory");
  }
  INLINE void take(float (&sums)[2][64]) const {
    for (u32 given = 0; !given;) asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(given) : "l"(flag) : "memory");
    __syncwarp();
    if (threadIdx.x % 32 == 0) *flag = 0;
    UNROLLED (int i = 0; i < 16; i++) {
      const uint4 given = __ldcg(values + 32 * i);
      float* own = sums[i / 8] + i % 8 * 8;
      unpack(given.x, own), unpack(given.y, own + 2), unpack(given.z, own + 4), unpack(given.w, own + 6);
    }
  }
};

// As fp8.py's quantise_rows, for one of a lane's two rows. Returns the scale. All lanes must call it.
INLINE float store_quantised(char* target, const float (&sums)[64], int half, const float* fixed_scale, bool wanted) {
  float peak = LEAST_PEAK;
  UNROLLED (int i = 0; i < 32; i++) peak = fmaxf(peak, fabsf(sums[i / 2 * 4 + 2 * half + i % 2]));
  float own = row_maximum(peak) * (1.f / 448);
  if (ROUND_UP) own = __int_as_float((__float_as_int(own) + 0x7fffff) & 0x7f800000);
  const float scale = fixed_scale ? *fixed_scale : own, factor = __fdividef(1, scale);
  UNROLLED (int run = 0; run < 2; run++) {
    u32 words[4];
    UNROLLED (int j = 0; j < 4; j++) {
      const float* four = sums + 32 * run + 8 * j + 2 * half;
      asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; "
          "mov.b32 %0, {low, high}; }"
          : "=r"(words[j])
          : "f"(four[0] * factor), "f"(four[1] * factor), "f"(four[4] * factor), "f"(four[5] * factor));
    }
    // Word c now has columns 2 c and 2 c + 1 of the first eight, then of the second eight.
    const uint4 v = gather_run(words[0], words[1], words[2], words[3]);
    const uint4 ordered = {__byte_perm(v.x, v.y, 0x5410), __byte_perm(v.z, v.w, 0x5410), __byte_perm(v.x, v.y, 0x7632),
                           __byte_perm(v.z, v.w, 0x7632)};
    if (wanted) ((uint4*)target)[4 * run + threadIdx.x % 4] = ordered;
  }
  return scale;
}

#if PAIRED
#define CLUSTER __cluster_dims__(2, 1, 1)
#else
#define CLUSTER
#endif

// A dense GEMM reads its tokens through `x_map`, and experts gather theirs from `x`.
extern "C" __global__ CLUSTER __launch_bounds__(384, 1) void gemm_sm90(
    const __grid_constant__ TensorMap weights, const __grid_constant__ TensorMap x_map, const float* scales,
    const char* x, const float* x_scales, char* out, float* out_scales, const float* fixed_scale, const int* counts,
    const int* pairs, const int* held, int tokens, int streamed, uint4* partials, u32* flags) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *(Shared*)memory;
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  if (threadIdx.x == 0) shared.ring.prepare((EXPERTS ? 1 : 2) + (LOADERS > 1 ? LOADERS : 0), 1 + PAIRED);
  PAIRED ? meet_cluster() : __syncthreads();
  let_next_kernel_start();
  const u32 early = EXPERTS ? 0 : min(STAGES, STEPS / 2);  // Steps whose weights do not wait for the inputs.
  if (Tile tile(streamed); early && threadIdx.x == 0 && tile.find(shared, tokens))
    for (int turn = 0; turn < early; turn++) copy_weights(shared, weights, tile, tile.begin + turn, turn);
  await_inputs();
  if (EXPERTS) shared.experts.list(counts, held);

  const int group = __shfl_sync(WARP, threadIdx.x / 128, 0) - 1;
  if (group < 0) {
    give_up_registers<40>();
    if (threadIdx.x < LOADERS) load_tiles(shared, weights, scales, x_map, x, x_scales, pairs, tokens, streamed, early);
  } else {
    take_registers<232>();
    const int row = (threadIdx.x - 128) / 32 * 16 + threadIdx.x % 32 / 4;
    Tile tile(streamed);
    for (u32 turn = 0; tile.find(shared, tokens);) {
      if (tile.first + 64 * group >= tile.count) {  // This warpgroup has no tokens.
        for (int step = tile.begin; step < tile.end; step++, turn++) shared.ring.await(turn), release(shared, turn);
        continue;
      }
      const int pair[2] = {tile.pair(pairs, tokens, row), tile.pair(pairs, tokens, row + 8)};
      float sums[2][64] = {};
      if (STREAM_K && tile.begin > 0) Partial(partials, flags, blockIdx.x - streamed).take(sums);
      if (FP8)
        sum_fp8(sums, shared, turn, tile.end - tile.begin, group, row);
      else
        sum_16_bit((float (&)[128])sums, shared, turn, tile.end - tile.begin, group);
      if (STREAM_K && tile.end < STEPS) {
        Partial(partials, flags, blockIdx.x).give(sums);
        continue;
      }
      if (GATED)
        UNROLLED (int i = 0; i < 64; i++) sums[0][i] = ACTIVATION(sums[0][i], sums[1][i]);
      UNROLLED (int half = 0; half < 2; half++) {
        const u64 at = u64(pair[half]) * OUTPUTS + 128 * tile.block(0);
        const bool real = pair[half] >= 0;
        if (GATED && FP8) {
          const float scale = store_quantised(out + at, sums[0], half, fixed_scale, real);
          if (real && threadIdx.x % 4 == 0) out_scales[tile.output_tile * tokens * CHOICES + pair[half]] = scale;
        } else if (TAIL && tile.output_tile == OUTPUT_TILES - 1) {
          store_row<TAIL>((half_t*)out + at, sums[0], half, 1, real);
        } else {
          UNROLLED (int part = 0; part < (GATED ? 1 : 2); part++)
            store_row((half_t*)out + at + 128 * part, sums[part], half, 1, real);
        }
      }
    }
  }
  if (PAIRED) __syncwarp(), meet_cluster();  // The other block may still arrive at this one's barriers.
}
