#include "coordinator/cli/foreign_flags.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace yoke {
namespace {

struct ForeignFlag {
  const char* spellings;
  const char* advice;
};

constexpr ForeignFlag kFlags[] = {
    {"-m --model -hf --hf-repo", "give the file or owner/repo:QUANT as the first argument"},
    {"-ngl --gpu-layers --n-gpu-layers -cmoe --cpu-moe -ncmoe --n-cpu-moe -ot --override-tensor "
     "--fit",
     "Yoke places the weights itself, within --vram-mib and --ram-mib"},
    {"-c --ctx-size", "use --context, which is for each sequence"},
    {"-np", "use --parallel"},
    {"-ctk -ctv --cache-type-k --cache-type-v", "use --kv int8"},
    {"-sm --split-mode -ts --tensor-split", "Yoke picks a split, or --split does"},
    {"-dev --device -mg --main-gpu", "use --devices"},
    {"--host --port", "use --http HOST:PORT"},
    {"--api-key", "use --api-key-file"},
    {"-a", "use --alias"},
    {"--chat-template-file", "use --chat-template"},
    {"-cram --cache-ram", "use --conversation-cache-mib"},
    {"-md --model-draft --spec-type", "use --speculate and --mtp"},
    {"-t --threads -tb --threads-batch", "Yoke uses the cores that taskset leaves it"},
    {"-b --batch-size -ub --ubatch-size", "Yoke chooses the chunk for each prompt"},
    {"-fa --flash-attn --jinja --no-mmap --mlock --numa --metrics", "Yoke needs no such flag"},
    {"-p", "use `yoke run MODEL TEXT`"},
    {"-n --n-predict", "use --max-tokens, or a request's max_tokens"},
    {"--temp", "use --temperature"},
    {"--repeat-penalty", "use --repetition-penalty"},
    {"--models-dir --models-preset --models-max", "use --add-model NAME=MODEL for each model"},
    {"--slot-save-path", "use --conversation-dir"},
    {"--sleep-idle-seconds", "use --idle-unload"},
};

}  // namespace

std::optional<std::string> AdviceOnForeignFlag(std::string_view argument) {
  const std::string flag(argument.substr(0, argument.find('=')));
  for (const auto& [spellings, advice] : kFlags) {
    for (const auto spelling : absl::StrSplit(spellings, ' ')) {
      if (spelling == flag) return absl::StrCat(flag, " is llama.cpp's: ", advice);
    }
  }
  return std::nullopt;
}

}  // namespace yoke
