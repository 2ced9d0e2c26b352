// The GEMV of gemv.py, for weights of 4, 8 or 16 BITS. The host also defines OUTPUTS, TOKENS, GATED, BIASED, CLAMPED,
// NORM, RESIDUAL, SMS, the fields of GemvTiles, and CHOICES, which is 0 for a dense layer; for experts, ROUTED, EXPERTS
// and COUNT_STRIDE.
//
// A tile is 16 outputs. It is made from slabs of 16 rows: one, a gate and an up, or the down projection of each choice.
// A block takes every SMS-th tile, and deals its slabs out to WARPS warps in chunks of 256 bytes a row. Each warp copies
// its own chunks, STAGES ahead. Tensor cores multiply the unscaled weights, and scales are applied to the float32 sums.

constexpr bool DOWN = CHOICES && !GATED, GATE_UP = CHOICES && GATED;
// The routing weight joins the up's factor, unless the activation is not linear in that.
constexpr bool WEIGHS_LAST = GATE_UP && (BIASED || CLAMPED);
constexpr int ROWS = OUTPUTS * (1 + GATED), STEPS = (INPUTS + 127) / 128, CHUNK_STEPS = 16 / BITS;
constexpr int CHUNKS = (STEPS + CHUNK_STEPS - 1) / CHUNK_STEPS;
constexpr int PARTS = CHUNKS < WARPS ? CHUNKS : WARPS;  // The warps that share a slab.
constexpr int TILE_SLABS = GATED ? 2 : DOWN ? CHOICES : 1;
constexpr int TILES = OUTPUTS / 16 * (DOWN ? TOKENS : CHOICES ? TOKENS * CHOICES : 1);
constexpr int MOST_SLABS = (TILES + SMS - 1) / SMS * TILE_SLABS;
constexpr int COLUMNS = CHOICES ? 1 : TOKENS, PASSES = (COLUMNS + 1) / 2;  // The tokens that a tile is for.
constexpr int X_ROWS = DOWN ? TOKENS * CHOICES : TOKENS, X_PIECES = BITS == 8 ? 32 * CHUNKS : 16 * STEPS;
// bfloat16 sums of fp4_pair's values would be subnormal, so x makes up part of its 2^112, and the row scale the rest.
constexpr float X_FACTOR = FP4 && BF16 ? 0x1p90f : 1, ROW_FACTOR = FP4 && BF16 ? 0x1p22f : 1;

template <typename T> struct alignas(128) GroupBox {
  T values[512 / GROUP][16];
};

struct Shared {
  char words[WARPS * STAGES][2][16][128];
  GroupBox<scale_t> scales[BITS == 4 ? WARPS * STAGES : 1];
  GroupBox<unsigned char> zeros[ZERO_POINTS ? WARPS * STAGES : 1];
  uint4 no_x[BITS == 4 ? 64 : 1], x[X_ROWS][X_PIECES + 4];  // Padded against bank conflicts.
  float run_sums[X_ROWS][BITS == 4 ? 4 * STEPS : 1], squares[TOKENS][THREADS / 32];
  float x_scales[X_ROWS][BITS == 8 ? CHUNKS : 1], block_scales[BITS == 8 ? MOST_SLABS * STEPS : 1];
  float sums[MOST_SLABS][PARTS][COLUMNS][16];
  float2 factor_and_bias[MOST_SLABS][16];
  Barrier filled[WARPS * STAGES];
  float routing_weights[CHOICES ? TOKENS * CHOICES : 1];
  int places[CHOICES ? TOKENS * CHOICES : 1];

  // One warp takes all of a slab's chunks that are WARPS apart.
  INLINE void add_sum(u32 number, u32 token, u32 row, float sum) {
    float& total = sums[number / CHUNKS][number % CHUNKS % WARPS][token][row];
    total = number % CHUNKS < WARPS ? sum : total + sum;
  }
};

struct Matrix {
  const TensorMap &words, &scales, &zeros;
  const float* float_scales;  // FP4's of rows, or FP8's of 128 x 128 blocks.
  const half_t* bias;
};

struct Slab {
  u32 out_row, first_output, pair, first_row;
  int place;

  INLINE Slab(const Shared& shared, u32 index) {
    const u32 tile = blockIdx.x + index / TILE_SLABS * SMS, part = index % TILE_SLABS;
    out_row = CHOICES ? tile / (OUTPUTS / 16) : 0, first_output = (tile - out_row * (OUTPUTS / 16)) * 16;
    pair = DOWN ? out_row * CHOICES + part : out_row, first_row = first_output + GATED * part * OUTPUTS;
    place = CHOICES ? shared.places[pair] : 0;
  }
  INLINE u32 row_in_stack() const { return place * ROWS + first_row; }
};

// By one lane. An expert that this rank does not hold has nothing to copy.
INLINE void copy_chunk(Shared& shared, const Matrix& matrix, u32 number, u32 stage) {
  const Slab slab(shared, number / CHUNKS);
  const u32 chunk = number % CHUNKS;
  Barrier& filled = shared.filled[stage];
  if (slab.place < 0) return filled.arrive();
  filled.arrive_expecting(sizeof(shared.words[0]) + (BITS == 4) * 512 / GROUP * 16 * (sizeof(scale_t) + ZERO_POINTS));
  UNROLLED (int half = 0; half < 2; half++)
    copy_box(matrix.words, shared.words[stage][half], filled, 256 * chunk + 128 * half, slab.first_row, slab.place,
             READ_ONCE);
  if (BITS == 4) copy_box(matrix.scales, &shared.scales[stage], filled, slab.first_row, chunk * (512 / GROUP), slab.place);
  if (ZERO_POINTS) copy_box(matrix.zeros, &shared.zeros[stage], filled, slab.first_row, chunk * (512 / GROUP), slab.place);
}

#if BITS == 4
// An int4 code as it is cheapest to make: 128 more in bfloat16; in float16 a subnormal, 16 times it in odd nibbles.
INLINE u32 codes(u32 word, int n) {
  if (FP4) return fp4_pair(word, n);
  return BF16 ? and_or(word >> 4 * n, 0x000f000f, 0x43004300) : word >> n / 2 * 8 & 0x000f000f << n % 2 * 4;
}

INLINE u32 read_two(const unsigned char* values) { return *(const half_t*)values; }
INLINE u32 read_two(const half_t* values) { return *(const u32*)values; }

INLINE float to_scale(u32 stored) {
  if (FP4) return __uint_as_float(stored * 0x100000 + 0x38000000);
  float wide;
  asm("cvt.f32." SCALE_TYPE " %0, %1;" : "=f"(wide) : "h"(half_t(stored)));
  return wide;
}

// Lane 4 r + c takes two adjacent rows, and run c of each step of 128 inputs. Which input an MMA takes in which position
// does not matter, as long as x agrees. Each run of 32 inputs has its own scale, so it gets two of the MMA's eight
// columns, one a token.
INLINE void multiply_chunk(Shared& shared, u32 number, u32 stage, u32 x_row) {
  const u32 r = threadIdx.x % 32 / 4, run = threadIdx.x % 4, first_step = number % CHUNKS * 4;
  const u32 row = r % 2 * 4 + (r & 2) + (r & 4) * 2;  // Neighbours are four rows apart, so in other banks.
  const uint4* x[PASSES];
  UNROLLED (int pass = 0; pass < PASSES; pass++) {
    const u32 token = 2 * pass + r % 2;
    x[pass] = r / 2 == run && token < COLUMNS ? &shared.x[x_row + token][16 * first_step + run] : shared.no_x;
  }
  float totals[COLUMNS][2] = {};
  UNROLLED (int step = 0; step < 4; step++) {
    if (STEPS % 4 && step >= STEPS % 4 && first_step + step >= STEPS) break;
    uint4 words[2];
    UNROLLED (int i = 0; i < 2; i++)
      words[i] = ((const uint4*)shared.words[stage][step / 2][row + i])[(step % 2 * 4 + run) ^ (row + i) % 8];
    float sums[PASSES][2][4] = {};
    UNROLLED (int n = 0; n < 4; n++) UNROLLED (int pass = 0; pass < PASSES; pass++) {
      const uint4 inputs = x[pass][16 * step + 4 * n];
      float* own = sums[pass][FP4 ? n / 2 : n % 2];
      UNROLLED (int w = 0; w < 4; w += 2) {
        const uint4 left = {codes((&words[0].x)[w], n), codes((&words[1].x)[w], n), codes((&words[0].x)[w + 1], n),
                            codes((&words[1].x)[w + 1], n)};
        multiply_in_warp(own, left, {(&inputs.x)[w], (&inputs.x)[w + 1]});
      }
    }
    const u32 group = step * (128 / GROUP) + 32 * run / GROUP;
    const scale_t(&stored)[512 / GROUP][16] = shared.scales[stage].values;
    const u32 scales[2] = {read_two(&stored[group][row]), read_two(&stored[group + (GROUP == 16)][row])};
    const u32 zeros = ZERO_POINTS ? read_two(&shared.zeros[stage].values[group][row]) : 0x0808;
    UNROLLED (int token = 0; token < COLUMNS; token++) UNROLLED (int i = 0; i < 2; i++) {
      const float first = sums[token / 2][0][2 * i + token % 2], second = sums[token / 2][1][2 * i + token % 2];
      if (FP4) {
        totals[token][i] += first * to_scale(__byte_perm(scales[0], 0, 0x4440 + i));
        totals[token][i] += second * to_scale(__byte_perm(scales[1], 0, 0x4440 + i));
      } else {
        const float zero = __uint_as_float(__byte_perm(zeros, 0x4b000000, 0x7440 + i)) - (0x1p23f - BF16 * 128);
        const float offset = -zero * shared.run_sums[x_row + token][4 * (first_step + step) + run];
        const float sum = BF16 ? first + second + offset : fmaf(first, 0x1p24f, fmaf(second, 0x1p20f, offset));
        totals[token][i] += to_scale(scales[0] >> 16 * i) * sum;
      }
    }
  }
  UNROLLED (int token = 0; token < COLUMNS; token++) {
    const float(&rows)[2] = totals[token];
    float sum = (run % 2 ? rows[1] : rows[0]) + __shfl_xor_sync(WARP, run % 2 ? rows[0] : rows[1], 1);
    sum += __shfl_xor_sync(WARP, sum, 2);
    if (run < 2) shared.add_sum(number, token, row + run, sum);
  }
}
#else
// Lane 4 r + c takes rows r and r + 8, and run c of each step of 128 inputs. The MMA's columns are the tokens.
INLINE void multiply_chunk(Shared& shared, u32 number, u32 stage, u32 x_row) {
  const u32 r = threadIdx.x % 32 / 4, run = threadIdx.x % 4, chunk = number % CHUNKS;
  const uint4* x = &shared.x[x_row + min(r, COLUMNS - 1)][16 * CHUNK_STEPS * chunk + run];
  float totals[4] = {};
  UNROLLED (int step = 0; step < CHUNK_STEPS; step++) {
    if (STEPS % CHUNK_STEPS && step && CHUNK_STEPS * chunk + step >= STEPS) break;
    float sums[2][4] = {};
    UNROLLED (int load = 0; load < BITS / 4; load++) {
      const u32 n = BITS == 8 ? load : load ^ (run & 2);  // Runs 0 and 2 would share banks.
      const u32 half = BITS == 8 ? step : run / 2, piece = run * (BITS / 4) % 8 + n;
      const uint4 upper = ((const uint4*)shared.words[stage][half][r])[piece ^ r];
      const uint4 lower = ((const uint4*)shared.words[stage][half][r + 8])[piece ^ r];
      UNROLLED (int part = 0; part < CHUNK_STEPS; part++) {
        const uint4 inputs = x[16 * step + 4 * (CHUNK_STEPS * n + part)];
        const uint4 a = BITS == 8 ? upcast(((const uint2*)&upper)[part]) : upper;
        const uint4 b = BITS == 8 ? upcast(((const uint2*)&lower)[part]) : lower;
        multiply_in_warp(sums[0], {a.x, b.x, a.y, b.y}, {inputs.x, inputs.y});
        multiply_in_warp(sums[1], {a.z, b.z, a.w, b.w}, {inputs.z, inputs.w});
      }
    }
    const float scale = BITS == 8 ? shared.block_scales[number / CHUNKS * STEPS + CHUNK_STEPS * chunk + step] : 1;
    UNROLLED (int i = 0; i < 4; i++) totals[i] += (sums[0][i] + sums[1][i]) * scale;
  }
  UNROLLED (int i = 0; i < 4; i++) {
    const u32 token = 2 * run + i % 2;
    if (token < COLUMNS)
      shared.add_sum(number, token, r + i / 2 * 8, totals[i] * (BITS == 8 ? shared.x_scales[x_row + token][chunk] : 1));
  }
}
#endif

// Fills Shared::x, through the residual add and the norm. A step's 4 x 4 pieces are transposed, for multiply_chunk.
struct Inputs {
  static constexpr int TURNS = (X_PIECES + THREADS - 1) / THREADS;
  static constexpr bool WIDE_NORM = NORM == 4;  // NORM is the bytes of a norm's weight, or 0 without one.
  uint4 norm_weights[TURNS][1 + WIDE_NORM], stream[TOKENS][TURNS], added[TOKENS][TURNS];

  INLINE static u32 position(int turn) { return turn * THREADS + threadIdx.x; }
  INLINE static u32 piece(u32 at) { return at / 16 * 16 + at % 4 * 4 + at / 4 % 4; }
  INLINE static uint4 read(const uint4* row, u32 at) { return piece(at) < INPUTS / 8 ? row[piece(at)] : uint4{}; }

  INLINE Inputs(const uint4* norm_weight) {
    if (NORM) UNROLLED (int turn = 0; turn < TURNS; turn++) UNROLLED (int half = 0; half <= WIDE_NORM; half++) {
      const u32 at = piece(position(turn));
      norm_weights[turn][half] = at < INPUTS / 8 ? norm_weight[at * (1 + WIDE_NORM) + half] : uint4{};
    }
  }

  INLINE void norm_pair(int turn, int pair, float (&weights)[2]) const {
    if (!WIDE_NORM) return unpack((&norm_weights[turn][0].x)[pair], weights);
    const u32* bits = &norm_weights[turn][pair / 2 * WIDE_NORM].x + pair % 2 * 2;
    weights[0] = __uint_as_float(bits[0]), weights[1] = __uint_as_float(bits[1]);
  }

  // A warp holds one chunk's inputs, and scales them by a power of two into float16's range.
  INLINE static void put_float16(Shared& shared, u32 row, u32 at, uint4 values, bool wanted) {
    float wide[8], most = 0;
    UNROLLED (int i = 0; i < 4; i++) unpack((&values.x)[i], wide + 2 * i);
    UNROLLED (int i = 0; i < 8; i++) most = fmaxf(most, fabsf(wide[i]));
    const u32 exponent = max(15u, __reduce_max_sync(WARP, __float_as_uint(most)) >> 23);
    const float factor = __uint_as_float(268 - exponent << 23);
    UNROLLED (int i = 0; i < 4; i++) (&values.x)[i] = pack_operand(wide[2 * i] * factor, wide[2 * i + 1] * factor);
    if (wanted) shared.x[row][at] = values;
    if (wanted && at % 32 == 0) shared.x_scales[row][at / 32] = __uint_as_float(exponent - 14 << 23);
  }

  // For whole warps. A run's four pieces are four lanes apart.
  INLINE static void put(Shared& shared, u32 row, u32 at, uint4 values, bool wanted) {
    if (BITS == 8) return put_float16(shared, row, at, values, wanted);
    float sum = 0, two[2];
    UNROLLED (int i = 0; i < 4; i++) {
      unpack((&values.x)[i], two), sum += two[0] + two[1];
      if (X_FACTOR != 1) (&values.x)[i] = times((&values.x)[i], pack(X_FACTOR, X_FACTOR));
    }
    if (wanted) shared.x[row][at] = values;
    if (FP4 || BITS == 16) return;
    sum += __shfl_xor_sync(WARP, sum, 4), sum += __shfl_xor_sync(WARP, sum, 8);
    if (wanted && at % 16 < 4) shared.run_sums[row][piece(at) / 4] = sum;
  }

  INLINE static void copy(Shared& shared, const uint4* x, int stride) {
    constexpr int ALL = (X_ROWS * X_PIECES + THREADS - 1) / THREADS, BATCH = ALL < 4 ? ALL : 4;
    UNROLLED (int first = 0; first < ALL; first += BATCH) {
      uint4 values[BATCH];
      UNROLLED (int i = 0; i < BATCH; i++) {
        const u32 row = position(first + i) / X_PIECES;
        values[i] = row < X_ROWS ? read(x + row * stride, position(first + i) % X_PIECES) : uint4{};
      }
      UNROLLED (int i = 0; i < BATCH && first + i < ALL; i++) {
        const u32 row = position(first + i) / X_PIECES;
        put(shared, row, position(first + i) % X_PIECES, values[i], row < X_ROWS);
      }
    }
  }

  INLINE void load(const uint4* x, int stride, const uint4* residual) {
    UNROLLED (int token = 0; token < TOKENS; token++) UNROLLED (int turn = 0; turn < TURNS; turn++) {
      stream[token][turn] = read(x + token * stride, position(turn));
      added[token][turn] = RESIDUAL ? read(residual + token * (INPUTS / 8), position(turn)) : uint4{};
    }
  }

  // What `load` has read.
  INLINE void normalise(Shared& shared, uint4* summed, float eps) {
    UNROLLED (int token = 0; token < TOKENS; token++) {
      float squares = 0, two[2];
      UNROLLED (int i = 0; i < 4 * TURNS; i++) {
        u32& pair = (&stream[token][i / 4].x)[i % 4];
        if (RESIDUAL) pair = plus(pair, (&added[token][i / 4].x)[i % 4]);
        unpack(pair, two), squares += two[0] * two[0] + two[1] * two[1];
      }
      UNROLLED (int step = 1; step < 32; step *= 2) squares += __shfl_xor_sync(WARP, squares, step);
      if (threadIdx.x % 32 == 0) shared.squares[token][threadIdx.x / 32] = squares;
    }
    __syncthreads();
    UNROLLED (int token = 0; token < TOKENS; token++) {
      float squares = 0, two[2], weights[2];
      UNROLLED (int warp = 0; warp < THREADS / 32; warp++) squares += shared.squares[token][warp];
      const float scale = rsqrtf(squares * (1.f / INPUTS) + eps);
      UNROLLED (int turn = 0; turn < TURNS; turn++) {
        const u32 at = position(turn);
        uint4& own = stream[token][turn];
        if (RESIDUAL && blockIdx.x == 0 && piece(at) < INPUTS / 8) summed[token * (INPUTS / 8) + piece(at)] = own;
        UNROLLED (int i = 0; i < 4; i++) {
          unpack((&own.x)[i], two), norm_pair(turn, i, weights);
          (&own.x)[i] = pack(two[0] * scale * weights[0], two[1] * scale * weights[1]);
        }
        put(shared, token, at, own, at < X_PIECES);
      }
    }
  }
};

// The down projection's inputs are weighted already, but not its bias.
INLINE void load_factors(Shared& shared, const Matrix& matrix, int slabs) {
  ROLLED (u32 i = threadIdx.x; i < 16 * slabs; i += THREADS) {
    const Slab slab(shared, i / 16);
    float factor = FP4 && slab.place >= 0 ? matrix.float_scales[slab.row_in_stack() + i % 16] * ROW_FACTOR : 1;
    if (GATE_UP && !WEIGHS_LAST && i / 16 % 2) factor *= shared.routing_weights[slab.pair];
    float bias = 0;
    if (BIASED && slab.place >= 0)
      bias = to_float(matrix.bias[slab.row_in_stack() + i % 16]) * (DOWN ? shared.routing_weights[slab.pair] : 1);
    shared.factor_and_bias[i / 16][i % 16] = {factor, bias};
  }
  if (BITS == 8) ROLLED (u32 i = threadIdx.x; i < STEPS * slabs; i += THREADS) {
    const Slab slab(shared, i / STEPS);
    if (slab.place < 0) continue;
    const float* scale = &matrix.float_scales[slab.row_in_stack() / 128 * STEPS + i % STEPS];
    if (GATE_UP)
      copy_4(&shared.block_scales[i], scale);  // Asynchronous, since the weights' copies come after it.
    else
      shared.block_scales[i] = *scale;
  }
}

INLINE void store_outputs(const Shared& shared, half_t* out, int slabs) {
  ROLLED (u32 i = threadIdx.x; i < slabs / TILE_SLABS * COLUMNS * 16; i += THREADS) {
    const u32 first = i / (COLUMNS * 16) * TILE_SLABS, column = i / 16 % COLUMNS, row = i % 16;
    float result = 0;
    UNROLLED (int part = 0; part < TILE_SLABS; part++) {
      float sum = 0;
      UNROLLED (int warp = 0; warp < PARTS; warp++) sum += shared.sums[first + part][warp][column][row];
      sum = sum * shared.factor_and_bias[first + part][row].x + shared.factor_and_bias[first + part][row].y;
      result = GATED && part ? ACTIVATION(result, sum) : result + sum;
    }
    const Slab slab(shared, first);
    if (WEIGHS_LAST) result *= shared.routing_weights[slab.pair];
    out[(slab.out_row + column) * OUTPUTS + slab.first_output + row] = pack(result, 0);
  }
}

// As gemm.py's count_chosen, by one warp.
INLINE void count_chosen(int* counts, u64* usage) {
  int distinct = 0;
  for (int expert = threadIdx.x % 32; expert < ROUTED; expert += 32) distinct += counts[expert * COUNT_STRIDE] > 0;
  for (int expert = threadIdx.x % 32; expert < EXPERTS; expert += 32) counts[expert * COUNT_STRIDE] = 0;
  distinct = __reduce_add_sync(WARP, distinct);
  if (threadIdx.x % 32 < 2) atomicAdd(usage + threadIdx.x % 32, u64(threadIdx.x % 32 ? distinct > 0 : distinct));
}

// `stride` is of x's rows, in pieces.
extern "C" __global__ __maxnreg__(REGISTERS) void gemv_sm90(
    const __grid_constant__ TensorMap words, const __grid_constant__ TensorMap scales,
    const __grid_constant__ TensorMap zeros, const float* float_scales, const half_t* bias, const uint4* x, int stride,
    const uint4* residual, const uint4* norm_weight, float eps, uint4* summed, half_t* out, const int* places,
    const float* routing_weights, int* counts, u64* usage) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *(Shared*)memory;
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  if (!GATE_UP) let_next_kernel_start();
  take_registers<REGISTERS>();  // So that the block holds them all, however few it needs: see GemvTiles.
  const Matrix matrix = {words, scales, zeros, float_scales, bias};
  const u32 slabs = (TILES + SMS - 1 - blockIdx.x) / SMS * TILE_SLABS, warp = __shfl_sync(WARP, threadIdx.x / 32, 0);
  const u32 chunks = warp < WARPS ? slabs * CHUNKS : 0;
  const bool copies = threadIdx.x % 32 == 0 && warp < WARPS;
  Inputs inputs(norm_weight);
  if (BITS == 4 && threadIdx.x < 64) shared.no_x[threadIdx.x] = {};
  if (copies) {
    UNROLLED (int stage = 0; stage < STAGES; stage++) shared.filled[warp * STAGES + stage].expect_arrivals(1);
    publish_operands();
    if (CHOICES && warp < 1 + (BITS == 4) + ZERO_POINTS) prefetch_map(warp == 0 ? words : warp == 1 ? scales : zeros);
  }
  // An expert's gate and up cannot prefetch. So its small loads go first, or they would queue behind its weights.
  if (GATE_UP) await_inputs();
  if (GATE_UP && NORM) inputs.load(x, stride, residual);
  if (CHOICES) {
    for (int pair = threadIdx.x; pair < TOKENS * CHOICES; pair += THREADS)
      shared.places[pair] = __ldcg(places + pair), shared.routing_weights[pair] = __ldcg(routing_weights + pair);
    __syncthreads();
  }
  if (GATE_UP) load_factors(shared, matrix, slabs);
  ROLLED (u32 turn = 0, number = warp; copies && turn < STAGES && number < chunks; turn++, number += WARPS)
    copy_chunk(shared, matrix, number, warp * STAGES + turn);
  __syncwarp();
  if (!GATE_UP) load_factors(shared, matrix, slabs), await_inputs();
  if (!GATE_UP && NORM) inputs.load(x, stride, residual);
  NORM ? inputs.normalise(shared, summed, eps) : Inputs::copy(shared, x, stride);
  if (GATE_UP) await_copies();
  __syncthreads();
  // The down projection thus starts once routing has ended, and reads its experts while the gate and up still run.
  if (GATE_UP) let_next_kernel_start();
  if (DOWN && blockIdx.x == SMS - 1 && warp == THREADS / 32 - 1) count_chosen(counts, usage);

  ROLLED (u32 turn = 0, number = warp; number < chunks; turn++, number += WARPS) {
    const u32 stage = warp * STAGES + turn % STAGES;
    const Slab slab(shared, number / CHUNKS);
    shared.filled[stage].wait(turn / STAGES % 2);
    if (slab.place >= 0)
      multiply_chunk(shared, number, stage, slab.pair / (GATE_UP ? CHOICES : 1));
    else if (threadIdx.x % 32 < 16)
      shared.add_sum(number, 0, threadIdx.x % 32, 0);
    __syncwarp();
    if (copies && number + STAGES * WARPS < chunks) copy_chunk(shared, matrix, number + STAGES * WARPS, stage);
    __syncwarp();
  }
  __syncthreads();
  store_outputs(shared, out, slabs);
}
