// Bidirectional attention over packed sequences, by the loop of flash.cuh. The host defines HEADS and WIDTH, which is over
// 64 and at most 128. One warp copies keys and values, which TMA pads with zeros to 128 columns.

constexpr int KEY_STEPS = (WIDTH + 15) / 16, TOKEN_STRIDE = 3 * HEADS * WIDTH;

struct Shared {
  half_t keys[STAGES][2][KEYS][64], values[STAGES][2][KEYS][64];  // In runs of 128 bytes of each head.
  Ring<STAGES> key_ring, value_ring;
};

// Neighbours take the same head, so that they share its keys in L2.
struct Tile {
  u32 number = blockIdx.x - gridDim.x;  // From the first tile of `sequence`.
  int sequence = 0, first_token, length, head, first_query;

  // Returns whether this block has another tile.
  INLINE bool advance(const int* starts, int sequences) {
    for (number += gridDim.x; sequence < sequences; sequence++) {
      first_token = starts[sequence], length = starts[sequence + 1] - first_token;
      const u32 tiles = (length + QUERIES - 1) / QUERIES;
      if (number < tiles * HEADS) return head = number / tiles, first_query = number % tiles * QUERIES, true;
      number -= tiles * HEADS;
    }
    return false;
  }
};

INLINE void copy_tile(const TensorMap& map, half_t (&target)[2][KEYS][64], Barrier& filled, int head, int token) {
  if (threadIdx.x) return;
  filled.arrive_expecting(sizeof(target));
  UNROLLED (int run = 0; run < 2; run++) copy_box(map, target[run], filled, 64 * run, head, token);
}

// Another sequence's values may hold NaN, which a weight of 0 would not hide. So zeros take their place.
INLINE void copy_last_values(half_t (&target)[2][KEYS][64], Barrier& filled, const half_t* source, int keys) {
  const int piece = threadIdx.x % 16;
  ROLLED (int key = threadIdx.x / 16; key < KEYS; key += 2) {
    const bool inside = key < keys && 8 * piece < WIDTH;
    copy_16(&target[piece / 8][key][(piece ^ key) % 8 * 8], source + inside * (key * TOKEN_STRIDE + 8 * piece), inside);
  }
  await_copies(), publish_operands(), __syncwarp();
  if (threadIdx.x == 0) filled.arrive();
}

INLINE void copy_keys(const Tile& tile, Shared& shared, u32& turn, const TensorMap& map, const half_t* qkv) {
  for (int key = 0; key < tile.length; key += KEYS, turn++) {
    const int token = tile.first_token + key, value_head = 2 * HEADS + tile.head;
    Barrier& has_keys = shared.key_ring.claim(turn);
    __syncwarp();  // No barrier waits for the idle lanes, which could miss a phase.
    copy_tile(map, shared.keys[turn % STAGES], has_keys, HEADS + tile.head, token);
    Barrier& has_values = shared.value_ring.claim(turn);
    __syncwarp();
    if (key + KEYS <= tile.length)
      copy_tile(map, shared.values[turn % STAGES], has_values, value_head, token);
    else
      copy_last_values(shared.values[turn % STAGES], has_values, qkv + u64(token) * TOKEN_STRIDE + value_head * WIDTH,
                       tile.length - key);
  }
}

INLINE void attend(const Tile& tile, Shared& shared, u32& turn, const half_t* qkv, half_t* out, float scale, int group) {
  const int query = tile.first_query + (threadIdx.x - 128) / 32 * 16 + threadIdx.x % 32 / 4;
  const auto token = [&](int half) { return u64(tile.first_token + min(query + 8 * half, tile.length - 1)); };
  u32 queries[4 * KEY_STEPS];
  UNROLLED (int i = 0; i < 4 * KEY_STEPS; i++) {
    const u32* row = (const u32*)(qkv + token(i % 2) * TOKEN_STRIDE + tile.head * WIDTH);
    queries[i] = i / 2 * 8 < WIDTH ? row[i / 2 * 4 + threadIdx.x % 4] : 0;
  }
  const auto score = [&](float(&scores)[64], u32 turn) {
    const u64 keys = describe_operand(shared.keys[turn % STAGES]);
    begin_wgmma();
    UNROLLED (int k = 0; k < KEY_STEPS; k++)
      multiply<false>(scores, queries + 4 * k, keys + (k / 4 * KEYS * 128 + k % 4 * 32) / 16, k > 0);
    commit_wgmma();
  };
  const auto hide = [&](float(&scores)[64], int first_key) {
    if (first_key + KEYS > tile.length)
      UNROLLED (int half = 0; half < 2; half++) hide_keys(scores, half, tile.length - first_key);
  };
  float mixed[64] = {};
  Softmax softmax;
  attend_to_keys(mixed, softmax, shared, turn, 0, tile.length, scale, group, score, hide);
  UNROLLED (int half = 0; half < 2; half++)
    store_row<WIDTH>(out + (token(half) * HEADS + tile.head) * WIDTH, mixed, half,
                     __fdividef(1, row_sum(softmax.total[half])), query + 8 * half < tile.length);
}

// `map` is of `qkv` as [tokens, 3 HEADS, WIDTH]. `scale` is in base 2.
extern "C" __global__ __launch_bounds__(384, 1) void packed(const __grid_constant__ TensorMap map, const half_t* qkv,
                                                            half_t* out, const int* starts, int sequences, float scale) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *(Shared*)memory;
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  if (threadIdx.x == 0) shared.key_ring.prepare(), shared.value_ring.prepare();
  __syncthreads();
  let_next_kernel_start(), await_inputs();

  const int group = __shfl_sync(WARP, threadIdx.x / 128, 0) - 1;
  Tile tile;
  u32 turn = 0;
  if (group < 0) {
    give_up_registers<40>();
    while (threadIdx.x < 32 && tile.advance(starts, sequences)) copy_keys(tile, shared, turn, map, qkv);
  } else {
    take_registers<232>();
    if (group == 1) pass_turn(group);
    while (tile.advance(starts, sequences)) attend(tile, shared, turn, qkv, out, scale, group);
    if (group == 0) await_turn(group);  // Or the last arrival would be left pending.
  }
}
