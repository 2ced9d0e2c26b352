// Split-KV decode attention, with heads of 64, 128 or 256. As in paged.py, all (entry, KV head, page) are laid
// end to end and each block takes an equal split; the last to finish a context merges its partials, in order.
// The host defines WIDTH, KV_HEADS, GROUP (at most 16), BLOCK, BLOCK_STRIDE, MOST_ENTRIES and STAGES, and
// WINDOW, SINK_LOGITS and GATED, which are 0 for none.
//
// One warp copies pages. Four take 16 keys of each page, with a softmax each, and join them at a context's end.

constexpr int PAGE = 64, WARPS = 4, RUNS = WIDTH / 64, QUERY = WIDTH * (1 + GATED);
// In the results a lane has four columns, so a warp covers a head in this many passes.
constexpr int QUADS = WIDTH / 4, PASSES = (QUADS + 31) / 32;
// Merging costs as much as reading a few pages, so short contexts stay whole, and no split is very short.
constexpr int UNCUT_PAGES = 6 / PASSES, LEAST_PAGES = 2 / PASSES;

struct Shared {
  half_t pages[STAGES][2][RUNS][PAGE][64];  // Keys, then values, each in runs of 64 columns.
  float mixed[WARPS][GROUP][WIDTH + 8], peaks[WARPS][16], totals[WARPS][16];
  Ring<STAGES, WARPS> ring;
  int contexts[MOST_ENTRIES], ends[MOST_ENTRIES + 32];  // `ends` counts one KV head's pages.
  int split;
  bool merges;
};

INLINE int pages_behind_window(int context) { return WINDOW ? max(0, context - WINDOW) / PAGE : 0; }

INLINE void list_entries(Shared& shared, const int* starts, const int* context_lens, int entries) {
  for (int entry = threadIdx.x; entry < entries; entry += blockDim.x) {
    shared.contexts[entry] = context_lens[entry] * (starts[entry + 1] - starts[entry] == 1);
  }
  __syncthreads();
  if (threadIdx.x < 32) {
    int before = 0, longest = 1;
    for (int entry = threadIdx.x; entry - threadIdx.x < entries; entry += 32) {
      const int context = entry < entries ? shared.contexts[entry] : 0;
      const int pages = (context + PAGE - 1) / PAGE - pages_behind_window(context);
      shared.ends[entry] = before + sum_up_to_lane(pages);
      before = __shfl_sync(WARP, shared.ends[entry], 31), longest = max(longest, pages);
    }
    longest = __reduce_max_sync(WARP, longest);
    const int even = (before * KV_HEADS + gridDim.x - 1) / gridDim.x;
    shared.split = max(even, longest <= UNCUT_PAGES ? longest : LEAST_PAGES);
  }
  __syncthreads();
}

// The part of one context of one KV head that lies in this block's split.
struct Run {
  int at, stop, entry = 0;
  int kv_head, skipped, context, pages, begin, end;  // The last four count from the first page that is not skipped.

  INLINE Run(const Shared& shared, int entries) {
    at = blockIdx.x * shared.split, stop = min(at + shared.split, shared.ends[entries - 1] * KV_HEADS);
  }
  // Moves to the next, if there is one. For a whole warp.
  INLINE bool advance(const Shared& shared, int entries) {
    if (at >= stop) return false;
    while (const u32 passed =
               __ballot_sync(WARP, shared.ends[min(entry + int(threadIdx.x % 32), entries - 1)] * KV_HEADS <= at)) {
      entry += __popc(passed);
    }
    skipped = pages_behind_window(shared.contexts[entry]);
    context = shared.contexts[entry] - skipped * PAGE, pages = (context + PAGE - 1) / PAGE;
    const u32 within = at - (shared.ends[entry] - pages) * KV_HEADS;
    kv_head = within / pages, begin = within % pages, end = min(pages, begin + stop - at);
    at += end - begin;
    return true;
  }
  // As in prefill.cu: a last page's keys arrive after this many rows of zeros.
  INLINE int padding(int page) const { return max(0, (page + 1) * PAGE - context); }
  INLINE int hidden(int page) const { return padding(page) + (WINDOW && page == 0 ? max(0, context - WINDOW) : 0); }
};

INLINE void copy_pages(Shared& shared, const TensorMap& keys, const TensorMap& values, const int* rows,
                       const int* blocks, int blocks_stride, int entries) {
  bool waited = false;
  u32 turn = 0;
  for (Run run(shared, entries); run.advance(shared, entries);) {
    const int* table = blocks + u64(rows[run.entry]) * blocks_stride;
    for (int first = run.begin; first < run.end; first += 32) {
      const int own = run.skipped + min(first + int(threadIdx.x % 32), run.end - 1);
      const int own_plane =
          (table[own * PAGE / BLOCK] * BLOCK_STRIDE + run.kv_head) * (BLOCK / PAGE) + own % (BLOCK / PAGE);
      for (int page = first; page < min(first + 32, run.end); page++, turn++) {
        // Earlier kernels may still be writing a context's last page, or a prefix that another entry shares.
        if (!waited && (entries > 1 || page == run.pages - 1)) {
          if (entries > 1 && threadIdx.x % 32 < min(STAGES, run.end - first)) {
            UNROLLED (int i = 0; i < 2 * RUNS; i++) prefetch_box(i < RUNS ? keys : values, i % RUNS * 64, 0, own_plane);
          }
          await_inputs(), waited = true;
        }
        const int plane = __shfl_sync(WARP, own_plane, page - first);
        if (threadIdx.x % 32 == 0) {
          Barrier& filled = shared.ring.claim(turn);
          filled.arrive_expecting(sizeof(shared.pages[0]));
          UNROLLED (int i = 0; i < 2 * RUNS; i++) {
            copy_box(i < RUNS ? keys : values, shared.pages[turn % STAGES][i / RUNS][i % RUNS], filled, i % RUNS * 64,
                     -run.padding(page), plane, READ_ONCE);
          }
        }
      }
    }
  }
}

// sums[16 x 8] += left[16 x 16] right[16 x 8], by one warp, laid out as for `multiply`.
INLINE void multiply_in_warp(float* sums, const u32* left, const u32* right) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : SUMS_4(0)
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]));
}

INLINE const void* piece_at(const half_t (&page)[RUNS][PAGE][64], int key, int piece) {
  return &page[piece / 8][key][(piece % 8 ^ key % 8) * 8];
}

INLINE void meet() { asm volatile("bar.sync 1, %0;" ::"n"(32 * WARPS) : "memory"); }

// Leaves this warp's part of the run's result in shared memory.
INLINE void attend(Shared& shared, const Run& run, u32& turn, const half_t* heads, const float* sinks, float scale) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  u32 queries[WIDTH / 4];
  UNROLLED (int i = 0; i < WIDTH / 4; i++) {
    const int head = lane / 4 + i % 2 * 8;
    queries[i] = i % 2 * 8 < GROUP && head < GROUP ? ((const u32*)(heads + head * QUERY))[i / 2 * 4 + lane % 4] : 0;
  }
  constexpr int HALVES = GROUP > 8 ? 2 : 1;
  float mixed[WIDTH / 2] = {}, peak[2] = {-1e30f, -1e30f}, total[2] = {};
  if (SINK_LOGITS && run.begin == 0 && warp == 0)  // A head's sink counts once.
    UNROLLED (int half = 0; half < HALVES; half++) {
      peak[half] = sinks[min(lane / 4 + 8 * half, GROUP - 1)] * 1.44269504f, total[half] = lane % 4 == 0;
    }
  for (int page = run.begin; page < run.end; page++, turn++) {
    const auto& stage = shared.pages[turn % STAGES];
    float scores[8] = {};
    u32 right[4], weights[4] = {};
    shared.ring.await(turn);
    UNROLLED (int k = 0; k < WIDTH / 16; k++) {
      read_matrices<false>(right, piece_at(stage[0], 16 * warp + lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2));
      multiply_in_warp(scores, queries + 4 * k, right), multiply_in_warp(scores + 4, queries + 4 * k, right + 2);
    }
    const int hidden = run.hidden(page) - 16 * warp - 2 * (lane % 4);
    UNROLLED (int half = 0; half < HALVES; half++) {
      float own[4], most = peak[half];
      UNROLLED (int i = 0; i < 4; i++) {
        own[i] = i / 2 * 8 + i % 2 < hidden ? -INFINITE : scores[i / 2 * 4 + 2 * half + i % 2] * scale;
        most = fmaxf(most, own[i]);
      }
      most = row_maximum(most);
      const float decay = power_of_two(peak[half] - most);
      peak[half] = most, total[half] *= decay;
      UNROLLED (int i = 0; i < 4; i++) total[half] += own[i] = power_of_two(own[i] - most);
      weights[half] = pack(own[0], own[1]), weights[2 + half] = pack(own[2], own[3]);
      UNROLLED (int i = 0; i < WIDTH / 4; i++) mixed[i / 2 * 4 + 2 * half + i % 2] *= decay;
    }
    UNROLLED (int j = 0; j < WIDTH / 16; j++) {
      read_matrices<true>(right, piece_at(stage[1], 16 * warp + lane % 16, 2 * j + lane / 16));
      multiply_in_warp(mixed + 8 * j, weights, right), multiply_in_warp(mixed + 8 * j + 4, weights, right + 2);
    }
    __syncwarp();
    shared.ring.release(turn);
  }
  meet();  // The last run's results have been read.
  UNROLLED (int half = 0; half < HALVES; half++) {
    const int head = lane / 4 + 8 * half;
    const float sum = row_sum(total[half]);
    if (lane % 4 == 0) shared.peaks[warp][head] = peak[half], shared.totals[warp][head] = sum;
    if (head < GROUP)
      UNROLLED (int j = 0; j < WIDTH / 8; j++) {
        *(float2*)&shared.mixed[warp][head][8 * j + lane % 4 * 2] = {mixed[4 * j + 2 * half],
                                                                     mixed[4 * j + 2 * half + 1]};
      }
  }
  meet();
}

// Four columns of one head's result, as a weighted mean.
struct Mean {
  float4 sum = {};
  float total = 0;

  INLINE void add(float4 values, float factor, float weight) {
    sum = {sum.x + values.x * factor, sum.y + values.y * factor, sum.z + values.z * factor, sum.w + values.w * factor};
    total += weight;
  }
  INLINE float4 value() const {
    const float factor = __fdividef(1, total);
    return {sum.x * factor, sum.y * factor, sum.z * factor, sum.w * factor};
  }
  INLINE void store(half_t* out, const half_t* q, u64 head, int quad) const {
    float4 mean = value();
    if (GATED) {
      const uint2 pairs = ((const uint2*)(q + head * QUERY + WIDTH))[quad];
      float gate[4];
      unpack(pairs.x, gate), unpack(pairs.y, gate + 2);
      mean = {times_sigmoid(mean.x, gate[0]), times_sigmoid(mean.y, gate[1]), times_sigmoid(mean.z, gate[2]),
              times_sigmoid(mean.w, gate[3])};
    }
    ((uint2*)(out + head * WIDTH))[quad] = {pack(mean.x, mean.y), pack(mean.z, mean.w)};
  }
};

// With heads of 64, two lanes do the same work.
INLINE int quad_of(int pass) { return (pass % PASSES * 32 + threadIdx.x % 32) % QUADS; }

// A split can hold the end of one cut context and the start of another, so a block has two slots for parts.
INLINE int slot_of(int split, int first_split, int head) { return (2 * split + (split == first_split)) * GROUP + head; }

INLINE Mean merge_parts(const float4* partials, const float* log_weights, int first_split, int parts, int head,
                        int quad) {
  constexpr int AT_ONCE = KV_HEADS < 8 ? 32 : 18;  // A lone context's parts then take one or two trips to memory.
  const int lane = threadIdx.x % 32;
  Mean mean;
  float peak = -INFINITE;
  for (int first = 0; first < parts; first += AT_ONCE) {
    const int count = min(AT_ONCE, parts - first);
    // Other SMs wrote these, so the loads bypass this one's cache.
    const float own =
        lane < count ? __ldcg(log_weights + slot_of(first_split + first + lane, first_split, head)) : -INFINITE;
    float4 results[AT_ONCE];
    UNROLLED (int i = 0; i < AT_ONCE; i++) {
      results[i] =
          i < count ? __ldcg(partials + slot_of(first_split + first + i, first_split, head) * QUADS + quad) : float4{};
    }
    float most = fmaxf(peak, own);
    UNROLLED (int step = 1; step < 32; step *= 2) most = fmaxf(most, __shfl_xor_sync(WARP, most, step));
    const Mean earlier = mean;
    const float decay = power_of_two(peak - most), weight = power_of_two(own - most);
    mean = {}, peak = most;
    mean.add(earlier.sum, decay, earlier.total * decay);
    UNROLLED (int i = 0; i < AT_ONCE; i++) {
      const float its = __shfl_sync(WARP, weight, i);
      mean.add(results[i], its, its);
    }
  }
  return mean;
}

// `arrivals` has a zero for each block, and is left so.
extern "C" __global__ __launch_bounds__(32 * (WARPS + 1), 1) void decode(
    const __grid_constant__ TensorMap keys, const __grid_constant__ TensorMap values, const half_t* q, half_t* out,
    const int* rows, const int* starts, const int* context_lens, const int* blocks, u32* arrivals, int blocks_stride,
    int entries, float scale, float4* partials, float* log_weights, const float* sink_logits) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *(Shared*)memory;
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  let_next_kernel_start();
  if (threadIdx.x == 0) shared.ring.prepare();
  list_entries(shared, starts, context_lens, entries);
  if (threadIdx.x >= 32 * WARPS) return copy_pages(shared, keys, values, rows, blocks, blocks_stride, entries);

  Run run(shared, entries);
  bool has_run = run.advance(shared, entries);
  int token = has_run ? starts[run.entry] : 0;
  if (has_run || blockIdx.x == 0) await_inputs();  // The others leave, which frees their SMs.
  for (u32 turn = 0; has_run; has_run = run.advance(shared, entries), token = starts[run.entry]) {
    const u64 first_head = (u64(token) * KV_HEADS + run.kv_head) * GROUP;
    attend(shared, run, turn, q + first_head * QUERY, sink_logits + run.kv_head * GROUP, scale);
    const int start = run.at - run.end, first_split = start / shared.split;
    const int parts = (start + run.pages - 1) / shared.split - first_split + 1;
    for (int pass = threadIdx.x / 32; pass < GROUP * PASSES; pass += WARPS) {
      const int head = pass / PASSES, quad = quad_of(pass);
      float peak = -INFINITE;
      UNROLLED (int warp = 0; warp < WARPS; warp++) peak = fmaxf(peak, shared.peaks[warp][head]);
      Mean mean;
      UNROLLED (int warp = 0; warp < WARPS; warp++) {
        const float decay = power_of_two(shared.peaks[warp][head] - peak);
        mean.add(((float4*)shared.mixed[warp][head])[quad], decay, shared.totals[warp][head] * decay);
      }
      if (parts == 1) {
        mean.store(out, q, first_head + head, quad);
      } else {
        const int slot = slot_of(blockIdx.x, first_split, head);
        partials[slot * QUADS + quad] = mean.value();
        if (quad == 0) log_weights[slot] = peak + __log2f(mean.total);
      }
    }
    if (parts == 1) continue;
    meet();  // Every thread's stores precede the arrival.
    if (threadIdx.x == 0) {
      u32 earlier;
      asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;"
                   : "=r"(earlier)
                   : "l"(arrivals + first_split), "r"(parts - 1)
                   : "memory");
      shared.merges = earlier == parts - 1;
    }
    meet();
    if (shared.merges)
      for (int pass = threadIdx.x / 32; pass < GROUP * PASSES; pass += WARPS) {
        const int head = pass / PASSES, quad = quad_of(pass);
        merge_parts(partials, log_weights, first_split, parts, head, quad).store(out, q, first_head + head, quad);
      }
  }
}
