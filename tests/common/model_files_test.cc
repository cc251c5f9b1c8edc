#include "common/files/model_files.h"

#include <sys/stat.h>

#include <random>

#include "common/files/gguf.h"
#include "common/files/safetensors.h"
#include "common/model/model_spec.h"
#include "tests/common/models/variants.h"
#include "tests/support/status_matchers.h"

namespace yoke::testing {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
namespace fs = std::filesystem;

constexpr const char* kLfsPointer =
    "version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n";

std::span<const std::byte> AsBytes(const std::string& text) {
  return std::as_bytes(std::span(text));
}

std::string Safetensors(const std::string& header, size_t data_bytes) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header +
         std::string(data_bytes, '\0');
}

void ExpectTensors(const ModelFiles& files, const TestModel& model) {
  ASSERT_EQ(files.tensors.size(), model.tensors.size());
  for (const auto& [name, expected] : model.tensors) {
    const Tensor& tensor = files.tensors.at(name);
    EXPECT_EQ(tensor.type, expected.type) << name;
    EXPECT_EQ(tensor.shape, expected.shape) << name;
    EXPECT_TRUE(std::ranges::equal(tensor.bytes, AsBytes(expected.bytes))) << name;
  }
}

class ModelFilesTest : public ::testing::Test {
 protected:
  absl::Status OpenBytes(const std::string& bytes) const {
    return OpenModelFiles(folder_.Write("model.gguf", bytes)).status();
  }

  ModelFolder folder_;
  TestModel llama_ = ReadReference("llama");
};

TEST_F(ModelFilesTest, ReadsGguf) {
  ASSERT_OK_AND_ASSIGN(const ModelFiles files, OpenModelFiles(ReferencePath("qwen3moe")));
  EXPECT_EQ(files.metadata.Text("general.architecture").value(), "qwen3moe");
  EXPECT_EQ(files.metadata.Integer("qwen3moe.expert_count").value(), 8);
  EXPECT_EQ(files.metadata.Number("qwen3moe.rope.freq_base").value(), 1e6);
  EXPECT_FALSE(files.metadata.Flag("tokenizer.ggml.add_bos_token", true).value());
  EXPECT_EQ(files.metadata.Texts("tokenizer.ggml.tokens")->size(), 512);
  const Tensor& down = files.tensors.at("blk.1.ffn_down_exps.weight");
  EXPECT_THAT(down.shape, ElementsAre(8, 128, 64));
  EXPECT_EQ(down.bytes.size(), 8 * 128 * 64 * 2);
}

TEST_F(ModelFilesTest, AnyPartOpensTheWholeSet) {
  const std::vector<fs::path> parts = folder_.WriteSplitGguf(llama_, 3);
  for (const fs::path& part : parts) {
    ASSERT_OK_AND_ASSIGN(const ModelFiles files, OpenModelFiles(part));
    EXPECT_EQ(files.path, parts[0]);
    EXPECT_EQ(files.metadata.Text("general.architecture").value(), "llama");
    ExpectTensors(files, llama_);
  }
}

TEST_F(ModelFilesTest, NamesTheBadPart) {
  const std::vector<fs::path> parts = folder_.WriteSplitGguf(llama_, 3);
  const auto names_last = FailsWith("00003-of-00003.gguf");
  fs::resize_file(parts[2], fs::file_size(parts[2]) - 1);
  EXPECT_THAT(OpenModelFiles(parts[0]), AllOf(names_last, FailsWith("truncated")));
  fs::remove(parts[2]);
  EXPECT_THAT(OpenModelFiles(parts[1]),
              AllOf(names_last, FailsWith("part 3 of 3 of the model is missing")));
  fs::copy(parts[1], parts[2]);
  EXPECT_THAT(OpenModelFiles(parts[0]),
              AllOf(names_last, FailsWith("says that it is part 2 of 3")));
  fs::copy(parts[1], folder_.path() / "renamed.gguf");
  EXPECT_THAT(OpenModelFiles(folder_.path() / "renamed.gguf"),
              FailsWith("does not end in -00002-of-00003.gguf"));
}

TEST_F(ModelFilesTest, SaysWhatAFileIsInstead) {
  EXPECT_THAT(OpenModelFiles(folder_.path() / "absent.gguf"),
              FailsWith("absent.gguf: No such file"));
  EXPECT_THAT(OpenBytes(""), FailsWith("empty"));
  EXPECT_THAT(OpenBytes(kLfsPointer), FailsWith("Git LFS pointer"));
  EXPECT_THAT(OpenBytes("<html>Not found</html>"),
              FailsWith("not a GGUF file: it starts with \"<htm\""));
  EXPECT_THAT(OpenBytes(GgufBytes(llama_).replace(4, 1, "\x07")), FailsWith("GGUF version 7"));
  EXPECT_THAT(OpenModelFiles(folder_.Write("a.safetensors", "x")), FailsWith("name the folder"));
  ASSERT_EQ(mkfifo((folder_.path() / "pipe").c_str(), 0600), 0);
  EXPECT_THAT(OpenModelFiles(folder_.path() / "pipe"), FailsWith("not a regular file"));
}

TEST_F(ModelFilesTest, RefusesImpossibleTensors) {
  TestTensor& tensor = llama_.tensors.at("blk.0.attn_q.weight");
  const auto open = [&] { return OpenBytes(GgufBytes(llama_)); };
  tensor.type = static_cast<WeightType>(35);
  EXPECT_THAT(open(),
              FailsWith("\"blk.0.attn_q.weight\" has the unsupported weight type 35 (TQ2_0)"));
  tensor.type = static_cast<WeightType>(200);
  EXPECT_THAT(open(), FailsWith("unknown weight type 200"));
  tensor.type = WeightType::kQ4_K;
  EXPECT_THAT(open(), FailsWith("rows of 64 weights, which do not fill Q4_K blocks of 256"));
  tensor.type = WeightType::kF32;
  EXPECT_THAT(open(), FailsWith("overlap"));
  tensor.shape = {int64_t{1} << 32, int64_t{1} << 32};
  EXPECT_THAT(open(), FailsWith("impossible shape"));
}

TEST_F(ModelFilesTest, EveryCutIsATruncation) {
  const std::string gguf = GgufBytes(llama_);
  const std::string safetensors = SafetensorsBytes(llama_);
  for (size_t bytes = 0; bytes < gguf.size(); bytes += 1 + bytes / 50) {
    EXPECT_THAT(ParseGguf(AsBytes(gguf).first(bytes)), FailsWith("truncated")) << bytes;
  }
  for (size_t bytes = 0; bytes < safetensors.size(); bytes += 1 + bytes / 50) {
    EXPECT_THAT(ParseSafetensors(AsBytes(safetensors).first(bytes)), FailsWith("truncated"))
        << bytes;
  }
}

TEST_F(ModelFilesTest, ACorruptHeaderGivesOneLineOrTensorsWithinTheFile) {
  constexpr int kHeaderBytes = 2200;
  std::erase_if(llama_.metadata,
                [](const auto& pair) { return pair.first.starts_with("tokenizer"); });
  const std::string intact = GgufBytes(llama_);
  std::mt19937 random(1);
  int refused = 0;
  for (int i = 0; i < kHeaderBytes; ++i) {
    std::string bytes = intact;
    bytes[i] = static_cast<char>(random());
    absl::StatusOr<GgufContents> contents = ParseGguf(AsBytes(bytes));
    absl::Status status = contents.status();
    if (contents.ok()) {
      for (const auto& [name, tensor] : contents->tensors) {
        ASSERT_LE(tensor.bytes.data() + tensor.bytes.size(), AsBytes(bytes).data() + bytes.size());
      }
      status = DescribeModel(std::make_shared<ModelFiles>(ModelFiles{.metadata = contents->metadata,
                                                                     .tensors = contents->tensors}))
                   .status();
    }
    refused += status.ok() ? 0 : 1;
    ASSERT_EQ(status.message().find('\n'), absl::string_view::npos) << status;
  }
  EXPECT_GT(refused, kHeaderBytes / 2);
}

TEST_F(ModelFilesTest, ReadsShardedFolders) {
  const TestModel model = HuggingFaceLlama();
  folder_.Write("generation_config.json", R"({"eos_token_id": [1, 2]})");
  ASSERT_OK_AND_ASSIGN(const ModelFiles files, OpenModelFiles(folder_.WriteHuggingFace(model, 3)));
  EXPECT_EQ(files.format, ModelFormat::kHuggingFace);
  EXPECT_EQ(files.metadata.Number("rope_scaling.factor").value(), 8);
  EXPECT_EQ(files.generation.Integers("eos_token_id")->back(), 2);
  ExpectTensors(files, model);
}

TEST_F(ModelFilesTest, SaysWhatAFolderLacks) {
  const auto open = [&] { return OpenModelFiles(folder_.path()); };
  EXPECT_THAT(open(), FailsWith("holds no model"));
  folder_.WriteGguf(llama_);
  EXPECT_THAT(open(), FailsWith("to use \"model.gguf\", name that file"));
  folder_.Write("config.json", "{}");
  EXPECT_THAT(open(), FailsWith("has no weights"));

  folder_.WriteHuggingFace(HuggingFaceLlama(), 2);
  const fs::path shard = folder_.Write("model-00002-of-00002.safetensors", kLfsPointer);
  EXPECT_THAT(open(), FailsWith("00002.safetensors: this is a Git LFS pointer"));
  folder_.Write(shard.filename(), SafetensorsBytes({}));
  EXPECT_THAT(open(), FailsWith("is missing, though the index lists it"));
  fs::remove(shard);
  EXPECT_THAT(open(), FailsWith("00002.safetensors: part 2 of 2 of the model is missing"));
  folder_.Write("model.safetensors.index.json", R"({"weight_map": {"a": "../a.safetensors"}})");
  EXPECT_THAT(open(), FailsWith("no file of this folder"));
  folder_.Write("config.json", R"({"quantization_config": {"quant_method": "awq"}})");
  EXPECT_THAT(open(), FailsWith("quantised with \"awq\""));
  folder_.Write("config.json", R"({"a": )");
  EXPECT_THAT(open(), FailsWith("config.json: malformed JSON at byte 7"));
}

TEST(SafetensorsTest, RefusesBadEntries) {
  const auto parse = [](const std::string& entry) {
    return ParseSafetensors(AsBytes(Safetensors(R"({"w": )" + entry + "}", 8))).status();
  };
  EXPECT_OK(parse(R"({"dtype": "F32", "shape": [2], "data_offsets": [0, 8]})"));
  EXPECT_THAT(parse(R"({"dtype": "F8_E4M3", "shape": [8], "data_offsets": [0, 8]})"),
              FailsWith("unsupported weight type \"F8_E4M3\""));
  EXPECT_THAT(parse(R"({"dtype": "F32", "shape": [3], "data_offsets": [0, 8]})"),
              FailsWith("needs 12 bytes, but has 8"));
  EXPECT_THAT(parse(R"({"dtype": "F32", "shape": [2], "data_offsets": [-8, 0]})"),
              FailsWith("lacks a valid"));
  EXPECT_THAT(parse("7"), FailsWith("lacks a valid"));
  EXPECT_THAT(parse("1e999"), FailsWith("out of range"));
}

TEST(MetadataTest, NamesTheKeyThatIsMissingOrOfAnotherKind) {
  ASSERT_OK_AND_ASSIGN(const Metadata json,
                       Metadata::FromJson(R"({"a": {"b": 3}, "c": null, "d": "x", "e": []})"));
  EXPECT_EQ(json.Number("a.b").value(), 3);
  EXPECT_EQ(json.Integers("a.b")->size(), 1);
  EXPECT_EQ(json.Integer("c", 5).value(), 5);
  EXPECT_TRUE(json.Texts("e")->empty());
  EXPECT_THAT(json.Integer("c"), FailsWith("\"c\" is missing"));
  EXPECT_THAT(json.Integer("d", 5), FailsWith("\"d\" should be an integer, but is a string"));
}

TEST(MetadataTest, DeepNestingDoesNotOverflowTheStack) {
  constexpr int kDepth = 200'000;
  std::string text;
  for (int i = 0; i < kDepth; ++i) text += R"({"":)";
  EXPECT_THAT(Metadata::FromJson(text + "1" + std::string(kDepth, '}')),
              FailsWith("nested too deeply"));
}

}  // namespace
}  // namespace yoke::testing
