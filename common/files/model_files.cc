#include "common/files/model_files.h"

#include <set>
#include <system_error>

#include "common/files/config.h"
#include "common/files/errors.h"
#include "common/files/gguf.h"
#include "common/files/open_failure.h"
#include "common/files/safetensors.h"

namespace yoke {
namespace {

namespace fs = std::filesystem;

// A dangling link counts, so that opening it gives the error.
bool Exists(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

absl::Status AddTensors(ModelFiles& files, const fs::path& path, MappedFile file, Tensors tensors) {
  files.mappings.push_back(std::move(file));
  files.tensors.merge(tensors);
  if (tensors.empty()) return absl::OkStatus();
  return InFile(path, Invalid("tensor %s is in another part too", Quoted(tensors.begin()->first)));
}

absl::Status MissingPart(const fs::path& path, int64_t number, int64_t count) {
  return InFile(path, absl::NotFoundError(
                          absl::StrFormat("part %d of %d of the model is missing", number, count)));
}

struct GgufPart {
  MappedFile file;
  GgufContents contents;
  int64_t index = 0;
  int64_t count = 1;
};

absl::StatusOr<GgufPart> OpenGgufPart(const fs::path& path) {
  ASSIGN_OR_RETURN(MappedFile file, MappedFile::Open(path));
  ASSIGN_OR_RETURN(GgufContents contents, InFile(path, ParseGguf(file.bytes())));
  ASSIGN_OR_RETURN(const int64_t index, InFile(path, contents.metadata.Integer("split.no", 0)));
  ASSIGN_OR_RETURN(int64_t count, InFile(path, contents.metadata.Integer("split.count", 1)));
  if (count == 0) count = 1;  // As in a file that was merged from parts.
  if (index < 0 || index >= count) {
    return InFile(path, Invalid("the file is corrupt: split.no is %d, of %d", index, count));
  }
  return GgufPart{std::move(file), std::move(contents), index, count};
}

std::string PartSuffix(int64_t index, int64_t count) {
  return absl::StrFormat("-%05d-of-%05d.gguf", index + 1, count);
}

// Adds the part `index`, whose name is `stem` and a suffix.
absl::Status AddGgufPart(ModelFiles& files, const std::string& stem, int64_t index, int64_t count) {
  const fs::path path = stem + PartSuffix(index, count);
  if (!Exists(path)) return MissingPart(path, index + 1, count);
  ASSIGN_OR_RETURN(GgufPart part, OpenGgufPart(path));
  if (part.index != index || part.count != count) {
    return InFile(path,
                  Invalid("the file says that it is part %d of %d", part.index + 1, part.count));
  }
  if (index == 0) {
    files.path = path;
    files.metadata = std::move(part.contents.metadata);
  }
  return AddTensors(files, path, std::move(part.file), std::move(part.contents.tensors));
}

absl::StatusOr<ModelFiles> OpenSplitGguf(const fs::path& path, const GgufPart& named) {
  const std::string suffix = PartSuffix(named.index, named.count);
  const std::string& name = path.native();
  if (!name.ends_with(suffix)) {
    return InFile(path,
                  Invalid("this is part %d of %d, but the others cannot be found, because its "
                          "name does not end in %s",
                          named.index + 1, named.count, suffix));
  }
  const std::string stem = name.substr(0, name.size() - suffix.size());
  ModelFiles files;
  for (int64_t index = 0; index < named.count; ++index) {
    RETURN_IF_ERROR(AddGgufPart(files, stem, index, named.count));
  }
  const int64_t found = std::ssize(files.tensors);
  ASSIGN_OR_RETURN(const int64_t promised,
                   InFile(files.path, files.metadata.Integer("split.tensors.count", found)));
  if (found != promised) {
    return InFile(files.path,
                  Invalid("the parts hold %d tensors, but should hold %d", found, promised));
  }
  return files;
}

absl::StatusOr<ModelFiles> OpenGguf(const fs::path& path) {
  ASSIGN_OR_RETURN(GgufPart part, OpenGgufPart(path));
  if (part.count > 1) return OpenSplitGguf(path, part);
  ModelFiles files{.path = path, .metadata = std::move(part.contents.metadata)};
  RETURN_IF_ERROR(AddTensors(files, path, std::move(part.file), std::move(part.contents.tensors)));
  return files;
}

absl::Status AddSafetensors(ModelFiles& files, const fs::path& path) {
  ASSIGN_OR_RETURN(MappedFile file, MappedFile::Open(path));
  ASSIGN_OR_RETURN(Tensors tensors, InFile(path, ParseSafetensors(file.bytes())));
  return AddTensors(files, path, std::move(file), std::move(tensors));
}

absl::Status AddShards(ModelFiles& files, const fs::path& index_path) {
  ASSIGN_OR_RETURN(const MappedFile index, MappedFile::Open(index_path));
  ASSIGN_OR_RETURN(const auto shard_of, InFile(index_path, ParseSafetensorsIndex(index.text())));
  std::set<std::string> shards;
  for (const auto& [tensor, shard] : shard_of) shards.insert(shard);
  files.settings_paths.push_back(index_path);
  int64_t number = 0;
  for (const std::string& shard : shards) {
    const fs::path path = files.path / shard;
    ++number;
    if (!Exists(path)) return MissingPart(path, number, std::ssize(shards));
    RETURN_IF_ERROR(AddSafetensors(files, path));
  }
  for (const auto& [tensor, shard] : shard_of) {
    if (files.tensors.contains(tensor)) continue;
    return InFile(files.path / shard,
                  Invalid("tensor %s is missing, though the index lists it", Quoted(tensor)));
  }
  return absl::OkStatus();
}

absl::Status NoModelIn(const fs::path& folder) {
  std::error_code error;
  std::set<std::string> ggufs;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    if (entry->path().extension() == ".gguf") ggufs.insert(entry->path().filename().string());
  }
  if (error) return OpenFailure(folder, error.value());
  std::string message =
      Exists(folder / "config.json")
          ? "the folder has no weights: neither model.safetensors nor model.safetensors.index.json"
          : "the folder holds no model: it has no config.json";
  if (!ggufs.empty()) message += "; to use " + Quoted(*ggufs.begin()) + ", name that file";
  return InFile(folder, absl::NotFoundError(message));
}

absl::StatusOr<ModelFiles> OpenHuggingFace(const fs::path& folder) {
  const fs::path config = folder / "config.json";
  const fs::path generation = folder / "generation_config.json";
  const fs::path weights = folder / "model.safetensors";
  const fs::path index = folder / "model.safetensors.index.json";
  if (!Exists(config) || (!Exists(weights) && !Exists(index))) return NoModelIn(folder);

  ModelFiles files{.format = ModelFormat::kHuggingFace, .path = folder, .settings_paths = {config}};
  ASSIGN_OR_RETURN(files.metadata, ReadConfig(config));
  if (Exists(generation)) {
    ASSIGN_OR_RETURN(files.generation, ReadConfig(generation));
    files.settings_paths.push_back(generation);
  }
  RETURN_IF_ERROR(Exists(weights) ? AddSafetensors(files, weights) : AddShards(files, index));
  return files;
}

}  // namespace

absl::StatusOr<ModelFiles> OpenModelFiles(const fs::path& path) {
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) return OpenHuggingFace(path);
  if (path.extension() == ".safetensors") {
    return InFile(path, Invalid("name the folder that holds this file and its config.json"));
  }
  return OpenGguf(path);
}

}  // namespace yoke
