// The exponential of a score.

// e^(x * unit), for a product that is at most about 0.
template <class V, class Real>
FE_INLINE V weight_of(V x, Real unit) {
#if FE_X86_BITS == 512
  if constexpr (std::is_same_v<Real, float>) {
    // A fit to 2^fraction, within 1e-7. What would be subnormal is 0.
    const V power = x * (unit * 1.44269504f);
    const V fraction = _mm512_maskz_reduce_ps(0xffff, power, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    V series = repeat<V>(0.00186713052f);
    FE_UNROLL
    for (float coefficient : {0.00901702885f, 0.0557999127f, 0.240164444f, 0.693151295f, 1.0f})
      series = series * fraction + coefficient;
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(power, repeat<V>(-125.0f), _CMP_NLT_UQ), series, power);
  }
#endif
  return exponential(x * unit);
}

template <class V>
FE_INLINE V greater_of(V a, V b) {
  return a > b ? a : b;
}
