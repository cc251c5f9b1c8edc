#include "coordinator/engine/popularity.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <numeric>
#include <span>
#include <system_error>
#include <utility>

#include "absl/strings/str_format.h"

namespace yoke {
namespace {

// Version 1 is text: this word, the version, the layers, the experts in a layer, a line of counts
// for each layer, and the sum of all counts.
constexpr const char* kMagic = "yoke-popularity";
constexpr int kVersion = 1;

constexpr std::chrono::seconds kSaveInterval{30};
// Older counts are halved until they are this small for an expert on average, so that habits fade.
constexpr int64_t kMostMeanUses = 1 << 16;
constexpr int64_t kMostUses = int64_t{1} << 40;

std::filesystem::path CacheFolder() {
  for (const auto& [name, below] :
       {std::pair{"CACHE_DIRECTORY", ""}, {"XDG_CACHE_HOME", "yoke"}, {"HOME", ".cache/yoke"}}) {
    const char* folder = std::getenv(name);
    if (folder != nullptr && *folder != '\0') return std::filesystem::path(folder) / below;
  }
  return {};
}

}  // namespace

std::filesystem::path PopularityPath(const ModelSpec& model) {
  constexpr uint64_t kFnvPrime = 0x100000001B3;
  uint64_t hash = 0xCBF29CE484222325;
  for (const Layer& layer : model.layers) {
    for (const std::byte byte :
         std::span(layer.ffn.router.data, layer.ffn.router.CutRows({0, 1}).bytes())) {
      hash = (hash ^ std::to_integer<uint64_t>(byte)) * kFnvPrime;
    }
  }
  const std::filesystem::path folder = CacheFolder();
  if (folder.empty()) return {};
  return folder / absl::StrFormat("%s-%dx%d-%016x.popularity", model.architecture,
                                  model.layers.size(), model.experts, hash);
}

Popularity::Popularity(std::filesystem::path path, int layers, int experts, Warn warn)
    : path_(std::move(path)),
      layers_(layers),
      experts_(experts),
      warn_(std::move(warn)),
      earlier_(size_t{1} * layers * experts),
      now_(earlier_.size()) {
  std::error_code ignored;
  if (std::filesystem::exists(path_, ignored)) Read();
}

void Popularity::Read() {
  std::ifstream file(path_);
  std::string magic;
  int version = 0;
  file.width(std::ssize(std::string_view(kMagic)) + 1);
  file >> magic >> version;
  if (magic == kMagic && version > kVersion) {
    warn_(
        absl::StrFormat("%s has version %d, from a later Yoke, so it is neither read nor replaced",
                        path_.string(), version));
    path_.clear();
    return;
  }
  int layers = 0;
  int experts = 0;
  file >> layers >> experts;
  std::vector<int64_t> counts(earlier_.size());
  for (int64_t& count : counts) file >> count;
  int64_t sum = -1;
  file >> sum;
  const auto is_sane = [](int64_t count) { return count >= 0 && count <= kMostUses; };
  if (!file || magic != kMagic || version != kVersion || layers != layers_ || experts != experts_ ||
      !std::ranges::all_of(counts, is_sane) || sum != std::reduce(counts.begin(), counts.end())) {
    warn_(path_.string() + " is damaged or unreadable, so the experts' popularity is learned anew");
    return;
  }
  for (; sum > kMostMeanUses * std::ssize(counts); sum /= 2) {
    for (int64_t& count : counts) count /= 2;
  }
  earlier_ = std::move(counts);
}

std::vector<int64_t> Popularity::StartCounting() {
  std::ranges::transform(earlier_, now_, earlier_.begin(), std::plus());
  std::ranges::fill(now_, 0);
  return earlier_;
}

// Ranks that route the same layer count the same rows.
void Popularity::Update(const std::vector<int64_t>& uses) {
  if (uses.size() != now_.size()) return;
  std::ranges::transform(uses, now_, now_.begin(), std::ranges::max);
  has_changed_ = true;
  if (std::chrono::steady_clock::now() >= next_save_) Save();
}

void Popularity::Save() {
  if (path_.empty() || !std::exchange(has_changed_, false)) return;
  next_save_ = std::chrono::steady_clock::now() + kSaveInterval;
  std::error_code error;
  std::filesystem::create_directories(path_.parent_path(), error);
  const std::string draft = absl::StrFormat("%s.%d", path_.string(), getpid());
  std::ofstream file(draft);
  file << kMagic << ' ' << kVersion << ' ' << layers_ << ' ' << experts_;
  int64_t sum = 0;
  for (size_t i = 0; i < now_.size(); ++i) {
    file << (i % experts_ == 0 ? '\n' : ' ') << earlier_[i] + now_[i];
    sum += earlier_[i] + now_[i];
  }
  file << '\n' << sum << '\n';
  file.close();
  if (!error && !file) error.assign(errno, std::generic_category());
  if (!error) std::filesystem::rename(draft, path_, error);
  if (!error) return;
  warn_(absl::StrFormat("cannot save the experts' popularity in %s: %s", path_.string(),
                        error.message()));
  std::filesystem::remove(draft, error);
  path_.clear();
}

}  // namespace yoke
