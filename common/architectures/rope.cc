#include "common/architectures/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace yoke {
namespace {

constexpr double kDefaultBase = 10000;

std::vector<double> PlainFrequencies(double base, int head_width) {
  std::vector<double> frequencies;
  for (int i = 0; i < head_width; i += 2) {
    frequencies.push_back(std::pow(base, -static_cast<double>(i) / head_width));
  }
  return frequencies;
}

// GGUF stores Llama 3's scaling as a divisor for each frequency.
std::vector<double> GgufFrequencies(ModelReader& reader, int head_width) {
  const std::string type = reader.Text("rope.scaling.type", "");
  const double factor = reader.Number("rope.scaling.factor", reader.Number("rope.scale_linear", 1));
  const bool scales = factor != 0 && factor != 1;
  reader.Require(type == "none" || ((type.empty() || type == "linear") && !scales),
                 "RoPE scaling %s is not supported", Quoted(type.empty() ? "linear" : type));
  const double turned = reader.Number("rope.dimension_count", head_width);
  reader.Require(turned == head_width, "%s is %g, but RoPE must turn all %d values of a head",
                 reader.Key("rope.dimension_count"), turned, head_width);

  std::vector<double> frequencies =
      PlainFrequencies(reader.Positive("rope.freq_base", kDefaultBase), head_width);
  constexpr const char* kDivisors = "rope_freqs.weight";
  if (reader.Find(kDivisors) == nullptr) return frequencies;
  const Window table = reader.Vector(kDivisors, head_width / 2);
  if (!reader.status().ok()) return frequencies;
  const std::vector<float> divisors = ReadFloats(table);
  for (size_t i = 0; i < divisors.size(); ++i) {
    reader.Require(std::isnormal(divisors[i]) && divisors[i] > 0,
                   "tensor \"%s\" holds %g, which cannot divide a frequency", kDivisors,
                   divisors[i]);
    frequencies[i] /= divisors[i];
  }
  return frequencies;
}

// Slows the frequencies that make few turns within the original context, keeps those that make
// many, and blends those between.
void ScaleAsLlama3(ModelReader& reader, const std::string& group,
                   std::vector<double>& frequencies) {
  const double factor = reader.Positive(group + "factor");
  const double few_turns = reader.Positive(group + "low_freq_factor");
  const double many_turns = reader.Positive(group + "high_freq_factor");
  const double context = reader.Positive(group + "original_max_position_embeddings");
  reader.Require(few_turns <= many_turns, "%slow_freq_factor is %g, above high_freq_factor of %g",
                 group, few_turns, many_turns);
  for (double& frequency : frequencies) {
    const double turns = context * frequency / (2 * std::numbers::pi);
    if (turns >= many_turns) continue;
    const double kept = turns <= few_turns ? 0 : (turns - few_turns) / (many_turns - few_turns);
    frequency *= kept + (1 - kept) / factor;
  }
}

std::vector<double> HuggingFaceFrequencies(ModelReader& reader, int head_width) {
  // Transformers 5 writes rope_parameters, but an older rope_scaling beside it prevails.
  const bool older = reader.Has("rope_scaling.rope_type") || reader.Has("rope_scaling.type");
  const std::string group = older ? "rope_scaling." : "rope_parameters.";
  const double turned =
      reader.Number(group + "partial_rotary_factor", reader.Number("partial_rotary_factor", 1));
  reader.Require(turned == 1, "partial_rotary_factor is %g, but RoPE must turn a whole head",
                 turned);

  const double base =
      reader.Positive("rope_parameters.rope_theta", reader.Positive("rope_theta", kDefaultBase));
  std::vector<double> frequencies =
      PlainFrequencies(reader.Positive(group + "rope_theta", base), head_width);
  const std::string type = reader.Text(group + "rope_type", reader.Text(group + "type", "default"));
  if (type == "llama3") {
    ScaleAsLlama3(reader, group, frequencies);
  } else {
    reader.Require(type == "default", "RoPE scaling %s is not supported", Quoted(type));
  }
  return frequencies;
}

}  // namespace

std::vector<float> ReadRopeFrequencies(ModelReader& reader, int head_width) {
  const std::vector<double> exact = reader.gguf() ? GgufFrequencies(reader, head_width)
                                                  : HuggingFaceFrequencies(reader, head_width);
  std::vector<float> frequencies(exact.size());
  std::ranges::transform(exact, frequencies.begin(),
                         [](double frequency) { return static_cast<float>(frequency); });
  return frequencies;
}

}  // namespace yoke
