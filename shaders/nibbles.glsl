// Eight 4-bit codes as halves of (code - zero) * scale, two at a time. A code becomes mantissa bits
// of 1024, whose lowest is worth 1. The second of a pair lies four bits higher, which
// makes it worth 16 times as much.
uvec4 halves_of_nibbles(uint word, float zero, float scale) {
    const uint IN_BOTH_HALVES = 0x00010001u, PAIR = 0x00F0000Fu, BITS_OF_1024 = 0x64006400u;
    const f16vec2 UNITS = f16vec2(1.0, 1.0 / 16.0), OFFSETS = f16vec2(1024.0, 1024.0 / 16.0);
    uvec2 doubled = uvec2(word & 0xFFFFu, word >> 16) * IN_BOTH_HALVES;
    uvec4 words;
    [[unroll]] for (int i = 0; i < 4; i++) {
        uint pair = (doubled[i / 2] >> (i % 2 * 8)) & PAIR;
        precise f16vec2 codes = fma(unpackFloat2x16(pair | BITS_OF_1024), UNITS, -OFFSETS);
        precise f16vec2 weights = (codes - float16_t(zero)) * float16_t(scale);
        words[i] = packFloat2x16(weights);
    }
    return words;
}
