// Causal attention for chunks of prompts over paged keys and values, with heads of 128.
// The host defines KV_HEADS, GROUP, BLOCK and BLOCK_STRIDE.
// A tile of queries is 128 (token, head) pairs of one KV head.
//
// One warp finds tiles and copies keys and values. Two warpgroups take 64 queries each, and ping-pong on
// the tensor cores: while one multiplies, the other computes its softmax.

constexpr int WIDTH = 128, QUERIES = 128, KEYS = 128, PAGE = 64, STAGES = 3;

struct Tile {
  int first_token, pairs;  // Of its entry.
  int first_pair, kv_head;
  int history;  // Keys before the entry's first token.
  int keys;     // Keys that its last query sees; 0 when no tile is left.
};

struct Shared {
  half_t keys[STAGES][2][KEYS][64], values[STAGES][2][KEYS][64];  // The two halves of the heads lie apart.
  Ring<STAGES> key_ring, value_ring;
  Ring<2> tile_ring;
  Tile tiles[2];
};

// Later tiles see more keys, so they are numbered first. Returns the tile's entry, or -1. For a whole warp.
INLINE int find_tile(Tile& tile, int number, const int* starts, const int* context_lens, int entries) {
  int remaining = number / KV_HEADS;
  tile.keys = 0;
  for (int top = entries - 1; top >= 0; top -= 32) {
    const int entry = top - threadIdx.x % 32;
    const int count = entry >= 0 && context_lens[entry] > 0 ? starts[entry + 1] - starts[entry] : 0;
    const int ends = sum_up_to_lane(count > 1 ? (count * GROUP + QUERIES - 1) / QUERIES : 0);
    if (const u32 reached = __ballot_sync(WARP, ends > remaining)) {
      const int lane = __ffs(reached) - 1, owner = top - lane, tokens = __shfl_sync(WARP, count, lane);
      tile.first_token = starts[owner], tile.pairs = tokens * GROUP;
      tile.first_pair = (__shfl_sync(WARP, ends, lane) - 1 - remaining) * QUERIES, tile.kv_head = number % KV_HEADS;
      tile.history = context_lens[owner] - tokens;
      tile.keys = tile.history + min((tile.first_pair + QUERIES - 1) / GROUP + 1, tokens);
      return owner;
    }
    remaining -= __shfl_sync(WARP, ends, 31);
  }
  return -1;
}

// Slots past a context may hold NaN, which a weight of 0 would not hide. So a page with fewer keys than PAGE is
// copied from this many rows before its start: its keys arrive last, after zeros.
INLINE int rows_of_padding(const Tile& tile, int first_key) { return PAGE - max(0, min(PAGE, tile.keys - first_key)); }

INLINE void copy_tile(const TensorMap& map, half_t (&target)[2][KEYS][64], Barrier& filled, const Tile& tile,
                      const int* table, int first_key) {
  filled.arrive_expecting(sizeof(target));
  UNROLLED (int page = 0; page < KEYS / PAGE; page++) {
    const int key = first_key + page * PAGE, padding = rows_of_padding(tile, key);
    const int block = padding < PAGE ? table[key / BLOCK] : 0;
    const int plane = (block * BLOCK_STRIDE + tile.kv_head) * (BLOCK / PAGE) + key % BLOCK / PAGE;
    UNROLLED (int half = 0; half < 2; half++)
      copy_box(map, target[half][page * PAGE], filled, 64 * half, -padding, plane);
  }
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
  UNROLLED (int k = 0; k < 8; k++)
    multiply<false>(scores, queries + 4 * k, keys + (k / 4 * KEYS * 128 + k % 4 * 32) / 16, k > 0);
  commit_wgmma();
}

INLINE void mix(float (&mixed)[64], const u32 (&weights)[32], Shared& shared, u32 turn) {
  const u64 values = describe_operand(shared.values[turn % STAGES], KEYS * 128);
  begin_wgmma();
  UNROLLED (int k = 0; k < 8; k++) multiply<true>(mixed, weights + 4 * k, values + k * 16 * 128 / 16, true);
  commit_wgmma();
}

INLINE void attend(const Tile& tile, Shared& shared, u32& turn, const half_t* q, half_t* out, float scale, int group) {
  const int pair = tile.first_pair + (threadIdx.x - 128) / 32 * 16 + threadIdx.x % 32 / 4;
  const auto head_at = [&](int half) {
    const int real = min(pair + 8 * half, tile.pairs - 1);
    return ((u64(tile.first_token + real / GROUP) * KV_HEADS + tile.kv_head) * GROUP + real % GROUP) * WIDTH;
  };
  u32 queries[32], weights[32];
  float scores[64], mixed[64] = {};
  UNROLLED (int i = 0; i < 32; i++) queries[i] = ((const u32*)(q + head_at(i % 2)))[i / 2 * 4 + threadIdx.x % 4];
  Softmax softmax;

  shared.key_ring.await(turn);
  score(scores, queries, shared, turn);
  await_wgmma<0>(scores);
  shared.key_ring.release(turn);
  hide_later_keys(scores, tile, 0, pair);
  softmax.weigh(scores, scale);
  UNROLLED (int i = 0; i < 32; i++) weights[i] = pack(scores[2 * i], scores[2 * i + 1]);
  shared.value_ring.await(turn);

  // One tile's softmax overlaps the PV GEMM of the tile before it.
  for (int first_key = KEYS; first_key < tile.keys; first_key += KEYS, turn++) {
    shared.key_ring.await(turn + 1);
    await_turn(group);
    score(scores, queries, shared, turn + 1);
    mix(mixed, weights, shared, turn);
    pass_turn(group);
    await_wgmma<1>(scores);
    shared.key_ring.release(turn + 1);
    hide_later_keys(scores, tile, first_key, pair);
    softmax.weigh(scores, scale);
    shared.value_ring.await(turn + 1);  // Here, its loop also keeps the assembler from waiting before the softmax.
    await_wgmma<0>(mixed);
    shared.value_ring.release(turn);
    if (softmax.decays)
      UNROLLED (int i = 0; i < 64; i++) mixed[i] *= softmax.decay[i / 2 % 2];
    UNROLLED (int i = 0; i < 32; i++) weights[i] = pack(scores[2 * i], scores[2 * i + 1]);
  }
  mix(mixed, weights, shared, turn);
  await_wgmma<0>(mixed);
  shared.value_ring.release(turn++);

  UNROLLED (int half = 0; half < 2; half++) {
    const float total = row_sum(softmax.total[half]);
    store_row(out + head_at(half), mixed, half, __fdividef(1, total), pair + 8 * half < tile.pairs);
  }
}

// `counters` are two zeros, and are left so. They hand out the tiles after each block's first.
extern "C" __global__ __launch_bounds__(384, 1) void prefill(const __grid_constant__ TensorMap keys,
                                                             const __grid_constant__ TensorMap values, const half_t* q,
                                                             half_t* out, const int* rows, const int* starts,
                                                             const int* context_lens, const int* blocks, u32* counters,
                                                             int blocks_stride, int entries, float scale) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *(Shared*)memory;
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  if (threadIdx.x == 0) shared.key_ring.prepare(), shared.value_ring.prepare(), shared.tile_ring.prepare();
  __syncthreads();
  let_next_kernel_start(), await_inputs();

  const int group = __shfl_sync(WARP, threadIdx.x / 128, 0) - 1;
  if (group < 0) {
    give_up_registers<40>();
    if (threadIdx.x >= 32) return;
    for (u32 number = blockIdx.x, round = 0, turn = 0;; round++) {
      Tile tile;
      const int entry = find_tile(tile, number, starts, context_lens, entries);
      if (threadIdx.x == 0) {
        Barrier& filled = shared.tile_ring.claim(round);
        shared.tiles[round % 2] = tile;
        filled.arrive();
        if (entry >= 0) {
          const int* table = blocks + u64(rows[entry]) * blocks_stride;
          for (int key = 0; key < tile.keys; key += KEYS, turn++) {
            copy_tile(keys, shared.keys[turn % STAGES], shared.key_ring.claim(turn), tile, table, key);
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
      attend(tile, shared, turn, q, out, scale, group);
      __syncwarp();
      shared.tile_ring.release(round);
    }
    if (group == 0) await_turn(group);  // Or the last arrival would be left pending.
  }
}
