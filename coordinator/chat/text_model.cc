#include "coordinator/chat/text_model.h"

#include "common/files/errors.h"
#include "common/files/mapped_file.h"
#include "common/files/model_files.h"
#include "coordinator/text/text_sources.h"

namespace yoke {
namespace {

constexpr size_t kMaxTemplateBytes = 1 << 20;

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

absl::StatusOr<std::string> ReadTemplateFile(const std::string& path) {
  ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(path));
  if (file.text().size() > kMaxTemplateBytes) {
    return InFile(path, Invalid("it has %d bytes, but the limit for a chat template is %d",
                                file.text().size(), kMaxTemplateBytes));
  }
  std::string text(file.text());
  RETURN_IF_ERROR(InFile(path, ChatTemplate::Create({text}).status()));
  return text;
}

absl::StatusOr<TextModel> LoadTextModel(const std::string& path,
                                        const std::optional<std::string>& template_text) {
  ASSIGN_OR_RETURN(TextSource source, ReadText(path));
  if (template_text) {
    source.chat_template = ChatTemplate::Source{
        .text = *template_text,
        .special_tokens = source.chat_template.value_or(ChatTemplate::Source()).special_tokens};
  }
  ASSIGN_OR_RETURN(Tokenizer tokenizer,
                   InFile(path, Tokenizer::Create(std::move(source.vocabulary))));
  absl::StatusOr<ChatTemplate> chat_template = MakeTemplate(source.chat_template);
  if (!chat_template.ok()) {
    chat_template = absl::FailedPreconditionError(absl::StrFormat(
        "this model can complete text but not chat, because %s", chat_template.status().message()));
  }
  return TextModel{.tokenizer = std::move(tokenizer),
                   .chat_template = std::move(chat_template),
                   .sampling = std::move(source.sampling)};
}

}  // namespace yoke
