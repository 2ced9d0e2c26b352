// FlashAttention's loop for 128 queries, over tiles of 128 keys whose values are 128 wide. Two warpgroups take 64 queries
// each, and ping-pong on the tensor cores: while one multiplies, the other computes its softmax.

constexpr int QUERIES = 128, KEYS = 128, STAGES = 3;

template <typename Shared> INLINE void mix(float (&mixed)[64], const u32 (&weights)[32], Shared& shared, u32 turn) {
  const u64 values = describe_operand(shared.values[turn % STAGES], KEYS * 128);
  begin_wgmma();
  UNROLLED (int k = 0; k < 8; k++) multiply<true>(mixed, weights + 4 * k, values + k * 16 * 128 / 16, true);
  commit_wgmma();
}

// `score(scores, turn)` starts the WGMMAs of a tile's scores, and `hide(scores, first_key)` masks them.
template <typename Shared, typename Score, typename Hide>
INLINE void attend_to_keys(float (&mixed)[64], Softmax& softmax, Shared& shared, u32& turn, const int& begin,
                           const int& end, float scale, int group, Score score, Hide hide) {
  u32 weights[32];
  float scores[64];
  shared.key_ring.await(turn);
  score(scores, turn);
  await_wgmma<0>(scores);
  shared.key_ring.release(turn);
  hide(scores, begin);
  softmax.weigh(scores, scale);
  UNROLLED (int i = 0; i < 32; i++) weights[i] = pack_operand(scores[2 * i], scores[2 * i + 1]);
  shared.value_ring.await(turn);

  // One tile's softmax overlaps the PV GEMM of the tile before it.
  for (int first_key = begin + KEYS; first_key < end; first_key += KEYS, turn++) {
    shared.key_ring.await(turn + 1);
    await_turn(group);
    score(scores, turn + 1);
    mix(mixed, weights, shared, turn);
    pass_turn(group);
    await_wgmma<1>(scores);
    shared.key_ring.release(turn + 1);
    hide(scores, first_key);
    softmax.weigh(scores, scale);
    shared.value_ring.await(turn + 1);  // Here, its loop also keeps the assembler from waiting before the softmax.
    await_wgmma<0>(mixed);
    shared.value_ring.release(turn);
    if (softmax.decays)
      UNROLLED (int i = 0; i < 64; i++) mixed[i] *= softmax.decay[i / 2 % 2];
    UNROLLED (int i = 0; i < 32; i++) weights[i] = pack_operand(scores[2 * i], scores[2 * i + 1]);
  }
  mix(mixed, weights, shared, turn);
  await_wgmma<0>(mixed);
  shared.value_ring.release(turn++);
}
