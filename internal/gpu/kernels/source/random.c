// See kernel/philox.go and kernel/random.go.

DEVICE void philox(ulong words[4], const GLOBAL ulong *key, ulong block) {
  ulong a = block, b = key[2], c = 0, d = 0;
  EACH(round, 10) {
    const ulong next_a = high_product(0xCA5A826395121157ul, c) ^ b ^ (key[0] + round * 0x9E3779B97F4A7C15ul);
    const ulong next_c = high_product(0xD2E7470EE14C6C93ul, a) ^ d ^ (key[1] + round * 0xBB67AE8584CAA73Bul);
    b = 0xCA5A826395121157ul * c;
    d = 0xD2E7470EE14C6C93ul * a;
    a = next_a;
    c = next_c;
  }
  words[0] = a, words[1] = b, words[2] = c, words[3] = d;
}

// normal_value returns the first or the second of the values that a pair of words gives.
#if DTYPE_SIZE == 4
DEVICE T uniform_value(ulong word) { return (float)(int)(word >> 40) * 0x1p-24f; }

DEVICE T normal_value(ulong radius, ulong angle, int second) {
  return OP(boxMuller)((float)((long)radius >> 11), bits_float((uint)(angle >> 32) - ((uint)second << 30)));
}
#else
DEVICE T uniform_value(ulong word) { return (double)(word >> 11) * 0x1p-53; }

DEVICE T normal_value(ulong radius, ulong angle, int second) {
  return sqrt(-2 * log64(1 - uniform_value(radius))) * cos_pi(2 * uniform_value(angle) - 0.5 * second);
}
#endif

// random has a thread for each block of four values. It starts at offset, or if offset_at is not 0 at that element of the key.
KERNEL random(T *out, const ulong *key, Index length, long offset, int offset_at, bool normal) {
  const ulong start = offset_at ? key[offset_at] : (ulong)offset;
  const Index first = 4 * POSITION - (Index)(start % 4);
  if (first >= length) return;
  ulong words[4];
  philox(words, key, start / 4 + POSITION);
  EACH(i, 4) {
    const T value = normal ? normal_value(words[i / 2 * 2], words[i / 2 * 2 + 1], i % 2) : uniform_value(words[i]);
    if (0 <= first + i && first + i < length) out[first + i] = value;
  }
}
