// Expanded MLA, as in expanded.py. The host defines HEADS, NOPE (128 or 192) and VALUE (128 or 256).
//
// As in prefill.cu, one thread copies keys and values, and two warpgroups ping-pong on the tensor cores.
// Results this wide leave no registers for the queries, which lie in shared memory.

constexpr int RANK = 512, ROPE = 64, KEY_RUNS = (NOPE + ROPE) / 64, QUERIES = 128, KEYS = 64;
constexpr int STAGES = NOPE + VALUE > 320 ? 2 : 3;

struct Shared {
  half_t queries[2][KEY_RUNS][64][64], keys[STAGES][KEY_RUNS][KEYS][64], values[STAGES][VALUE / 64][KEYS][64];
  Ring<STAGES> key_ring, value_ring;
};

struct Tile {
  int member, first_token, count, first_query, history, first_key, keys;

  // Later tiles see more keys. They go first, in zigzag order, to balance the blocks. For a whole warp.
  INLINE bool find(int round, const int* starts, const int* context_lens, int entries, int heads) {
    const int number = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    int remaining = number / heads;
    member = number % heads;
    for (int top = entries - 1; top >= 0; top -= 32) {
      const int entry = top - threadIdx.x % 32;
      const int tokens = entry >= 0 && context_lens[entry] > 0 ? starts[entry + 1] - starts[entry] : 0;
      const int ends = sum_up_to_lane((tokens + QUERIES - 1) / QUERIES);
      if (const u32 reached = __ballot_sync(WARP, ends > remaining)) {
        const int lane = __ffs(reached) - 1, owner = top - lane;
        first_token = starts[owner], count = __shfl_sync(WARP, tokens, lane), history = context_lens[owner] - count;
        first_query = (__shfl_sync(WARP, ends, lane) - 1 - remaining) * QUERIES;
        keys = history + min(first_query + QUERIES, count);
        int pages = 0;
        for (int other = threadIdx.x % 32; other < owner; other += 32) pages += (context_lens[other] + KEYS - 1) / KEYS;
        first_key = __reduce_add_sync(WARP, pages) * KEYS;
        return true;
      }
      remaining -= __shfl_sync(WARP, ends, 31);
    }
    return false;
  }
};

INLINE void copy_keys(Shared& shared, const Tile& tile, u32& turn, const TensorMap& expanded, const TensorMap& gathered) {
  const int column = tile.member * (NOPE + VALUE);
  for (int key = tile.first_key; key < tile.first_key + tile.keys; key += KEYS, turn++) {
    Barrier& has_keys = shared.key_ring.claim(turn);
    has_keys.arrive_expecting(sizeof(shared.keys[0]));
    UNROLLED (int run = 0; run < KEY_RUNS - 1; run++)
      copy_box(expanded, shared.keys[turn % STAGES][run], has_keys, column + 64 * run, key, 0);
    copy_box(gathered, shared.keys[turn % STAGES][KEY_RUNS - 1], has_keys, RANK, key, 0);
    Barrier& has_values = shared.value_ring.claim(turn);
    has_values.arrive_expecting(sizeof(shared.values[0]));
    UNROLLED (int run = 0; run < VALUE / 64; run++)
      copy_box(expanded, shared.values[turn % STAGES][run], has_values, column + NOPE + 64 * run, key, 0);
  }
}

INLINE void meet(int group) { asm volatile("bar.sync %0, 128;" ::"r"(3 + group) : "memory"); }

INLINE void copy_queries(Shared& shared, const Tile& tile, int group, const half_t* nope, int stride,
                         const half_t* rotated) {
  meet(group);  // The last tile's queries have been read.
  UNROLLED (int i = 0; i < 4; i++) {
    const int row = 16 * i + threadIdx.x % 128 / 8, piece = threadIdx.x % 8;
    const u64 token = tile.first_token + min(tile.first_query + 64 * group + row, tile.count - 1);
    UNROLLED (int run = 0; run < KEY_RUNS; run++) {
      const half_t* source = run < KEY_RUNS - 1 ? nope + token * stride + 64 * run : rotated + token * HEADS * ROPE;
      copy_16(&shared.queries[group][run][row][(piece ^ row % 8) * 8], source + 8 * piece);
    }
  }
  await_copies(), publish_operands(), meet(group);
}

INLINE void attend(const Tile& tile, Shared& shared, u32& turn, half_t* out, float scale, int group) {
  const int query = tile.first_query + (threadIdx.x - 128) / 32 * 16 + threadIdx.x % 32 / 4;
  float scores[32], mixed[VALUE / 128][64] = {};
  u32 weights[16];
  Softmax softmax;
  const auto weigh = [&](int key) {
    if (key + KEYS > tile.history + tile.first_query + 1)
      UNROLLED (int half = 0; half < 2; half++)
        hide_keys(scores, half, tile.history + min(query + 8 * half, tile.count - 1) + 1 - key);
    softmax.weigh(scores, scale);
  };
  const auto await_mixed = [&] { UNROLLED (int i = 0; i < VALUE / 128; i++) await_wgmma<0>(mixed[i]); };

  shared.key_ring.await(turn);
  score_tile<KEY_RUNS>(scores, shared.queries[group], shared.keys[turn % STAGES]);
  await_wgmma<0>(scores);
  shared.key_ring.release(turn);
  weigh(0);
  UNROLLED (int i = 0; i < 16; i++) weights[i] = pack(scores[2 * i], scores[2 * i + 1]);
  shared.value_ring.await(turn);
  for (int key = KEYS; key < tile.keys; key += KEYS, turn++) {
    shared.key_ring.await(turn + 1);
    await_turn(group);
    score_tile<KEY_RUNS>(scores, shared.queries[group], shared.keys[(turn + 1) % STAGES]);
    mix_tile(mixed, weights, shared.values[turn % STAGES]);
    pass_turn(group);
    await_wgmma<1>(scores);
    shared.key_ring.release(turn + 1);
    weigh(key);
    shared.value_ring.await(turn + 1);
    await_mixed();
    shared.value_ring.release(turn);
    if (softmax.decays)
      UNROLLED (int i = 0; i < VALUE / 2; i++) mixed[i / 64][i % 64] *= softmax.decay[i / 2 % 2];
    UNROLLED (int i = 0; i < 16; i++) weights[i] = pack(scores[2 * i], scores[2 * i + 1]);
  }
  mix_tile(mixed, weights, shared.values[turn % STAGES]);
  await_mixed();
  shared.value_ring.release(turn++);

  UNROLLED (int half = 0; half < 2; half++) {
    const float factor = __fdividef(1, row_sum(softmax.total[half]));
    half_t* target = out + u64(tile.first_token + query + 8 * half) * HEADS * VALUE;
    UNROLLED (int i = 0; i < VALUE / 128; i++)
      store_row(target + 128 * i, mixed[i], half, factor, query + 8 * half < tile.count);
  }
}

extern "C" __global__ __launch_bounds__(384, 1) void expanded(
    const __grid_constant__ TensorMap expanded, const __grid_constant__ TensorMap gathered, const half_t* q,
    const half_t* rotated, half_t* out, int q_stride, const int* starts, const int* context_lens, int first_entry,
    int entries, int first_head, int heads, float scale) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *(Shared*)memory;
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  if (threadIdx.x == 0) shared.key_ring.prepare(), shared.value_ring.prepare();
  __syncthreads();
  let_next_kernel_start(), await_inputs();

  starts += first_entry, context_lens += first_entry, entries -= first_entry;
  const int group = __shfl_sync(WARP, threadIdx.x / 128, 0) - 1;
  Tile tile;
  u32 turn = 0;
  if (group < 0) {
    give_up_registers<56>();
    if (threadIdx.x >= 32) return;
    for (int round = 0; tile.find(round, starts, context_lens, entries, heads); round++) {
      if (threadIdx.x == 0) copy_keys(shared, tile, turn, expanded, gathered);
    }
  } else {
    take_registers<224>();
    if (group == 1) pass_turn(group);
    for (int round = 0; tile.find(round, starts, context_lens, entries, heads); round++) {
      const int head = first_head + tile.member;
      copy_queries(shared, tile, group, q + head * (NOPE + ROPE), q_stride, rotated + head * ROPE);
      attend(tile, shared, turn, out + head * VALUE, scale, group);
    }
    if (group == 0) await_turn(group);  // Or the last arrival would be left pending.
  }
}
