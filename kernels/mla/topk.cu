// DSA top-k, as in indexer.py, by radix selection in shared memory. A block takes one token at a time.
// The host defines BLOCK, SPAN, GROUP and TOP_K.

constexpr int THREADS = 1024, DIGIT_BITS = 11, BINS = 1 << DIGIT_BITS;
constexpr int MOST_VALUES = TOP_K * GROUP > SPAN / GROUP ? TOP_K * GROUP : SPAN / GROUP;

struct Shared {
  u32 values[MOST_VALUES];
  int bins[BINS], groups[TOP_K], totals[2][32], digit, room;
};

// Sums over the warps before this one. `total` is the warp's own, in its last lane.
INLINE int sum_earlier_warps(int (&totals)[32], int total) {
  if (threadIdx.x % 32 == 31) totals[threadIdx.x / 32] = total;
  __syncthreads();
  return __reduce_add_sync(WARP, threadIdx.x % 32 < threadIdx.x / 32 ? totals[threadIdx.x % 32] : 0);
}

// Calls `keep(place, index)` for the TOP_K highest of `count` values, placed in order. Earlier ones win ties.
template <class Load, class Keep> INLINE void keep_best(Shared& shared, int count, Load load, Keep keep) {
#pragma unroll 8
  for (int i = threadIdx.x; i < count; i += THREADS) shared.values[i] = load(i) ^ 0x80000000;
  u32 cut = 0, known = 0;  // The bits of the lowest value that is kept, as far as they are known.
  int room = TOP_K;        // For values that begin with them.
  UNROLLED (int pass = 0; pass < 3; pass++) {
    const int shift = max(0, 32 - DIGIT_BITS * (pass + 1)), high = BINS - 1 - 2 * threadIdx.x;
    shared.bins[high] = shared.bins[high - 1] = 0;
    __syncthreads();
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += THREADS) {
      if ((shared.values[i] & known) == cut) atomicAdd(shared.bins + (shared.values[i] >> shift) % BINS, 1);
    }
    __syncthreads();
    const int first = shared.bins[high], both = first + shared.bins[high - 1], within = sum_up_to_lane(both);
    const int left = room - (sum_earlier_warps(shared.totals[0], within) + within - both);
    if (left > 0 && left <= both) shared.digit = high - (left > first), shared.room = left - (left > first) * first;
    __syncthreads();
    cut |= u32(shared.digit) << shift, known |= u32(BINS - 1) << shift, room = shared.room;
  }

  // Each warp takes a run of the values.
  const int lane = threadIdx.x % 32, run = (count + THREADS - 1) / THREADS * 32;
  const int begin = threadIdx.x / 32 * run, end = min(count, begin + run);
  int higher = 0, ties = 0;
  for (int i = begin + lane; i < end; i += 32) higher += shared.values[i] > cut, ties += shared.values[i] == cut;
  higher = sum_earlier_warps(shared.totals[0], __reduce_add_sync(WARP, higher));
  ties = sum_earlier_warps(shared.totals[1], __reduce_add_sync(WARP, ties));
  for (int i = begin + lane; i - lane < end; i += 32) {
    const bool is_higher = i < end && shared.values[i] > cut, is_tie = i < end && shared.values[i] == cut;
    const u32 highers = __ballot_sync(WARP, is_higher), tied = __ballot_sync(WARP, is_tie), before = (1u << lane) - 1;
    const int ties_before = ties + __popc(tied & before);
    if (is_higher || (is_tie && ties_before < room)) keep(higher + __popc(highers & before) + min(ties_before, room), i);
    higher += __popc(highers), ties += __popc(tied);
  }
  __syncthreads();
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void topk(const int* scores, const int* peaks, int* chosen,
                                                                const int* positions, const int* slots, const int* rows,
                                                                const int* starts, const int* context_lens,
                                                                const int* blocks, int blocks_stride, int entries,
                                                                int first, int count) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *(Shared*)memory;
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  let_next_kernel_start();
  for (int index = blockIdx.x; index < count; index += gridDim.x) {
    const int token = first + index, length = positions[token] + 1, groups = (length + GROUP - 1) / GROUP;
    if (slots[token] < 0) continue;
    int entry = 0;
    for (int other = threadIdx.x % 32; other < entries; other += 32) entry += starts[other + 1] <= token;
    const int* table = blocks + u64(rows[__reduce_add_sync(WARP, entry)]) * blocks_stride;
    await_inputs();

    const bool is_narrowed = groups > TOP_K;
    const auto position = [&](int i) { return is_narrowed ? shared.groups[i / GROUP] * GROUP + i % GROUP : i; };
    if (is_narrowed) {
      keep_best(
          shared, groups, [&](int i) { return __ldcg(peaks + index * (SPAN / GROUP) + i); },
          [&](int place, int i) { shared.groups[place] = i; });
    }
    // The bins are free by the time that values are kept.
    static_assert(TOP_K <= BINS);
    if (length > TOP_K) {
      keep_best(
          shared, is_narrowed ? TOP_K * GROUP : length, [&](int i) { return __ldcg(scores + index * SPAN + position(i)); },
          [&](int place, int i) { shared.bins[place] = position(i); });
    }
    for (int place = threadIdx.x; place < min(length, TOP_K); place += THREADS) {
      const int kept = length > TOP_K ? shared.bins[place] : place;
      chosen[u64(token) * TOP_K + place] = table[kept / BLOCK] * BLOCK + kept % BLOCK;
    }
    __syncthreads();
  }
  if (blockIdx.x == 0) await_inputs();
}
