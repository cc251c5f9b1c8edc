#include "common/model/draft_head.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "common/model/decoder.h"
#include "common/model/family.h"

namespace yoke {
namespace {

// An `mtp-` file repeats these, for engines that load it as a model.
void IgnoreRepeats(ModelReader& reader) {
  for (const char* name : {"token_embd", "output_norm", "output", "output_hc_norm",
                           "output_hc_down", "output_hc_up"}) {
    reader.Ignore(std::string(name) + ".weight");
  }
}

DraftHead ReadBlock(const LayerReader& block) {
  const ModelSpec& model = block.model;
  const auto table = [&](const char* name, const TensorView& usual) {
    return block.Has(name) ? block.Matrix(name, model.vocabulary, model.hidden) : usual;
  };
  const Layer layer = model.family->read_layer(block);
  const bool has_one_norm = layer.mixer_residual.blend == nullptr ||
                            block.file.RowsOf(block("nextn.hnorm.weight")) == model.hidden;
  DraftHead head = {
      .embedding = table("nextn.embed_tokens.weight", model.embedding),
      .head = table("nextn.shared_head_head.weight", model.head),
      .embedding_norm = block.Vector("nextn.enorm.weight", model.hidden),
      .hidden_norm = block.Vectors("nextn.hnorm.weight", has_one_norm ? 1 : model.streams),
      .projection = block.Matrix("nextn.eh_proj.weight", model.hidden, 2 * model.hidden),
      .layer = layer,
      .output = model.family->read_output(block)};
  if (constexpr const char* kNorm = "nextn.shared_head_norm.weight"; block.Has(kNorm)) {
    head.output.norm = block.Vector(kNorm, model.hidden);
  }
  return head;
}

absl::StatusOr<DraftHead> ReadHead(const ModelSpec& model,
                                   std::shared_ptr<const ModelFiles> files) {
  if (!model.family->has_draft_head) return Invalid("this model cannot have a draft head");
  ASSIGN_OR_RETURN(const Family* family, FindFamily(*files));
  if (family != model.family) {
    return Invalid("it is for the architecture %s", std::string(family->architecture));
  }
  ModelReader reader(*model.files, *files, *family);
  DraftHead head = ReadBlock({reader, model, static_cast<int>(model.layers.size()), true});
  if (files != model.files) {
    IgnoreRepeats(reader);
    reader.RequireAllTensorsRead();
  }
  RETURN_IF_ERROR(reader.status());
  if (MeasureLayer(model, head.layer).state_bytes > 0 && !model.has_state) {
    return Invalid("the draft head's layer has recurrent state, but the model has none");
  }
  head.files = std::move(files);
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
  ASSIGN_OR_RETURN(DraftHead head, InFile(files->path, ReadHead(model, files)));
  model.draft_head = std::make_shared<const DraftHead>(std::move(head));
  return absl::OkStatus();
}

std::string DraftHeadName(const ModelSpec& model) {
  const ModelFiles& files = *model.draft_head->files;
  if (&files == model.files.get()) return kOwnDraftHead;
  return files.path.lexically_relative(FolderOf(model));
}

absl::Status AddDraftHeadFile(ModelSpec& model, const std::string& path) {
  std::error_code error;
  const std::string name =
      std::filesystem::absolute(path, error).lexically_normal().lexically_relative(FolderOf(model));
  if (!std::ranges::all_of(name, absl::ascii_isprint)) {  // It must be fit to stand in a plan.
    return InFile(path, Invalid("its path from the model's folder must be printable ASCII"));
  }
  return AddDraftHead(model, name);
}

std::vector<std::string> FindDraftHead(ModelSpec& model, const std::vector<std::string>& paths) {
  if (!model.family->has_draft_head) return {};
  if (model.files->tensors.contains(
          absl::StrFormat("blk.%d.nextn.eh_proj.weight", model.layers.size()))) {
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
