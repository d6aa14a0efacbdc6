// The operations of a Program that C++ lacks. Both NVRTC and the host's compiler read this.
#pragma once

#ifdef __CUDACC__
#define HT_FUNCTION static __device__ __forceinline__
using int8_t = signed char;
using uint8_t = unsigned char;
using int16_t = short;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long long;
using uint64_t = unsigned long long;
#else
#include <math.h>
#include <stdint.h>
#include <string.h>
#define HT_FUNCTION inline
#endif

namespace ht {

template <class To, class From>
HT_FUNCTION To bits_as(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// NaN wins.
template <class T>
HT_FUNCTION T max(T a, T b) {
  return a > b || a != a ? a : b;
}

template <class T>
HT_FUNCTION T min(T a, T b) {
  return a < b || a != a ? a : b;
}

template <class T>
HT_FUNCTION T clamp(T value, T low, T high) {
  return ht::max(ht::min(value, high), low);
}

// The remainder is never negative, and a divisor of 0 gives 0.
template <class T>
HT_FUNCTION T mod(T a, T b) {
  if (b == 0 || (T(-1) < 0 && b == T(-1))) return 0;
  const T left = a % b;
  return left >= 0 ? left : b > 0 ? left + b : left - b;
}

template <class T>
HT_FUNCTION T div(T a, T b) {
  if (b == 0) return 0;
  if (T(-1) < 0 && b == T(-1)) return T(0 - uint64_t(a));
  const T quotient = a / b;
  return T(a - quotient * b) >= 0 ? quotient : b > 0 ? quotient - 1 : quotient + 1;
}

template <class T>
HT_FUNCTION T mod_round_to_zero(T a, T b) {
  return b == 0 || (T(-1) < 0 && b == T(-1)) ? 0 : a % b;
}

template <class T>
HT_FUNCTION T div_round_to_zero(T a, T b) {
  return ht::div(T(a - mod_round_to_zero(a, b)), b);
}

// With the sign of `b`.
template <class T>
HT_FUNCTION T remainder(T a, T b) {
  const T left = fmod(a, b);
  return left != 0 && (left < 0) != (b < 0) ? left + b : left;
}

// A negative count shifts the other way.
template <class T, class Count>
HT_FUNCTION T shift_left(T a, Count count) {
  constexpr int kBits = 8 * sizeof(T);
  if (count >= 0) return count < kBits ? T(uint64_t(a) << count) : 0;
  return count > -kBits ? a >> -count : a < 0 ? -1 : 0;
}

template <class T, class Count>
HT_FUNCTION T shift_right(T a, Count count) {
  if (count < 0) return shift_left(a, -int64_t(count));
  return count < int(8 * sizeof(T)) ? a >> count : a < 0 ? -1 : 0;
}

template <class T>
HT_FUNCTION T popcount(T a) {
  int count = 0;
  for (int bit = 0; bit < int(8 * sizeof(T)); ++bit) count += a >> bit & 1;
  return count;
}

template <class T>
HT_FUNCTION T count_trailing_zeros(T a) {
  return popcount(T(~a & (uint64_t(a) - 1)));
}

template <class T>
HT_FUNCTION T count_leading_zeros(T a) {
  for (int step = 1; step < int(8 * sizeof(T)); step *= 2) a |= a >> step;
  return popcount(T(~a));
}

template <class T>
HT_FUNCTION T wrap(T index, T low, T high) {
  return low + ht::mod(T(index - low), T(high - low + 1));
}

template <class T>
HT_FUNCTION T mirror(T index, T low, T high) {
  const int64_t last = high - low, folded = ht::mod(int64_t(index) - low, 2 * last + 2);
  return index >= low && index <= high ? index : T(low + ht::min(folded, 2 * last + 1 - folded));
}

template <class T>
HT_FUNCTION T mirror_interior(T index, T low, T high) {
  const int64_t last = high - low, folded = ht::mod(int64_t(index) - low, 2 * last);
  return index >= low && index <= high ? index : T(low + ht::min(folded, 2 * last - folded));
}

// NaN gives 0.
template <class To, class From>
HT_FUNCTION To saturated(From value, To low, To high) {
  return value != value ? 0 : value <= From(low) ? low : value >= From(high) ? high : To(value);
}

template <class T>
HT_FUNCTION T sigmoid(T x) {
  const T decay = exp(-fabs(x));
  return (x > 0 ? 1 : decay) / (1 + decay);
}

// An integer that sorts as the float does, with NaN on top.
template <class Int, class T>
HT_FUNCTION Int rank(T x) {
  const Int word = bits_as<Int>(x), top = Int(~uint64_t(0) >> (65 - 8 * sizeof(T)));
  return x != x ? top : word < 0 ? word ^ top : word;
}

template <class T, class Int>
HT_FUNCTION T unrank(Int ranked) {
  return bits_as<T>(Int(ranked < 0 ? ranked ^ Int(~uint64_t(0) >> (65 - 8 * sizeof(T))) : ranked));
}

}  // namespace ht
