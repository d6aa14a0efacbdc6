// Picks the handler for a mnemonic. An opcode, modifier or type that is not understood is refused.
#include <utility>

#include "ptx.h"
#include "ptx_semantics.h"

namespace simulator::ptx {
namespace {

// The parts of a mnemonic that nothing has accounted for yet.
class Modifiers {
 public:
  explicit Modifiers(std::string_view mnemonic) {
    for (size_t begin = 0, end; begin <= mnemonic.size(); begin = end + 1) {
      end = std::min(mnemonic.find('.', begin), mnemonic.size());
      parts_.push_back(mnemonic.substr(begin, end - begin));
    }
  }

  bool empty() const { return parts_.empty(); }
  bool take(std::string_view part) { return std::erase(parts_, part) > 0; }
  std::string_view take_first() { return take_at(0); }
  std::string_view take_last() { return take_at(parts_.size() - 1); }

 private:
  std::string_view take_at(size_t index) {
    if (empty()) return {};
    const std::string_view part = parts_[index];
    parts_.erase(parts_.begin() + index);
    return part;
  }

  std::vector<std::string_view> parts_;
};

// These call choose(T{}) for the T that a PTX type names, and give null for other kinds of type.

Handler for_integer(std::string_view type, auto choose) {
  if (type == "u8" || type == "b8") return choose(uint8_t{});
  if (type == "u16" || type == "b16") return choose(uint16_t{});
  if (type == "u32" || type == "b32") return choose(uint32_t{});
  if (type == "u64" || type == "b64") return choose(uint64_t{});
  if (type == "s8") return choose(int8_t{});
  if (type == "s16") return choose(int16_t{});
  if (type == "s32") return choose(int32_t{});
  if (type == "s64") return choose(int64_t{});
  return nullptr;
}

Handler for_float(std::string_view type, auto choose) {
  if (type == "f16") return choose(Half{});
  if (type == "f32") return choose(float{});
  if (type == "f64") return choose(double{});
  return nullptr;
}

Handler for_number(std::string_view type, auto choose) {
  return type.starts_with('f') ? for_float(type, choose) : for_integer(type, choose);
}

#define HANDLER(...) []<typename T>(T) -> Handler { return __VA_ARGS__; }

template <typename Operation>
Handler on_integers(std::string_view type, Operation) {
  return for_integer(type, HANDLER(compute<T, Operation>));
}

template <typename Operation>
Handler on_floats(std::string_view type, Operation) {
  if (type == "f16x2") return compute_half_pair<Operation>;
  return for_float(type, HANDLER(compute<T, Operation>));
}

Handler on_numbers(std::string_view type, auto operation) {
  return type.starts_with('f') ? on_floats(type, operation) : on_integers(type, operation);
}

template <typename Operation>
Handler on_bits(std::string_view type, Operation operation) {
  return type == "pred" ? compute<uint64_t, Operation> : on_integers(type, operation);
}

template <typename Comparison>
Handler comparing(std::string_view type, Comparison) {
  if (type == "f16x2") return compare_half_pair<Comparison>;
  return for_number(type, HANDLER(compute<T, Comparison, bool>));
}

constexpr auto kIdentity = [](auto a) { return a; };
constexpr auto kAdd = [](auto a, auto b) { return a + b; };
// A NaN loses to a number.
constexpr auto kMin = [](auto a, auto b) { return b < a || a != a ? b : a; };
constexpr auto kMax = [](auto a, auto b) { return b > a || a != a ? b : a; };

Handler comparison(std::string_view name, std::string_view type) {
  if (name == "eq") return comparing(type, [](auto a, auto b) { return a == b; });
  if (name == "ne") return comparing(type, [](auto a, auto b) { return a < b || a > b; });
  if (name == "lt") return comparing(type, [](auto a, auto b) { return a < b; });
  if (name == "le") return comparing(type, [](auto a, auto b) { return a <= b; });
  if (name == "gt") return comparing(type, [](auto a, auto b) { return a > b; });
  if (name == "ge") return comparing(type, [](auto a, auto b) { return a >= b; });
  if (name == "equ") return comparing(type, [](auto a, auto b) { return !(a < b || a > b); });
  if (name == "neu") return comparing(type, [](auto a, auto b) { return a != b; });
  if (name == "ltu") return comparing(type, [](auto a, auto b) { return !(a >= b); });
  if (name == "leu") return comparing(type, [](auto a, auto b) { return !(a > b); });
  if (name == "gtu") return comparing(type, [](auto a, auto b) { return !(a <= b); });
  if (name == "geu") return comparing(type, [](auto a, auto b) { return !(a < b); });
  if (name == "num") return comparing(type, [](auto a, auto b) { return a == a && b == b; });
  if (name == "nan") return comparing(type, [](auto a, auto b) { return a != a || b != b; });
  return nullptr;
}

Handler float_arithmetic(std::string_view name, std::string_view type) {
  if (name == "mul") return on_floats(type, [](auto a, auto b) { return a * b; });
  if (name == "div") return on_floats(type, [](auto a, auto b) { return a / b; });
  if (name == "fma")
    return on_floats(type, [](auto a, auto b, auto c) { return std::fma(a, b, c); });
  if (name == "abs") return on_floats(type, [](auto a) { return std::abs(a); });
  if (name == "rcp") return on_floats(type, [](auto a) { return 1 / a; });
  if (name == "sqrt") return on_floats(type, [](auto a) { return std::sqrt(a); });
  if (name == "rsqrt") return on_floats(type, [](auto a) { return 1 / std::sqrt(a); });
  if (name == "ex2") return on_floats(type, [](auto a) { return std::exp2(a); });
  if (name == "lg2") return on_floats(type, [](auto a) { return std::log2(a); });
  if (name == "sin") return on_floats(type, [](auto a) { return std::sin(a); });
  if (name == "cos") return on_floats(type, [](auto a) { return std::cos(a); });
  if (name == "copysign")
    return on_floats(type, [](auto a, auto b) { return std::copysign(b, a); });
  return nullptr;
}

Handler integer_arithmetic(std::string_view name, std::string_view type, Modifiers& modifiers) {
  if (name == "mul" || name == "mad" || name == "madc") {
    if (modifiers.take("lo")) return for_integer(type, HANDLER(multiply<T, Product::kLow>));
    if (modifiers.take("hi")) return for_integer(type, HANDLER(multiply<T, Product::kHigh>));
    if (modifiers.take("wide")) return for_integer(type, HANDLER(multiply<T, Product::kWide>));
  }
  // A GPU does not trap on division by zero or on its overflow, and so neither may the host.
  if (name == "div")
    return on_integers(type, [](auto a, auto b) { return b ? __int128{a} / b : -1; });
  if (name == "rem")
    return on_integers(type, [](auto a, auto b) { return b ? __int128{a} % b : -1; });
  if (name == "abs") return on_integers(type, [](auto a) { return a > 0 ? a : -a; });
  if (name == "and") return on_bits(type, [](auto a, auto b) { return a & b; });
  if (name == "or") return on_bits(type, [](auto a, auto b) { return a | b; });
  if (name == "xor") return on_bits(type, [](auto a, auto b) { return a ^ b; });
  if (name == "not") return on_bits(type, [](auto a) { return ~a; });
  if (name == "shl") return for_integer(type, HANDLER(shift<T, true>));
  if (name == "shr") return for_integer(type, HANDLER(shift<T, false>));
  if (name == "bfe") return for_integer(type, HANDLER(extract_bit_field<T>));
  if (name == "bfi") return for_integer(type, HANDLER(insert_bit_field<T>));
  if (name == "clz") {
    return on_integers(
        type, []<typename T>(T a) { return std::countl_zero<std::make_unsigned_t<T>>(a); });
  }
  if (name == "popc") {
    return on_integers(type,
                       []<typename T>(T a) { return std::popcount<std::make_unsigned_t<T>>(a); });
  }
  if (name == "prmt") {
    return on_integers(type, [](auto a, auto b, auto c) { return permute_bytes(a, b, c); });
  }
  if (name == "shf" && modifiers.take("wrap")) {
    if (modifiers.take("l")) {
      return on_integers(
          type, [](uint64_t a, uint64_t b, uint64_t c) { return (b << 32 | a) << c % 32 >> 32; });
    }
    if (modifiers.take("r")) {
      return on_integers(
          type, [](uint64_t a, uint64_t b, uint64_t c) { return (b << 32 | a) >> c % 32; });
    }
  }
  return nullptr;
}

bool take_rounding(Modifiers& modifiers, const std::string& suffix, Instruction& instruction) {
  const std::pair<const char*, int> modes[] = {
      {"rn", FE_TONEAREST}, {"rz", FE_TOWARDZERO}, {"rm", FE_DOWNWARD}, {"rp", FE_UPWARD}};
  for (const auto& [name, mode] : modes) {
    if (modifiers.take(name + suffix)) return instruction.rounding = mode, true;
  }
  return false;
}

void take_float_modifiers(Modifiers& modifiers, Instruction& instruction) {
  take_rounding(modifiers, "", instruction);
  instruction.flush_subnormals = modifiers.take("ftz");
  instruction.saturate = modifiers.take("sat");
  // The approximate forms get the exact result, which is within their error bounds.
  modifiers.take("approx");
  modifiers.take("full");
}

Handler arithmetic(std::string_view name, std::string_view type, Modifiers& modifiers,
                   Instruction& instruction) {
  if (type.starts_with('f')) {
    take_float_modifiers(modifiers, instruction);
  } else {
    instruction.carry_out = modifiers.take("cc");
    instruction.carry_in = name == "addc" || name == "subc" || name == "madc";
  }
  if (instruction.carry_in || instruction.carry_out) {
    if (name.starts_with("add")) return for_integer(type, HANDLER(add_with_carry<T, 1>));
    if (name.starts_with("sub")) return for_integer(type, HANDLER(add_with_carry<T, -1>));
  }
  if (name == "setp") return comparison(modifiers.take_first(), type);
  if (name == "add") return on_numbers(type, kAdd);
  if (name == "sub") return on_numbers(type, [](auto a, auto b) { return a - b; });
  if (name == "neg") return on_numbers(type, [](auto a) { return -a; });
  if (name == "min") return on_numbers(type, kMin);
  if (name == "max") return on_numbers(type, kMax);
  return type.starts_with('f') ? float_arithmetic(name, type)
                               : integer_arithmetic(name, type, modifiers);
}

Handler conversion(std::string_view from, Modifiers& modifiers, Instruction& instruction) {
  const std::string_view to = modifiers.take_last();
  const bool to_whole_number = take_rounding(modifiers, "i", instruction);
  if (to.starts_with('f') || from.starts_with('f')) take_float_modifiers(modifiers, instruction);
  return for_number(to, [&]<typename To>(To) {
    return to_whole_number ? for_float(from, HANDLER(convert<To, T, true>))
                           : for_number(from, HANDLER(convert<To, T, false>));
  });
}

Space take_space(Modifiers& modifiers) {
  if (modifiers.take("global")) return Space::kGlobal;
  if (modifiers.take("shared")) return Space::kShared;
  if (modifiers.take("local")) return Space::kLocal;
  if (modifiers.take("const")) return Space::kConstant;
  return Space::kGeneric;
}

template <typename Operation>
Handler atomically(std::string_view type, Operation) {
  return for_number(type, HANDLER(atomic<T, Operation>));
}

Handler memory_access(std::string_view name, std::string_view type, Modifiers& modifiers,
                      Instruction& instruction) {
  if (modifiers.take("param")) {
    const std::vector<Operand>& operands = instruction.operands;
    if (operands.size() != 2 || operands[name == "ld"].constant) return nullptr;
    // Parameters are slots, like registers.
    return type.starts_with('s') ? on_integers(type, kIdentity) : on_integers("b64", kIdentity);
  }
  instruction.space = take_space(modifiers);
  // Caching and ordering make no difference here, and the operands give a vector's length.
  instruction.read_only = modifiers.take("nc");
  for (const char* hint : {"volatile", "relaxed", "sys", "gpu", "cta", "v2", "v4"}) {
    modifiers.take(hint);
  }
  if (name == "ld") return for_number(type, HANDLER(load<T>));
  if (name == "st") return for_number(type, HANDLER(store<T>));

  instruction.flush_subnormals = type == "f32" && instruction.space != Space::kShared;
  if (modifiers.take("add")) return atomically(type, kAdd);
  if (modifiers.take("min")) return atomically(type, kMin);
  if (modifiers.take("max")) return atomically(type, kMax);
  if (modifiers.take("cas")) {
    return atomically(
        type, [](auto old, auto expected, auto next) { return old == expected ? next : old; });
  }
  return nullptr;
}

// Shared addresses count from zero; those of the other spaces are the host's, as generic ones are.
Handler address_conversion(Modifiers& modifiers, Instruction& instruction) {
  const bool from_generic = modifiers.take("to");
  if (take_space(modifiers) != Space::kShared) return on_integers("b64", kIdentity);
  instruction.operands.push_back({kSharedAddress});
  return arithmetic(from_generic ? "sub" : "add", "u64", modifiers, instruction);
}

Handler choose_handler(Modifiers& modifiers, size_t destinations, Instruction& instruction) {
  const std::string_view name = modifiers.take_first();
  if (name == "bra") return branch;
  if (name == "trap") return trap;
  if (name == "exit") return stop<Thread::State::kExited>;
  if (name == "bar" && modifiers.take("sync")) return stop<Thread::State::kAtBarrier>;

  const std::string_view type = modifiers.take_last();
  if (name == "mov") {
    if (destinations > 1) return for_integer(type, HANDLER(unpack<T>));
    if (instruction.operands.size() > 2) return for_integer(type, HANDLER(pack<T>));
    return on_integers("b64", kIdentity);
  }
  if (name == "shfl" && modifiers.take("sync") && destinations == 2) {
    if (modifiers.take("up")) return post_shuffle<Shuffle::kUp>;
    if (modifiers.take("down")) return post_shuffle<Shuffle::kDown>;
    if (modifiers.take("bfly")) return post_shuffle<Shuffle::kButterfly>;
    if (modifiers.take("idx")) return post_shuffle<Shuffle::kIndex>;
  }
  if (name == "selp") return select;
  if (name == "cvt") return conversion(type, modifiers, instruction);
  if (name == "cvta") return address_conversion(modifiers, instruction);
  if (name == "ld" || name == "st" || name == "atom") {
    return memory_access(name, type, modifiers, instruction);
  }
  if (destinations != (name == "setp" && type == "f16x2" ? 2 : 1)) return nullptr;
  return arithmetic(name, type, modifiers, instruction);
}

// Special functions and shuffles have a quarter of the lanes, and exact divisions are sequences.
unsigned slots_of(Modifiers modifiers) {
  const std::string_view name = modifiers.take_first();
  const auto is = [&](std::initializer_list<std::string_view> names) {
    return std::ranges::count(names, name) > 0;
  };
  if (is({"mov", "cvta"}) || modifiers.take("param")) return 0;
  if (is({"shfl"}) || modifiers.take("approx")) return 4;
  const std::string_view type = modifiers.take_last();
  if (is({"div", "rem", "sqrt", "rcp"})) return type.ends_with("64") ? 60 : type == "f32" ? 10 : 18;
  return type == "f64" && !is({"ld", "st"}) ? 2 : 1;
}

}  // namespace

void decode(std::string_view mnemonic, size_t destinations, Instruction& instruction) {
  Modifiers modifiers(mnemonic);
  instruction.slots = slots_of(modifiers);
  instruction.run = choose_handler(modifiers, destinations, instruction);
  if (!instruction.run || !modifiers.empty()) {
    throw Error(kInvalidPtx, "unknown opcode " + std::string(mnemonic));
  }
}

}  // namespace simulator::ptx
