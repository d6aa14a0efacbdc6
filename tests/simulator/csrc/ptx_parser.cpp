// PTX text to instructions, with every name resolved to a slot or a constant.
#include <cctype>
#include <utility>

#include "ptx.h"

namespace simulator::ptx {
namespace {

class Tokens {
 public:
  explicit Tokens(std::string_view text) : rest_(text) { advance(); }

  bool at_end() const { return current_.empty(); }
  std::string_view peek() const { return current_; }

  std::string_view next() {
    if (at_end()) throw Error(kInvalidPtx, "the PTX ends early");
    const std::string_view token = current_;
    advance();
    return token;
  }

  bool take(std::string_view token) { return current_ == token && (advance(), true); }

  void expect(std::string_view token) {
    if (take(token)) return;
    throw Error(kInvalidPtx, "expected " + std::string(token) + ", not " + std::string(current_));
  }

  uint64_t number() {
    const bool negative = take("-");
    const std::string token(next());
    if (!std::isdigit(token[0])) throw Error(kInvalidPtx, "unknown name " + token);
    const bool float_bits = token.starts_with("0f") || token.starts_with("0d");
    const uint64_t value =
        float_bits ? std::stoull(token.substr(2), nullptr, 16) : std::stoull(token, nullptr, 0);
    return negative ? -value : value;
  }

 private:
  static bool in_word(char c) {
    return std::isalnum(c) || c == '_' || c == '$' || c == '%' || c == '.';
  }

  void advance() {
    while (!rest_.empty() && (std::isspace(rest_[0]) || rest_.starts_with("//"))) {
      rest_.remove_prefix(rest_[0] == '/' ? std::min(rest_.find('\n'), rest_.size()) : 1);
    }
    size_t length = 0;
    while (length < rest_.size() && in_word(rest_[length])) ++length;
    current_ = rest_.substr(0, std::max<size_t>(length, 1));
    rest_.remove_prefix(current_.size());
  }

  std::string_view rest_;
  std::string_view current_;
};

class Parser {
 public:
  explicit Parser(std::string_view text) : tokens_(text) {
    const std::pair<std::string, uint32_t> special_registers[] = {{"%tid.", kThreadIndex},
                                                                  {"%ctaid.", kBlockIndex},
                                                                  {"%ntid.", kBlockSize},
                                                                  {"%nctaid.", kGridSize}};
    for (const auto& [prefix, slot] : special_registers) {
      for (uint32_t axis = 0; axis < 3; ++axis) names_[prefix + "xyz"[axis]] = {slot + axis};
    }
  }

  Module parse() && {
    while (!tokens_.at_end()) {
      const std::string_view directive = tokens_.next();
      if (directive == ".version" || directive == ".target" || directive == ".address_size") {
        tokens_.next();
      } else if (directive == ".const" || directive == ".global") {
        constant_array();
      } else if (directive == ".entry" || directive == ".func") {
        function(directive == ".entry");
      } else if (directive != ".visible" && directive != ".weak") {
        throw Error(kInvalidPtx, "unknown directive " + std::string(directive));
      }
    }
    for (const auto& [index, label] : jumps_) {
      const auto target = labels_.find(label);
      if (target == labels_.end()) throw Error(kInvalidPtx, "unknown label " + std::string(label));
      module_.code[index].operands[0].constant = target->second;
    }
    return std::move(module_);
  }

 private:
  struct Variable {
    std::string name;
    size_t bytes = 0;
  };

  // Reads the likes of `.align 4 .b8 name[28]`.
  Variable variable() {
    Variable declared;
    while (tokens_.peek().starts_with('.')) {
      const std::string attribute(tokens_.next());
      if (attribute == ".align") tokens_.next();
      if (std::isdigit(attribute[2])) declared.bytes = std::stoi(attribute.substr(2)) / 8;
    }
    declared.name = tokens_.next();
    if (tokens_.take("[")) {
      declared.bytes *= tokens_.number();
      tokens_.expect("]");
    }
    return declared;
  }

  uint32_t declare(const std::string& name) {
    if (!shadowed_.empty() && names_.contains(name)) shadowed_.back().emplace(name, names_[name]);
    names_[name] = {module_.frame_slots};
    return module_.frame_slots++;
  }

  Parameter parameter() {
    tokens_.expect(".param");
    const auto [name, bytes] = variable();
    const Parameter declared{declare(name), bytes};
    module_.frame_slots += (bytes - 1) / sizeof(uint64_t);
    return declared;
  }

  void constant_array() {
    const auto [name, bytes] = variable();
    std::vector<uint8_t>& data = module_.constants.emplace_back();
    tokens_.expect("=");
    tokens_.expect("{");
    do data.push_back(tokens_.number());
    while (tokens_.take(","));
    tokens_.expect("}");
    tokens_.expect(";");
    data.resize(bytes);  // Trailing zeros are left out of the text.
    names_[name] = {kZero, reinterpret_cast<uint64_t>(data.data())};
  }

  void local_array() {
    const auto [name, bytes] = variable();
    module_.frame_slots += module_.frame_slots % 2;  // Aligned for the widest vector.
    names_[name] = {kFrameAddress, module_.frame_slots * sizeof(uint64_t)};
    module_.frame_slots += (bytes + sizeof(uint64_t) - 1) / sizeof(uint64_t);
  }

  void shared_array(Function& function) {
    const auto [name, bytes] = variable();
    names_[name] = {kZero, function.shared_bytes};
    function.shared_bytes += (bytes + 15) / 16 * 16;
  }

  void registers() {
    tokens_.next();  // Slots have no type.
    do {
      const std::string name(tokens_.next());
      if (tokens_.take("<")) {
        for (uint64_t i = 0, count = tokens_.number(); i < count; ++i) {
          declare(name + std::to_string(i));
        }
        tokens_.expect(">");
      } else {
        declare(name);
      }
    } while (tokens_.take(","));
  }

  void function(bool is_kernel) {
    const uint32_t first_free_slot = module_.frame_slots;
    const Tokens start = tokens_;
    Function declared = signature(is_kernel);
    const auto [entry, is_new] = module_.functions.try_emplace(declared.name, declared);
    Function& function = entry->second;
    if (!is_new) {
      // Calls may already use the slots of the prototype, so the definition takes the same ones.
      tokens_ = start;
      module_.frame_slots = function.return_address;
      signature(is_kernel);
      module_.frame_slots = first_free_slot;
    }
    if (tokens_.take(";")) return;

    while (tokens_.peek() != "{") tokens_.next();  // Limits on its launch.
    labels_[entry->first] = function.entry = module_.code.size();
    tokens_.expect("{");
    for (shadowed_.emplace_back(); !shadowed_.empty();) {
      if (tokens_.take("{")) {
        shadowed_.emplace_back();
      } else if (tokens_.take("}")) {
        for (const auto& [name, outer] : shadowed_.back()) names_[name] = outer;
        shadowed_.pop_back();
      } else {
        statement(function);
      }
    }
    emit("exit", {});
  }

  Function signature(bool is_kernel) {
    Function function;
    if (!is_kernel) function.return_address = module_.frame_slots++;
    if (tokens_.take("(")) {
      function.result = parameter();
      tokens_.expect(")");
    }
    function.name = tokens_.next();
    tokens_.expect("(");
    while (!tokens_.take(")")) {
      function.parameters.push_back(parameter());
      tokens_.take(",");
    }
    return function;
  }

  void statement(Function& function) {
    if (tokens_.peek().starts_with('$')) {
      labels_[tokens_.peek()] = module_.code.size();
      tokens_.next();
      return tokens_.expect(":");
    }
    if (tokens_.take(".reg")) {
      registers();
    } else if (tokens_.take(".local")) {
      local_array();
    } else if (tokens_.take(".shared")) {
      shared_array(function);
    } else if (tokens_.peek() == ".param") {
      parameter();
    } else if (tokens_.take(".pragma")) {
      while (tokens_.peek() != ";") tokens_.next();
    } else if (tokens_.take("call.uni")) {
      call();
    } else {
      instruction(function);
    }
    tokens_.expect(";");
  }

  // A call is moves into the callee's slots, and a jump.
  void call() {
    const auto names_in_parentheses = [&] {
      std::vector<Operand> list;
      if (!tokens_.take("(")) return list;
      while (!tokens_.take(")")) operands(list), tokens_.take(",");
      tokens_.take(",");
      return list;
    };
    const std::vector<Operand> results = names_in_parentheses();
    const auto found = module_.functions.find(tokens_.next());
    if (found == module_.functions.end()) throw Error(kInvalidPtx, "call of an unknown function");
    const Function& callee = found->second;
    tokens_.take(",");
    const std::vector<Operand> arguments = names_in_parentheses();

    for (size_t i = 0; i < arguments.size(); ++i) {
      emit("mov.b64", {{callee.parameters.at(i).slot}, arguments[i]});
    }
    emit("mov.b64", {{callee.return_address}, {kZero, module_.code.size() + 2}});
    jump(found->first);
    for (uint32_t i = 0; i * sizeof(uint64_t) < callee.result.bytes; ++i) {
      emit("mov.b64", {{results.at(0).slot + i}, {callee.result.slot + i}});
    }
  }

  void instruction(Function& function) {
    Operand guard{kZero, 1};
    bool negated = false;
    if (tokens_.take("@")) {
      negated = tokens_.take("!");
      guard = operand();
    }
    const std::string_view mnemonic = tokens_.next();
    if (mnemonic == "bra" || mnemonic == "bra.uni") {
      jump(tokens_.next());
    } else if (mnemonic == "ret") {
      function.return_address ? emit("bra", {{function.return_address}}) : emit("exit", {});
    } else {
      std::vector<Operand> list;
      if (tokens_.peek() != ";") operands(list);
      if (mnemonic.starts_with("shfl") && list.size() == 1) list.push_back({module_.frame_slots++});
      const size_t destinations = list.size();
      while (tokens_.take(",")) operands(list);
      if (mnemonic.find(".param") != mnemonic.npos) {  // A wide parameter has several slots.
        Operand& address = mnemonic.starts_with("ld") ? list.back() : list.front();
        address = {uint32_t(address.slot + address.constant / 8), address.constant % 8};
      }
      emit(mnemonic, std::move(list), destinations);
      function.has_barrier |= mnemonic.starts_with("bar") || mnemonic.starts_with("shfl");
    }
    module_.code.back().guard = guard;
    module_.code.back().guard_negated = negated;
  }

  // Appends `a`, `{a, b}`, `a|b` or `[a+8]`.
  void operands(std::vector<Operand>& list) {
    if (tokens_.take("{")) {
      do list.push_back(operand());
      while (tokens_.take(","));
      tokens_.expect("}");
    } else if (tokens_.take("[")) {
      list.push_back(operand());
      if (tokens_.take("+")) list.back().constant += tokens_.number();
      tokens_.expect("]");
    } else {
      do list.push_back(operand());
      while (tokens_.take("|"));
    }
  }

  Operand operand() {
    if (tokens_.take("_")) return {module_.frame_slots++};
    const auto named = names_.find(tokens_.peek());
    if (named == names_.end()) return {kZero, tokens_.number()};
    tokens_.next();
    return named->second;
  }

  void jump(std::string_view label) {
    jumps_.emplace_back(module_.code.size(), label);
    emit("bra", {{}});
  }

  void emit(std::string_view mnemonic, std::vector<Operand> list, size_t destinations = 1) {
    Instruction& instruction = module_.code.emplace_back();
    instruction.operands = std::move(list);
    decode(mnemonic, destinations, instruction);
  }

  Tokens tokens_;
  Module module_;
  std::map<std::string, Operand, std::less<>> names_;  // A later declaration hides an earlier one.
  std::vector<std::map<std::string, Operand>> shadowed_;  // By each open block.
  std::map<std::string_view, size_t> labels_;
  std::vector<std::pair<size_t, std::string_view>> jumps_;
};

}  // namespace

Module parse(std::string_view text) { return Parser(text).parse(); }

}  // namespace simulator::ptx
