#include "coordinator/text/sampling_defaults.h"

#include <cstdint>

#include "absl/strings/str_format.h"

namespace yoke {
namespace {

struct Setting {
  std::optional<double> SamplingDefaults::* value;
  const char* keys[2];  // GGUF's, and Transformers'.
  double low;
  double high;
};

constexpr Setting kSettings[] = {
    {&SamplingDefaults::temperature, {"general.sampling.temp", "temperature"}, 0, 1000},
    {&SamplingDefaults::top_k, {"general.sampling.top_k", "top_k"}, -1, INT32_MAX},
    {&SamplingDefaults::top_p, {"general.sampling.top_p", "top_p"}, 0, 1},
    {&SamplingDefaults::min_p, {"general.sampling.min_p", "min_p"}, 0, 1},
    {&SamplingDefaults::repetition_penalty,
     {"general.sampling.penalty_repeat", "repetition_penalty"},
     0.01F,
     100},
};

}  // namespace

SamplingDefaults ReadSamplingDefaults(const Metadata& settings) {
  SamplingDefaults defaults;
  for (const Setting& setting : kSettings) {
    for (const char* key : setting.keys) {
      if (!settings.Has(key)) continue;
      const absl::StatusOr<double> value = settings.Number(key);
      if (value.ok() && *value >= setting.low && *value <= setting.high) {
        defaults.*setting.value = *value;
      } else {
        defaults.warnings.push_back(
            absl::StrFormat("the model's %s is not a number from %g to %g, so it is ignored", key,
                            setting.low, setting.high));
      }
    }
  }
  if (defaults.top_k && *defaults.top_k < 0) defaults.top_k = 0;
  if (!settings.Flag("do_sample").value_or(true)) defaults.temperature = 0;
  return defaults;
}

}  // namespace yoke
