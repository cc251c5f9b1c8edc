#include "coordinator/text/tokenizer.h"

#include <algorithm>
#include <random>

#include "coordinator/text/streaming.h"
#include "coordinator/text/text_sources.h"
#include "coordinator/text/utf8.h"
#include "tests/support/status_matchers.h"

namespace yoke {
namespace {

using ::testing::ElementsAre;
using testing::FailsWith;
using Ids = std::vector<TokenId>;

constexpr TokenId kEnd = 256;
constexpr TokenId kThink = 257;
constexpr TokenId kPadding = 258;

// Each byte is the token of that number.
Vocabulary Bytes() {
  Vocabulary vocabulary{.split_patterns = {kGpt2Pattern}, .prefix = {kEnd}, .end_ids = {kEnd}};
  for (int byte = 0; byte < 256; ++byte) {
    vocabulary.tokens.push_back({std::string(1, static_cast<char>(byte)), Token::Kind::kMerged});
  }
  vocabulary.tokens.push_back({"<end>", Token::Kind::kSpecial});
  vocabulary.tokens.push_back({"<think>", Token::Kind::kAdded});
  vocabulary.tokens.emplace_back();
  return vocabulary;
}

std::string RandomText(std::mt19937& random, std::string_view alphabet, size_t size) {
  std::string text;
  while (text.size() < size) text += alphabet[random() % alphabet.size()];
  return text;
}

TEST(Tokenizer, SpecialTokensAreHiddenAndAddedOnesShown) {
  ASSERT_OK_AND_ASSIGN(const Tokenizer tokenizer, Tokenizer::Create(Bytes()));
  EXPECT_THAT(*tokenizer.Encode("<think>a<end>"), ElementsAre(kThink, 'a', kEnd));
  EXPECT_THAT(*tokenizer.Encode("a", {.add_bos = true}), ElementsAre(kEnd, 'a'));
  const size_t plain[] = {7};
  EXPECT_THAT(*tokenizer.Encode("<think><end><end>", {.plain_bytes = plain}),
              ElementsAre(kThink, '<', 'e', 'n', 'd', '>', kEnd));
  EXPECT_EQ(tokenizer.Decode(Ids{kThink, 'a', kEnd, kPadding, 9999, -1}), "<think>a");
  EXPECT_EQ(tokenizer.Bytes(kEnd), "<end>");
  EXPECT_TRUE(tokenizer.EndsTurn(kEnd));
  EXPECT_FALSE(tokenizer.EndsTurn(kThink));
}

TEST(Tokenizer, KeepsBytesThatAreNotUtf8) {
  Vocabulary vocabulary = Bytes();
  vocabulary.normalize_nfc = true;
  ASSERT_OK_AND_ASSIGN(const Tokenizer tokenizer, Tokenizer::Create(vocabulary));
  std::mt19937 random(1);
  for (int round = 0; round < 500; ++round) {
    const std::string text = RandomText(random, "a \n\x80\xBF\xC0\xC3\xE4\xED\xF0\xFF", 20);
    ASSERT_OK_AND_ASSIGN(const Ids ids, tokenizer.Encode(text));
    EXPECT_EQ(std::string(ids.begin(), ids.end()), text);
  }
}

// The definition: merge the leftmost pair of the lowest rank, again and again.
std::vector<std::string> MergePlainly(const std::string& text, const Vocabulary& vocabulary) {
  std::vector<std::string> parts;
  for (const char byte : text) parts.emplace_back(1, byte);
  for (size_t rank = 0; rank < vocabulary.merges.size();) {
    const auto& merge = vocabulary.merges[rank++];
    const auto left = std::ranges::adjacent_find(
        parts, [&](const auto& a, const auto& b) { return a == merge.first && b == merge.second; });
    if (left == parts.end()) continue;
    *left += left[1];
    parts.erase(left + 1);
    rank = 0;
  }
  return parts;
}

TEST(Tokenizer, MergesByRankEvenWhenAMergeOutranksThoseOfItsParts) {
  std::mt19937 random(2);
  Vocabulary vocabulary = Bytes();
  for (const std::string word : {"aa", "ab", "ba", "bb", "aab", "aba", "bab", "abab", "aaba"}) {
    vocabulary.tokens.push_back({word, Token::Kind::kMerged});
    for (size_t cut = 1; cut < word.size(); ++cut) {
      vocabulary.merges.emplace_back(word.substr(0, cut), word.substr(cut));
    }
  }
  for (size_t size = 1; size < 600; size += 13) {
    std::ranges::shuffle(vocabulary.merges, random);
    ASSERT_OK_AND_ASSIGN(const Tokenizer tokenizer, Tokenizer::Create(vocabulary));
    const std::string text = RandomText(random, "ab", size);
    ASSERT_OK_AND_ASSIGN(const Ids ids, tokenizer.Encode(text));
    std::vector<std::string> parts;
    for (const TokenId id : ids) parts.emplace_back(tokenizer.Bytes(id));
    EXPECT_EQ(parts, MergePlainly(text, vocabulary)) << text;
  }
}

TEST(Tokenizer, RefusesBadIdsAndPatterns) {
  Vocabulary vocabulary = Bytes();
  vocabulary.split_patterns = {"("};
  EXPECT_THAT(Tokenizer::Create(vocabulary), FailsWith("splitting pattern"));
  vocabulary.split_patterns = {"(a|aa)+(a|aa)+$"};
  EXPECT_THAT(Tokenizer::Create(vocabulary)->Encode(std::string(100, 'a') + "b"),
              FailsWith("cannot split"));
  vocabulary.end_ids = {259};
  EXPECT_THAT(Tokenizer::Create(vocabulary), FailsWith("259 is outside the vocabulary of 259"));
}

Metadata Gguf(const Metadata::Values& changes) {
  using Texts = std::vector<std::string>;
  Metadata metadata;
  for (const auto& [key, value] : changes) metadata.Add("tokenizer.ggml." + key, value);
  metadata.Add("tokenizer.ggml.model", "gpt2");
  metadata.Add("tokenizer.ggml.pre", "llama-bpe");
  metadata.Add("tokenizer.ggml.tokens",
               Texts{"Ġ", "a", "Ġa", "<s>", "<|eot_id|>", "</s>", "[PAD6]"});
  metadata.Add("tokenizer.ggml.token_type", std::vector<int64_t>{1, 1, 1, 3, 3, 3, 5});
  metadata.Add("tokenizer.ggml.merges", Texts{"Ġ a"});
  metadata.Add("tokenizer.ggml.bos_token_id", 3);
  metadata.Add("tokenizer.ggml.eos_token_id", 5);
  return metadata;
}

TEST(GgufText, GivesTokensRolesAndEveryEnd) {
  ASSERT_OK_AND_ASSIGN(const TextSource source, ReadGgufText(Gguf({})));
  EXPECT_EQ(source.chat_template->special_tokens.at("eos_token"), "</s>");
  ASSERT_OK_AND_ASSIGN(const Tokenizer tokenizer, Tokenizer::Create(source.vocabulary));
  EXPECT_THAT(*tokenizer.Encode("a a</s>", {.add_bos = true}), ElementsAre(3, 1, 2, 5));
  EXPECT_THAT(tokenizer.end_ids(), ElementsAre(4, 5));
  EXPECT_EQ(tokenizer.Bytes(6), "");
  EXPECT_THAT(ReadGgufText(Gguf({{"add_bos_token", false}}))->vocabulary.prefix, ElementsAre());
}

TEST(GgufText, NamesWhatIsWrong) {
  EXPECT_THAT(ReadGgufText(Gguf({{"model", "llama"}})), FailsWith("SentencePiece"));
  EXPECT_THAT(ReadGgufText(Gguf({{"pre", "novel"}})), FailsWith("novel"));
  EXPECT_THAT(ReadGgufText(Gguf({{"eos_token_id", 7}})), FailsWith("eos_token_id: the token id 7"));
  EXPECT_THAT(ReadGgufText(Gguf({{"token_type", 1}})), FailsWith("7 tokens, but 1 types"));
  EXPECT_THAT(ReadGgufText(Gguf({{"merges", std::vector<std::string>{"a"}}})),
              FailsWith("no pair"));
}

TEST(Utf8, ReplacesEachDamagedCharacterOnce) {
  EXPECT_EQ(ToValidUtf8("é\xF0\x9F\x98z\xC0\xAF\xED\xA0\x80\xF4\x90\xE2\x82"), "é�z��������");
}

TEST(StreamDecoder, HoldsBackOnlyAnIncompleteCharacter) {
  StreamDecoder decoder(*Tokenizer::Create(Bytes()));
  std::vector<std::string> pieces;
  for (const TokenId id : {0xE2, 0x82, kEnd, 0xAC, 0xFF, 0xE2, 0x41, 0xE2})
    pieces.push_back(decoder.Push(id));
  EXPECT_THAT(pieces, ElementsAre("", "", "", "€", "�", "", "�A", ""));
  EXPECT_EQ(decoder.Finish(), "�");
}

TEST(StreamDecoder, PiecesAreValidAndJoinToTheWhole) {
  ASSERT_OK_AND_ASSIGN(const Tokenizer tokenizer, Tokenizer::Create(Bytes()));
  std::mt19937 random(3);
  for (int round = 0; round < 2000; ++round) {
    StreamDecoder decoder(tokenizer);
    Ids ids;
    std::string streamed;
    for (const char byte : RandomText(random, "a\x80\x90\xA0\xC3\xE0\xED\xF0\xF4", 12)) {
      streamed += decoder.Push(ids.emplace_back(static_cast<uint8_t>(byte)));
      ASSERT_EQ(ValidUtf8Prefix(streamed), streamed.size());
    }
    ASSERT_EQ(streamed + decoder.Finish(), tokenizer.Decode(ids));
  }
}

TEST(StopMatcher, HoldsBackOnlyWhatMightBeginAStop) {
  StopMatcher matcher({"", "\n\nUser", "END"});
  EXPECT_EQ(matcher.Push("Hi\n"), "Hi");
  EXPECT_EQ(matcher.Push("\n\nUs"), "\n");
  EXPECT_EQ(matcher.Push("ed E"), "\n\nUsed ");
  EXPECT_EQ(matcher.match(), std::nullopt);
  EXPECT_EQ(matcher.Push("ND more"), "");
  EXPECT_EQ(matcher.match(), "END");
  EXPECT_EQ(matcher.Push("x") + matcher.Finish(), "");
}

TEST(StopMatcher, CutsAtTheSamePlaceHoweverTheTextArrives) {
  std::mt19937 random(4);
  for (int round = 0; round < 2000; ++round) {
    const std::vector<std::string> stops = {RandomText(random, "ab", 6),
                                            RandomText(random, "ab", 4)};
    const std::string text = RandomText(random, "ab", 24);
    std::string expected = text;
    for (size_t end = 0; end <= text.size() && expected == text; ++end) {
      const auto met = std::ranges::find_if(
          stops, [&](const auto& stop) { return text.substr(0, end).ends_with(stop); });
      if (met != stops.end()) expected.resize(end - met->size());
    }
    StopMatcher matcher(stops);
    std::string streamed;
    const size_t step = 1 + random() % 5;
    for (size_t at = 0; at < text.size(); at += step)
      streamed += matcher.Push(text.substr(at, step));
    ASSERT_EQ(streamed + matcher.Finish(), expected) << text;
  }
}

}  // namespace
}  // namespace yoke
