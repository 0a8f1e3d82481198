// Loading and decoding weights. All formats decode with integer operations, and none needs a table or a conversion
// from integers: codes are moved to where a half has its bits, and a half costs nothing as an operand of a float fma.

#define UNROLLED _Pragma("clang loop unroll(full)")

enum Encoding { BFLOAT16, FLOAT16, FLOAT32, MXFP8, MXFP4, PACKED_MXFP4, AFFINE };

// In loads as wide as the count of words, and so their alignment, allows.
template <int WORDS>
METAL_FUNC void load_words(const device uint* from, thread uint* words) {
  if (WORDS % 4 == 0) {
    UNROLLED for (int i = 0; i < WORDS / 4; i++) {
      const uint4 four = ((const device uint4*)from)[i];
      UNROLLED for (int j = 0; j < 4; j++) words[4 * i + j] = four[j];
    }
  } else {
    UNROLLED for (int i = 0; i < WORDS; i++) words[i] = from[i];
  }
}

// Two FP8 or FP4 codes of `word`, as halves. Moving them `left` puts their magnitudes and signs at the bits given, and
// an addition carries the signs to the top. The exponent's bias is still a half's: `e8m0_scale` makes up for that.
//
// With the mask first, the move and the addition are one multiply-add. It works on the complement, because a compiler
// turns a product with a positive power of two into a shift, and puts that before the mask.
METAL_FUNC uint signed_halves(uint word, int left, uint magnitude, uint sign) {
  const uint code = magnitude | sign, carry = 0x80008000u - sign;
  const uint carried = left >= 0 ? (~word & code >> left) * -(1u << left) + (code + carry)
                                 : ((word & code << -left) >> -left) + carry;
  return carried & (magnitude | 0x80008000u);
}

// Where the scale of a row's `group` is stored. Packed scales take a word for each 24: see quant/packed_scales.py.
template <int ENCODING, int GROUP, typename Index>
METAL_FUNC Index scale_index(Index row, int group) {
  constexpr int block = ENCODING == PACKED_MXFP4 ? 24 : 1;
  return row * ((WIDTH / GROUP + block - 1) / block) + group / block;
}

// The factor for the decoded FP8 or FP4 weights of `group`, from what is stored at its `scale_index`.
template <int ENCODING, typename Exceptions>
METAL_FUNC float e8m0_scale(uint stored, uint group, Exceptions exceptions) {
  uint exponent = stored;
  if (ENCODING == PACKED_MXFP4) {
    const uint base = stored >> 24, place = group % 24;
    exponent = base + (stored >> place & 1);
    if (base == 255) {
      const uint block = metal::min(stored & 0xFFFFFFu, uint(exceptions[0]));
      exponent = uint(exceptions[2 + 6 * block + place / 4]) >> 8 * (place % 4) & 0xFFu;
    }
  }
  return as_type<float>((exponent + (ENCODING == MXFP8 ? 8 : 14)) << 23);
}

METAL_FUNC void widen(uint halves, thread float* values, int low, int high) {
  values[low] = float(as_type<half>(ushort(halves)));
  values[high] = float(as_type<half>(ushort(halves >> 16)));
}

// Codes are a little-endian stream of bits. Read as a half, an integer below 2048 is itself times 2^-24, so a code
// needs only a mask, and neighbours share one shift.
template <int BITS>
METAL_FUNC float affine_weight(const thread uint* words, int index, float scale, float bias) {
  const int start = index * BITS, offset = start % (BITS <= 4 ? 8 : 4);
  const int word = start / 32, shift = start % 32 - offset;
  uint window = words[word] >> shift;
  if (start % 32 + BITS > 32) window |= words[word + 1] << (32 - shift);
  const half code = as_type<half>(ushort(window & (((1u << BITS) - 1) << offset)));
  return metal::fma(float(code), scale * float(1 << (24 - offset)), bias);
}

// Values 8 * piece to 8 * piece + 7 of `words`. Only affine weights come out scaled.
template <int ENCODING, int BITS>
METAL_FUNC void decode(const thread uint* words, int piece, float scale, float bias, thread float* values) {
  UNROLLED for (int i = 0; i < 4; i++) {
    if (ENCODING == BFLOAT16) {
      values[2 * i] = as_type<float>(words[i] << 16);
      values[2 * i + 1] = as_type<float>(words[i] & 0xFFFF0000u);
    } else if (ENCODING == FLOAT16) {
      widen(words[i], values, 2 * i, 2 * i + 1);
    } else if (ENCODING == FLOAT32) {
      values[i] = as_type<float>(words[i]);
      values[i + 4] = as_type<float>(words[i + 4]);
    } else if (ENCODING == MXFP8) {
      const uint word = words[2 * piece + i / 2];
      const int low = i / 2 * 4 + i % 2;
      widen(signed_halves(word, 7 - 8 * (i % 2), 0x3F803F80u, 0x40004000u), values, low, low + 2);
    } else if (ENCODING == MXFP4 || ENCODING == PACKED_MXFP4) {
      const uint word = words[piece];
      widen(signed_halves(word, 9 - 4 * i, 0x0E000E00u, 0x10001000u), values, i, i + 4);
    } else {
      values[i] = affine_weight<BITS>(words, 8 * piece + i, scale, bias);
      values[i + 4] = affine_weight<BITS>(words, 8 * piece + i + 4, scale, bias);
    }
  }
}
