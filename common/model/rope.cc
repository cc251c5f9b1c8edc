#include "common/model/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace yoke {
namespace {

constexpr double kDefaultBase = 10000;
constexpr const char* kSectionsKey = "rope.dimension_sections";

// Frequencies in full precision, while they are being scaled.
struct Spectrum {
  double base;
  std::vector<double> frequencies;
  double magnitude = 1;
  double context = 0;
  bool truncates = true;  // YaRN's default.

  Spectrum(int rotary_dim, double rope_base) : base(rope_base) {
    for (int i = 0; i < rotary_dim; i += 2) {
      frequencies.push_back(std::pow(base, -static_cast<double>(i) / rotary_dim));
    }
  }

  Rope Rounded() const {
    return {{frequencies.begin(), frequencies.end()}, static_cast<float>(magnitude), context};
  }
};

double ReadOriginalContext(ModelReader& reader, const std::string& key,
                           std::optional<double> fallback = {}) {
  // In Transformers, this key prevails over the one among RoPE's settings.
  constexpr const char* kOuterKey = "original_max_position_embeddings";
  if (reader.gguf() || !reader.Has(kOuterKey)) return reader.Positive(key, fallback);
  return reader.Positive(kOuterKey);
}

// YaRN (Peng et al., 2023) keeps the frequencies that make many turns within the original context,
// slows those that make few, and blends those between by their index.
void ScaleAsYarn(ModelReader& reader, const std::string& group, Spectrum& rope) {
  const auto key = [&](const char* gguf, const char* hugging_face) {
    return group + (reader.gguf() ? gguf : hugging_face);
  };
  for (const char* name : {"mscale", "mscale_all_dim"}) {
    reader.Require(!reader.Has(group + name), "YaRN with %s is not supported",
                   reader.Key(group + name));
  }
  const double factor = reader.Positive(group + "factor");
  const double context = ReadOriginalContext(
      reader, key("original_context_length", "original_max_position_embeddings"),
      reader.Positive("context_length"));
  reader.Require(rope.base > 1, "YaRN needs a RoPE base above 1, but it is %g", rope.base);
  if (!reader.settings_status().ok()) return;
  const auto pairs = static_cast<double>(rope.frequencies.size());
  const auto index_with = [&](double turns) {
    return pairs * std::log(context / (turns * 2 * std::numbers::pi)) / std::log(rope.base);
  };
  const bool truncates = reader.Flag(key("yarn_truncate", "truncate"), rope.truncates);
  const double first = index_with(reader.Positive(key("yarn_beta_fast", "beta_fast"), 32));
  const double last = index_with(reader.Positive(key("yarn_beta_slow", "beta_slow"), 1));
  const double low = std::max(truncates ? std::floor(first) : first, 0.0);
  const double high = std::min(truncates ? std::ceil(last) : last, 2 * pairs - 1);
  for (double index = 0; double& frequency : rope.frequencies) {
    const double slowed = std::clamp((index++ - low) / std::max(high - low, 1e-3), 0.0, 1.0);
    frequency *= 1 - slowed + slowed / factor;
  }
  const double usual = 1 + 0.1 * std::log(std::max(factor, 1.0));
  rope.magnitude = reader.Positive(key("yarn_attn_factor", "attention_factor"), usual);
  // The converter stores vLLM's attn_factor under the same key. DeepSeek's Qwen3 distillation has
  // one that is the usual magnitude's inverse, which Transformers and llama.cpp both ignore.
  if (reader.gguf() && std::abs(rope.magnitude * usual - 1) < 1e-4) rope.magnitude = usual;
  rope.context = context * factor;
}

void ScaleAsGgufSays(ModelReader& reader, Spectrum& rope) {
  const std::string type = reader.Text("rope.scaling.type", "");
  if (type == "yarn") return ScaleAsYarn(reader, "rope.scaling.", rope);
  const double factor = reader.Number("rope.scaling.factor", reader.Number("rope.scale_linear", 1));
  const bool scales = factor != 0 && factor != 1;
  reader.Require(type == "none" || ((type.empty() || type == "linear") && !scales),
                 "RoPE scaling %s (%s) is not supported", Quoted(type.empty() ? "linear" : type),
                 reader.Key(type.empty() ? "rope.scaling.factor" : "rope.scaling.type"));

  // Llama 3's scaling is stored as a divisor for each frequency.
  constexpr const char* kDivisors = "rope_freqs.weight";
  if (reader.Find(kDivisors) == nullptr) return;
  const TensorView table = reader.Vector(kDivisors, static_cast<int>(rope.frequencies.size()));
  if (!reader.status().ok()) return;
  const std::vector<float> divisors = ReadFloats(table);
  for (size_t i = 0; i < divisors.size(); ++i) {
    reader.Require(std::isnormal(divisors[i]) && divisors[i] > 0,
                   "tensor \"%s\" holds %g, which cannot divide a frequency", kDivisors,
                   divisors[i]);
    rope.frequencies[i] /= divisors[i];
  }
}

// Slows the frequencies that make few turns within the original context, keeps those that make
// many, and blends those between.
void ScaleAsLlama3(ModelReader& reader, const std::string& group,
                   std::vector<double>& frequencies) {
  const double factor = reader.Positive(group + "factor");
  const double few_turns = reader.Positive(group + "low_freq_factor");
  const double many_turns = reader.Positive(group + "high_freq_factor");
  const double context = ReadOriginalContext(reader, group + "original_max_position_embeddings");
  reader.Require(few_turns <= many_turns, "%slow_freq_factor is %g, above high_freq_factor of %g",
                 group, few_turns, many_turns);
  for (double& frequency : frequencies) {
    const double turns = context * frequency / (2 * std::numbers::pi);
    if (turns >= many_turns) continue;
    const double kept = turns <= few_turns ? 0 : (turns - few_turns) / (many_turns - few_turns);
    frequency *= kept + (1 - kept) / factor;
  }
}

// Transformers 5 writes rope_parameters, but an older rope_scaling beside it prevails.
std::string HuggingFaceGroup(const ModelReader& reader) {
  const bool older = reader.Has("rope_scaling.rope_type") || reader.Has("rope_scaling.type");
  return older ? "rope_scaling." : "rope_parameters.";
}

void ScaleAsHuggingFaceSays(ModelReader& reader, Spectrum& rope) {
  const std::string group = HuggingFaceGroup(reader);
  const double turned =
      reader.Number(group + "partial_rotary_factor", reader.Number("partial_rotary_factor", 1));
  reader.Require(turned == 1, "partial_rotary_factor is %g, but RoPE must turn a whole head",
                 turned);
  const std::string type = reader.Text(group + "rope_type", reader.Text(group + "type", "default"));
  if (type == "llama3") return ScaleAsLlama3(reader, group, rope.frequencies);
  if (type == "yarn") return ScaleAsYarn(reader, group, rope);
  reader.Require(type == "default", "RoPE scaling %s (%srope_type) is not supported", Quoted(type),
                 group);
}

}  // namespace

double ReadRopeBase(ModelReader& reader) {
  if (reader.gguf()) return reader.Positive("rope.freq_base", kDefaultBase);
  const double base =
      reader.Positive("rope_parameters.rope_theta", reader.Positive("rope_theta", kDefaultBase));
  return reader.Positive(HuggingFaceGroup(reader) + "rope_theta", base);
}

Rope PlainRope(int rotary_dim, double base) { return Spectrum(rotary_dim, base).Rounded(); }

Rope ReadScaledRope(ModelReader& reader, int rotary_dim, double base, bool truncates) {
  Spectrum rope(rotary_dim, base);
  rope.truncates = truncates;
  (reader.gguf() ? ScaleAsGgufSays : ScaleAsHuggingFaceSays)(reader, rope);
  return rope.Rounded();
}

Rope ReadRope(ModelReader& reader, int head_dim, bool truncates) {
  constexpr const char* kKey = "rope.dimension_count";
  const int rotary_dim = reader.Within(kKey, 2, head_dim, head_dim);
  reader.Require(rotary_dim % 2 == 0, "%s is %d, but must be even", reader.Key(kKey), rotary_dim);
  const std::span<const int64_t> sections = reader.Integers(kSectionsKey);
  reader.Require(sections.size() < 4 || sections[3] == 0,
                 "%s has a fourth section, which is not supported", reader.Key(kSectionsKey));
  return ReadScaledRope(reader, rotary_dim, ReadRopeBase(reader), truncates);
}

void ReadMropeSections(ModelReader& reader, Rope& rope) {
  const std::span<const int64_t> sections = reader.Integers(kSectionsKey);
  if (sections.size() < 3) return;
  rope.row_pairs = static_cast<int>(std::clamp<int64_t>(sections[1], 0, rope.rotary_dim()));
  rope.column_pairs = static_cast<int>(std::clamp<int64_t>(sections[2], 0, rope.rotary_dim()));
}

op::Rope Rope::Place(ProgramBuilder& builder, RopePairs pairs) const {
  return {.frequencies = builder.Constants(frequencies),
          .rotary_dim = rotary_dim(),
          .pairs = pairs,
          .magnitude = magnitude,
          .row_pairs = row_pairs,
          .column_pairs = column_pairs};
}

}  // namespace yoke
