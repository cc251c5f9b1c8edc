#include "coordinator/text/text_model.h"

#include "common/files/errors.h"
#include "common/files/model_files.h"
#include "coordinator/text/text_sources.h"

namespace yoke {
namespace {

absl::StatusOr<TextSource> ReadText(const std::filesystem::path& path) {
  std::error_code ignored;
  if (is_directory(path, ignored)) return ReadHuggingFaceText(path);
  ASSIGN_OR_RETURN(const ModelFiles files, OpenModelFiles(path));
  return InFile(files.path, ReadGgufText(files.metadata));
}

absl::StatusOr<ChatTemplate> MakeTemplate(const absl::StatusOr<ChatTemplate::Source>& source) {
  RETURN_IF_ERROR(source.status());
  if (source->text.empty()) return absl::NotFoundError("it has no chat template");
  return ChatTemplate::Create(*source);
}

}  // namespace

absl::StatusOr<TextModel> LoadTextModel(const std::string& path) {
  ASSIGN_OR_RETURN(TextSource source, ReadText(path));
  ASSIGN_OR_RETURN(Tokenizer tokenizer,
                   InFile(path, Tokenizer::Create(std::move(source.vocabulary))));
  absl::StatusOr<ChatTemplate> chat_template = MakeTemplate(source.chat_template);
  if (!chat_template.ok()) {
    chat_template = absl::FailedPreconditionError(absl::StrFormat(
        "this model can complete text but not chat, because %s", chat_template.status().message()));
  }
  return TextModel{std::move(tokenizer), std::move(chat_template)};
}

}  // namespace yoke
