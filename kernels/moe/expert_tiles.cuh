// The token tiles of a grouped GEMM: the held experts' are laid end to end. Lives in shared memory.
// The host defines EXPERTS and COUNT_STRIDE.

template <int TILE_TOKENS> struct ExpertTiles {
  int ends[EXPERTS + 64], counts[EXPERTS + 32], places[EXPERTS + 32];

  // For the whole block.
  INLINE void list(const int* all_counts, const int* held) {
    for (int expert = threadIdx.x; expert < EXPERTS; expert += blockDim.x) {
      places[expert] = held[expert];
      counts[expert] = held[expert] >= 0 ? all_counts[expert * COUNT_STRIDE] : 0;
    }
    __syncthreads();
    for (int expert = threadIdx.x, before = 0; threadIdx.x < 32 && expert - threadIdx.x < EXPERTS + 32; expert += 32) {
      const int end = before + sum_up_to_lane(expert < EXPERTS ? (counts[expert] + TILE_TOKENS - 1) / TILE_TOKENS : 0);
      ends[expert] = expert < EXPERTS ? end : 0x7fffffff;
      before = __shfl_sync(WARP, end, 31);
    }
    __syncthreads();
  }

  // The tile's expert, searching from `expert` on; EXPERTS if it is past the last. For a whole warp.
  INLINE int owner(int tile, int expert) const {
    while (const u32 passed = __ballot_sync(WARP, ends[expert + threadIdx.x % 32] <= tile)) expert += __popc(passed);
    return expert;
  }
};
