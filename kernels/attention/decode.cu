// Split-KV decode attention, with heads of 64, 128 or 256. As in paged.py, all (entry, KV head, page) are laid
// end to end and each block takes an equal split; the last to finish a context merges its partials, in order.
// The host defines WIDTH, KV_HEADS, GROUP, PACK, BLOCK, BLOCK_STRIDE, MOST_ENTRIES, STAGES and WARPS, and WINDOW,
// SINK_LOGITS, GATED and UPCASTS (an FP8 cache), which are 0 for none.
//
// One warp copies pages. Four take 16 keys of each page, with a softmax each, and join them at a context's end. With
// eight WARPS, two such fours take pages in turn.
//
// An MMA has 16 rows, which hold the query heads of up to PACK entries that share a prefix. Such a pack counts as one
// context: its first entry's pages, then each other entry's after the prefix, which only that entry's rows see.

constexpr int PAGE = 64, QUERY = WIDTH * (1 + GATED), HEADS = PACK * GROUP, HALVES = HEADS > 8 ? 2 : 1;
constexpr int VALUE_BYTES = UPCASTS ? 1 : 2, RUN_BYTES = WIDTH * VALUE_BYTES < 128 ? 64 : 128;
constexpr int RUNS = WIDTH * VALUE_BYTES / RUN_BYTES, RUN_PIECES = RUN_BYTES / 16;
// In the results a lane has four columns, so a warp covers a head in this many passes.
constexpr int QUADS = WIDTH / 4, PASSES = (QUADS + 31) / 32;
// Merging costs as much as reading a few pages, so short contexts stay whole, and no split is very short.
constexpr int UNCUT_PAGES = 6 / PASSES, LEAST_PAGES = 2 / PASSES;

struct Member {
  short entry, pack_size;  // The size is 0 in all but a pack's first.
  int prefix_pages;
};

// Entries are listed by place: in the order of Batch.prefixes, if there are packs.
struct Shared {
  char pages[STAGES][2][RUNS][PAGE][RUN_BYTES];  // Keys, then values.
  float mixed[WARPS][HEADS][WIDTH + 8], peaks[WARPS][16], totals[WARPS][16];
  Ring<STAGES, 4> ring;
  int contexts[MOST_ENTRIES], ends[MOST_ENTRIES + 32];  // `ends` counts one KV head's pages.
  Member members[PACK > 1 ? MOST_ENTRIES : 1];
  int split;
  bool merges;

  INLINE Member member(int place) const { return PACK > 1 ? members[place] : Member{short(place), 1, 0}; }
};

INLINE int pages_behind_window(int context) { return WINDOW ? max(0, context - WINDOW) / PAGE : 0; }
INLINE int pages_of(int context) { return (context + PAGE - 1) / PAGE; }

INLINE int pages_of_pack(const Shared& shared, int place) {
  const Member first = shared.member(place);
  int pages = 0;
  for (int i = 0; i < first.pack_size; i++) {
    const int context = shared.contexts[place + i];
    pages += pages_of(context) - (i ? first.prefix_pages : pages_behind_window(context));
  }
  return pages;
}

INLINE void list_entries(Shared& shared, const int* starts, const int* context_lens, const int4* prefixes, int entries) {
  for (int place = threadIdx.x; place < entries; place += blockDim.x) {
    int entry = place;
    if (PACK > 1) {
      const auto [own, rank, size, blocks] = prefixes[place];
      shared.members[place] = {short(entry = own), short(rank % PACK ? 0 : min(PACK, size - rank)), blocks * BLOCK / PAGE};
    }
    shared.contexts[place] = context_lens[entry] * (starts[entry + 1] - starts[entry] == 1);
  }
  __syncthreads();
  if (threadIdx.x < 32) {
    int before = 0, longest = 1;
    for (int place = threadIdx.x; place - threadIdx.x < entries; place += 32) {
      const int pages = place < entries ? pages_of_pack(shared, place) : 0;
      shared.ends[place] = before + sum_up_to_lane(pages);
      before = __shfl_sync(WARP, shared.ends[place], 31), longest = max(longest, pages);
    }
    longest = __reduce_max_sync(WARP, longest);
    const int even = (before * KV_HEADS + gridDim.x - 1) / gridDim.x;
    shared.split = max(even, longest <= UNCUT_PAGES ? longest : LEAST_PAGES);
  }
  __syncthreads();
}

// One page of a pack's member. Both numbers count from the first page that is not behind the window.
struct Page {
  int member, number, context;

  // As in prefill.cu: a last page's keys arrive after this many rows of zeros.
  INLINE int padding() const { return max(0, (number + 1) * PAGE - context); }
  INLINE int hidden() const { return padding() + (WINDOW && number == 0 ? max(0, context - WINDOW) : 0); }
};

// The part of one pack's pages, for one KV head, that lies in this block's split.
struct Run {
  int at, stop, place = 0;
  int kv_head, skipped, context, pages, begin, end;  // The last four count from the first page that is not skipped.
  Member first;

  INLINE Run(const Shared& shared, int entries) {
    at = blockIdx.x * shared.split, stop = min(at + shared.split, shared.ends[entries - 1] * KV_HEADS);
  }
  // Moves to the next, if there is one. For a whole warp.
  INLINE bool advance(const Shared& shared, int entries) {
    if (at >= stop) return false;
    while (const u32 passed =
               __ballot_sync(WARP, shared.ends[min(place + int(threadIdx.x % 32), entries - 1)] * KV_HEADS <= at)) {
      place += __popc(passed);
    }
    first = shared.member(place), skipped = pages_behind_window(shared.contexts[place]);
    context = shared.contexts[place] - skipped * PAGE, pages = pages_of_pack(shared, place);
    const u32 within = at - (shared.ends[place] - pages) * KV_HEADS;
    kv_head = within / pages, begin = within % pages, end = min(pages, begin + stop - at);
    at += end - begin;
    return true;
  }
  INLINE Page page(const Shared& shared, int index) const {
    Page page = {0, index, context};
    while (PACK > 1 && page.number >= pages_of(page.context)) {
      page.number -= pages_of(page.context) - first.prefix_pages;
      page.context = shared.contexts[place + ++page.member];
    }
    return page;
  }
  INLINE int heads() const { return (PACK > 1 ? first.pack_size : 1) * GROUP; }
  INLINE bool is_prefix(int index) const { return PACK > 1 && index < first.prefix_pages; }
  // The place in [tokens, heads] of one of the MMA's rows. `token` is the first member's.
  INLINE u64 head_at(const Shared& shared, const int* starts, int token, int row) const {
    if (PACK > 1 && row >= GROUP) token = starts[shared.member(place + row / GROUP).entry];
    return (u64(token) * KV_HEADS + kv_head) * GROUP + row % GROUP;
  }
};

INLINE void copy_pages(Shared& shared, const TensorMap& keys, const TensorMap& values, const int* rows,
                       const int* blocks, int blocks_stride, int entries) {
  constexpr int COLUMNS = RUN_BYTES / VALUE_BYTES;
  bool waited = false;
  u32 turn = 0;
  for (Run run(shared, entries); run.advance(shared, entries);) {
    for (int first = run.begin; first < run.end; first += 32) {
      const Page own = run.page(shared, min(first + int(threadIdx.x % 32), run.end - 1));
      const int* table = blocks + u64(rows[shared.member(run.place + own.member).entry]) * blocks_stride;
      const int number = run.skipped + own.number;
      const int own_plane =
          (table[number * PAGE / BLOCK] * BLOCK_STRIDE + run.kv_head) * (BLOCK / PAGE) + number % (BLOCK / PAGE);
      for (int page = first; page < min(first + 32, run.end); page++, turn++) {
        // Earlier kernels may still be writing a context's last page, or a prefix that another entry shares.
        if (!waited && (entries > 1 || page == run.pages - 1)) {
          if (entries > 1 && threadIdx.x % 32 < min(STAGES, run.end - first)) {
            UNROLLED (int i = 0; i < 2 * RUNS; i++)
              prefetch_box(i < RUNS ? keys : values, i % RUNS * COLUMNS, 0, own_plane);
          }
          await_inputs(), waited = true;
        }
        const int plane = __shfl_sync(WARP, own_plane, page - first);
        const int padding = __shfl_sync(WARP, own.padding(), page - first);
        if (threadIdx.x % 32 == 0) {
          Barrier& filled = shared.ring.claim(turn);
          filled.arrive_expecting(sizeof(shared.pages[0]));
          UNROLLED (int i = 0; i < 2 * RUNS; i++) {  // L2 keeps a prefix for its other packs.
            copy_box(i < RUNS ? keys : values, shared.pages[turn % STAGES][i / RUNS][i % RUNS], filled,
                     i % RUNS * COLUMNS, -padding, plane, run.is_prefix(page) ? READ_AGAIN : READ_ONCE);
          }
        }
      }
    }
  }
}

// 16 bytes, in TMA's swizzle.
INLINE const void* piece_at(const char (&page)[RUNS][PAGE][RUN_BYTES], int key, int piece) {
  return &page[piece / RUN_PIECES][key][(piece % RUN_PIECES ^ key % 8 / (8 / RUN_PIECES)) * 16];
}

// In FP8 a lane holds four adjacent columns of a key, so the queries' columns are permuted alike.
INLINE void score(float (&scores)[8], const uint4 (&queries)[WIDTH / 16], const char (&keys)[RUNS][PAGE][RUN_BYTES]) {
  const int warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
  UNROLLED (int k = 0; k < RUNS * RUN_PIECES / 2; k++) {
    u32 right[4];
    read_matrices<false>(right, piece_at(keys, 16 * warp + lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2));
    UNROLLED (int i = 0; i < 2; i++) {
      if (UPCASTS)
        UNROLLED (int j = 0; j < 2; j++) multiply_in_warp(scores + 4 * i, queries[2 * k + j], upcast(right[2 * i + j]));
      else
        multiply_in_warp(scores + 4 * i, queries[k], {right[2 * i], right[2 * i + 1]});
    }
  }
}

// In FP8 the transpose moves pairs of columns, so of 16 columns one MMA takes the even and the next the odd.
// A row that does not see the page is left alone: a weight of 0 would not hide another member's NaN.
INLINE void mix(float (&mixed)[WIDTH / 2], uint4 weights, const char (&values)[RUNS][PAGE][RUN_BYTES],
                const float (&decay)[2], const bool (&sees)[2]) {
  const int warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
  const auto add = [&](int first, uint2 right) {
    if (PACK == 1) {  // In place, which takes fewer registers.
      UNROLLED (int i = 0; i < 2 * HALVES; i++) mixed[first + i] *= decay[i / 2];
      return multiply_in_warp(mixed + first, weights, right);
    }
    float sums[4] = {};
    multiply_in_warp(sums, weights, right);
    UNROLLED (int i = 0; i < 2 * HALVES; i++)
      if (sees[i / 2]) mixed[first + i] = fmaf(mixed[first + i], decay[i / 2], sums[i]);
  };
  UNROLLED (int j = 0; j < RUNS * RUN_PIECES / 2; j++) {
    u32 right[4];
    read_matrices<true>(right, piece_at(values, 16 * warp + lane % 16, 2 * j + lane / 16));
    UNROLLED (int i = 0; i < 2; i++) {
      if (UPCASTS) {
        const uint2 low = upcast(__byte_perm(right[2 * i], 0, 0x3120));
        const uint2 high = upcast(__byte_perm(right[2 * i + 1], 0, 0x3120));
        add(16 * j + 8 * i, {low.x, high.x}), add(16 * j + 8 * i + 4, {low.y, high.y});
      } else {
        add(8 * j + 4 * i, {right[2 * i], right[2 * i + 1]});
      }
    }
  }
}

INLINE void meet() { asm volatile("bar.sync 1, %0;" ::"n"(32 * WARPS) : "memory"); }

// Leaves this warp's part of the run's result in shared memory.
INLINE void attend(Shared& shared, const Run& run, u32& turn, const half_t* q, const int* starts, int token,
                   const float* sinks, float scale) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  uint4 queries[WIDTH / 16] = {};
  float mixed[WIDTH / 2] = {}, peak[2] = {-1e30f, -1e30f}, total[2] = {};
  UNROLLED (int half = 0; half < HALVES; half++) {
    const int row = lane / 4 + 8 * half;
    if (row >= run.heads()) continue;
    const u32* head = (const u32*)(q + run.head_at(shared, starts, token, row) * QUERY);
    UNROLLED (int i = 0; i < WIDTH / 8; i++) {
      const int pair = UPCASTS ? i / 2 * 8 + lane % 4 * 2 + i % 2 : 4 * i + lane % 4;
      (&queries[i / 2].x)[i % 2 * 2 + half] = as_operand(head[pair]);
    }
    if (SINK_LOGITS && run.begin == 0 && warp == 0)  // A head's sink counts once.
      peak[half] = sinks[run.kv_head * GROUP + row % GROUP] * 1.44269504f, total[half] = lane % 4 == 0;
  }
  for (int index = run.begin; index < run.end; index++, turn++) {
    if (WARPS > 4 && turn % 2 != warp / 4) continue;
    const Page page = run.page(shared, index);
    const int first_row = page.member * GROUP, end_row = run.is_prefix(index) ? run.heads() : first_row + GROUP;
    float scores[8] = {}, decay[2] = {};
    bool sees[2] = {};
    uint4 weights = {};
    shared.ring.await(turn);
    score(scores, queries, shared.pages[turn % STAGES][0]);
    UNROLLED (int half = 0; half < HALVES; half++) {
      if (PACK > 1 && (first_row >= 8 * half + 8 || end_row <= 8 * half)) continue;
      sees[half] = PACK == 1 || u32(lane / 4 + 8 * half - first_row) < end_row - first_row;
      const int hidden = sees[half] ? page.hidden() - warp % 4 * 16 - 2 * (lane % 4) : PAGE;
      float own[4], most = peak[half];
      UNROLLED (int i = 0; i < 4; i++) {
        own[i] = i / 2 * 8 + i % 2 < hidden ? -INFINITE : scores[i / 2 * 4 + 2 * half + i % 2] * scale;
        most = fmaxf(most, own[i]);
      }
      most = row_maximum(most);
      decay[half] = power_of_two(peak[half] - most);
      peak[half] = most, total[half] *= decay[half];
      UNROLLED (int i = 0; i < 4; i++) total[half] += own[i] = power_of_two(own[i] - most);
      (&weights.x)[half] = pack_operand(own[0], own[1]), (&weights.x)[2 + half] = pack_operand(own[2], own[3]);
    }
    mix(mixed, weights, shared.pages[turn % STAGES][1], decay, sees);
    __syncwarp();
    shared.ring.release(turn);
  }
  meet();  // The last run's results have been read.
  UNROLLED (int half = 0; half < HALVES; half++) {
    const int row = lane / 4 + 8 * half;
    const float sum = row_sum(total[half]);
    if (lane % 4 == 0) shared.peaks[warp][row] = peak[half], shared.totals[warp][row] = sum;
    if (row < run.heads())
      UNROLLED (int j = 0; j < WIDTH / 16; j++) {
        const float* own = mixed + 8 * j + 2 * half;
        float* target = &shared.mixed[warp][row][16 * j];
        if (UPCASTS)
          ((float4*)target)[lane % 4] = {own[0], own[4], own[1], own[5]};
        else
          ((float2*)target)[lane % 4] = {own[0], own[1]}, ((float2*)target)[4 + lane % 4] = {own[4], own[5]};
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
  INLINE float4 value(float scale = 1) const {
    const float factor = __fdividef(scale, fmaxf(total, 1e-30f));  // A part may have no key for a pack's member.
    return {sum.x * factor, sum.y * factor, sum.z * factor, sum.w * factor};
  }
  INLINE void store(half_t* out, const half_t* q, u64 head, int quad, float scale) const {
    float4 mean = value(scale);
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
INLINE int slot_of(int split, int first_split, int head) { return (2 * split + (split == first_split)) * HEADS + head; }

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
    int entries, float scale, float value_scale, float4* partials, float* log_weights, const float* sink_logits,
    const int4* prefixes) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *(Shared*)memory;
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  let_next_kernel_start();
  if (threadIdx.x == 0) shared.ring.prepare();
  list_entries(shared, starts, context_lens, prefixes, entries);
  if (threadIdx.x >= 32 * WARPS) return copy_pages(shared, keys, values, rows, blocks, blocks_stride, entries);

  Run run(shared, entries);
  bool has_run = run.advance(shared, entries);
  int token = has_run ? starts[run.first.entry] : 0;
  if (has_run || blockIdx.x == 0) await_inputs();  // The others leave, which frees their SMs.
  for (u32 turn = 0; has_run; has_run = run.advance(shared, entries), token = starts[run.first.entry]) {
    attend(shared, run, turn, q, starts, token, sink_logits, scale);
    const int start = run.at - run.end, first_split = start / shared.split;
    const int parts = (start + run.pages - 1) / shared.split - first_split + 1;
    for (int pass = threadIdx.x / 32; pass < run.heads() * PASSES; pass += WARPS) {
      const int head = pass / PASSES, quad = quad_of(pass);
      float peak = -INFINITE;
      UNROLLED (int warp = 0; warp < WARPS; warp++) peak = fmaxf(peak, shared.peaks[warp][head]);
      Mean mean;
      UNROLLED (int warp = 0; warp < WARPS; warp++) {
        const float decay = power_of_two(shared.peaks[warp][head] - peak);
        mean.add(((float4*)shared.mixed[warp][head])[quad], decay, shared.totals[warp][head] * decay);
      }
      if (parts == 1) {
        mean.store(out, q, run.head_at(shared, starts, token, head), quad, value_scale);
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
      for (int pass = threadIdx.x / 32; pass < run.heads() * PASSES; pass += WARPS) {
        const int head = pass / PASSES, quad = quad_of(pass);
        merge_parts(partials, log_weights, first_split, parts, head, quad)
            .store(out, q, run.head_at(shared, starts, token, head), quad, value_scale);
      }
  }
}
