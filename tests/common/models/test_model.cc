#include "tests/common/models/test_model.h"

#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "common/base/arithmetic.h"
#include "common/files/model_files.h"

namespace yoke::testing {
namespace {

using nlohmann::json;
namespace fs = std::filesystem;

constexpr size_t kGgufAlignment = 32;
constexpr uint32_t kInt32TypeId = 26;

template <typename T>
void Append(std::string& out, const T& value) {
  out.append(reinterpret_cast<const char*>(&value), sizeof(value));
}

void Append(std::string& out, const std::string& text) {
  Append<uint64_t>(out, text.size());
  out += text;
}

// GGUF's numbers for the kinds of value.
uint32_t KindOf(bool /*value*/) { return 7; }
uint32_t KindOf(const std::string& /*value*/) { return 8; }
uint32_t KindOf(int64_t /*value*/) { return 11; }
uint32_t KindOf(double /*value*/) { return 12; }
template <typename T>
uint32_t KindOf(const std::vector<T>& /*value*/) {
  return 9;
}

template <typename T>
void Append(std::string& out, const std::vector<T>& list) {
  Append(out, KindOf(T{}));
  Append<uint64_t>(out, list.size());
  for (const T& item : list) Append(out, item);
}

// Deals the tensors out to `count` models.
std::vector<TestModel> Deal(const TestModel& model, int count) {
  std::vector<TestModel> parts(count);
  int next = 0;
  for (const auto& tensor : model.tensors) parts[next++ % count].tensors.insert(tensor);
  return parts;
}

}  // namespace

TestTensor TestModel::Take(const std::string& name) {
  auto node = tensors.extract(name);
  YOKE_CHECK(!node.empty());
  return std::move(node.mapped());
}

std::string ReferencePath(const std::string& name) {
  return "tests/data/reference/" + name + ".gguf";
}

std::string DraftHeadPath(const std::string& name) {
  return "tests/data/drafts/mtp-" + name + ".gguf";
}

TestModel ReadReference(const std::string& name) { return ReadModel(ReferencePath(name)); }

TestModel ReadModel(const std::string& path) {
  const absl::StatusOr<ModelFiles> files = OpenModelFiles(path);
  YOKE_CHECK(files.ok());
  TestModel model{.metadata = files->metadata.values()};
  for (const auto& [key, tensor] : files->tensors) {
    model.tensors[key] = {tensor.type,
                          tensor.shape,
                          {reinterpret_cast<const char*>(tensor.bytes.data()), tensor.bytes.size()},
                          tensor.holds_integers};
  }
  return model;
}

std::string GgufBytes(const TestModel& model) {
  std::string header = "GGUF";
  Append<uint32_t>(header, 3);
  Append<uint64_t>(header, model.tensors.size());
  Append<uint64_t>(header, model.metadata.size());
  for (const auto& [key, value] : model.metadata) {
    Append(header, key);
    std::visit(
        [&](const auto& item) {
          Append(header, KindOf(item));
          Append(header, item);
        },
        value);
  }
  std::string data;
  for (const auto& [name, tensor] : model.tensors) {
    data.resize(RoundUp(data.size(), kGgufAlignment));
    Append(header, name);
    Append<uint32_t>(header, tensor.shape.size());
    for (size_t i = tensor.shape.size(); i > 0; --i) Append(header, tensor.shape[i - 1]);
    Append(header, tensor.holds_integers ? kInt32TypeId : static_cast<uint32_t>(tensor.type));
    Append<uint64_t>(header, data.size());
    data += tensor.bytes;
  }
  header.resize(RoundUp(header.size(), kGgufAlignment));
  return header + data;
}

std::string SafetensorsBytes(const TestModel& model) {
  json header = {{"__metadata__", {{"format", "pt"}}}};
  std::string data;
  for (const auto& [name, tensor] : model.tensors) {
    header[name] = {{"dtype", FormatOf(tensor.type).name},
                    {"shape", tensor.shape},
                    {"data_offsets", {data.size(), data.size() + tensor.bytes.size()}}};
    data += tensor.bytes;
  }
  // An odd length leaves every tensor unaligned, which the format allows.
  std::string text = header.dump();
  text.resize(text.size() | 1, ' ');
  std::string file;
  Append(file, text);
  return file + data;
}

ModelFolder::ModelFolder() {
  std::string name = fs::temp_directory_path() / "yoke-model-XXXXXX";
  YOKE_CHECK(mkdtemp(name.data()) != nullptr);
  path_ = name;
}

ModelFolder::~ModelFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

fs::path ModelFolder::Write(const std::string& name, const std::string& bytes) const {
  fs::remove(path_ / name);  // Someone may still have the old file mapped.
  std::ofstream(path_ / name, std::ios::binary) << bytes;
  return path_ / name;
}

fs::path ModelFolder::WriteGguf(const TestModel& model) const {
  return Write("model.gguf", GgufBytes(model));
}

std::vector<fs::path> ModelFolder::WriteSplitGguf(const TestModel& model, int parts) const {
  std::vector<TestModel> models = Deal(model, parts - 1);
  models.insert(models.begin(), {.metadata = model.metadata});
  std::vector<fs::path> paths;
  for (int64_t i = 0; i < parts; ++i) {
    models[i].metadata.insert({{"split.no", i},
                               {"split.count", int64_t{parts}},
                               {"split.tensors.count", std::ssize(model.tensors)}});
    paths.push_back(
        Write(absl::StrFormat("model-%05d-of-%05d.gguf", i + 1, parts), GgufBytes(models[i])));
  }
  return paths;
}

fs::path ModelFolder::WriteHuggingFace(const TestModel& model, int shards) const {
  json config = json::object();
  for (const auto& [key, value] : model.metadata) {
    const size_t dot = key.find('.');
    json& member =
        dot == std::string::npos ? config[key] : config[key.substr(0, dot)][key.substr(dot + 1)];
    std::visit([&](const auto& item) { member = item; }, value);
  }
  Write("config.json", config.dump());
  if (shards == 1) return Write("model.safetensors", SafetensorsBytes(model)).parent_path();

  json index;
  int number = 0;
  for (const TestModel& shard : Deal(model, shards)) {
    const std::string name = absl::StrFormat("model-%05d-of-%05d.safetensors", ++number, shards);
    Write(name, SafetensorsBytes(shard));
    for (const auto& tensor : shard.tensors) index["weight_map"][tensor.first] = name;
  }
  return Write("model.safetensors.index.json", index.dump()).parent_path();
}

}  // namespace yoke::testing
