// Dequantising 4-bit weights in registers, two at a time. formats.py has the layout.
// The host defines FP4, ZERO_POINTS and, for int4, SCALE_TYPE, which is spelled as TYPE is.

constexpr bool BF16 = TYPE[0] == 'b', CONVERTS_SCALES = !FP4 && SCALE_TYPE[0] != TYPE[0];
#if FP4
typedef unsigned char scale_t;
#else
typedef half_t scale_t;
#endif

INLINE float to_float(half_t value) {
  float wide;
  asm("cvt.f32." TYPE " %0, %1;" : "=f"(wide) : "h"(value));
  return wide;
}

#define PAIRWISE(NAME, INSTRUCTION)                                                  \
  INLINE u32 NAME(u32 a, u32 b) {                                                    \
    u32 result;                                                                      \
    asm(INSTRUCTION ".rn." TYPE "x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b)); \
    return result;                                                                   \
  }
PAIRWISE(times, "mul")
PAIRWISE(plus, "add")
PAIRWISE(minus, "sub")

// One instruction. Left to itself, the compiler takes two, as each holds only one constant.
INLINE u32 and_or(u32 value, u32 mask, u32 bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(value) : "r"(mask), "r"(bits));
  return value;
}

// Nibble n of both halves of the word, with E2M1's bits where TYPE has its sign, lowest exponent and highest mantissa
// bits. That is its value times 2^-14 in float16, and times 2^-126 in bfloat16.
INLINE u32 fp4_pair(u32 word, int n) {
  // The multiplication copies the nibble to the sign's place and to the magnitude's.
  if (BF16) return (word >> n / 2 * 8 & 0x000f000f << n % 2 * 4) * (0x1040 >> n % 2 * 4) & 0x81c081c0;
  return and_or(n < 3 ? word << 9 - 4 * n : word >> 3, 0x0e000e00, word << 12 - 4 * n & 0x80008000);
}

// One group's scale and zero point, each in both halves of a word.
struct Dequantiser {
  // Floats whose last mantissa bit, or for the second whose fifth, is worth 1: OR-ing a code in adds it.
  static constexpr u32 BIAS = BF16 ? 0x43004300 : 0x64006400, HIGH_NIBBLE_BIAS = 0x54005400;
  u32 scale, scale_remainder, zero, high_nibble_zero;

  INLINE void set(u32 stored_scale, u32 zero_point) {
    zero = zero_point * 0x00010001 + BIAS, high_nibble_zero = zero_point * 0x00100010 + HIGH_NIBBLE_BIAS;
    // A bfloat16 FP4 scale makes up fp4_pair's 2^112.
    scale = !FP4 ? stored_scale * 0x00010001 : BF16 ? stored_scale * 0x00100010 + 0x70007000 : stored_scale * 0x00800080;
    if (CONVERTS_SCALES) {  // Into two terms, so that no bit is lost.
      float wide;
      asm("cvt.f32." SCALE_TYPE " %0, %1;" : "=f"(wide) : "h"(half_t(stored_scale)));
      scale = pack(wide, wide);
      wide -= to_float(scale);
      scale_remainder = pack(wide, wide);
    }
  }

  // Nibble n of both halves of the word.
  INLINE u32 operator()(u32 word, int n) const {
    if (FP4) return times(fp4_pair(word, n), scale);
    u32 pair = !BF16 && n % 2 ? minus(and_or(word >> 4 * (n - 1), 0x00f000f0, HIGH_NIBBLE_BIAS), high_nibble_zero)
                              : minus(and_or(word >> 4 * n, 0x000f000f, BIAS), zero);
    if (!CONVERTS_SCALES) return times(pair, scale);
    asm("fma.rn." TYPE "x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(scale), "r"(times(pair, scale_remainder)));
    return pair;
  }
};
