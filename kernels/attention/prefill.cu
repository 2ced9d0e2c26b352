// Causal attention for chunks of prompts over paged keys and values, with heads of 128.
// The host defines KV_HEADS, GROUP, BLOCK, BLOCK_STRIDE, SLOTS and UPCASTS (an FP8 cache).
// A tile of queries is 128 (token, head) pairs of one KV head. Split-KV: where a few tiles with long histories would
// leave SMs idle, each is cut into parts. These leave their results in SLOTS slots, and the last to finish merges them.
//
// One warp finds tiles and copies keys and values. Two warpgroups run the loop of flash.cuh.
//
// FP8 keys are multiplied as they are, by queries that are each the sum of two FP8 terms. FP8 WGMMA cannot transpose,
// so values pass through more buffers, from which the first warp's three neighbours upcast them.

constexpr int WIDTH = 128, PAGE = 64, UPCASTING_WARPS = 3 * UPCASTS;
constexpr int RUNS = UPCASTS ? 1 : 2, FP8_STAGES = 4, LEAST_PART_KEYS = 1024;

struct Tile {
  int first_token, pairs;  // Of its entry.
  int first_pair, kv_head;
  int history;  // Keys before the entry's first token.
  int keys;     // Keys that its last query sees; 0 when no tile is left.
  int begin, end;  // The keys of this part.
  int part, parts, first_slot;
};

struct Partial {
  uint4 values[8][256];
  float2 log_weights[256];
};

struct Step {
  const int *starts, *context_lens;
  int entries;

  INLINE int tokens(int entry) const {
    return entry >= 0 && context_lens[entry] > 0 ? starts[entry + 1] - starts[entry] : 0;
  }
  INLINE int tiles(int entry) const { return tokens(entry) > 1 ? (tokens(entry) * GROUP + QUERIES - 1) / QUERIES : 0; }
  INLINE int most_parts(int entry) const {
    return tokens(entry) > 1 ? max(1, (context_lens[entry] - tokens(entry)) / LEAST_PART_KEYS) : 1;
  }
};

struct Shared {
  half_t keys[STAGES][RUNS][KEYS][64], values[STAGES][2][KEYS][64];  // In runs of 128 bytes of each head.
  uint4 fp8_values[FP8_STAGES][UPCASTS ? KEYS * WIDTH / 16 : 1];
  Ring<STAGES> key_ring, value_ring;
  Ring<FP8_STAGES, UPCASTING_WARPS> fp8_ring;
  Ring<2, 8 + UPCASTING_WARPS> tile_ring;
  Tile tiles[2];
};

// The number of parts that takes the long histories through the SMs soonest. For a whole warp; each lane tries one.
INLINE int choose_parts(const Step& step) {
  u32 tiles = 0, most = 1;
  for (int entry = threadIdx.x; entry < step.entries; entry += 32) {
    const u32 own = step.most_parts(entry);
    if (own > 1) tiles += step.tiles(entry) * KV_HEADS, most = max(most, own);
  }
  tiles = __reduce_add_sync(WARP, tiles), most = __reduce_max_sync(WARP, most);
  const u32 parts = threadIdx.x + 1, waves = (tiles * parts + gridDim.x - 1) / gridDim.x;
  // In tiles of keys. Starting a part costs about three, and merging one.
  const u32 cost = waves * (most * (LEAST_PART_KEYS / KEYS) / parts + 3) + parts;
  const bool fits = parts == 1 || (parts <= most && tiles * parts <= SLOTS);
  return __reduce_min_sync(WARP, fits ? min(cost, 1 << 26) * 32 + threadIdx.x : ~0u) % 32 + 1;
}

// Later tiles see more keys, so they are numbered first. Returns the tile's entry, or -1. For a whole warp.
INLINE int find_tile(Tile& tile, int number, const Step& step, int most_parts) {
  int remaining = number / KV_HEADS, slots = 0;
  tile.keys = 0;
  for (int top = step.entries - 1; top >= 0; top -= 32) {
    const int entry = top - threadIdx.x % 32, parts = min(most_parts, step.most_parts(entry));
    const int own = step.tiles(entry) * parts, ends = sum_up_to_lane(own);
    slots += __reduce_add_sync(WARP, parts > 1 && ends <= remaining ? own : 0);
    if (const u32 reached = __ballot_sync(WARP, ends > remaining)) {
      const int lane = __ffs(reached) - 1, owner = top - lane, tokens = step.tokens(owner);
      const u32 index = __shfl_sync(WARP, ends, lane) - 1 - remaining, tiles = step.tiles(owner);
      // Neighbours take the same part, so that they share its keys in L2.
      tile.parts = __shfl_sync(WARP, parts, lane), tile.part = index / tiles;
      tile.first_token = step.starts[owner], tile.pairs = tokens * GROUP;
      tile.first_pair = index % tiles * QUERIES, tile.kv_head = number % KV_HEADS;
      tile.first_slot = slots * KV_HEADS + (index % tiles * KV_HEADS + tile.kv_head) * tile.parts;
      tile.history = step.context_lens[owner] - tokens;
      tile.keys = tile.history + min((tile.first_pair + QUERIES - 1) / GROUP + 1, tokens);
      const u32 turns = (tile.keys + KEYS - 1) / KEYS;
      tile.begin = turns * tile.part / tile.parts * KEYS, tile.end = turns * (tile.part + 1) / tile.parts * KEYS;
      return owner;
    }
    remaining -= __shfl_sync(WARP, ends, 31);
  }
  return -1;
}

// Slots past a context may hold NaN, which a weight of 0 would not hide. So a page with fewer keys than PAGE is
// copied from this many rows before its start: its keys arrive last, after zeros.
INLINE int rows_of_padding(const Tile& tile, int first_key) { return PAGE - max(0, min(PAGE, tile.keys - first_key)); }

INLINE void copy_tile(const TensorMap& map, void* target, Barrier& filled, const Tile& tile, const int* table,
                      int first_key) {
  filled.arrive_expecting(RUNS * KEYS * 128);
  UNROLLED (int page = 0; page < KEYS / PAGE; page++) {
    const int key = first_key + page * PAGE, padding = rows_of_padding(tile, key);
    const int block = padding < PAGE ? table[key / BLOCK] : 0;
    const int plane = (block * BLOCK_STRIDE + tile.kv_head) * (BLOCK / PAGE) + key % BLOCK / PAGE;
    UNROLLED (int run = 0; run < RUNS; run++)
      copy_box(map, (char*)target + (run * KEYS + page * PAGE) * 128, filled, 64 * run, -padding, plane);
  }
}

INLINE void upcast_tile(half_t (&target)[2][KEYS][64], const uint4* source) {
  constexpr int PIECES = KEYS * WIDTH / 16, THREADS = 96, BATCH = 4;
  ROLLED (int first = threadIdx.x - 32; first < PIECES; first += BATCH * THREADS) {
    uint4 bytes[BATCH];
    UNROLLED (int i = 0; i < BATCH; i++) bytes[i] = source[min(first + i * THREADS, PIECES - 1)];
    UNROLLED (int i = 0; i < BATCH; i++) {
      const u32 at = first + i * THREADS, key = at / 8, piece = at % 8 ^ key % 8, half = piece / 4;
      const uint2 low = {bytes[i].x, bytes[i].y}, high = {bytes[i].z, bytes[i].w};
      if (at < PIECES)
        UNROLLED (u32 j = 0; j < 2; j++) {  // The halves take opposite orders, or they would share banks.
          ((uint4*)target[half][key])[(piece % 4 * 2 + (j ^ half)) ^ key % 8] = upcast(j ^ half ? high : low);
        }
    }
  }
}

INLINE void upcast_tiles(Shared& shared) {
  for (u32 round = 0, turn = 0;; round++) {
    shared.tile_ring.await(round);
    const Tile& tile = shared.tiles[round % 2];
    const int keys = tile.keys ? tile.end - tile.begin : 0;
    __syncwarp();
    shared.tile_ring.release(round);
    if (keys == 0) return;
    for (int key = 0; key < keys; key += KEYS, turn++) {
      Barrier& filled = shared.value_ring.claim(turn);
      shared.fp8_ring.await(turn);
      upcast_tile(shared.values[turn % STAGES], shared.fp8_values[turn % FP8_STAGES]);
      publish_operands();
      __syncwarp();
      shared.fp8_ring.release(turn);
      if (threadIdx.x % 32 == 0) filled.arrive();
    }
  }
}

INLINE u32 to_fp8(const float* four) {
  u32 bytes;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; "
      "mov.b32 %0, {low, high}; }"
      : "=r"(bytes)
      : "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]));
  return bytes;
}

// As `multiply`, with 32 columns of FP8.
INLINE void multiply_fp8(float (&sums)[64], const u32* left, u64 right, bool adding) {
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %69, 0; wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 "
               "{" FIRST_64_OPERANDS "}, {%64, %65, %66, %67}, %68, add, 1, 1; }"
               : SUMS_64
               : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "r"(int(adding)));
}

// A lane's two rows. In FP8 they are scaled by a power of two, which this returns; their remainders come first, then
// their leading terms. The two hold all of bfloat16's bits.
INLINE float load_queries(u32 (&queries)[32], const half_t* upper, const half_t* lower) {
  if (!UPCASTS) {
    UNROLLED (int i = 0; i < 32; i++) queries[i] = ((const u32*)(i % 2 ? lower : upper))[i / 2 * 4 + threadIdx.x % 4];
    return 1;
  }
  float wide[16][4], most = 1e-20f;
  UNROLLED (int i = 0; i < 16; i++) {
    const uint2 pairs = ((const uint2*)(i % 2 ? lower : upper))[i / 2 * 4 + threadIdx.x % 4];
    unpack(pairs.x, wide[i]), unpack(pairs.y, wide[i] + 2);
    UNROLLED (int j = 0; j < 4; j++) most = fmaxf(most, fabsf(wide[i][j]));
  }
  const u32 exponent = __float_as_uint(row_maximum(most)) >> 23;
  UNROLLED (int i = 0; i < 16; i++) {
    float leading[4];
    UNROLLED (int j = 0; j < 4; j++) wide[i][j] *= __uint_as_float(261 - exponent << 23);
    const uint2 pairs = upcast(queries[16 + i] = to_fp8(wide[i]));
    unpack_operand(pairs.x, leading), unpack_operand(pairs.y, leading + 2);
    UNROLLED (int j = 0; j < 4; j++) wide[i][j] -= leading[j];
    queries[i] = to_fp8(wide[i]);
  }
  return __uint_as_float(exponent - 7 << 23);
}

INLINE void hide_later_keys(float (&scores)[64], const Tile& tile, int first_key, int pair) {
  if (first_key + KEYS <= tile.history + tile.first_pair / GROUP + 1) return;
  UNROLLED (int page = 0; page < KEYS / PAGE; page++) {
    const int key = first_key + page * PAGE, first = rows_of_padding(tile, key) - 2 * (threadIdx.x % 4);
    UNROLLED (int half = 0; half < 2; half++) {
      const u32 visible = max(0, tile.history + min(pair + 8 * half, tile.pairs - 1) / GROUP + 1 - key);
      UNROLLED (int i = 0; i < 16; i++) {
        if (u32(i / 2 * 8 + i % 2 - first) >= visible) scores[32 * page + i / 2 * 4 + 2 * half + i % 2] = -INFINITE;
      }
    }
  }
}

INLINE void score(float (&scores)[64], const u32 (&queries)[32], Shared& shared, u32 turn) {
  const u64 keys = describe_operand(shared.keys[turn % STAGES]);
  begin_wgmma();
  UNROLLED (int k = 0; k < 8; k++) {
    const u64 columns = keys + (k / 4 % RUNS * KEYS * 128 + k % 4 * 32) / 16;
    UPCASTS ? multiply_fp8(scores, queries + 4 * k, columns, k > 0) : multiply<false>(scores, queries + 4 * k, columns, k > 0);
  }
  commit_wgmma();
}

// Stores this warp's rows of a part. True in the last warp to do so for these rows, which then holds the merged sums.
INLINE bool merge_parts(float (&mixed)[64], float (&total)[2], const float (&peak)[2], const Tile& tile,
                        Partial* partials, u32* arrivals) {
  const int thread = threadIdx.x - 128;
  partials += tile.first_slot;
  UNROLLED (int i = 0; i < 8; i++) {
    uint4 values;
    UNROLLED (int j = 0; j < 4; j++) {
      const float factor = __fdividef(1, fmaxf(total[j % 2], 1e-30f));  // A row may see none of a part's keys.
      (&values.x)[j] = pack_operand(mixed[8 * i + 2 * j] * factor, mixed[8 * i + 2 * j + 1] * factor);
    }
    partials[tile.part].values[i][thread] = values;
  }
  partials[tile.part].log_weights[thread] = {peak[0] + __log2f(total[0]), peak[1] + __log2f(total[1])};
  __threadfence(), __syncwarp();
  u32 earlier;
  if (thread % 32 == 0) earlier = atomicInc(arrivals + 8 * tile.first_slot + thread / 32, tile.parts - 1);
  if (__shfl_sync(WARP, earlier, 0) < tile.parts - 1) return false;
  __threadfence();

  float most[2] = {-INFINITE, -INFINITE};
  UNROLLED (int i = 0; i < 64; i++) mixed[i] = 0;
  total[0] = total[1] = 0;
  _Pragma("unroll 2") for (int part = 0; part < tile.parts; part++) {
    const float2 logs = __ldcg(&partials[part].log_weights[thread]);
    float decay[2], weight[2], two[2];
    UNROLLED (int half = 0; half < 2; half++) {
      const float own = half ? logs.y : logs.x, higher = fmaxf(most[half], own);
      decay[half] = power_of_two(most[half] - higher), weight[half] = power_of_two(own - higher), most[half] = higher;
      total[half] = total[half] * decay[half] + weight[half];
    }
    UNROLLED (int i = 0; i < 8; i++) {
      const uint4 values = __ldcg(&partials[part].values[i][thread]);
      UNROLLED (int j = 0; j < 8; j++) {
        if (j % 2 == 0) unpack_operand((&values.x)[j / 2], two);
        mixed[8 * i + j] = mixed[8 * i + j] * decay[j / 2 % 2] + two[j % 2] * weight[j / 2 % 2];
      }
    }
  }
  return true;
}

INLINE void attend(const Tile& tile, Shared& shared, u32& turn, const half_t* q, half_t* out, float scale,
                   float value_scale, int group, Partial* partials, u32* arrivals) {
  const int pair = tile.first_pair + (threadIdx.x - 128) / 32 * 16 + threadIdx.x % 32 / 4;
  const auto head_at = [&](int half) {
    const int real = min(pair + 8 * half, tile.pairs - 1);
    return ((u64(tile.first_token + real / GROUP) * KV_HEADS + tile.kv_head) * GROUP + real % GROUP) * WIDTH;
  };
  u32 queries[32];
  float mixed[64] = {};
  scale *= load_queries(queries, q + head_at(0), q + head_at(1));
  Softmax softmax;
  attend_to_keys(
      mixed, softmax, shared, turn, tile.begin, tile.end, scale, group,
      [&](float(&scores)[64], u32 turn) { score(scores, queries, shared, turn); },
      [&](float(&scores)[64], int first_key) { hide_later_keys(scores, tile, first_key, pair); });

  float total[2] = {row_sum(softmax.total[0]), row_sum(softmax.total[1])};
  if (tile.parts > 1 && !merge_parts(mixed, total, softmax.peak, tile, partials, arrivals)) return;
  UNROLLED (int half = 0; half < 2; half++)
    store_row(out + head_at(half), mixed, half, __fdividef(value_scale, total[half]), pair + 8 * half < tile.pairs);
}

// `counters` are zeros, and are left so. Two hand out the tiles after each block's first; the rest count arrivals.
extern "C" __global__ __launch_bounds__(384, 1) void prefill(const __grid_constant__ TensorMap keys,
                                                             const __grid_constant__ TensorMap values, const half_t* q,
                                                             half_t* out, const int* rows, const int* starts,
                                                             const int* context_lens, const int* blocks, u32* counters,
                                                             int blocks_stride, int entries, float scale,
                                                             float value_scale, Partial* partials) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *(Shared*)memory;
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  if (threadIdx.x == 0) {
    shared.key_ring.prepare(), shared.value_ring.prepare(UPCASTS ? UPCASTING_WARPS : 1), shared.tile_ring.prepare();
    if (UPCASTS) shared.fp8_ring.prepare();
  }
  __syncthreads();
  let_next_kernel_start();
  const Step step = {starts, context_lens, entries};
  const int parts = threadIdx.x < 32 ? choose_parts(step) : 0;
  await_inputs();

  const int group = __shfl_sync(WARP, threadIdx.x / 128, 0) - 1;
  if (group < 0) {
    give_up_registers<40>();
    if (threadIdx.x >= 32) return UPCASTS ? upcast_tiles(shared) : void();
    for (u32 number = blockIdx.x, round = 0, turn = 0;; round++) {
      Tile tile;
      const int entry = find_tile(tile, number, step, parts);
      if (threadIdx.x == 0) {
        Barrier& filled = shared.tile_ring.claim(round);
        shared.tiles[round % 2] = tile;
        filled.arrive();
        if (entry >= 0) {
          const int* table = blocks + u64(rows[entry]) * blocks_stride;
          for (int key = tile.begin; key < tile.end; key += KEYS, turn++) {
            copy_tile(keys, shared.keys[turn % STAGES], shared.key_ring.claim(turn), tile, table, key);
            if (UPCASTS)
              copy_tile(values, shared.fp8_values[turn % FP8_STAGES], shared.fp8_ring.claim(turn), tile, table, key);
            else
              copy_tile(values, shared.values[turn % STAGES], shared.value_ring.claim(turn), tile, table, key);
          }
          number = gridDim.x + atomicAdd(counters, 1);
        } else if (atomicInc(counters + 1, gridDim.x - 1) == gridDim.x - 1) {
          counters[0] = 0;
        }
      }
      if (entry < 0) return;
      number = __shfl_sync(WARP, number, 0);
    }
  } else {
    take_registers<232>();
    if (group == 1) pass_turn(group);
    for (u32 round = 0, turn = 0;; round++) {
      shared.tile_ring.await(round);
      const Tile& tile = shared.tiles[round % 2];
      if (tile.keys == 0) break;
      attend(tile, shared, turn, q, out, scale, value_scale, group, partials, counters + 2);
      __syncwarp();
      shared.tile_ring.release(round);
    }
    if (group == 0) await_turn(group);  // Or the last arrival would be left pending.
  }
}
