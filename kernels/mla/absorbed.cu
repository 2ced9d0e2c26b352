// Absorbed MLA, as in absorbed.py, for rows of 512 + 64, with the same splits, cuts and parts.
// The host defines HEADS, PLACES, BLOCK, MOST_KEYS, SPARSE and UPCASTS (an FP8 cache).
//
// Four warps gather queries and rows. Two groups of four each compute all scores, and half of the result's columns:
// scoring twice costs less than passing the weights between them.

constexpr int RANK = 512, ROPE = 64, RUNS = (RANK + ROPE) / 64, TILE = 64, STAGES = 2, MOST_PARTS = 4096;

struct Shared {
  half_t queries[RUNS][TILE][64], keys[STAGES][RUNS][TILE][64];
  Ring<1> query_ring;
  Ring<STAGES> key_ring;
};

struct Step {
  const int *starts, *context_lens;
  int entries;

  INLINE int turns(int entry) const {
    if (entry >= entries) return 0;
    const int tiles = ((starts[entry + 1] - starts[entry]) * PLACES + TILE - 1) / TILE;
    return tiles * ((min(context_lens[entry], MOST_KEYS) + TILE - 1) / TILE);
  }
};

// The turns of one tile of queries that lie in this block's split. For a whole warp.
struct Run {
  int split_turns, at, stop, entry = 0, entry_turn = 0;
  int first_token, count, history, first_query, keys, tile_turn, begin, end;

  INLINE Run(const Step& step) {
    int all = 0;
    for (int entry = threadIdx.x % 32; entry < step.entries; entry += 32) all += step.turns(entry);
    all = __reduce_add_sync(WARP, all);
    split_turns = max(1u, (all + gridDim.x - 1) / gridDim.x);
    at = blockIdx.x * split_turns, stop = min(at + split_turns, all);
  }
  INLINE bool advance(const Step& step) {
    do {
      if (at >= stop) return false;
      for (int passed = 32; passed == 32; entry += passed) {
        const int ends = entry_turn + sum_up_to_lane(step.turns(entry + threadIdx.x % 32));
        passed = __popc(__ballot_sync(WARP, ends <= at));
        if (passed) entry_turn = __shfl_sync(WARP, ends, passed - 1);
      }
      first_token = step.starts[entry], count = step.starts[entry + 1] - first_token;
      history = step.context_lens[entry] - count;
      const u32 turns = (min(history + count, MOST_KEYS) + TILE - 1) / TILE, tile = (at - entry_turn) / turns;
      first_query = (tile % 2 ? (count * PLACES + TILE - 1) / TILE - 1 - tile / 2 : tile / 2) * TILE;
      keys = visible(TILE - 1), tile_turn = entry_turn + tile * turns;
      begin = at - tile_turn, end = min((keys + TILE - 1) / TILE, stop - tile_turn);
      at = tile_turn + turns;
    } while (begin >= end);
    return true;
  }
  INLINE int token(int member) const { return min((first_query + member) / PLACES, count - 1); }
  INLINE int visible(int member) const { return min(history + 1 + token(member), MOST_KEYS); }
  // Its place in [tokens, HEADS], or -1.
  INLINE int query(int member) const {
    const int place = first_query + member;
    return place < count * PLACES && place % PLACES < HEADS ? (first_token + place / PLACES) * HEADS + place % PLACES
                                                            : -1;
  }
};

INLINE uint4& piece_at(half_t (&run)[TILE][64], int row, int piece) { return ((uint4*)run[row])[piece ^ row % 8]; }

INLINE void copy_runs(half_t (*target)[TILE][64], int row, const half_t* source, int runs) {
  const int piece = threadIdx.x % 8;
  UNROLLED (int run = 0; run < runs; run++) copy_16(&piece_at(target[run], row, piece), source + 64 * run + 8 * piece);
}

// `slot_of` takes a key, counted from the tile's first.
template <typename F> INLINE void copy_keys(Shared& shared, u32 turn, const void* cached, F slot_of) {
  int slots[4];
  UNROLLED (int i = 0; i < 4; i++) slots[i] = slot_of(16 * i + threadIdx.x / 8);
  Barrier& filled = shared.key_ring.claim(turn);
  UNROLLED (int i = 0; i < 4; i++) {
    const half_t* row = (const half_t*)cached + u64(slots[i]) * (RANK + ROPE);
    copy_runs(shared.keys[turn % STAGES], 16 * i + threadIdx.x / 8, row, RUNS);
  }
  filled.arrive_after_copies();
}

// FP8 rows pass through registers, half a tile at a time. That is too little in flight, so L2 fetches two tiles ahead.
template <typename F> INLINE void upcast_keys(Shared& shared, u32 turn, const void* cached, F slot_of, bool is_first) {
  const auto row_of = [&](int key) { return (const uint4*)cached + u64(slot_of(key)) * (4 * RUNS); };
  const int row = threadIdx.x / 4, quarter = threadIdx.x % 4;
  const uint4 *upper = row_of(row) + quarter, *lower = row_of(row + TILE / 2) + quarter;
  ROLLED (int ahead = is_first ? 0 : 2; ahead <= 2; ahead++) {
    const uint4* next = row_of(ahead * TILE + threadIdx.x / 2) + threadIdx.x % 2 * 2 * RUNS;
    UNROLLED (int line = 0; line < 3; line++) asm volatile("prefetch.global.L2 [%0];" ::"l"(next + 8 * line));
  }
  uint4 bytes[RUNS];
  UNROLLED (int run = 0; run < RUNS; run++) bytes[run] = __ldcg(upper + 4 * run);
  Barrier& filled = shared.key_ring.claim(turn);
  UNROLLED (int half = 0; half < 2; half++) UNROLLED (int run = 0; run < RUNS; run++) {
    auto& target = shared.keys[turn % STAGES][run];
    piece_at(target, row + half * TILE / 2, 2 * quarter) = upcast(uint2{bytes[run].x, bytes[run].y});
    piece_at(target, row + half * TILE / 2, 2 * quarter + 1) = upcast(uint2{bytes[run].z, bytes[run].w});
    if (half == 0) bytes[run] = __ldcg(lower + 4 * run);
  }
  publish_operands();
  filled.arrive();
}

// Each thread converts the pieces that it copied.
INLINE void queries_to_float16(Shared& shared) {
  await_copies();
  ROLLED (int row = threadIdx.x / 8; row < TILE; row += 16) UNROLLED (int run = 0; run < RUNS; run++) {
    uint4& piece = piece_at(shared.queries[run], row, threadIdx.x % 8);
    piece = {as_operand(piece.x), as_operand(piece.y), as_operand(piece.z), as_operand(piece.w)};
  }
  publish_operands();
}

INLINE void gather(Shared& shared, const Step& step, const void* cached, const half_t* absorbed, const half_t* rotated,
                   const int* chosen, const int* rows, const int* blocks, int blocks_stride) {
  u32 turn = 0, round = 0;
  for (Run run(step); run.advance(step); round++) {
    const int* table = SPARSE ? chosen + u64(run.first_token + run.token(0)) * MOST_KEYS
                              : blocks + u64(rows[run.entry]) * blocks_stride;
    bool has_queries = false;
    for (int page = run.begin; page < run.end; page++, turn++) {
      // Earlier kernels write this step's rows, which may be another entry's history.
      const auto is_early = [&](int page) { return !SPARSE && step.entries == 1 && (page + 1) * TILE <= run.history; };
      if (turn < STAGES && !is_early(page)) await_inputs();
      const auto slot_of = [&](int key) {
        key = min(page * TILE + key, run.keys - 1);  // Later slots may hold NaN.
        return SPARSE ? __ldcg(table + key) : table[key / BLOCK] * BLOCK + key % BLOCK;
      };
      if (UPCASTS)
        upcast_keys(shared, turn, cached, slot_of, page == run.begin);
      else
        copy_keys(shared, turn, cached, slot_of);
      if (has_queries || (turn == 0 && page + 1 < run.end && is_early(page + 1))) continue;

      await_inputs(), has_queries = true;
      Barrier& ready = shared.query_ring.claim(round);
      // Rows with no query keep what they held. That reaches only their own results, which are not stored.
      ROLLED (int member = threadIdx.x / 8; member < TILE; member += 16) {
        const int query = run.query(member);
        if (query < 0) continue;
        copy_runs(shared.queries, member, absorbed + u64(query) * RANK, RUNS - 1);
        copy_runs(shared.queries + RUNS - 1, member, rotated + u64(query) * ROPE, 1);
      }
      if (UPCASTS)
        queries_to_float16(shared), ready.arrive();
      else
        ready.arrive_after_copies();
    }
  }
  await_copies();
}

extern "C" __global__ __launch_bounds__(384, 1) void absorbed(
    const void* cached, const half_t* absorbed, const half_t* rotated, const int* chosen, half_t* out,
    half_t* partials, float* log_weights, int* cuts, const int* rows, const int* starts, const int* context_lens,
    const int* blocks, int blocks_stride, int entries, float scale, float* lse, float value_scale) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *(Shared*)memory;
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  let_next_kernel_start();
  if (threadIdx.x == 0) shared.query_ring.prepare(128), shared.key_ring.prepare(128);
  __syncthreads();
  const Step step = {starts, context_lens, entries};
  const int group = __shfl_sync(WARP, threadIdx.x / 128, 0) - 1;
  if (group < 0) {
    give_up_registers<UPCASTS ? 72 : 56>();
    return gather(shared, step, cached, absorbed, rotated, chosen, rows, blocks, blocks_stride);
  }
  take_registers<UPCASTS ? 216 : 224>();
  const int member = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
  u32 turn = 0, round = 0;
  for (Run run(step); run.advance(step); round++) {
    float mixed[2][64] = {};
    Softmax softmax;
    shared.query_ring.await(round);
    for (int page = run.begin; page < run.end; page++, turn++) {
      float scores[32];
      u32 weights[16];
      shared.key_ring.await(turn);
      publish_operands();
      score_tile<RUNS>(scores, shared.queries, shared.keys[turn % STAGES]);
      await_wgmma<0>(scores);
      if (page == run.end - 1) shared.query_ring.release(round);
      if ((page + 1) * TILE > run.visible(0))
        UNROLLED (int half = 0; half < 2; half++) hide_keys(scores, half, run.visible(member + 8 * half) - page * TILE);
      softmax.weigh(scores, scale);
      if (softmax.decays)
        UNROLLED (int i = 0; i < 128; i++) mixed[i / 64][i % 64] *= softmax.decay[i / 2 % 2];
      UNROLLED (int i = 0; i < 16; i++) weights[i] = pack_operand(scores[2 * i], scores[2 * i + 1]);
      mix_tile(mixed, weights, shared.keys[turn % STAGES][4 * group]);
      await_wgmma<0>(mixed[0]), await_wgmma<0>(mixed[1]);
      shared.key_ring.release(turn);
    }

    const int first_split = run.tile_turn / run.split_turns;
    const int parts = (run.tile_turn + (run.keys - 1) / TILE) / run.split_turns - first_split + 1;
    await_inputs();
    UNROLLED (int half = 0; half < 2; half++) {
      const int query = run.query(member + 8 * half), part = (2 * blockIdx.x + !run.begin) * TILE + member + 8 * half;
      const float total = fmaxf(row_sum(softmax.total[half]), 1e-30f);
      if (query >= 0 && group == 0 && threadIdx.x % 4 == 0) {
        log_weights[part] = softmax.peak[half] + __log2f(total);
        if (lse && parts == 1) lse[query] = softmax.peak[half] + __log2f(total);
        if (!run.begin) cuts[query] = (first_split * TILE + member + 8 * half) * MOST_PARTS + parts;
      }
      half_t* target = (parts > 1 ? partials + part * RANK : out + u64(query) * RANK) + 256 * group;
      if (__any_sync(WARP, query >= 0))
        UNROLLED (int i = 0; i < 2; i++)
          store_row(target + 128 * i, mixed[i], half, __fdividef(value_scale, total), query >= 0);
    }
  }
  if (blockIdx.x == 0) await_inputs();
}
