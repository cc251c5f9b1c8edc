// How often each of a model's experts has been chosen, kept from run to run in a file.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "common/model/model_spec.h"

namespace yoke {

// In Yoke's cache folder, named by the model's shape and routers, so that it follows a file that
// moves. Empty if the environment names no such folder.
std::filesystem::path PopularityPath(const ModelSpec& model);

// Nothing here fails: a file that cannot be read or written costs a warning and a cold start.
class Popularity {
 public:
  using Warn = std::function<void(const std::string&)>;

  Popularity(std::filesystem::path path, int layers, int experts, Warn warn);
  Popularity(const Popularity&) = delete;
  Popularity& operator=(const Popularity&) = delete;
  ~Popularity() { Save(); }

  // Call it when new ranks start, which count from zero. Returns the rows for each expert so far,
  // layer after layer.
  std::vector<int64_t> StartCounting();

  // Takes one rank's counts since its start, and saves now and then.
  void Update(const std::vector<int64_t>& uses);

 private:
  void Read();
  void Save();

  std::filesystem::path path_;  // Empty once nothing is to be written.
  int layers_;
  int experts_;
  Warn warn_;
  std::vector<int64_t> earlier_, now_;
  bool has_changed_ = false;
  std::chrono::steady_clock::time_point next_save_;
};

}  // namespace yoke
