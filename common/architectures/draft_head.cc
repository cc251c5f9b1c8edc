#include "common/architectures/draft_head.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "common/architectures/model_reader.h"

namespace yoke {
namespace {

Prefix BlockOf(const ModelSpec& model) { return Prefix().Numbered("blk.", model.layers.size()); }

// An `mtp-` file repeats these, for engines that load it as a model.
void IgnoreRepeats(ModelReader& reader) {
  const TensorNames& names = *reader.naming().tensors;
  for (const auto name : {names.embedding, names.final_norm, names.head}) reader.Ignore(name);
  for (const char* name : {"norm", "down", "up"}) {
    reader.Ignore(std::string("output_hc_") + name + ".weight");
  }
}

void ReadTensors(ModelReader& reader, ModelSpec& head) {
  const Prefix block = BlockOf(head);
  const auto own = [&](const char* name) { return block("nextn.") + name + ".weight"; };
  const auto has = [&](const char* name) { return reader.Find(own(name)) != nullptr; };
  const auto table = [&](const char* name) {
    return has(name) ? reader.Matrix(own(name), head.vocabulary, head.hidden) : Window();
  };
  const bool is_shared_norm = reader.RowsOf(own("hnorm")) == head.hidden;
  head.join = {reader.Vector(own("enorm"), head.hidden),
               reader.Vectors(own("hnorm"), is_shared_norm ? 1 : head.streams.count, head.hidden),
               reader.Matrix(own("eh_proj"), head.hidden, 2 * head.hidden)};
  reader.naming().architecture->custom->read_draft_head(reader, head, block);
  head.layers.erase(head.layers.begin(), head.layers.end() - 1);
  if (has("shared_head_norm"))
    head.final_norm = reader.Vector(own("shared_head_norm"), head.hidden);
  head.embedding = table("embed_tokens");
  head.head = table("shared_head_head");
}

absl::StatusOr<ModelSpec> ReadHead(const ModelSpec& model,
                                   std::shared_ptr<const ModelFiles> files) {
  ASSIGN_OR_RETURN(const Naming naming, FindNaming(*files));
  if (naming.dialect->name != model.architecture) {
    return Invalid("it is for the architecture %s", std::string(naming.dialect->name));
  }
  if (naming.architecture->custom == nullptr) {
    return Invalid("Yoke knows no draft head for the architecture %s", model.architecture);
  }
  ModelSpec head = model;
  head.files = std::move(files);
  ModelReader reader(*head.files, naming);
  ReadTensors(reader, head);
  if (head.files != model.files) {
    IgnoreRepeats(reader);
    reader.RequireAllTensorsRead();
  }
  RETURN_IF_ERROR(reader.status());
  return head;
}

std::filesystem::path FolderOf(const ModelSpec& model) {
  std::error_code error;
  return std::filesystem::absolute(model.files->path, error).lexically_normal().parent_path();
}

}  // namespace

absl::Status AddDraftHead(ModelSpec& model, const std::string& name) {
  std::shared_ptr<const ModelFiles> files = model.files;
  if (name != kOwnDraftHead) {
    ASSIGN_OR_RETURN(ModelFiles other, OpenModelFiles((FolderOf(model) / name).lexically_normal()));
    files = std::make_shared<const ModelFiles>(std::move(other));
  }
  ASSIGN_OR_RETURN(ModelSpec head, InFile(files->path, ReadHead(model, files)));
  model.draft_head = std::make_shared<const ModelSpec>(std::move(head));
  return absl::OkStatus();
}

std::string DraftHeadName(const ModelSpec& model) {
  const ModelFiles& files = *model.draft_head->files;
  if (&files == model.files.get()) return kOwnDraftHead;
  return files.path.lexically_relative(FolderOf(model));
}

absl::Status AddDraftHeadFile(ModelSpec& model, const std::string& path) {
  // A head keeps the last hidden row as state.
  if (!model.HasState()) return InFile(path, Invalid("this model cannot have a draft head"));
  std::error_code error;
  const std::string name =
      std::filesystem::absolute(path, error).lexically_normal().lexically_relative(FolderOf(model));
  if (!std::ranges::all_of(name, absl::ascii_isprint)) {  // It must be fit to stand in a plan.
    return InFile(path, Invalid("its path from the model's folder must be printable ASCII"));
  }
  return AddDraftHead(model, name);
}

std::vector<std::string> FindDraftHead(ModelSpec& model, const std::vector<std::string>& paths) {
  if (!model.HasState()) return {};
  if (model.files->tensors.contains(BlockOf(model)("nextn.eh_proj.weight"))) {
    const absl::Status status = AddDraftHead(model, kOwnDraftHead);
    if (status.ok()) return {};
    return {std::string(status.message())};
  }
  std::vector<std::string> problems;
  for (const std::string& path : paths) {
    const absl::Status status = AddDraftHeadFile(model, path);
    if (status.ok()) return {};
    problems.emplace_back(status.message());
  }
  return problems;
}

}  // namespace yoke
