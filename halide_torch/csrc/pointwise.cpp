#include "pointwise.h"

#include <algorithm>
#include <array>
#include <exception>
#include <mutex>

namespace halide_torch {
namespace {

constexpr int kMaxKernelRank = 4;
// Halide's indices are 32-bit; half their range leaves room for rounding loops up.
constexpr int64_t kMaxSpan = int64_t{1} << 30;
constexpr int64_t kElementsPerThread = 32768;
constexpr int64_t kShares = 256;  // So many steps divide nearly evenly among any threads.
constexpr int64_t kRowUnit = 64;  // A row is cut between whole vectors and cache lines.
constexpr uintptr_t kVectorBytes = 16;

using Pointers = std::array<char*, kMaxOperands>;
using Extents = std::array<int64_t, kMaxKernelRank>;

// Some steps of the kernel's loops, for some of the steps of all the others together.
struct Block {
  Extents starts, extents;
  int64_t outer_begin, outer_end;
};

// The call's dimensions as loops, innermost first. The kernel runs the first few; the rest, and
// any that are too long for it, are run here.
class LoopNest {
 public:
  LoopNest(const Kernel& kernel, const PointwiseCall& call, int device)
      : kernel_(kernel),
        call_(call),
        device_(device),
        operands_(call.inputs + call.outputs),
        kernel_rank_(kernel.parameter(0).dimensions) {
    for (int i = 0; i < operands_; ++i) {
      item_bytes_[i] = kernel.parameter(buffer_parameter(i)).type.bytes();
    }
    order_and_merge_loops();
    choose_sources();
  }

  void run() const {
    Block whole{{}, {}, 0, 1};
    int64_t elements = 1;
    for (int loop = 0; loop < kernel_rank_; ++loop) {
      whole.extents[loop] = loop < depth_ ? extents_[loop] : 1;
    }
    for (int loop = 0; loop < depth_; ++loop) elements *= extents_[loop];
    for (int loop = kernel_rank_; loop < depth_; ++loop) whole.outer_end *= extents_[loop];
    if (device_ != kCpu || elements <= kElementsPerThread) return run_part(whole);

    // Each thread takes one even share of the outermost loop that is long enough to share evenly.
    const int64_t rows = whole.extents[1], row = whole.extents[0];
    const bool by_outer = whole.outer_end >= std::min(kShares, std::max(rows, row / kRowUnit));
    const int loop = rows >= std::min(kShares, row / kRowUnit);
    const int64_t unit = by_outer || loop ? 1 : kRowUnit;
    const int64_t length = by_outer ? whole.outer_end : whole.extents[loop];
    const int64_t grain = std::max<int64_t>(kElementsPerThread / (elements / length * unit), 1);
    std::exception_ptr error;
    std::mutex mutex;
    const bool ran = parallel_for((length - 1) / unit + 1, grain, [&](int64_t begin, int64_t end) {
      Block part = whole;
      if (by_outer) {
        part.outer_begin = begin, part.outer_end = end;
      } else {
        part.starts[loop] = begin * unit;
        part.extents[loop] = std::min(end * unit, length) - begin * unit;
      }
      try {
        run_part(part);
      } catch (...) {
        const std::lock_guard lock(mutex);
        error = std::current_exception();
      }
    });
    if (error) std::rethrow_exception(error);
    if (!ran) throw KernelError("torch's thread pool failed");
  }

 private:
  void run_part(const Block& part) const {
    for (int64_t index = part.outer_begin; index < part.outer_end; ++index) {
      Pointers pointers = pointers_at(index);
      for (int loop = 0; loop < std::min(kernel_rank_, depth_); ++loop) {
        advance(pointers, loop, part.starts[loop]);
      }
      run_block(pointers, part.extents);
    }
  }

  int buffer_parameter(int operand) const {
    if (operand < call_.inputs) return 3 * operand;
    return call_.first_scalar_parameter() + call_.scalar_count + operand - call_.inputs;
  }

  int64_t stride(int operand, int loop) const {
    return call_.operands[sources_[operand]].strides[dimensions_[loop]];
  }

  void order_and_merge_loops() {
    const int64_t* output_strides = call_.operands[call_.inputs].strides;
    int order[kMaxRank], count = 0;
    for (int dimension = call_.shape.rank - 1; dimension >= 0; --dimension) {
      if (call_.shape.sizes[dimension] == 1) continue;
      int place = count++;
      for (; place > 0 && output_strides[order[place - 1]] > output_strides[dimension]; --place) {
        order[place] = order[place - 1];
      }
      order[place] = dimension;
    }
    for (int i = 0; i < count; ++i) {
      const int dimension = order[i];
      const auto continues_last_loop = [&](const Operand& operand) {
        return operand.strides[dimension] ==
               operand.strides[dimensions_[depth_ - 1]] * extents_[depth_ - 1];
      };
      if (depth_ && std::all_of(call_.operands, call_.operands + operands_, continues_last_loop)) {
        extents_[depth_ - 1] *= call_.shape.sizes[dimension];
      } else {
        dimensions_[depth_] = dimension;
        extents_[depth_++] = call_.shape.sizes[dimension];
      }
    }
  }

  // The kernel loads a number's buffer too, and discards the value. Point it at memory that is
  // being touched anyway, so that the loop keeps its fast form. An input is best: reading a
  // fresh output would fault its pages twice.
  void choose_sources() {
    for (int i = 0; i < operands_; ++i) {
      int source = call_.operands[i].data ? i : 0;
      while (source < operands_ &&
             (!call_.operands[source].data || item_bytes_[source] != item_bytes_[i])) {
        ++source;
      }
      if (source == operands_) throw KernelError("a number needs a tensor of its dtype beside it");
      sources_[i] = source;
    }
  }

  Pointers pointers_at(int64_t outer_index) const {
    Pointers pointers;
    for (int i = 0; i < operands_; ++i) pointers[i] = call_.operands[sources_[i]].data;
    for (int loop = kernel_rank_; loop < depth_; ++loop) {
      advance(pointers, loop, outer_index % extents_[loop]);
      outer_index /= extents_[loop];
    }
    return pointers;
  }

  void advance(Pointers& pointers, int loop, int64_t steps) const {
    for (int i = 0; i < operands_; ++i) pointers[i] += steps * stride(i, loop) * item_bytes_[i];
  }

  // Halves the block until every offset within it fits in 32 bits.
  void run_block(Pointers pointers, Extents extents) const {
    int longest = 0;
    int64_t longest_span = 0, total_span = 0;
    for (int loop = 0; loop < std::min(kernel_rank_, depth_); ++loop) {
      int64_t widest = 0;
      for (int i = 0; i < operands_; ++i) widest = std::max(widest, stride(i, loop));
      const int64_t span = widest * (extents[loop] - 1);
      total_span += span;
      if (span > longest_span) longest = loop, longest_span = span;
    }
    if (total_span < kMaxSpan) return launch(pointers, extents);

    const int64_t whole = extents[longest];
    const int64_t half = whole > 128 ? whole / 128 * 64 : whole / 2;  // Keeps vectors aligned.
    extents[longest] = half;
    run_block(pointers, extents);
    advance(pointers, longest, half);
    extents[longest] = whole - half;
    run_block(pointers, extents);
  }

  void launch(const Pointers& pointers, const Extents& extents) const {
    // Halide's structs zero themselves, and zeroing every slot would double a small call's time.
    union Slot {
      Slot() {}
      struct {
        halide_buffer_t buffer;
        halide_dimension_t dimensions[kMaxKernelRank];
        halide_scalar_value_t number;
        bool is_number;
      } held;
    } slots[kMaxOperands];
    void* arguments[4 * kMaxOperands + 1];
    bool aligned = true;

    for (int i = 0; i < operands_; ++i) {
      auto& slot = slots[i].held;
      for (int loop = 0; loop < kernel_rank_; ++loop) {
        const int64_t step = extents[loop] > 1 ? stride(i, loop) : loop == 0;
        slot.dimensions[loop] = {0, static_cast<int32_t>(extents[loop]),
                                 static_cast<int32_t>(step)};
      }
      const int parameter = buffer_parameter(i);
      slot.buffer = kernel_.wrap(parameter, pointers[i], slot.dimensions, device_);
      aligned &= reinterpret_cast<uintptr_t>(pointers[i]) % kVectorBytes == 0;
      arguments[parameter] = &slot.buffer;
      if (i < call_.inputs) {
        slot.is_number = !call_.operands[i].data;
        slot.number = kernel_.convert(parameter + 2, slot.is_number ? call_.operands[i].number : 0);
        arguments[parameter + 1] = &slot.is_number;
        arguments[parameter + 2] = &slot.number;
      }
    }
    arguments[call_.first_scalar_parameter() - 1] = &aligned;
    for (int i = 0; i < call_.scalar_count; ++i) {
      arguments[call_.first_scalar_parameter() + i] = &call_.scalars[i];
    }
    kernel_.run(arguments, device_);
  }

  const Kernel& kernel_;
  const PointwiseCall& call_;
  const int device_;
  const int operands_;
  const int kernel_rank_;
  int depth_ = 0;
  int dimensions_[kMaxRank];
  int64_t extents_[kMaxRank];
  int item_bytes_[kMaxOperands];
  int sources_[kMaxOperands];
};

}  // namespace

void run_pointwise(const Kernel& kernel, const PointwiseCall& call, int device) {
  const int64_t* sizes = call.shape.sizes;
  if (std::find(sizes, sizes + call.shape.rank, 0) != sizes + call.shape.rank) return;
  LoopNest(kernel, call, device).run();
}

}  // namespace halide_torch
