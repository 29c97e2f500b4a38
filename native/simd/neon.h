// 64-bit ARM with the dot-product extension.
#pragma once
#include <arm_neon.h>

namespace visum {

constexpr int TILE_VECTORS = 4, BYTE_TILE_ROWS = 4;
constexpr int BYTE_BIAS = 0;
constexpr bool NARROW_SUMS = false;

INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats max(Floats a, Floats b) { return vmaxq_f32(a, b); }
INLINE Ints round_to_int(Floats value) { return vcvtnq_s32_f32(value); }

INLINE Floats load_halves(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
INLINE Ints load_words(const void* from) { return Ints(vmovl_u16(load<uint16x4_t>(from))); }
INLINE Ints load_bytes(const void* from) {
    return Ints(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(from))))));
}
INLINE Ints load_signed_bytes(const void* from) {
    return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from)))));
}
INLINE void store_halves(void* to, Floats value) { store(to, vcvt_f16_f32(value)); }
INLINE void store_words(void* to, Ints value) { store(to, vmovn_s32(value)); }
INLINE void store_bytes(void* to, Ints value) {
    const int16x4_t words = vmovn_s32(value);
    store(to, vget_lane_u32(vreinterpret_u32_s8(vmovn_s16(vcombine_s16(words, words))), 0));
}

INLINE Ints lookup(const uint8_t* table, Ints indexes) {
    return Ints(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(indexes)));
}

template <int COUNT>
INLINE void dot_bytes(Ints (&sums)[COUNT], const Ints (&weights)[COUNT], Ints inputs) {
    UNROLL for (int v = 0; v < COUNT; v++) sums[v] = vdotq_s32(sums[v], int8x16_t(weights[v]), int8x16_t(inputs));
}

INLINE Ints widen_sums(Ints sums) { return sums; }

}  // namespace visum
