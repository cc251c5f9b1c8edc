// Models in memory, which tests change and then write in any format.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "common/base/weight_type.h"
#include "common/files/metadata.h"

namespace yoke::testing {

struct TestTensor {
  WeightType type = WeightType::kF32;
  std::vector<int64_t> shape;
  std::string bytes;
  bool holds_integers = false;
};

struct TestModel {
  Metadata::Values metadata;  // For config.json, a dot in a key nests an object.
  std::map<std::string, TestTensor> tensors;

  // Removes the tensor and returns it.
  TestTensor Take(const std::string& name);
};

// The path of tests/data/reference/NAME.gguf, and its contents.
std::string ReferencePath(const std::string& name);
TestModel ReadReference(const std::string& name);
TestModel ReadModel(const std::string& path);
// The mtp- file for such a model.
std::string DraftHeadPath(const std::string& name);

std::string GgufBytes(const TestModel& model);
std::string SafetensorsBytes(const TestModel& model);

// A temporary folder, which is removed with this object. Writers return the path to open.
class ModelFolder {
 public:
  ModelFolder();
  ModelFolder(const ModelFolder&) = delete;
  ModelFolder& operator=(const ModelFolder&) = delete;
  ~ModelFolder();

  const std::filesystem::path& path() const { return path_; }

  std::filesystem::path Write(const std::string& name, const std::string& bytes) const;
  std::filesystem::path WriteGguf(const TestModel& model) const;
  // Part 1 gets no tensors.
  std::vector<std::filesystem::path> WriteSplitGguf(const TestModel& model, int parts) const;
  std::filesystem::path WriteHuggingFace(const TestModel& model, int shards = 1) const;

 private:
  std::filesystem::path path_;
};

}  // namespace yoke::testing
