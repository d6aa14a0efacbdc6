// The program around a C++ generator, whose source is included before this file.
//
//   generator NAME TARGET [KEY=VALUE ...]        lists its inputs and outputs
//   generator NAME TARGET FILE [KEY=VALUE ...]   serializes its pipeline
#include <iostream>

#include "Halide.h"

namespace halide_torch_generator {

using Halide::Expr;
using Halide::Func;
using Halide::Parameter;
using Halide::Internal::ArgInfoDirection;
using Halide::Internal::ArgInfoKind;
using Settings = std::map<std::string, std::string>;

auto create(const std::string& name, const Halide::Target& target, const Settings& settings) {
  using Halide::Internal::GeneratorRegistry;
  auto generator = GeneratorRegistry::create(name, Halide::GeneratorContext(target));
  if (!generator) {
    std::string known;
    for (const auto& each : GeneratorRegistry::enumerate()) known += " " + each;
    throw std::runtime_error("it registers no generator named " + name + ", only:" + known);
  }
  for (const auto& [key, value] : settings) generator->set_generatorparam_value(key, value);
  return generator;
}

// A line for each: its role, name, rank (or -1) and types.
void list_members(const std::string& name, const Halide::Target& target, const Settings& settings) {
  for (const auto& member : create(name, target, settings)->arginfos()) {
    const bool scalar = member.kind == ArgInfoKind::Scalar;
    int rank = member.dimensions;
    try {  // An open rank is reported as 0, but only an open one can be set.
      if (!scalar && rank == 0) {
        create(name, target, settings)->set_generatorparam_value(member.name + ".dim", "1");
        rank = -1;
      }
    } catch (const Halide::Error&) {
    }
    const bool output = member.dir == ArgInfoDirection::Output;
    std::cout << "\nhalide_torch "
              << (output   ? "output"
                  : scalar ? "scalar"
                           : "input")
              << " " << member.name << " " << rank;
    for (const auto& type : member.types) std::cout << " " << type;
    std::cout << "\n";
  }
}

// Constraints do not outlive a change of parameters, so each is made an output of its own. A line
// for each says what it constrains.
void serialize(const std::string& name, const Halide::Target& target, const Settings& settings,
               const std::string& file) {
  // The process that reads the pipeline numbers its own names from 0.
  for (int i = 0; i < 200000; ++i) {
    for (const char kind : {'f', 't'}) Halide::Internal::unique_name(kind);
  }
  const auto generator = create(name, target, settings);
  const Halide::Pipeline pipeline = generator->build_pipeline();

  std::vector<Func> outputs = pipeline.outputs();
  const auto hold = [&](const Expr& value, const auto&... words) {
    if (!value.defined()) return;
    outputs.emplace_back()() = value;
    std::cout << "\nhalide_torch";
    ((std::cout << " " << words), ...) << "\n";
  };
  for (const auto& member : generator->arginfos()) {
    if (member.dir == ArgInfoDirection::Output) continue;
    const Parameter input = generator->input_parameter(member.name).at(0);
    if (!input.is_buffer()) {
      hold(input.min_value(), member.name, "min_value");
      hold(input.max_value(), member.name, "max_value");
    }
    for (int axis = 0; input.is_buffer() && axis < input.dimensions(); ++axis) {
      hold(input.min_constraint(axis), member.name, "min", axis);
      hold(input.extent_constraint(axis), member.name, "extent", axis);
      hold(input.stride_constraint(axis), member.name, "stride", axis);
    }
  }
  for (const auto& requirement : pipeline.requirements()) {
    const Expr condition = requirement.as<Halide::Internal::AssertStmt>()->condition;
    hold(condition, name, "requires", condition);
  }
  Halide::serialize_pipeline(Halide::Pipeline(outputs), file);
}

}  // namespace halide_torch_generator

int main(int count, char** words) try {
  halide_torch_generator::Settings settings;
  std::string file;
  for (const auto& word : std::vector<std::string>(words + 3, words + count)) {
    const size_t equals = word.find('=');
    if (equals == std::string::npos)
      file = word;
    else
      settings[word.substr(0, equals)] = word.substr(equals + 1);
  }
  const Halide::Target target{std::string(words[2])};
  if (file.empty())
    halide_torch_generator::list_members(words[1], target, settings);
  else
    halide_torch_generator::serialize(words[1], target, settings, file);
} catch (const Halide::Error& error) {
  std::cerr << error.what();
  return 1;
} catch (const std::exception& error) {
  std::cerr << error.what();
  return 1;
}
