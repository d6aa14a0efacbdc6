// What generated CUDA kernels share: types in memory, atomics, and the work of a team of threads.
//
// A team is a power of two of neighbouring threads: part of a warp, or else a whole block. All of
// them must make the same calls. Those of a block go through `room`, and leave it free again.
#pragma once

namespace ht {

struct float16 {
  uint16_t bits;
};

struct bfloat16 {
  uint16_t bits;
};

template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Vector {
  T at[kCount];
};

template <class T>
HT_FUNCTION T loaded(T stored) {
  return stored;
}

HT_FUNCTION float loaded(bfloat16 stored) { return __uint_as_float(uint32_t(stored.bits) << 16); }

HT_FUNCTION float loaded(float16 stored) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(stored.bits));
  return value;
}

template <class T>
HT_FUNCTION float16 as_float16(T value) {
  float16 stored;
  if constexpr (sizeof(T) == 8) {
    asm("cvt.rn.f16.f64 %0, %1;" : "=h"(stored.bits) : "d"(double(value)));
  } else {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(stored.bits) : "f"(float(value)));
  }
  return stored;
}

template <class T>
HT_FUNCTION float rounded_to_float16(T value) {
  return loaded(as_float16(value));
}

HT_FUNCTION bfloat16 as_bfloat16(float value) {
  const uint32_t word = __float_as_uint(value);
  return {uint16_t(value != value ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16)};
}

// Hides its range. NVVM would join a thread's coordinates with bfi, which takes two instructions.
HT_FUNCTION int opaque(int coordinate) {
  asm("" : "+r"(coordinate));
  return coordinate;
}

struct Add {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return ht::max(a, b);
  }
};

struct Min {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return ht::min(a, b);
  }
};

template <class T>
HT_FUNCTION void atomic(Add, T* place, T term) {
  atomicAdd(place, term);
}

HT_FUNCTION void atomic(Add, int64_t* place, int64_t term) {
  atomicAdd(reinterpret_cast<uint64_t*>(place), uint64_t(term));
}

HT_FUNCTION void atomic(Max, int32_t* place, int32_t term) { atomicMax(place, term); }

template <class Word, class Combine, class T>
HT_FUNCTION void swap_in(Combine combine, T* place, T term) {
  Word* word = reinterpret_cast<Word*>(place);
  for (Word expected = 0;;) {  // A wrong guess only reads.
    const Word found =
        atomicCAS(word, expected, bits_as<Word>(combine(bits_as<T>(expected), term)));
    if (found == expected) return;
    expected = found;
  }
}

template <class Combine, class T>
HT_FUNCTION void atomic(Combine combine, T* place, T term) {
  if constexpr (sizeof(T) == 8) {
    swap_in<uint64_t>(combine, place, term);
  } else {
    swap_in<uint32_t>(combine, place, term);
  }
}

enum { kWarp = 32 };
using Room = uint64_t[2 * kWarp];

template <int kTeam>
constexpr int kLanes = kTeam < kWarp ? kTeam : int(kWarp);

template <int kTeam>
HT_FUNCTION unsigned team_mask() {
  return 0xffffffffu >> (kWarp - kLanes<kTeam>) << (threadIdx.x % kWarp & -kLanes<kTeam>);
}

// Every thread gets the result.
template <int kTeam, class Combine, class T>
HT_FUNCTION T across(Combine combine, T value, uint64_t* room) {
#pragma unroll
  for (int gap = kLanes<kTeam> / 2; gap; gap /= 2) {
    value = combine(value, T(__shfl_xor_sync(team_mask<kTeam>(), +value, gap)));
  }
  if constexpr (kTeam > kWarp) {
    T* parts = reinterpret_cast<T*>(room);
    if (threadIdx.x % kWarp == 0) parts[threadIdx.x / kWarp] = value;
    __syncthreads();
    value = parts[0];
#pragma unroll
    for (int warp = 1; warp < kTeam / kWarp; ++warp) value = combine(value, parts[warp]);
    __syncthreads();
  }
  return value;
}

// A scan's threads hold consecutive steps. This is a thread's place in the order of the steps.
template <int kTeam, bool kReverse>
HT_FUNCTION int place_in_time() {
  return kReverse ? kTeam - 1 - threadIdx.x % kTeam : threadIdx.x % kTeam;
}

template <int kTeam, bool kReverse, class T>
HT_FUNCTION T from_earlier(T value, int gap) {
  return kReverse ? __shfl_down_sync(team_mask<kTeam>(), value, gap, kLanes<kTeam>)
                  : __shfl_up_sync(team_mask<kTeam>(), value, gap, kLanes<kTeam>);
}

// The state before this thread's steps, which take a state h to a * h + b.
template <int kTeam, bool kReverse, class T>
HT_FUNCTION T entering(T a, T b, T first, uint64_t* room) {
  const int place = place_in_time<kTeam, kReverse>(), lane = place % kWarp;
#pragma unroll
  for (int gap = 1; gap < kLanes<kTeam>; gap *= 2) {
    const T earlier_a = from_earlier<kTeam, kReverse>(a, gap);
    const T earlier_b = from_earlier<kTeam, kReverse>(b, gap);
    b = lane >= gap ? a * earlier_b + b : b;
    a = lane >= gap ? a * earlier_a : a;
  }
  if constexpr (kTeam > kWarp) {
    Vector<T, 2>* warps = reinterpret_cast<Vector<T, 2>*>(room);
    if (lane == kWarp - 1) warps[place / kWarp] = {{a, b}};
    __syncthreads();
    for (int warp = 0; warp < place / kWarp; ++warp) {
      const Vector<T, 2> steps = warps[warp];
      first = steps.at[0] * first + steps.at[1];
    }
    __syncthreads();
  }
  const T handed = from_earlier<kTeam, kReverse>(a * first + b, 1);
  return lane ? handed : first;
}

// The state that the thread before this one has ended with.
template <int kTeam, bool kReverse, class T>
HT_FUNCTION T handed_on(T last, T first, uint64_t* room) {
  const int place = place_in_time<kTeam, kReverse>(), lane = place % kWarp;
  if constexpr (kTeam > kWarp) {
    T* warps = reinterpret_cast<T*>(room);
    if (lane == kWarp - 1) warps[place / kWarp] = last;
    __syncthreads();
    if (place >= kWarp) first = warps[place / kWarp - 1];
    __syncthreads();
  }
  const T handed = from_earlier<kTeam, kReverse>(last, 1);
  return lane ? handed : first;
}

}  // namespace ht
